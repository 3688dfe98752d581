"""The scale at which a model sees an image, and the tiles into which a large one is cut."""

from detectron2.config import CfgNode

WINDOWS_PER_TILE = 2.5  # along a side; about as much as a usual image has
WHOLE_UP_TO = 2  # tiles long. Up to there, tiles would cost more than they save, as they overlap.
PANORAMA = 3  # times longer than the test sizes allow for
MOST_ENLARGEMENT = 4


def tile_side(keys: CfgNode) -> int:
    """In pixels of the resized image, or 0 for a model that takes every image whole."""
    return round(WINDOWS_PER_TILE * keys.WINDOW) if keys.TILE < 0 else keys.TILE


def needs_tiles(keys: CfgNode, height: int, width: int) -> bool:
    """For the size of the resized image."""
    return 0 < WHOLE_UP_TO * tile_side(keys) < max(height, width)


def scale_in_test(keys: CfgNode, height: int, width: int) -> float:
    """By how much an image is resized to predict on it.

    Detectron2's rule would shrink a panorama until its objects vanish. A model that has tiles
    needs no such limit on the length, and fits the shorter side alone.
    """
    scale = _detectron2_scale(keys, height, width)
    by_shorter = keys.MIN_SIZE_TEST / min(height, width)
    if tile_side(keys) and by_shorter > PANORAMA * scale:
        scale = max(scale, min(by_shorter, MOST_ENLARGEMENT))
    return scale if keys.ENLARGE else min(scale, 1)


def correction(keys: CfgNode, height: int, width: int) -> float:
    """What that does to Detectron2's scale, usually 1. Training's sizes follow by as much."""
    return scale_in_test(keys, height, width) / _detectron2_scale(keys, height, width)


def _detectron2_scale(keys: CfgNode, height: int, width: int) -> float:
    if not keys.MIN_SIZE_TEST:
        return 1
    return min(keys.MIN_SIZE_TEST / min(height, width), keys.MAX_SIZE_TEST / max(height, width))
