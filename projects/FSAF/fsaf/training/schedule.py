"""Fits the rate, the length and the validations to the batch and the data, and states them."""

import math

from detectron2.config import CfgNode

from ..config import SCHEDULE_KEYS
from ..data import test_records
from ..data.augmentation import usual_pixels
from ..errors import UserError
from .optimizer import FLAT_LINEAR, FLAT_SHARE
from .step import pass_size

VALIDATION_SHARE = 0.03  # of the run's time
LEAST_VALIDATIONS, MOST_VALIDATIONS = 2, 20
# For SOLVER.EPOCHS -1. A new head needs a number of steps, however few the images.
ENOUGH_STEPS, LEAST_EPOCHS, MOST_EPOCHS = 2000, 20, 100


def fit_schedule(cfg: CfgNode, images: int, processes: int) -> None:
    """In place. A key that still has its value in SOLVER.REFERENCE follows; any other stands."""
    solver, reference = cfg.SOLVER, cfg.SOLVER.REFERENCE
    follows = {key for key in SCHEDULE_KEYS if reference[key] and solver[key] == reference[key]}
    follows -= {key.removeprefix("SOLVER.") for key in cfg.EXPLICIT_KEYS}

    if "IMS_PER_BATCH" in follows:
        solver.IMS_PER_BATCH += -solver.IMS_PER_BATCH % processes
    elif solver.IMS_PER_BATCH % processes:
        raise UserError(
            f"SOLVER.IMS_PER_BATCH must be a multiple of the number of GPUs ({processes}), "
            f"not {solver.IMS_PER_BATCH}."
        )
    growth = solver.IMS_PER_BATCH / (reference.IMS_PER_BATCH or solver.IMS_PER_BATCH)
    if "BASE_LR" in follows:  # Goyal et al., 2017, for SGD; Malladi et al., 2022, for the others
        solver.BASE_LR *= growth if solver.OPTIMIZER == "sgd" else math.sqrt(growth)
    for key in follows & {"MAX_ITER", "WARMUP_ITERS"}:
        solver[key] = math.ceil(solver[key] / growth)

    shown = solver.EPOCHS * images
    if solver.EPOCHS < 0:
        enough = ENOUGH_STEPS * solver.IMS_PER_BATCH / growth
        shown = min(max(enough, LEAST_EPOCHS * images), MOST_EPOCHS * images)
    lengths = [solver.MAX_ITER, math.ceil(shown / solver.IMS_PER_BATCH)]
    steps = min(length for length in lengths if length)
    stretch = 1.0
    if "STEPS" in follows and reference.MAX_ITER:
        stretch = steps / reference.MAX_ITER
    elif max(solver.STEPS, default=0) >= steps:  # The last goes where the paper has it.
        stretch = steps * 8 / 9 / max(solver.STEPS)
    solver.STEPS = tuple(sorted({round(step * stretch) for step in solver.STEPS} - {0, steps}))
    if steps / 2 < solver.WARMUP_ITERS:
        solver.WARMUP_ITERS = steps // 5
    solver.MAX_ITER, solver.EPOCHS = steps, 0
    if cfg.TEST.EVAL_PERIOD < 0 or (solver.PATIENCE and not cfg.TEST.EVAL_PERIOD):
        cfg.TEST.EVAL_PERIOD = _validation_period(cfg, images)

    # The schedule is now its own reference, and stays as it is on any number of devices.
    reference.update({key: solver[key] for key in SCHEDULE_KEYS})
    solver.REFERENCE_WORLD_SIZE = 0


def _validation_period(cfg: CfgNode, images: int) -> int:
    solver = cfg.SOLVER
    tested = sum(len(test_records(cfg, entry)) for entry in cfg.DATASETS.TEST)
    if not tested:
        return 0
    # Predicting takes a third of the arithmetic of training, and the validation loss adds a little.
    cost = 0.4 * tested * usual_pixels(cfg.INPUT, False) / usual_pixels(cfg.INPUT, True)
    affordable = int(VALIDATION_SHARE * solver.MAX_ITER * solver.IMS_PER_BATCH / cost)
    count = min(max(affordable, LEAST_VALIDATIONS), MOST_VALIDATIONS)
    period = math.ceil(solver.MAX_ITER / (MOST_VALIDATIONS if solver.PATIENCE else count))
    return max(period, min(math.ceil(images / solver.IMS_PER_BATCH), 100))


def describe_schedule(cfg: CfgNode, images: int, processes: int) -> str:
    solver = cfg.SOLVER
    own = solver.IMS_PER_BATCH // processes
    size = pass_size(own, solver.IMS_PER_PASS)
    parts = [f"{processes} processes"] * (processes > 1) + [f"{own // size} passes"] * (size < own)
    split = f" ({' × '.join(parts)} × {size})" if parts else ""
    epochs = solver.MAX_ITER * solver.IMS_PER_BATCH / images

    decay = "falls along a cosine"
    if solver.LR_SCHEDULER_NAME == FLAT_LINEAR:
        decay = f"falls to 0 from step {round(FLAT_SHARE * solver.MAX_ITER)} on"
    elif solver.LR_SCHEDULER_NAME == "WarmupMultiStepLR":
        milestones = " and ".join(map(str, solver.STEPS))
        decay = f"is multiplied by {solver.GAMMA:g} at {milestones}" if milestones else "stays"
    period = cfg.TEST.EVAL_PERIOD
    when = f"every {period} steps" if 0 < period < solver.MAX_ITER else "at the end"
    patience = f", until {solver.PATIENCE} in a row bring no better AP" * bool(solver.PATIENCE)
    return (
        f"Training for {solver.MAX_ITER} steps of {solver.IMS_PER_BATCH} images{split}, "
        f"which is {epochs:.3g} epochs.\n"
        f"The rate rises to {solver.BASE_LR:.3g} in {solver.WARMUP_ITERS} steps, then {decay}."
        + f" Validation comes {when}{patience}."
        * bool(cfg.DATASETS.TEST)
    )
