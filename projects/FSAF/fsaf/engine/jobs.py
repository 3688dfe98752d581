"""Whole jobs, from a config to files in its output folder, in one process or many."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import launch
from detectron2.evaluation import verify_results
from detectron2.utils import comm

from ..checkpoint import Checkpointer, last_checkpoint, read_checkpoint
from ..config import editable_copy
from ..console import logger, reporting_mistakes, start_logging
from ..data import class_names_of, registered_name
from ..errors import UserError
from ..evaluation import summary, write_results
from ..inference import for_inference
from .fit_to_data import raise_cap, set_classes
from .plan import check_evaluation_settings
from .trainer import Trainer, refuse_to_overwrite


@dataclass(frozen=True)
class Cluster:
    """Where a job runs: the arguments of Detectron2's `launch`."""

    gpus_per_machine: int = 1
    machines: int = 1
    machine_rank: int = 0
    url: str = "auto"

    def run(self, job: Callable[..., None], cfg: CfgNode, *arguments: Any) -> None:
        if min(self.gpus_per_machine, self.machines) < 1:
            raise UserError("--num-gpus and --num-machines must be at least 1, on a CPU too.")
        if self.gpus_per_machine * self.machines == 1:
            _run_process(job, cfg, arguments)
            return
        present = torch.cuda.device_count()
        if self.gpus_per_machine > present or cfg.MODEL.DEVICE != "cuda":
            raise UserError(
                f"--num-gpus is {self.gpus_per_machine}, but this machine has {present} and "
                f"MODEL.DEVICE is {cfg.MODEL.DEVICE}. Leave the option out to use one device."
            )
        try:
            launch(
                _run_spawned_process,
                self.gpus_per_machine,
                num_machines=self.machines,
                machine_rank=self.machine_rank,
                dist_url=self.url,
                args=(job, cfg, arguments),
            )
        except torch.multiprocessing.ProcessExitedException as error:
            sys.exit(f"error: {error}")  # The process has already said why.


def _run_process(job: Callable[..., None], cfg: CfgNode, arguments: tuple[Any, ...]) -> None:
    rank = comm.get_rank()
    start_logging(
        Path(cfg.OUTPUT_DIR, f"log.txt.rank{rank}" if rank else "log.txt"), speak=not rank
    )
    job(cfg, *arguments)


def _run_spawned_process(*arguments: Any) -> None:
    with reporting_mistakes():
        _run_process(*arguments)


def train(cfg: CfgNode, resume: bool = False, cluster: Cluster | None = None) -> None:
    if not resume:
        refuse_to_overwrite(Path(cfg.OUTPUT_DIR))  # before even its log is touched
    (cluster or Cluster()).run(_train, cfg, resume)


def _train(cfg: CfgNode, resume: bool) -> None:
    trainer = Trainer(cfg)
    trainer.resume_or_load(resume)
    trainer.train()
    logger.info(f"The run is in {cfg.OUTPUT_DIR}.")


def evaluate(cfg: CfgNode, resume: bool = False, cluster: Cluster | None = None) -> None:
    """Score MODEL.WEIGHTS on DATASETS.TEST; with `resume`, the output folder's last checkpoint."""
    check_evaluation_settings(cfg)
    if not cfg.DATASETS.TEST:
        raise UserError("DATASETS.TEST is empty. Set it to a registered name or a path.")
    cfg = editable_copy(cfg)
    if resume and (last := last_checkpoint(Path(cfg.OUTPUT_DIR))):
        cfg.MODEL.WEIGHTS = str(last)
    (cluster or Cluster()).run(_evaluate, cfg)


def _evaluate(cfg: CfgNode) -> None:
    weights, names = cfg.MODEL.WEIGHTS, cfg.MODEL.FSAF.CLASS_NAMES
    if Path(weights).is_file() and not weights.endswith((".pkl", ".pyth")):
        names = read_checkpoint(weights).get("class_names", names)
    set_classes(cfg, names or class_names_of(cfg.DATASETS.TEST))
    classes = cfg.MODEL.FSAF.CLASS_NAMES
    raise_cap(cfg, [registered_name(entry, "val", classes) for entry in cfg.DATASETS.TEST])
    model = Trainer.build_model(for_inference(cfg))
    Checkpointer(model, cfg).load_whole(weights)
    results = Trainer.test(cfg, model)
    if comm.is_main_process():
        write_results(results, Path(cfg.OUTPUT_DIR))
        logger.info(summary(results) or "There are no labels to score against.")
        for file in sorted(Path(cfg.OUTPUT_DIR, "inference").rglob("coco_instances_results.json")):
            logger.info(f"Detections, in the form that the COCO server takes: {file}")
        logger.info(f"The results are in {cfg.OUTPUT_DIR}.")
        verify_results(cfg, results)
