"""`fsaf predict`: detections in images, videos and live sources."""

from argparse import Namespace

from ...api.options import output_folder, with_options
from ...api.predict import predict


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
        image_size=args.image_size,
        settings=with_options(dict(args.set), args.device),
    )
