"""Where the input size comes from: --image-size, else the user's keys, else the objects' sizes.

A key on the command line outranks even the option. These sizes say how an image is resized. With
INPUT.WINDOW, the network then trains on a random crop of that side, whatever the image size.
"""

from typing import NamedTuple

import numpy as np

from ..data.scale import WHOLE_UP_TO, needs_tiles, scale_in_test, tile_side
from ..errors import UserError
from .draft import Draft, Request
from .summary import Summary

LEAST_SCALE, MOST_SCALE = 0.625, 4
VANISHING = 0.5  # of the size that small objects should have
MOST_WINDOW_GROWTH = 1.5  # where the input is very large
USUAL_SHAPE = 3 / 4  # the shorter side over the longer
SIZE_KEYS = [f"INPUT.{end}_SIZE_{part}" for part in ("TEST", "TRAIN") for end in ("MIN", "MAX")]
_FOLLOWERS = [*SIZE_KEYS, "TEST.AUG.MIN_SIZES", "TEST.AUG.MAX_SIZE"]


def fit_input_size(draft: Draft, request: Request, data: Summary, follow_objects: bool) -> None:
    wanted = draft["INPUT.SMALL_OBJECT_SIZE"] if follow_objects else 0
    draft.settle("INPUT.SMALL_OBJECT_SIZE", 0)  # It has had its effect.
    for_tiny_objects = False
    if request.image_size:
        if wanted and "INPUT.SMALL_OBJECT_SIZE" in draft.own:
            raise UserError(
                "An image size and INPUT.SMALL_OBJECT_SIZE both set the scale. Give one."
            )
        _scale_to_longer_side(draft, request, data)
        _make_room_for_shorter_side(draft)
    elif (
        wanted and "INPUT.SMALL_OBJECT_SIZE" in draft.own and (sizes := _object_sizes(draft, data))
    ):
        draft.own -= {*_FOLLOWERS}  # The user asks for their sizes to be scaled, as a recipe does.
        for_tiny_objects = _scale_to_objects(draft, sizes, wanted)
    elif draft.own.intersection(SIZE_KEYS):
        _make_room_for_shorter_side(draft)
        return
    elif wanted and (sizes := _object_sizes(draft, data)):
        for_tiny_objects = _scale_to_objects(draft, sizes, wanted)
    if wanted and (sizes := _object_sizes(draft, data)):
        _make_room_for_large_objects(draft, sizes, for_tiny_objects)


def fit_mosaics(draft: Draft, data: Summary) -> None:
    """Once the input size is settled, turn them off where they would harm or only cost time."""
    keys, sizes = draft["INPUT"], _object_sizes(draft, data)
    if not keys.WINDOW:
        draft.choose("INPUT.MOSAIC", 0.0, "Since a mosaic is made of random crops")
        if keys.MOSAIC:
            raise UserError("INPUT.MOSAIC needs a random crop. Set INPUT.WINDOW too, or neither.")
    elif sizes and sizes.usual > keys.WINDOW / 2:
        draft.choose("INPUT.MOSAIC", 0.0, "Since a part of a mosaic would cut the usual object")
    elif sizes and needs_tiles(keys, 0, round(sizes.longer_side)):
        draft.choose("INPUT.MOSAIC", 0.0, "Since a mosaic of such large images loads slowly")


def _scale_to_objects(draft: Draft, sizes: "_Sizes", wanted: int) -> bool:
    """Returns whether tiny objects called for more than the usual limits allow."""
    window, with_detail = draft["INPUT.WINDOW"], max(1, 1 / sizes.scale)
    # Growing must add detail, and should not make a step or a prediction much dearer.
    affordable = max(1, min(MOST_SCALE, with_detail, window / sizes.large))
    factor = min(max(wanted / sizes.small, LEAST_SCALE), affordable)
    measured = f"small objects measure {sizes.small:.0f}"
    vanishing = window > 0 and factor < with_detail and sizes.tiny * factor < VANISHING * wanted
    if vanishing:  # No saving is worth a class that cannot be seen.
        factor = min(wanted / sizes.tiny, with_detail)
        measured = f"smallest objects measure {sizes.tiny:.1f}"
    factor = round(8 * factor) / 8  # in eighths, so that a few more boxes seldom change it
    reason = (
        f"The {measured} pixels at the recipe's input size, and should measure {wanted}, so it "
        f"is scaled to {factor:.0%}" + ", the least allowed" * (factor == LEAST_SCALE)
    )
    for key in _FOLLOWERS:
        draft.choose(key, _scaled(draft[key], factor), reason)
    if needs_tiles(draft["INPUT"], 0, round(factor * sizes.longer_side)) and factor > 1:
        reason = f"At that scale, images are predicted in tiles of {tile_side(draft['INPUT'])}"
        draft.choose("INPUT.ENLARGE", False, reason)  # A smaller image is a part of such a one.
    return vanishing


