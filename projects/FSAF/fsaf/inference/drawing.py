"""Draws detections on an image."""

import colorsys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from detectron2.structures import Instances
from PIL import Image, ImageDraw, ImageFont

SMALLEST_SIDE = 640  # A smaller image is enlarged, or its labels would hide it.
LARGEST_SIDE = 1600  # Past this, lines and labels grow no more, or they would hide small objects.


def draw_detections(
    bgr: np.ndarray, detections: Instances, captions: Sequence[str], enlarge: bool = True
) -> np.ndarray:
    image = Image.fromarray(bgr)  # Pillow need not know the order of the colours.
    zoom = max(1, SMALLEST_SIDE // max(image.size)) if enlarge else 1
    image = image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
    canvas = ImageDraw.Draw(image)
    side = min(max(image.size), LARGEST_SIDE)
    font = _font(max(11, side // 64))
    boxes = (detections.pred_boxes.tensor * zoom).tolist()
    found = zip(boxes, captions, detections.pred_classes.tolist(), strict=True)
    for box, text, number in reversed(list(found)):  # the best last, on top
        colour = _colour(number)
        canvas.rectangle(box, outline=colour, width=max(2, side // 400))
        *_, width, height = canvas.textbbox((0, 0), text, font)
        x, y = max(0, min(box[0], image.width - width - 4)), max(0, box[1] - height - 2)
        canvas.rectangle((x, y, x + width + 4, y + height + 2), fill=colour)
        canvas.text((x + 2, y), text, fill="black", font=font)
    return np.asarray(image)


def _colour(number: int) -> tuple[int, ...]:
    """Light colours, whose hues the golden ratio keeps apart. In BGR."""
    rgb = colorsys.hsv_to_rgb(number * 0.618 % 1, 0.6, 1)
    return tuple(round(255 * part) for part in rgb[::-1])


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """Matplotlib's DejaVu has accents, Greek and Cyrillic; OpenCV's and Pillow's own do not."""
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)
