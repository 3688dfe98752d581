"""`fsaf doctor`."""

from argparse import Namespace

from ...api.doctor import doctor
from ..options import keywords


def run(args: Namespace) -> None:
    doctor(**keywords(args, "device", "started"))
