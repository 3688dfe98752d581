"""`fsaf convert`: a checkpoint of MMDetection's as one of ours."""

from argparse import Namespace
from pathlib import Path

from ...checkpoint import convert_mmdetection
from ...outputs import owning
from ..options import settings_of


def run(args: Namespace) -> None:
    source, target = (Path(name).expanduser() for name in (args.checkpoint, args.file))
    with owning(target.parent, "convert", [target.name]):
        convert_mmdetection(source, target, settings_of(args))
