"""`fsaf predict`: detections in images, videos and live sources."""

from argparse import Namespace

from ...api.predict import predict
from ..options import output_folder


def run(args: Namespace) -> None:
    predict(
        args.model,
        args.rest,
        output_folder(args.output, "predict"),
        threshold=args.threshold,
        classes=args.classes,
        tile=args.tile,
        format=args.format,
        draw=not args.no_draw,
        show_levels=args.show_levels,
        settings=dict(args.set),
    )
