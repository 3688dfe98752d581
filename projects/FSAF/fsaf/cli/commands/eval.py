"""`fsaf eval`: a checkpoint's AP on one split."""

from argparse import Namespace

from ... import training
from ...checkpoint import find_checkpoint, stored_config
from ...config import apply_overrides, as_settings
from ...console import logger
from ...data import load_dataset
from ...data.folder import SPLIT_WORDS
from ...data.formats.coco import as_coco
from ...data.holdout import HOLDOUT, History, unseen
from ...errors import UserError
from ...files import write_json
from ..options import cluster_of, output_folder


def run(args: Namespace) -> None:
    checkpoint, dataset = find_checkpoint(args.model), load_dataset(args.data)
    cfg = stored_config(checkpoint)
    splits = dataset.splits
    split = SPLIT_WORDS.get(args.split, args.split) or ("val" if "val" in splits else "test")
    if args.split and split not in splits:
        raise UserError(f"{args.data} has no {args.split} split, only {' and '.join(splits)}.")
    cfg.DATASETS.TEST = (f"{dataset.path}#{split}" if len(splits) > 1 else str(dataset.path),)
    folder = output_folder(args.output or as_settings(args.rest).get("OUTPUT_DIR"), "eval")
    if not args.split and len(splits) == 1:
        parts = folder.absolute() / HOLDOUT
        whole = dataset.usable(split)
        rest = unseen(whole, History.of_run_folder(checkpoint.parent, whole))
        if 0 < len(rest.images) < len(whole.images):
            write_json(parts / "val.json", as_coco(rest.images, rest.category_ids))
            logger.info("The model trained on most of this data, so only the rest is scored.")
            cfg.DATASETS.TEST = (str(parts / "val.json"),)
    apply_overrides(cfg, args.rest)
    cfg.OUTPUT_DIR = str(folder)
    logger.info(f"Evaluating {cfg.MODEL.WEIGHTS} on {', '.join(cfg.DATASETS.TEST)}.")
    training.evaluate(cfg, cluster=cluster_of(args))
