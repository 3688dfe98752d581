"""Fits the learning rate, the length and the validations to the batch and the data."""

import math

from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer

from ..config import SCHEDULE_KEYS, differences, setting
from ..data.augmentation import usual_pixels
from ..data.scale import WHOLE_UP_TO, tile_side
from ..errors import UserError, counted
from .draft import Draft
from .summary import Summary

FLAT_LINEAR, FLAT_SHARE = "WarmupFlatLinearLR", 0.6
VALIDATION_SHARE = 0.03  # of the run's time
LEAST_VALIDATIONS, MOST_VALIDATIONS = 2, 20
# For SOLVER.EPOCHS -1. A new head needs a number of steps, however few the images.
ENOUGH_STEPS, LEAST_EPOCHS, MOST_EPOCHS = 2000, 20, 100


def scale_to_processes(draft: Draft, processes: int) -> None:
    """Detectron2's own rule, for those who ask for it with SOLVER.REFERENCE_WORLD_SIZE."""
    scaled = DefaultTrainer.auto_scale_workers(draft.cfg, processes)
    for key in differences(draft.cfg, scaled):
        if key != "TEST.EVAL_PERIOD" or draft[key] > 0:  # -1 is no number to scale.
            draft.settle(key, setting(scaled, key), "By SOLVER.REFERENCE_WORLD_SIZE")


