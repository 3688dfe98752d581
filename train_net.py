#!/usr/bin/env python
"""Train or evaluate FSAF, with Detectron2's usual arguments.

python train_net.py --config-file configs/fsaf_R_50_FPN_1x.yaml --num-gpus 8
"""

from pathlib import Path

try:
    from detectron2.engine import default_argument_parser

    from fsaf.api.evaluate import run_evaluation
    from fsaf.api.train import run_training
    from fsaf.checkpoint import open_checkpoint, resumable_checkpoint
    from fsaf.config import as_settings, load_config
    from fsaf.console import reporting_mistakes
    from fsaf.planning import Request
    from fsaf.training import Cluster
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
        request = Request(cfg := load_config(args.config_file), as_settings(args.opts))
        folder = Path(request.get("OUTPUT_DIR", cfg.OUTPUT_DIR))
        if args.eval_only:
            last = resumable_checkpoint(folder) if args.resume else None
            checkpoint = last or open_checkpoint(request.get("MODEL.WEIGHTS", cfg.MODEL.WEIGHTS))
            run_evaluation(request, checkpoint, folder, cluster)
        else:
            run_training(request, folder, args.resume, cluster)


if __name__ == "__main__":
    main()
