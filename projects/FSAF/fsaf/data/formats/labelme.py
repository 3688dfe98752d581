"""labelme's JSON, one file per image."""

import json
import math
import re
from pathlib import Path
from typing import Any

from ..folder import Folder, read_text
from ..records import Annotation, LabelledImage, Problem, Split, bounds, class_name, number
from .per_image import read_each

NAME = "labelme JSON"
NO_CLASSES = ("__ignore__", "_background_")  # labelme reserves them
LEAST_POINTS = {"rectangle": 2, "mask": 2, "circle": 2, "polygon": 3, "oriented_rectangle": 4}


def is_labelme(file: Path) -> bool:
    return bool(re.search(r'"(shapes|imagePath|imageData)"\s*:', read_text(file, 4096)))


def evidence(folder: Folder) -> list[Path]:
    files = folder.files(".json")
    if not any(map(is_labelme, files)):
        return []
    # A damaged file is known by its image.
    return [file for file in files if folder.has_image_for(file) or is_labelme(file)]


def read(folder: Folder, files: list[Path]) -> dict[str, Split]:
    return read_each(folder, folder.by_split(files), _read_image)


def _read_image(folder: Folder, file: Path, split: Split) -> LabelledImage:
    content = json.loads(read_text(file))
    width, height = (int(number(content.get(x) or 0)) for x in ("imageWidth", "imageHeight"))
    image = LabelledImage(
        str(folder.image_for(file, content.get("imagePath"))), str(file), width, height
    )
    objects: dict[Any, tuple[str, int, list[float], list[float]]] = {}
    for place, shape in enumerate(content["shapes"], 1):
        with split.reading(file, f"shape {place}"):
            kind, label = shape.get("shape_type") or "polygon", class_name(shape["label"])
            if kind not in LEAST_POINTS or label in NO_CLASSES:
                cause = f"is {label}" if label in NO_CLASSES else "has no area"
                why = f"left out a shape that {cause}"
                split.problems.append(
                    Problem("repaired", why, str(file), f"shape {place}, a {kind}")
                )
                continue
            points = [(number(x), number(y)) for x, y in shape["points"]]
            if len(points) < LEAST_POINTS[kind]:
                raise ValueError(f"a {kind} needs {LEAST_POINTS[kind]} points")
            if kind == "circle":
                (x, y), radius = points[0], math.dist(*points)
                points = [(x - radius, y - radius), (x + radius, y + radius)]
            # Polygons with one label and group are the parts of one object, as of one half hidden.
            grouped = kind == "polygon" and shape.get("group_id") is not None
            key = (label, shape["group_id"]) if grouped else place
            _, _, xs, ys = objects.setdefault(key, (label, place, [], []))
            xs += [x for x, _ in points]
            ys += [y for _, y in points]
    image.annotations = [
        Annotation(name, bounds(xs, ys), n) for name, n, xs, ys in objects.values()
    ]
    return image
