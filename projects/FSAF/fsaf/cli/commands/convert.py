"""`fsaf convert`: a checkpoint of MMDetection's as one of ours."""

from argparse import Namespace
from pathlib import Path

from ...checkpoint import convert_mmdetection


def run(args: Namespace) -> None:
    convert_mmdetection(Path(args.checkpoint).expanduser(), Path(args.file).expanduser(), args.rest)
