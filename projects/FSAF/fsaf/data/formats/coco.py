"""COCO JSON, as COCO, Roboflow, CVAT and Label Studio write it."""

import json
from contextlib import suppress
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec.structs import astuple
from pycocotools import mask

from ..folder import Folder
from ..records import MALFORMED, Annotation, Box, LabelledImage, Problem, Split
from ..shapes import bounds, turned
from ..text import class_name, flag, listed_path, number, peek, read_text, side
from .label_studio import is_label_studio
from .labelme import is_labelme

LEAST_SIGNS = 5  # boxes that leave the image, to show that a file's boxes are corners
_NULL = msgspec.Raw(b"null")


class _Entry(msgspec.Struct, gc=False):
    """An annotation. Its values may be of any type, since people write numbers as text."""

    image_id: Any = None
    category_id: Any = None
    bbox: Any = None
    iscrowd: Any = 0
    difficult: Any = 0
    area: Any = None
    attributes: Any = None
    segmentation: msgspec.Raw = _NULL  # most of COCO's bytes, and seldom needed


class _Content(msgspec.Struct):
    images: list[dict[str, Any]]
    categories: list[dict[str, Any]]
    annotations: list[_Entry] = []  # A test split's file may have none.


class _PlainEntry(_Entry, gc=False):
    """An annotation as COCO's own are. A million of them can be taken in whole columns."""

    image_id: int
    category_id: int
    bbox: Box
    iscrowd: Literal[0, 1] = 0
    difficult: Literal[0, 1] = 0
    area: float = 0
    attributes: None = None


class _PlainContent(_Content):
    annotations: list[_PlainEntry] = []  # type: ignore[assignment]


def evidence(folder: Folder) -> list[Path]:
    files = [file for file in folder.files(".json") if not is_labelme(file)]
    files = [file for file in files if _is_coco(file, folder) and not is_label_studio(file)]
    # COCO and CVAT keep captions and key points beside the boxes.
    return [file for file in files if file.name.startswith("instances_")] or files


def _is_coco(file: Path, folder: Folder) -> bool:
    text = peek(file, 2**20)
    if '"annotations"' in text or ('"images"' in text and '"file_name"' in text):
        return True
    # A split's file that is damaged must not pass for one that is absent.
    cut_short = not text.rstrip().endswith(("}", "]"))
    return cut_short and bool(folder.split_of(file)) and not folder.has_image_for(file)


def _parse(file: Path) -> _Content:
    data = file.read_bytes()
    for kind in (_PlainContent, _Content):
        with suppress(msgspec.DecodeError, UnicodeError):
            return msgspec.json.decode(data, type=kind)
    try:  # Python's parser also takes UTF-16, NaN, and file names that are not UTF-8.
        content = json.loads(read_text(file), object_hook=_with_raw_segmentation)
        return msgspec.convert(content, _Content)
    except msgspec.ValidationError as error:
        raise ValueError(f"it is not COCO JSON: {error}") from error


def _with_raw_segmentation(entry: dict[str, Any]) -> dict[str, Any]:
    if "segmentation" in entry:
        entry["segmentation"] = msgspec.Raw(msgspec.json.encode(entry["segmentation"]))
    return entry


def read(file: Path, sheet: Split) -> None:
    content, source = _parse(file), str(file)
    names: dict[int | str, str] = {}
    for place, entry in enumerate(content.categories, 1):
        with sheet.reading(file, f'entry {place} of "categories"'):
            name = class_name(entry["name"])
            if names.setdefault(_id(entry["id"]), name) != name:
                raise ValueError("an earlier one has the same id")
    images: dict[int | str, LabelledImage] = {}
    for place, entry in enumerate(content.images, 1):
        try:  # not sheet.reading, which is too slow for so many entries
            width, height = side(entry.get("width")), side(entry.get("height"))
            image = LabelledImage(listed_path(entry["file_name"]), source, width, height)
            if images.setdefault(_id(entry["id"]), image) is not image:
                raise ValueError("an earlier one has the same id")
        except MALFORMED as error:
            sheet.cannot_read(file, f'entry {place} of "images"', error)
    sheet.images = list(images.values())
    if not sheet.problems:  # or each of them would be reported again for its annotations
        plain = isinstance(content, _PlainContent)
        if not (plain and _add_in_columns(content.annotations, images, names)):
            _add_annotations(content.annotations, images, names, sheet, source)
        _refuse_corners(sheet, source)
    for image, own_id in zip(sheet.images, _numbers(images), strict=True):
        image.id = own_id

    # Roboflow lists the parent of all classes as one more category, with no boxes.
    entries = content.categories
    parents = {
        str(x.get("supercategory")) for x in entries if x.get("supercategory") != x.get("name")
    }
    if parents & set(names.values()):
        parents -= {a.label for image in sheet.images for a in image.annotations}
    numbered = sorted(zip(_numbers(names), names.values(), strict=True))
    sheet.category_ids = {name: own_id for own_id, name in numbered if name not in parents}


