"""labelme's JSON, one file per image, as X-AnyLabeling also writes it."""

import json
import math
import re
from pathlib import Path

from ..folder import Folder
from ..records import Annotation, LabelledImage, Split
from ..shapes import bounds, ellipse, join_parts
from ..text import class_name, flag, listed_path, number, peek, read_text, side

NO_CLASSES = ("__ignore__", "_background_")  # labelme reserves them
NO_AREA = ("point", "points", "line", "linestrip")
LEAST_POINTS = {"rectangle": 2, "mask": 2, "circle": 2, "polygon": 3} | dict.fromkeys(
    ["oriented_rectangle", "rotation", "quadrilateral", "cuboid"], 4
)


def is_labelme(file: Path) -> bool:
    return bool(re.search(r'"(shapes|imagePath|imageData)"\s*:', peek(file)))


def evidence(folder: Folder) -> list[Path]:
    files = folder.files(".json")
    if not any(map(is_labelme, files)):
        return []
    # A damaged file is known by its image.
    return [file for file in files if folder.has_image_for(file) or is_labelme(file)]


def read(file: Path, image: LabelledImage, sheet: Split) -> None:
    content = json.loads(read_text(file))
    image.width, image.height = side(content.get("imageWidth")), side(content.get("imageHeight"))
    image.file = listed_path(content.get("imagePath") or "")
    most, parts = 2 * max(image.width, image.height), []
    for place, shape in enumerate(content["shapes"], 1):
        with sheet.reading(file, f"shape {place}"):
            kind = (shape.get("shape_type") or "polygon").strip().lower()
            label = class_name(shape["label"])
            if kind in NO_AREA or label in NO_CLASSES:
                cause = f"is {label}" if label in NO_CLASSES else "has no area"
                sheet.leave_out_shape(file, f"shape {place}, a {kind}", cause)
                continue
            if kind not in LEAST_POINTS:
                raise ValueError(f"its type is {kind!r}; draw a rectangle, polygon or circle")
            points = [(number(x, most), number(y, most)) for x, y in shape["points"]]
            if len(points) < LEAST_POINTS[kind]:
                raise ValueError(f"a {kind} needs {LEAST_POINTS[kind]} points")
            radius = math.dist(*points[:2])
            box = ellipse(*points[0], radius, radius) if kind == "circle" else bounds(points)
            part = Annotation(label, box, place, difficult=flag(shape.get("difficult")))
            parts.append((part, shape.get("group_id") if kind == "polygon" else None))
    image.annotations = join_parts(parts)
