"""`fsaf export`: a checkpoint as ONNX."""

from argparse import Namespace
from pathlib import Path

from ...inference.export import export_onnx
from ..options import settings_of


def run(args: Namespace) -> None:
    export_onnx(args.model, Path(args.file).expanduser(), settings_of(args))
