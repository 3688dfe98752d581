"""`fsaf predict`: detections in images and videos."""

from argparse import Namespace
from typing import Any

from ...errors import UserError
from ...inference import Predictor, find_sources, predict_files
from ...modeling import FSAF
from ..options import output_folder


def run(args: Namespace) -> None:
    folder = output_folder(args.output, "predict")
    sources = find_sources(args.rest, folder)
    threshold: Any = "display" if args.threshold is None else args.threshold
    predictor = Predictor(args.model, threshold, dict(args.set), args.tile)
    if args.show_levels and not isinstance(predictor.model, FSAF):
        raise UserError(f"--show-levels needs an FSAF model, and {args.model} is none.")
    predict_files(predictor, sources, folder, not args.no_draw, args.show_levels)
