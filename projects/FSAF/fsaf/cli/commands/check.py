"""`fsaf check`."""

from argparse import Namespace

from ...api.check import check
from ..options import keywords


def run(args: Namespace) -> None:
    check(args.data, **keywords(args, "output"))
