"""`fsaf eval`."""

from argparse import Namespace

from ...api.evaluate import evaluate
from ..options import CLUSTER, keywords


def run(args: Namespace) -> None:
    names = ("split", "image_size", "device", "output", *CLUSTER)
    evaluate(args.model, args.data, **keywords(args, *names))
