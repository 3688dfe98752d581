"""Detectron2's RetinaNet under its own trainer, loader and loss: python THIS_FILE FOLDER.

FOLDER holds the planned config. Only the optimizer, its clipping and the scoring are ours.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer
from detectron2.utils.env import seed_all_rng

import fsaf
from fsaf.config import load_config
from fsaf.data import source_of
from fsaf.evaluation import write_results


class Trainer(DefaultTrainer):
    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: torch.nn.Module) -> torch.optim.Optimizer:
        def clip(*_: Any) -> None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), cfg.SOLVER.MAX_GRAD_NORM)

        optimizer = fsaf.Trainer.build_optimizer(cfg, model)
        optimizer.register_step_pre_hook(clip)
        return optimizer

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> Any:
        return fsaf.Trainer.build_evaluator(cfg, dataset_name)


def main(folder: Path) -> None:
    cfg = load_config(folder / "config.yaml", ["MODEL.META_ARCHITECTURE", "RetinaNet"])
    for key, split in (("TRAIN", "train"), ("TEST", "val")):
        cfg.DATASETS[key] = [source_of(cfg, entry, split).name for entry in cfg.DATASETS[key]]
    seed_all_rng(cfg.SEED)
    fsaf.add_fsaf_config(cfg)  # for hf://
    trainer = Trainer(cfg)
    # Detectron2 0.6 does not save its optimizer, so a run that was broken off starts again.
    trainer.resume_or_load(resume=False)
    trainer.train()
    write_results(trainer._last_eval_results, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
