"""Label Studio's own JSON and JSON-MIN: a list of tasks, with shapes in percent of the image."""

import json
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ..folder import Folder
from ..images import IMAGE_SUFFIXES
from ..records import Annotation, Box, LabelledImage, Problem, Split
from ..shapes import bounds, ellipse, turned
from ..text import class_name, flag, listed_path, number, peek, read_text, side
from .sheets import with_stumps

_SIGNS = re.compile(r'"(rectanglelabels|polygonlabels|original_width|was_cancelled)"\s*:')
_TASKS = re.compile(r'(?s)\s*\[(?=.*"data"\s*:\s*\{)(?=.*"(annotations|predictions)"\s*:)')
_NO_AREA = ("keypointlabels", "vectorlabels")


def is_label_studio(file: Path) -> bool:
    text = peek(file, 2**16)
    is_list_or_task = text.lstrip().startswith("[") or '"result"' in text
    return bool(is_list_or_task and _SIGNS.search(text)) or bool(_TASKS.match(text))


def evidence(folder: Folder) -> list[Path]:
    files = folder.files(".json")
    return with_stumps(list(filter(is_label_studio, files)), files, folder)


def read(file: Path, sheet: Split) -> None:
    content, predicted = json.loads(read_text(file)), 0
    for place, task in enumerate(content if isinstance(content, list) else [content], 1):
        with sheet.reading(file, f"task {place}"):
            path = _path(task.get("data", task))
            versions, by_model = _versions(task)
            predicted += by_model
            if not versions:
                kind = "left out a task that was skipped or is not labelled yet"
                sheet.problems.append(Problem("note", kind, str(file), path))
            # The checks refuse an image that is labelled twice in different ways.
            images = [_image(file, path, results, sheet) for results in versions]
            sheet.images += {tuple(image.annotations): image for image in images}.values()
    if predicted:
        kind = "took a model's predictions as the labels of tasks that have no annotations"
        sheet.problems.append(Problem("note", kind, str(file), f"{predicted} in all"))


def _path(data: dict[str, Any]) -> str:
    """From /data/upload/1/x.jpg, /data/local-files/?d=x.jpg, a bucket's address or a path."""
    for text in (data.get("image"), *data.values()):
        if isinstance(text, str):
            if re.match(r"/data/(upload|local-files)|\w\w+://", text):
                address = text.rpartition("?d=")[2].partition("?")[0].removeprefix("file://")
                text = unquote(address, errors="surrogateescape")
            if listed_path(text).lower().endswith(IMAGE_SUFFIXES):
                return listed_path(text)
    raise ValueError("its data names no image file")


def _versions(task: dict[str, Any]) -> tuple[list[list[dict[str, Any]]], bool]:
    """Each list of results that counts, and whether a model made it."""
    if "data" not in task:  # JSON-MIN keeps only the values.
        lists = (value for value in task.values() if isinstance(value, list))
        shapes = [x for values in lists for x in values if isinstance(x, dict)]
        return [[shape | {"value": shape} for shape in shapes]], False
    if drawn := task.get("annotations") or task.get("completions"):
        kept = [x for x in drawn if not flag(x.get("was_cancelled"))]
        return [
            x["result"] for x in [x for x in kept if flag(x.get("ground_truth"))] or kept
        ], False
    latest = [x["result"] for x in task.get("predictions") or [] if isinstance(x, dict)][-1:]
    return latest, bool(latest)


def _image(file: Path, path: str, results: list[dict[str, Any]], sheet: Split) -> LabelledImage:
    # An upload's name gains a prefix, which the user's own copy lacks.
    hint = re.sub(r"^[0-9a-f]{8}-", "", path.rpartition("/")[2])
    image = LabelledImage(path, str(file), fractional=True, hint=hint)
    regions: dict[Any, dict[str, Any]] = {}  # A shape and its label may be two results of one id.
    for place, result in enumerate(results):
        value, key = result.get("value") or {}, result.get("id") or place
        if key in regions and any(x.endswith("labels") and x in regions[key] for x in value):
            key = place
        regions.setdefault(key, {}).update(value | {"type": result.get("type")})
        image.width = side(result.get("original_width")) or image.width
        image.height = side(result.get("original_height")) or image.height
    for place, region in enumerate(regions.values(), 1):
        where = f"shape {place} of {path}"
        if "rle" in region:
            raise ValueError("it has a brush's mask; export the project as COCO")
        if not region.keys() & {"x", "points", "vertices"}:  # a choice or a text on the whole image
            continue
        if region.keys() & _NO_AREA or not region.keys() & {"height", "points", "radiusX"}:
            sheet.leave_out_shape(file, where)
            continue
        with sheet.reading(file, where):
            lists = [v for k, v in region.items() if k.endswith("labels")] or [
                region.get("choices")
            ]
            box = _box(region, image.width, image.height)
            if not lists[0]:
                raise ValueError("it has no label")
            labels = [lists[0]] if isinstance(lists[0], str) else lists[0]
            image.annotations += [Annotation(class_name(label), box, place) for label in labels]
    return image


def _box(region: dict[str, Any], width: int, height: int) -> Box:
    """In shares of the image. A rotation is about the point x, y, and in pixels."""
    degrees = number(region.get("rotation") or 0, 360)
    if degrees and not (width and height):
        raise KeyError("original_width")
    width, height = (width, height) if degrees else (1, 1)

    def point(x: Any, y: Any) -> tuple[float, float]:
        return number(x, 200) * width / 100, number(y, 200) * height / 100

    if "points" in region:
        box = bounds(point(x, y) for x, y in region["points"])
    elif "radiusX" in region:
        radii = point(region["radiusX"], region["radiusY"])
        box = ellipse(*point(region["x"], region["y"]), *radii, degrees)
    else:
        (x, y), sides = point(region["x"], region["y"]), point(region["width"], region["height"])
        box = turned((x, y, x + sides[0], y + sides[1]), degrees, about=(x, y))
    return box[0] / width, box[1] / height, box[2] / width, box[3] / height
