"""`fsaf train`."""

import time
from argparse import Namespace

from ...api.train import train
from ..options import CLUSTER, keywords


def run(args: Namespace) -> None:
    names = ("size", "config", "epochs", "batch", "image_size", "device", "output", "resume")
    # The imports have already taken some of the time.
    minutes = args.minutes and max(args.minutes - (time.time() - args.started) / 60, 1e-9)
    train(args.data, minutes=minutes, **keywords(args, *names, *CLUSTER))