def _add_in_columns(
    entries: list[_Entry], images: dict[int | str, LabelledImage], names: dict[int | str, str]
) -> bool:
    """The quick way, which uses up the entries. False if one of them needs a closer look."""

    def column(name: str, kind: type) -> np.ndarray:
        return np.fromiter(map(attrgetter(name), entries), kind, len(entries))

    try:
        image_ids = column("image_id", int)
        labels = np.array([names[entry.category_id] for entry in entries], object)
    except (OverflowError, KeyError):
        return False
    boxes = np.fromiter(chain.from_iterable(map(attrgetter("bbox"), entries)), float).reshape(-1, 4)
    owners, counts = (x.tolist() for x in np.unique(image_ids, return_counts=True))
    if not (images.keys() >= set(owners) and boxes.any(1).all()):
        return False
    boxes[:, 2:] += boxes[:, :2]
    rest = column("iscrowd", bool), column("difficult", bool), column("area", float)
    entries.clear()
    # Made image by image, the annotations lie together in memory, and each later pass is quicker.
    order = np.argsort(image_ids, kind="stable")
    corners = zip(*boxes[order].T.tolist(), strict=True)
    values = (x.tolist() for x in (order + 1, *(part[order] for part in rest)))
    annotations = map(Annotation, labels[order].tolist(), corners, *values)
    for owner, count in zip(owners, counts, strict=True):
        images[owner].annotations = list(islice(annotations, count))
    return True


def _add_annotations(
    entries: list[_Entry],
    images: dict[int | str, LabelledImage],
    names: dict[int | str, str],
    sheet: Split,
    source: str,
) -> None:
    for place, entry in enumerate(entries, 1):
        with sheet.reading(source, f'entry {place} of "annotations"'):
            image, name = images.get(_id(entry.image_id)), names.get(_id(entry.category_id))
            if image is None or name is None:
                key = "category_id" if image else "image_id"
                raise ValueError(f"its {key}, {getattr(entry, key)!r}, is not listed")
            most = 2 * max(image.width, image.height)
            box, crowd = _box(entry, most), flag(entry.iscrowd)
            if isinstance(entry.attributes, dict):  # CVAT's
                box = turned(box, number(entry.attributes.get("rotation") or 0, 360))
                if crowd and "occluded" in entry.attributes:
                    crowd, why = False, "took a mask as one object, though CVAT marks it as a crowd"
                    sheet.problems.append(Problem("repaired", why, source, f"annotation {place}"))
            area = number(entry.area or 0, most * most / 4)
            image.annotations.append(
                Annotation(name, box, place, crowd, flag(entry.difficult), area)
            )


def _refuse_corners(sheet: Split, source: str) -> None:
    """A converter may write x1 and y1 in place of a box's width and height."""
    outside = 0
    for image in sheet.images:
        for x0, y0, x1, y1 in (annotation.box for annotation in image.annotations):
            if not (x0 < x1 - x0 <= image.width + 1 and y0 < y1 - y0 <= image.height + 1):
                return
            outside += x1 > image.width + 1 or y1 > image.height + 1
    if outside >= LEAST_SIGNS:
        kind = "its boxes look like two corners. Write each as [x, y, width, height]"
        sheet.problems.append(Problem("error", kind, source, f"{outside} leave their images"))


def _id(value: Any) -> int | str:
    """7, 7.0 and "7" are one id."""
    if type(value) is int:
        return value
    text = str(value).strip().removesuffix(".0")
    return int(text) if text.removeprefix("-").isdecimal() else text


def _numbers(table: dict[int | str, Any]) -> list[int]:
    """The ids themselves where all are numbers, else 1, 2, 3 and so on."""
    numbers = [key for key in table if isinstance(key, int)]
    return numbers if len(numbers) == len(table) else list(range(1, len(table) + 1))


def _box(entry: _Entry, most: int) -> Box:
    box = entry.bbox
    if not (box and any(box)) and (shape := msgspec.json.decode(entry.segmentation)):
        if isinstance(shape, list):
            polygons = shape if isinstance(shape[0], list) else [shape]
            values = [number(value, most) for polygon in polygons for value in polygon]
            return bounds(zip(values[0::2], values[1::2], strict=True))
        encoded = (
            shape if isinstance(shape["counts"], str) else mask.frPyObjects(shape, *shape["size"])
        )
        box = mask.toBbox(encoded).tolist()
    if not isinstance(box, list | tuple) or len(box) != 4:
        raise ValueError(f"its bbox must be [x, y, width, height], not {box!r}")
    # JavaScript writes NaN as null.
    x, y, width, height = (number("nan" if value is None else value, most) for value in box)
    return x, y, x + width, y + height


def as_coco(images: list[LabelledImage], category_ids: dict[str, int]) -> dict[str, Any]:
    """Checked images as COCO JSON that `read` reads back the same."""
    annotations: list[dict[str, Any]] = []
    for image in images:
        for label, (x0, y0, x1, y1), _, crowd, difficult, area in map(astuple, image.annotations):
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image.id,
                    "category_id": category_ids[label],
                    "bbox": [x0, y0, x1 - x0, y1 - y0],
                    "area": area or (x1 - x0) * (y1 - y0),
                    "iscrowd": int(crowd),
                    "difficult": int(difficult),
                }
            )
    return {
        "info": {},
        "images": [
            {"id": x.id, "file_name": x.file, "width": x.width, "height": x.height} for x in images
        ],
        "annotations": annotations,
        "categories": [{"id": own_id, "name": name} for name, own_id in category_ids.items()],
    }
