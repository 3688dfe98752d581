#!/usr/bin/env python
"""Train or evaluate FSAF, with Detectron2's usual arguments.

python train_net.py --config-file configs/fsaf_R_50_FPN_1x.yaml --num-gpus 8
"""

from pathlib import Path

try:
    from detectron2.engine import default_argument_parser

    from fsaf.config import load_config
    from fsaf.console import reporting_mistakes
    from fsaf.training import Cluster, config_to_resume, evaluate, train
except ModuleNotFoundError as missing:
    raise SystemExit(
        f"error: {missing}. Put ./run in front of the command, or run `pip install .` in an "
        "environment that has Detectron2."
    ) from None


def main() -> None:
    parser = default_argument_parser()
    parser.set_defaults(dist_url="auto")  # Detectron2's fixed port would let only one job run.
    args = parser.parse_args()
    if not args.config_file:
        parser.error("--config-file is required; try configs/fsaf_R_50_FPN_1x.yaml")
    cluster = Cluster(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)
    with reporting_mistakes():
        cfg = load_config(args.config_file, args.opts)
        if args.resume:
            overrides = ["MODEL.DEVICE", cfg.MODEL.DEVICE, *args.opts]
            cfg = config_to_resume(Path(cfg.OUTPUT_DIR), overrides) or cfg
        (evaluate if args.eval_only else train)(cfg, resume=args.resume, cluster=cluster)


if __name__ == "__main__":
    main()
