"""Checks a config, and settles what it leaves to the data: the classes and the run's length."""

from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY

from ..checkpoint import adopt_conventions, resumable_checkpoint
from ..config import (
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    Requirement,
    check_settings,
    editable_copy,
    one_of,
)
from ..data import class_names_of, registered_name, training_records
from ..data.augmentation import CROPS, FLIPS
from ..data.loader import SAMPLERS
from ..modeling import FCOS, FSAF
from .fit_to_data import raise_cap, scale_input, set_classes
from .optimizer import LR_SCHEDULERS, OPTIMIZERS
from .schedule import fit_schedule


def check_evaluation_settings(cfg: CfgNode) -> None:
    check_settings(
        cfg,
        {
            "MODEL.META_ARCHITECTURE": (_is_ours, "FSAF, FCOS or a subclass of either"),
            "MODEL.DEVICE": (_is_present, '"cpu", or "cuda" on a machine with a GPU'),
            "INPUT.FORMAT": one_of(["RGB", "BGR"]),
            "INPUT.MIN_SIZE_TEST": NOT_NEGATIVE,
            "INPUT.MAX_SIZE_TEST": POSITIVE,
            "DATALOADER.NUM_WORKERS": NOT_NEGATIVE,
        },
    )


def plan_training(cfg: CfgNode, processes: int) -> CfgNode:
    """A copy of `cfg` with nothing left open. Planning a planned config changes nothing."""
    check_evaluation_settings(cfg)
    check_settings(cfg, _training_requirements(cfg))
    cfg = editable_copy(cfg)
    set_classes(cfg, class_names_of([*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST]))
    entries = [(entry, "train") for entry in cfg.DATASETS.TRAIN]
    entries += [(entry, "val") for entry in cfg.DATASETS.TEST]
    raise_cap(cfg, [registered_name(*entry, cfg.MODEL.FSAF.CLASS_NAMES) for entry in entries])
    records = training_records(cfg)
    scale_input(cfg, records)
    fit_schedule(cfg, len(records), processes)
    adopt_conventions(cfg, _starting_weights(cfg))
    cfg.EXPLICIT_KEYS = []
    return cfg


def _starting_weights(cfg: CfgNode) -> str:
    """A run that has a checkpoint goes on from that, and its first weights may be long gone."""
    last = resumable_checkpoint(Path(cfg.OUTPUT_DIR))
    return str(last[0]) if last else cfg.MODEL.WEIGHTS


def _training_requirements(cfg: CfgNode) -> dict[str, Requirement]:
    solver = cfg.SOLVER
    relative = cfg.INPUT.CROP.TYPE.startswith("relative")
    in_range = cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range"
    return {
        "DATASETS.TRAIN": (bool, "a list of registered names or paths"),
        "DATALOADER.SAMPLER_TRAIN": one_of(SAMPLERS),
        "INPUT.RANDOM_FLIP": one_of(FLIPS),
        "INPUT.CROP.TYPE": one_of(CROPS),
        "INPUT.CROP.SIZE": (
            lambda size: len(size) == 2 and min(size) > 0 and (max(size) <= 1) == relative,
            "two shares of at most 1" if relative else "two sizes in pixels",
        ),
        **{f"INPUT.COLOR_JITTER.{key}": FRACTION for key in cfg.INPUT.COLOR_JITTER},
        "INPUT.WINDOW": NOT_NEGATIVE,
        "INPUT.SMALL_OBJECT_SIZE": NOT_NEGATIVE,
        "INPUT.MIN_SIZE_TRAIN_SAMPLING": one_of(["choice", "range"]),
        "INPUT.MIN_SIZE_TRAIN": (
            lambda sizes: len(sizes) == 2 if in_range else len(sizes) > 0,
            "two sizes, as the sampling is by range" if in_range else "a list of sizes",
        ),
        "INPUT.MAX_SIZE_TRAIN": POSITIVE,
        "SOLVER.OPTIMIZER": one_of(OPTIMIZERS),
        "SOLVER.NESTEROV": (
            lambda on: not on or solver.OPTIMIZER == "sgd",
            "False, except with SGD",
        ),
        "SOLVER.LR_SCHEDULER_NAME": one_of(LR_SCHEDULERS),
        "SOLVER.BASE_LR": NOT_NEGATIVE,
        "SOLVER.BACKBONE_LR_FACTOR": NOT_NEGATIVE,
        "SOLVER.LAYER_LR_DECAY": FRACTION,
        "SOLVER.MAX_GRAD_NORM": NOT_NEGATIVE,
        "SOLVER.EPOCHS": (lambda epochs: epochs >= -1, "0 or more, or -1 to follow the data"),
        "SOLVER.MAX_ITER": NOT_NEGATIVE if solver.EPOCHS else POSITIVE,
        "SOLVER.CHECKPOINT_PERIOD": POSITIVE,
        "SOLVER.KEEP_CHECKPOINTS": NOT_NEGATIVE,
        "SOLVER.PATIENCE": (
            lambda count: count == 0 or (count > 0 and bool(cfg.DATASETS.TEST)),
            "0 or, with a DATASETS.TEST to validate on, more",
        ),
        "SOLVER.WARMUP_ITERS": NOT_NEGATIVE,
        "SOLVER.IMS_PER_BATCH": POSITIVE,
        "SOLVER.IMS_PER_PASS": NOT_NEGATIVE,
        "SOLVER.AMP.ENABLED": (lambda on: not on, "False: MODEL.FSAF.PRECISION does its job"),
    }


def _is_ours(name: str) -> bool:
    return name in META_ARCH_REGISTRY and issubclass(META_ARCH_REGISTRY.get(name), FSAF | FCOS)


def _is_present(device: str) -> bool:
    kind, _, index = device.partition(":")
    count = torch.cuda.device_count() if kind == "cuda" else int(kind == "cpu")
    return (index or "0") in map(str, range(count))
