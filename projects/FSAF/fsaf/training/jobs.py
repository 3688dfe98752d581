"""Whole jobs, from a config to files in its output folder, in one process or many."""

import shlex
from functools import partial
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.evaluation import verify_results
from detectron2.utils import comm

from ..checkpoint import (
    BEST,
    FINAL,
    adopt_conventions,
    class_names_in,
    read_checkpoint,
    resumable_checkpoint,
)
from ..config import editable_copy
from ..console import logger
from ..data import class_names_of, registered_name
from ..data.catalog import keeping_records
from ..errors import UserError
from ..evaluation import summary, write_results
from ..inference import trained_model
from ..report import REPORT_FILE, write_report
from .cluster import Cluster
from .fit_to_data import raise_cap, set_classes
from .plan import check_evaluation_settings
from .run_folder import evaluation_folders, refuse_to_overwrite
from .trainer import Trainer


def train(cfg: CfgNode, resume: bool = False, cluster: Cluster | None = None) -> None:
    if not resume:
        refuse_to_overwrite(Path(cfg.OUTPUT_DIR))  # before even its log is touched
    (cluster or Cluster()).run(partial(_train, cfg, resume), cfg)


def _train(cfg: CfgNode, resume: bool) -> None:
    trainer = Trainer(cfg)
    trainer.resume_or_load(resume)
    trainer.train()
    if not comm.is_main_process():
        return
    folder = Path(cfg.OUTPUT_DIR)
    logger.info("")
    best = read_checkpoint(folder / BEST) if (folder / BEST).exists() else {}
    if "AP" in best:
        logger.info(
            f"Best AP {best['AP']:.1f}, after step {best['iteration'] + 1}: {folder / BEST}"
        )
    logger.info(f"Last weights: {folder / FINAL}\nReport: {folder / REPORT_FILE}")
    logger.info(f"Next: fsaf predict {shlex.quote(str(folder))} IMAGE_OR_FOLDER")


def evaluate(cfg: CfgNode, resume: bool = False, cluster: Cluster | None = None) -> None:
    """Score MODEL.WEIGHTS on DATASETS.TEST; with `resume`, the output folder's last checkpoint."""
    check_evaluation_settings(cfg)
    if not cfg.DATASETS.TEST:
        raise UserError("DATASETS.TEST is empty. Set it to a registered name or a path.")
    cfg = editable_copy(cfg)
    if resume and (last := resumable_checkpoint(Path(cfg.OUTPUT_DIR), explain=True)):
        cfg.MODEL.WEIGHTS = str(last[0])
    (cluster or Cluster()).run(partial(_evaluate, cfg), cfg)


@keeping_records()
def _evaluate(cfg: CfgNode) -> None:
    weights, in_data = cfg.MODEL.WEIGHTS, class_names_of(cfg.DATASETS.TEST)
    content = adopt_conventions(cfg, weights)
    set_classes(cfg, class_names_in(content, in_data) or cfg.MODEL.FSAF.CLASS_NAMES or in_data)
    classes = cfg.MODEL.FSAF.CLASS_NAMES
    raise_cap(cfg, [registered_name(entry, "val", classes) for entry in cfg.DATASETS.TEST])
    results = Trainer.test(cfg, trained_model(cfg))
    if not comm.is_main_process():
        return
    folder, parts = Path(cfg.OUTPUT_DIR), evaluation_folders(cfg)
    write_results(results, folder)
    write_report(folder, parts, weights=weights)
    logger.info(summary(results) or "There are no labels to score against.")
    for part in parts.values():
        logger.info(
            f"Detections, as the COCO server takes them: {part}/coco_instances_results.json"
        )
    logger.info(f"Figures: {folder / 'results.json'}\nReport: {folder / REPORT_FILE}")
    verify_results(cfg, results)
