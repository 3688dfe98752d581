"""Draws detections on an image."""

import colorsys
from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np
from detectron2.structures import Instances

from ..console import logger
from .fonts import is_legible, rendered

SMALLEST_SIDE = 640  # A smaller image is enlarged, or its labels would hide it.
LARGEST_SIDE = 1600  # Past this, lines and labels grow no more, or they would hide small objects.


def draw_detections(
    bgr: np.ndarray,
    detections: Instances,
    names: Sequence[str],
    levels: bool = False,
    enlarge: bool = False,
) -> np.ndarray:
    """Returns the drawing. It may be `bgr` itself, since a copy of a large image is costly.

    Args:
        levels: add the level and the branch that produced each detection to its label.
    """
    zoom = max(1, SMALLEST_SIDE // max(bgr.shape)) if enlarge else 1
    if zoom > 1:
        bgr = cv2.resize(bgr, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_NEAREST)
    side = min(max(bgr.shape), LARGEST_SIDE)
    line, font_size = max(2, side // 400), max(11, side // 64)
    boxes = (detections.pred_boxes.tensor * zoom).round().clamp(min=0).int().tolist()
    captions = _captions(detections, names, levels)
    found = zip(boxes, captions, detections.pred_classes.tolist(), strict=True)
    for (x0, y0, x1, y1), caption, number in reversed(list(found)):  # the best last, on top
        colour, box = _colour(number), bgr[y0 : max(y1, y0 + 1), x0 : max(x1, x0 + 1)]
        box[:line] = box[-line:] = box[:, :line] = box[:, -line:] = colour
        text = rendered(caption, font_size)[: bgr.shape[0], : bgr.shape[1]]
        height, width = text.shape
        x, y = min(x0, bgr.shape[1] - width), max(0, min(y0, bgr.shape[0]) - height)
        bgr[y : y + height, x : x + width] = text[..., None] * colour // 255
    return bgr


def _captions(detections: Instances, names: Sequence[str], levels: bool) -> list[str]:
    labels = [names[number] for number in detections.pred_classes.tolist()]
    if not all(map(is_legible, set(labels))):
        _ask_for_a_font()
    scores = detections.scores.tolist()
    captions = [f"{label} {score:.2f}" for label, score in zip(labels, scores, strict=True)]
    if not levels:
        return captions
    origins = detections.pred_levels.tolist(), detections.pred_anchor_free.tolist()
    return [
        f"{caption} P{level} {'AF' if free else 'AB'}"
        for caption, level, free in zip(captions, *origins, strict=True)
    ]


@cache  # once is enough
def _ask_for_a_font() -> None:
    logger.warning(
        "This system has no font for some characters of the class names, so they are drawn as "
        "boxes. Install one, such as Noto (on Debian: apt install fonts-noto-cjk fonts-noto-core)."
    )


def _colour(number: int) -> np.ndarray:
    """Light colours, whose hues the golden ratio keeps apart. In BGR."""
    rgb = colorsys.hsv_to_rgb(number * 0.618 % 1, 0.6, 1)
    return np.array([round(255 * part) for part in rgb[::-1]])
