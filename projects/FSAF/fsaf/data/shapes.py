"""The boxes of the shapes that people draw."""

import math
from collections.abc import Hashable, Iterable

from .records import Annotation, Box

Point = tuple[float, float]


def bounds(points: Iterable[Point]) -> Box:
    xs, ys = zip(*points, strict=True)
    if any(map(math.isnan, xs + ys)):  # min and max would pass over it
        return (math.nan,) * 4
    return min(xs), min(ys), max(xs), max(ys)


def turned(box: Box, degrees: float, about: Point | None = None) -> Box:
    """The bounds of a box that is rotated clockwise about a point, or else about its centre."""
    if not degrees:
        return box
    x0, y0, x1, y1 = box
    x, y = about or ((x0 + x1) / 2, (y0 + y1) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(a - x, b - y) for a in (x0, x1) for b in (y0, y1)]
    return bounds((x + cos * dx - sin * dy, y + sin * dx + cos * dy) for dx, dy in offsets)


def centred(x: float, y: float, width: float, height: float) -> Box:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Box:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    width, height = (
        math.hypot(radius_x * cos, radius_y * sin),
        math.hypot(radius_x * sin, radius_y * cos),
    )
    return centred(x, y, 2 * width, 2 * height)


def join_parts(parts: Iterable[tuple[Annotation, Hashable]]) -> list[Annotation]:
    """Shapes of one label and one group, not None, are the parts of one half-hidden object."""
    objects: dict[Hashable, Annotation] = {}
    for index, (part, group) in enumerate(parts):
        key = index if group is None else (part.label, group)
        if first := objects.get(key):
            corners = [corner for box in (first.box, part.box) for corner in (box[:2], box[2:])]
            part = Annotation(first.label, bounds(corners), first.number)
        objects[key] = part
    return list(objects.values())
