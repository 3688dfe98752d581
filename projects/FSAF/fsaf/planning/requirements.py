"""Refuses, by its key's name, a setting that a job could not honour."""

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY

from ..config import FRACTION, NOT_NEGATIVE, POSITIVE, Requirement, check_settings, one_of
from ..data.augmentation import CROPS, FLIPS
from ..data.loader import SAMPLERS
from .schedule import FLAT_LINEAR

OPTIMIZERS = ("sgd", "adamw", "muon", "muon_head")
LR_SCHEDULERS = ("WarmupMultiStepLR", "WarmupCosineLR", FLAT_LINEAR)


def check_for_prediction(cfg: CfgNode) -> None:
    check_settings(
        cfg,
        {
            "MODEL.META_ARCHITECTURE": (_is_known, "FSAF, FCOS or a model that you registered"),
            "INPUT.FORMAT": one_of(["RGB", "BGR"]),
            "INPUT.MIN_SIZE_TEST": NOT_NEGATIVE,
            "INPUT.MAX_SIZE_TEST": POSITIVE,
            "INPUT.TILE": (lambda side: side in (-1, 0) or side >= 32, "-1, 0, or 32 or more"),
            "DATALOADER.NUM_WORKERS": NOT_NEGATIVE,
        },
    )


def check_for_training(cfg: CfgNode) -> None:
    check_for_prediction(cfg)
    check_settings(cfg, _training_requirements(cfg))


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
        "INPUT.STRETCH": (lambda share: 0 <= share < 1, "0 or more, and under 1"),
        "INPUT.MOSAIC": FRACTION,
        "INPUT.MIXUP": FRACTION,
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
        "SOLVER.FINE_TUNING_LR_FACTOR": POSITIVE,
        "SOLVER.KEEP_CHECKPOINTS": (lambda count: count >= -1, "0 or more, or -1"),
        "SOLVER.PATIENCE": (
            lambda count: count == 0 or (count > 0 and bool(cfg.DATASETS.TEST)),
            "0 or, with a DATASETS.TEST to validate on, more",
        ),
        "SOLVER.WARMUP_ITERS": NOT_NEGATIVE,
        "SOLVER.IMS_PER_BATCH": POSITIVE,
        "SOLVER.IMS_PER_PASS": NOT_NEGATIVE,
        "SOLVER.AMP.ENABLED": (
            lambda on: not on or cfg.MODEL.FSAF.PRECISION != "float32",
            "False when MODEL.FSAF.PRECISION is float32",
        ),
    }


def _is_known(name: str) -> bool:
    """One of Detectron2's own is a slip: whoever ports a script means to train FSAF."""
    registered = name in META_ARCH_REGISTRY
    return registered and not META_ARCH_REGISTRY.get(name).__module__.startswith("detectron2.")


def check_device(cfg: CfgNode) -> None:
    """Apart from the others, since it depends on the machine."""
    check_settings(cfg, {"MODEL.DEVICE": (_is_present, '"cpu", or "cuda" on a machine with a GPU')})


def _is_present(device: str) -> bool:
    kind, _, index = device.partition(":")
    count = torch.cuda.device_count() if kind == "cuda" else int(kind == "cpu")
    return (index or "0") in map(str, range(count))
