"""Where the rules start from: the user's values, over a checkpoint's, over a recipe's."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

from ..checkpoint import Checkpoint, conventions_of
from ..config import OF_ONE_RUN, default_config, flatten, load_config, plain
from .draft import Draft, Request

DEFAULT_EPOCHS = 24  # in place of the 1x schedule, which only COCO is large enough for
# What a checkpoint decides when it is evaluated under some recipe, and what it leaves to that.
_OF_THE_MODEL = ("MODEL.", "INPUT.", "TEST.")
_OF_THE_JOB = ("MODEL.DEVICE", "MODEL.WEIGHTS", "TEST.AUG.ENABLED", "TEST.EXPECTED_RESULTS")
# These ask for a change, which a resumed run has had.
_APPLIED_ONCE = ("INPUT.SMALL_OBJECT_SIZE", "SOLVER.REFERENCE_WORLD_SIZE")


class Purpose(Enum):
    TRAIN = "train"
    RESUME = "resume"
    USE = "evaluate or predict"


def starting_point(request: Request, checkpoint: Checkpoint | None, purpose: Purpose) -> Draft:
    if purpose is Purpose.RESUME:
        assert checkpoint
        return _resumed(request, checkpoint)
    if request.config is not None:
        draft = Draft(request.config)
    else:
        assert checkpoint
        draft = Draft(checkpoint.config)
        if purpose is Purpose.TRAIN:
            _forget_the_data(draft, checkpoint)
    for layer in (request.in_config(), request.settings):
        _take(draft, layer)
    if checkpoint and purpose is Purpose.USE and checkpoint.is_ours:
        _as_trained(draft, checkpoint)
    elif checkpoint:
        cure = " (if it was trained with others, set them)" * bool(checkpoint.guessed)
        for key, value in conventions_of(checkpoint, draft.cfg).items():
            draft.inherit(key, value, f"The conventions of {checkpoint.source}{cure}")
    return draft


def _take(draft: Draft, settings: Mapping[str, Any]) -> None:
    """A run ends at the earlier of its two lengths, so whichever is asked for lifts the other."""
    draft.take(settings)
    lengths = {"SOLVER.MAX_ITER", "SOLVER.EPOCHS"}
    if len(lifted := lengths - settings.keys()) == 1 and draft[(lengths - lifted).pop()]:
        draft.own -= lifted
        draft.settle(lifted.pop(), 0)


def _resumed(request: Request, checkpoint: Checkpoint) -> Draft:
    draft = Draft(checkpoint.config)
    draft.asked |= checkpoint.asked
    for key, value in request.in_config().items():
        if key not in dict(flatten(draft.cfg)):
            draft.inherit(key, value)
    draft.given |= checkpoint.given
    # The same command may be given again. What it asked for then has had its effect.
    wanted = {**request.in_config(), **request.settings}
    new = {
        key
        for key, value in wanted.items()
        if key not in _APPLIED_ONCE
        and (key not in checkpoint.given or checkpoint.given[key] != plain(draft.typed(key, value)))
    }
    _take(draft, {key: wanted[key] for key in wanted if key in new or key.startswith(OF_ONE_RUN)})
    draft.own |= {*checkpoint.config.EXPLICIT_KEYS}
    return draft


def _as_trained(draft: Draft, checkpoint: Checkpoint) -> None:
    stock = dict(flatten(default_config()))
    for key, value in flatten(checkpoint.config):
        if (key.startswith(_OF_THE_MODEL) or key not in stock) and key not in _OF_THE_JOB:
            quiet = key.startswith(("MODEL.FSAF.CLASS_NAMES", "TEST.EVAL_PERIOD"))
            draft.inherit(key, value, "" if quiet else f"As {checkpoint.source} was trained")
    if checkpoint.config.TEST.AUG.ENABLED:
        draft.inherit("TEST.AUG.ENABLED", True, f"As {checkpoint.source} was trained")
    if checkpoint.config.MODEL.FSAF.COMPILE == "always":  # Few predictions repay those minutes.
        draft.inherit("MODEL.FSAF.COMPILE", "auto")
    draft.own |= {"TEST.DETECTIONS_PER_IMAGE"} & {*checkpoint.config.EXPLICIT_KEYS}


def _forget_the_data(draft: Draft, checkpoint: Checkpoint) -> None:
    """To fine-tune: the checkpoint's network and recipe, as they were before they met its data."""
    asked = dict(checkpoint.asked)
    if checkpoint.content["format_version"] == 1 and draft["INPUT.WINDOW"]:
        # Format 1 did not keep them, and knew two recipes that fit their sizes to the data.
        small = draft["MODEL.RESNETS.DEPTH"] == 18
        recipe = load_config("fsaf_plus_R_18_small" if small else "fsaf_plus_R_50_FPN_1x")
        sizes = ("INPUT.M", "INPUT.WINDOW", "INPUT.SMALL", "TEST.AUG.M", "TEST.DETECTIONS")
        asked = {key: value for key, value in flatten(recipe) if key.startswith(sizes)}
    # The length starts afresh, so the milestones and the warm-up must be those that follow it.
    for key in ("STEPS", "WARMUP_ITERS"):
        asked.pop(f"SOLVER.{key}", None)
        if tuned := asked.get(f"SOLVER.REFERENCE.{key}"):
            asked[f"SOLVER.{key}"] = tuned
    if not asked.get("SOLVER.REFERENCE.STEPS", True):  # Its recipe had none: its own run's serve.
        asked = {key: x for key, x in asked.items() if not key.endswith(("STEPS", "MAX_ITER"))}
    follows_the_data = bool(draft["INPUT.WINDOW"])
    asked |= {
        "SOLVER.EPOCHS": -1 if follows_the_data else DEFAULT_EPOCHS,
        "SOLVER.MAX_ITER": 90_000 if follows_the_data else 0,
        "SOLVER.REFERENCE_WORLD_SIZE": 0,
        "TEST.EVAL_PERIOD": -1,
        "SEED": -1,
    }
    for key, value in asked.items():
        draft.inherit(key, value)