def fit_schedule(draft: Draft, data: Summary, processes: int, fine_tuning: bool = False) -> None:
    solver, reference = draft["SOLVER"], draft["SOLVER.REFERENCE"]
    tuned = {key for key in SCHEDULE_KEYS if reference[key] and solver[key] == reference[key]}

    if "IMS_PER_BATCH" in tuned:
        batch = solver.IMS_PER_BATCH + -solver.IMS_PER_BATCH % processes
        draft.choose("SOLVER.IMS_PER_BATCH", batch, f"To share among {processes} processes")
    if (batch := solver.IMS_PER_BATCH) % processes:
        raise UserError(
            f"SOLVER.IMS_PER_BATCH must be a multiple of the number of GPUs ({processes}), "
            f"not {batch}."
        )
    growth = batch / (reference.IMS_PER_BATCH or batch)
    reason = f"For a batch of {batch} in place of {reference.IMS_PER_BATCH}"
    if "BASE_LR" in tuned:  # Goyal et al., 2017, for SGD; Malladi et al., 2022, for the others
        factor = growth if solver.OPTIMIZER == "sgd" else math.sqrt(growth)
        draft.choose("SOLVER.BASE_LR", solver.BASE_LR * factor, reason)
    for key in sorted(tuned & {"MAX_ITER", "WARMUP_ITERS"}):
        draft.choose(f"SOLVER.{key}", math.ceil(solver[key] / growth), reason)
    if fine_tuning:
        gentle = solver.BASE_LR * solver.FINE_TUNING_LR_FACTOR
        draft.choose("SOLVER.BASE_LR", gentle, "To fine-tune a model that knows these classes")
        draft.settle("SOLVER.FINE_TUNING_LR_FACTOR", 1.0)  # It has had its effect.

    steps = _fit_length(draft, data.train_images, growth)
    reason, stretch = f"To fit a run of {counted(steps, 'step')}", 1.0
    if "STEPS" in tuned and reference.MAX_ITER:
        stretch = steps / reference.MAX_ITER
    elif max(solver.STEPS, default=0) >= steps:  # The last goes where the paper has it.
        stretch = steps * 8 / 9 / max(solver.STEPS)
    milestones = tuple(sorted({round(step * stretch) for step in solver.STEPS} - {0, steps}))
    uses_them = solver.LR_SCHEDULER_NAME == "WarmupMultiStepLR"
    draft.choose("SOLVER.STEPS", milestones, reason * uses_them)
    if steps / 2 < solver.WARMUP_ITERS:
        draft.choose("SOLVER.WARMUP_ITERS", steps // 5, reason)
    if solver.PATIENCE and "TEST.EVAL_PERIOD" in draft.own and not draft["TEST.EVAL_PERIOD"]:
        raise UserError("SOLVER.PATIENCE needs validations on the way, but TEST.EVAL_PERIOD is 0.")
    if draft["TEST.EVAL_PERIOD"] < 0 or (solver.PATIENCE and not draft["TEST.EVAL_PERIOD"]):
        draft.settle("TEST.EVAL_PERIOD", _validation_period(draft.cfg, data), reason)

    # The schedule is now its own reference, and stays as it is on any number of devices.
    for key in SCHEDULE_KEYS:
        draft.settle(f"SOLVER.REFERENCE.{key}", solver[key])
    draft.settle("SOLVER.REFERENCE_WORLD_SIZE", 0)


def _fit_length(draft: Draft, images: int, growth: float) -> int:
    solver = draft["SOLVER"]
    shown = solver.EPOCHS * images
    reason = f"For {counted(solver.EPOCHS, 'epoch')} of {counted(images, 'image')}"
    if solver.EPOCHS < 0:
        enough = ENOUGH_STEPS * solver.IMS_PER_BATCH / growth
        most = MOST_EPOCHS * images * _worth_of_an_image(draft["INPUT"])
        shown = min(max(enough, LEAST_EPOCHS * images), most)
        reason = f"To suit {counted(images, 'image')}"
    lengths = [solver.MAX_ITER, math.ceil(shown / solver.IMS_PER_BATCH)]
    draft.settle("SOLVER.MAX_ITER", min(length for length in lengths if length), reason)
    draft.settle("SOLVER.EPOCHS", 0)
    return solver.MAX_ITER


def _worth_of_an_image(keys: CfgNode) -> float:
    """A random crop shows little of an image that needs tiles, so that one counts as several."""
    longest_whole = WHOLE_UP_TO * tile_side(keys)
    return max(1, usual_pixels(keys, False) / longest_whole**2) if longest_whole else 1


def validation_in_steps(cfg: CfgNode, data: Summary) -> float:
    """About how many training steps cost as much as one validation."""
    # Predicting takes a third of the arithmetic of training, and the validation loss adds a little.
    cost = 0.4 * data.test_images * usual_pixels(cfg.INPUT, False) / usual_pixels(cfg.INPUT, True)
    return cost / cfg.SOLVER.IMS_PER_BATCH


def _validation_period(cfg: CfgNode, data: Summary) -> int:
    solver, images = cfg.SOLVER, data.train_images
    if not data.test_images:
        return 0
    affordable = int(VALIDATION_SHARE * solver.MAX_ITER / validation_in_steps(cfg, data))
    count = min(max(affordable, LEAST_VALIDATIONS), MOST_VALIDATIONS)
    period = math.ceil(solver.MAX_ITER / (MOST_VALIDATIONS if solver.PATIENCE else count))
    return max(period, min(math.ceil(images / solver.IMS_PER_BATCH), 100))


def micro_batch(images: int, limit: int) -> int:
    """The most images, up to `limit` if there is one, that divide the batch evenly."""
    return max(size for size in range(1, (limit or images) + 1) if images % size == 0)


def describe_schedule(cfg: CfgNode, images: int, processes: int) -> str:
    solver = cfg.SOLVER
    own = solver.IMS_PER_BATCH // processes
    size = micro_batch(own, solver.IMS_PER_PASS)
    parts = [f"{processes} processes"] * (processes > 1) + [f"{own // size} micro-batches"] * (
        size < own
    )
    split = f" ({' × '.join(parts)} × {size})" if parts else ""
    epochs = f"{solver.MAX_ITER * solver.IMS_PER_BATCH / images:.3g}"

    decay = "falls along a cosine"
    if solver.LR_SCHEDULER_NAME == FLAT_LINEAR:
        decay = f"falls to 0 from step {round(FLAT_SHARE * solver.MAX_ITER)} on"
    elif solver.LR_SCHEDULER_NAME == "WarmupMultiStepLR":
        milestones = " and ".join(str(step) for step in solver.STEPS if step < solver.MAX_ITER)
        decay = f"is multiplied by {solver.GAMMA:g} at {milestones}" if milestones else "stays"
    warm_up, period = counted(solver.WARMUP_ITERS, "step"), cfg.TEST.EVAL_PERIOD
    when = f"every {counted(period, 'step')}" if 0 < period < solver.MAX_ITER else "at the end"
    patience = f", until {solver.PATIENCE} in a row bring no better AP" * bool(solver.PATIENCE)
    return (
        f"Training for {counted(solver.MAX_ITER, 'step')} of "
        f"{counted(solver.IMS_PER_BATCH, 'image')}{split}, which is {counted(epochs, 'epoch')}.\n"
        f"The learning rate rises to {solver.BASE_LR:.3g} in {warm_up}, "
        f"then {decay}." + f" Validation comes {when}{patience}." * bool(cfg.DATASETS.TEST)
    )
