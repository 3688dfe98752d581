"""`fsaf export`: a checkpoint as ONNX."""

from argparse import Namespace

from ...api.export import export
from ..options import keywords


def run(args: Namespace) -> None:
    export(args.model, args.file, **keywords(args, "int8", "image_size"))
