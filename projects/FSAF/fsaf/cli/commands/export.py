"""`fsaf export`: a checkpoint as ONNX."""

from argparse import Namespace
from pathlib import Path

from ...config import as_settings
from ...inference.export import export_onnx


def run(args: Namespace) -> None:
    export_onnx(args.model, Path(args.file).expanduser(), as_settings(args.rest))
