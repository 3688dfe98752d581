"""`fsaf predict`: detections in images, videos and live sources."""

from argparse import Namespace

from ...api.predict import predict


def run(args: Namespace) -> None:
    predict(
        args.model,
        args.rest,
        args.output,
        threshold=args.threshold,
        classes=args.classes,
        tile=args.tile,
        format=args.format,
        draw=not args.no_draw,
        show_levels=args.show_levels,
        image_size=args.image_size,
        device=args.device,
        settings=dict(args.set),
    )
