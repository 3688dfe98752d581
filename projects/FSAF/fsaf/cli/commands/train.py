"""`fsaf train`: from a dataset and a few options to a config, and then the job."""

from argparse import Namespace
from pathlib import Path

from detectron2.config import CfgNode

from ... import training
from ...config import apply_overrides, as_settings
from ...console import logger
from ...data import Dataset, load_dataset
from ...data.holdout import HOLDOUT, History, hold_out, write_hold_out
from ...errors import UserError
from ..options import cluster_of, output_folder
from ..recipe import starting_config


def run(args: Namespace) -> None:
    settings = as_settings(args.rest)
    output = args.output or settings.get("OUTPUT_DIR")
    if args.resume and not output:
        raise UserError("--resume needs --output, the folder of the run to continue.")
    dataset = load_dataset(args.data)
    name = (dataset.path if dataset.path.is_dir() else dataset.path.parent).name
    folder = output_folder(output, name)
    if not args.resume:
        training.refuse_to_overwrite(folder)
    overrides = [*(["SOLVER.EPOCHS", args.epochs] if args.epochs else []), *args.rest]
    cfg = training.config_to_resume(folder, overrides) if args.resume else None
    # The data may have moved, but a run that validated on other data, or on none, keeps to that.
    validates = "DATASETS.TEST" not in settings and (
        cfg is None or cfg.DATASETS.TEST == cfg.DATASETS.TRAIN
    )
    if cfg is None:
        # Before its first checkpoint, a run has only written its config.
        begun = (
            folder / "config.yaml" if args.resume and (folder / "config.yaml").exists() else None
        )
        cfg = starting_config(args.config or begun, settings)
        apply_overrides(cfg, overrides)
    if "DATASETS.TRAIN" not in settings:
        cfg.DATASETS.TRAIN = (str(dataset.path),)
    if validates:
        cfg.DATASETS.TEST = (str(dataset.path),)
        if not {"train", "val"} <= set(dataset.splits):
            _validate_on_a_share(cfg, dataset, folder)
    cfg.OUTPUT_DIR = str(folder)
    training.train(cfg, args.resume, cluster_of(args))


def _validate_on_a_share(cfg: CfgNode, dataset: Dataset, run: Path) -> None:
    parts = run.absolute() / HOLDOUT
    split = dataset.usable("train")
    if chosen := hold_out(split, History.of_run_folder(run, split)):
        write_hold_out(chosen, parts)
        count = len(chosen.val.images)
        cfg.DATASETS.TRAIN = cfg.DATASETS.TEST = (str(parts),)
        logger.info(f"There is no validation split. Holding out {count} images: see {parts}.")
    else:
        cfg.DATASETS.TEST = ()
        logger.info("There is no validation split, nor an image to spare: no AP is measured.")