def _make_room_for_large_objects(draft: Draft, sizes: "_Sizes", for_tiny_objects: bool) -> None:
    """A model places boxes badly that are much larger than any that it has seen whole.

    The random crop grows to hold them, unless it would have to grow with a very large input.
    Then they train at the scale of the shrunk view that prediction has beside its tiles.
    """
    keys, needed = draft["INPUT"], 32 * round(sizes.large / 32)
    if not 0 < keys.WINDOW < needed:
        return
    tiled = needs_tiles(keys, 0, round(sizes.longer_side))
    can_have_view = tile_side(keys) > 0 and keys.MIN_SIZE_TRAIN_SAMPLING == "choice"
    too_dear = (tiled or for_tiny_objects) and needed > MOST_WINDOW_GROWTH * keys.WINDOW
    if not (too_dear and can_have_view):
        draft.choose("INPUT.WINDOW", needed, "For the random crop to hold the large objects")
        return
    reason = "To find the large objects in a view of the whole image, and the rest in tiles"
    if not tiled:
        draft.choose("INPUT.TILE", round(0.9 * sizes.longer_side / WHOLE_UP_TO), reason)
    shrunk = keys.MIN_SIZE_TEST * tile_side(keys) / sizes.longer_side
    whole_views = (max(1, round(0.8 * shrunk)), max(1, round(1.1 * shrunk)))
    draft.choose("INPUT.MIN_SIZE_TRAIN", (*whole_views, *keys.MIN_SIZE_TRAIN), reason)


def _scale_to_longer_side(draft: Draft, request: Request, data: Summary) -> None:
    side, sides = request.image_size or 0, data.image_sides
    if side == draft.given.get("image size"):
        return  # A resumed run is given the same option again.
    draft.given["image size"], reason = side, f"For an image size of {side}"
    shape = float(np.median(sides[:, 0] / sides[:, 1])) if len(sides) else USUAL_SHAPE
    longest = draft["INPUT.MAX_SIZE_TEST"]
    shorter = min(draft["INPUT.MIN_SIZE_TEST"] or longest, longest * shape)
    sizes = {key: _scaled(draft[key], side * shape / shorter) for key in _FOLLOWERS}
    sizes |= {"INPUT.MIN_SIZE_TEST": side, "INPUT.MAX_SIZE_TEST": side}
    draft.own -= sizes.keys() - request.settings.keys()  # The option outranks a config file.
    for key, size in sizes.items():
        draft.choose(key, size, reason)
    draft.choose("INPUT.ENLARGE", True, reason)


def _make_room_for_shorter_side(draft: Draft) -> None:
    """A limit on the longer side, which the user did not set, must not undo the size they did."""
    if "INPUT.MIN_SIZE_TEST" in draft.own:
        draft.choose("INPUT.ENLARGE", True, "For small images to take INPUT.MIN_SIZE_TEST too")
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
    tiny: float  # that of the usual object of the smallest class, or of the smallest quarter
    usual: float  # the longer side of the median object
    large: float  # the longer side that nine tenths of each class stay under
    scale: float  # by which the usual image is resized
    longer_side: float  # of the usual image


def _object_sizes(draft: Draft, data: Summary) -> _Sizes | None:
    if not len(data.boxes) or not draft["INPUT.MIN_SIZE_TEST"]:
        return None
    scales = np.array([scale_in_test(draft["INPUT"], *sides) for sides in data.image_sides])
    images, classes = data.boxes[:, :2].astype(int).T
    sides = data.boxes[:, 2:] * scales[images, None]
    by_class = [sides[classes == k] for k in np.unique(classes)]
    roots = [np.sqrt(own.prod(1)) for own in by_class]
    small = min(np.percentile(own, 10) for own in roots)
    # A stray label or two must not put a whole dataset in tiles.
    medians = [np.median(own) for own in roots if len(own) >= min(5, 0.1 * len(sides))]
    tiny = min([*medians, np.percentile(np.concatenate(roots), 25)])
    usual = np.median(sides.max(1))
    large = max(np.percentile(own.max(1), 90) for own in by_class)
    longer_side = np.median(scales * data.image_sides[:, 1])
    return _Sizes(*map(float, (small, tiny, usual, large, np.median(scales), longer_side)))
