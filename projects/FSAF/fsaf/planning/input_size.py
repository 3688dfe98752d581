"""Where the input size comes from: the user's keys, else --image-size, else the objects' sizes."""

from typing import NamedTuple

import numpy as np

from .draft import Draft, Request
from .summary import Summary

LEAST_SCALE, MOST_SCALE = 0.625, 4
USUAL_SHAPE = 3 / 4  # the shorter side over the longer
SIZE_KEYS = [f"INPUT.{end}_SIZE_{part}" for part in ("TEST", "TRAIN") for end in ("MIN", "MAX")]
_FOLLOWERS = [*SIZE_KEYS, "TEST.AUG.MIN_SIZES", "TEST.AUG.MAX_SIZE"]


def fit_input_size(draft: Draft, request: Request, data: Summary, follow_objects: bool) -> None:
    wanted = draft["INPUT.SMALL_OBJECT_SIZE"] if follow_objects else 0
    draft.settle("INPUT.SMALL_OBJECT_SIZE", 0)  # It has had its effect.
    if request.image_size:
        _scale_to_longer_side(draft, request, data)
    elif draft.own.intersection(SIZE_KEYS):
        _make_room_for_shorter_side(draft)
        return
    elif wanted and (sizes := _object_sizes(draft, data)):
        # Growing must add detail, and must not make a step dearer.
        most = max(1, min(MOST_SCALE, 1 / sizes.scale, draft["INPUT.WINDOW"] / sizes.large))
        # In eighths, so that a few more boxes seldom change it.
        factor = round(8 * min(max(wanted / sizes.small, LEAST_SCALE), most)) / 8
        reason = (
            f"The small objects measure {sizes.small:.0f} pixels at the recipe's input size, and "
            f"should measure {wanted}, so it is scaled to {factor:.0%}"
        )
        for key in _FOLLOWERS:
            draft.choose(key, _scaled(draft[key], factor), reason)
    # A model places boxes badly that are much larger than any that it has seen whole.
    if wanted and (sizes := _object_sizes(draft, data)):
        needed = 32 * round(sizes.large / 32)
        if 0 < draft["INPUT.WINDOW"] < needed:
            draft.choose("INPUT.WINDOW", needed, "For the random crop to hold the large objects")


def _scale_to_longer_side(draft: Draft, request: Request, data: Summary) -> None:
    side, sides = request.image_size or 0, data.image_sides
    if side == draft["INPUT.MIN_SIZE_TEST"] == draft["INPUT.MAX_SIZE_TEST"]:
        return  # as when a resumed run is given the same option
    shape = float(np.median(sides[:, 0] / sides[:, 1])) if len(sides) else USUAL_SHAPE
    longest = draft["INPUT.MAX_SIZE_TEST"]
    shorter = min(draft["INPUT.MIN_SIZE_TEST"] or longest, longest * shape)
    sizes = {key: _scaled(draft[key], side * shape / shorter) for key in _FOLLOWERS}
    sizes |= {"INPUT.MIN_SIZE_TEST": side, "INPUT.MAX_SIZE_TEST": side}
    for key, size in sizes.items():
        if key not in request.settings:  # An option outranks a config file, but not a setting.
            draft.settle(key, size, f"For an image size of {side}")
    draft.asked.update({key: sizes[key] for key in draft.asked.keys() & sizes.keys()})


def _make_room_for_shorter_side(draft: Draft) -> None:
    """A limit on the longer side, which the user did not set, must not undo the size they did."""
    for part in ("TEST", "TRAIN"):
        shorter, limit = f"INPUT.MIN_SIZE_{part}", f"INPUT.MAX_SIZE_{part}"
        largest = int(np.max(draft[shorter], initial=0))
        if shorter in draft.own and largest > USUAL_SHAPE * (draft[limit] + 1):
            draft.choose(limit, round(largest * 1333 / 800), f"To leave room for {shorter}")


def _scaled(size: int | tuple[int, ...], factor: float) -> int | tuple[int, ...]:
    return round(size * factor) if isinstance(size, int) else tuple(round(x * factor) for x in size)


class _Sizes(NamedTuple):
    """In pixels of the test input. They go by class, as AP counts a rare one like a common one."""

    small: float  # the root of the area that nine tenths of each class exceed
    large: float  # the longer side that nine tenths of each class stay under
    scale: float  # by which the usual image is resized


def _object_sizes(draft: Draft, data: Summary) -> _Sizes | None:
    if not len(data.boxes) or not draft["INPUT.MIN_SIZE_TEST"]:
        return None
    limits = [draft["INPUT.MIN_SIZE_TEST"], draft["INPUT.MAX_SIZE_TEST"]]
    scales = (limits / data.image_sides).min(1)
    images, classes = data.boxes[:, :2].astype(int).T
    sides = data.boxes[:, 2:] * scales[images, None]
    by_class = [sides[classes == k] for k in np.unique(classes)]
    small = min(np.percentile(np.sqrt(own.prod(1)), 10) for own in by_class)
    large = max(np.percentile(own.max(1), 90) for own in by_class)
    return _Sizes(float(small), float(large), float(np.median(scales)))
