"""COCO JSON, as COCO, Roboflow, CVAT and Label Studio write it."""

import json
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import astuple
from pycocotools import mask

from ...errors import UserError
from ..folder import Folder, listed_path, plain, read_text
from ..records import (
    Annotation,
    LabelledImage,
    Problem,
    Split,
    bounds,
    class_name,
    flag,
    number,
    turned,
)
from .labelme import is_labelme

NAME = "COCO JSON"


class _Entry(msgspec.Struct, gc=False):
    """An annotation. Its values may be of any type, since people write numbers as text."""

    image_id: Any = None
    category_id: Any = None
    bbox: Any = None
    iscrowd: Any = 0
    difficult: Any = 0
    area: Any = None
    attributes: Any = None
    segmentation: msgspec.Raw = msgspec.Raw(b"null")  # most of COCO's bytes, and seldom needed


class _Content(msgspec.Struct):
    images: list[dict[str, Any]]
    annotations: list[_Entry]
    categories: list[dict[str, Any]]


def evidence(folder: Folder) -> list[Path]:
    files = [file for file in folder.files(".json") if not is_labelme(file)]
    files = [file for file in files if _is_coco(file, folder)]
    # COCO and CVAT keep captions and key points beside the boxes.
    return [file for file in files if file.name.startswith("instances_")] or files


def _is_coco(file: Path, folder: Folder) -> bool:
    text = read_text(file, 2**20)
    if '"images"' in text or '"annotations"' in text:
        return True
    # A split's file that is damaged must not pass for one that is absent.
    cut_short = not text.rstrip().endswith(("}", "]"))
    return cut_short and bool(folder.split_of(file)) and not folder.has_image_for(file)


def read(folder: Folder, files: list[Path]) -> dict[str, Split]:
    named = {file: folder.split_of(file) for file in files}
    chosen: dict[str, Path] = {}
    for file, split in named.items():
        if (first := chosen.setdefault(split or "train", file)) != file:
            raise UserError(
                f"{first} and {file} could both be the {split or 'train'} split. Move one away, "
                "or give one file instead of the folder."
            )
    return {split: read_file(file) for split, file in chosen.items()}


def _parse(file: Path) -> _Content:
    text = read_text(file)
    try:
        try:
            return msgspec.json.decode(text, type=_Content)
        except msgspec.DecodeError:  # Python writes NaN, which is not JSON. It becomes null.
            return msgspec.json.decode(msgspec.json.encode(json.loads(text)), type=_Content)
    except msgspec.ValidationError as error:
        raise UserError(f"{file} is not COCO JSON ({error}). Export it again.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON ({error}). Export it again.") from error


def read_file(file: Path) -> Split:
    content = _parse(file)
    split, source = Split(), str(file)

    def each(section: str, take: Callable[[Any, int], None]) -> None:
        for place, entry in enumerate(getattr(content, section), 1):
            try:  # not split.reading, which is too slow for a million entries
                take(entry, place)
            except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
                split.cannot_read(file, f'entry {place} of "{section}"', error)

    names: dict[int | str, str] = {}
    images: dict[int | str, LabelledImage] = {}

    def add_category(entry: dict[str, Any], place: int) -> None:
        name = class_name(entry["name"])
        if names.setdefault(_id(entry["id"]), name) != name:
            raise ValueError("an earlier one has the same id")

    def add_image(entry: dict[str, Any], place: int) -> None:
        width, height = int(number(entry.get("width") or 0)), int(number(entry.get("height") or 0))
        image = LabelledImage(entry["file_name"].strip().replace("\\", "/"), source, width, height)
        if images.setdefault(_id(entry["id"]), image) is not image:
            raise ValueError("an earlier one has the same id")

    def add_annotation(entry: _Entry, place: int) -> None:
        image = images.get(entry.image_id) or images.get(_id(entry.image_id))
        label = names.get(entry.category_id) or names.get(_id(entry.category_id))
        if image is None or label is None:
            key = "category_id" if image else "image_id"
            raise ValueError(f"its {key}, {getattr(entry, key)!r}, is not listed")
        crowd = flag(entry.iscrowd) if entry.iscrowd else False
        difficult = flag(entry.difficult) if entry.difficult else False
        area = entry.area if type(entry.area) is float else number(entry.area or 0)
        box = _box(entry)
        if isinstance(entry.attributes, dict) and "occluded" in entry.attributes:  # CVAT's
            box = turned(box, number(entry.attributes.get("rotation") or 0))
            if crowd:
                crowd, why = False, "took a mask as one object, though CVAT marks each as a crowd"
                split.problems.append(Problem("repaired", why, source, f"annotation {place}"))
        image.annotations.append(Annotation(label, box, place, crowd, difficult, area))

    each("categories", add_category)
    each("images", add_image)
    if not split.problems:  # or each of them would be reported again for its annotations
        each("annotations", add_annotation)
    split.images = list(images.values())
    _locate(file, split.images)
    for image, own_id in zip(split.images, _numbers(images), strict=True):
        image.id = own_id

    # Roboflow lists the parent of all classes as one more category, with no boxes.
    entries = content.categories
    parents = {
        str(x.get("supercategory")) for x in entries if x.get("supercategory") != x.get("name")
    }
    if parents & set(names.values()):
        parents -= {a.label for image in split.images for a in image.annotations}
    numbered = sorted(zip(_numbers(names), names.values(), strict=True))
    split.category_ids = {name: own_id for own_id, name in numbered if name not in parents}
    return split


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


def _box(entry: _Entry) -> tuple[float, float, float, float]:
    box = entry.bbox
    if not (box and any(box)) and (shape := msgspec.json.decode(entry.segmentation)):
        if isinstance(shape, list):
            polygons = shape if isinstance(shape[0], list) else [shape]
            xs, ys = ([number(x) for p in polygons for x in p[axis::2]] for axis in (0, 1))
            return bounds(xs, ys)
        encoded = (
            shape if isinstance(shape["counts"], str) else mask.frPyObjects(shape, *shape["size"])
        )
        box = mask.toBbox(encoded).tolist()
    if not isinstance(box, list) or len(box) != 4:
        raise ValueError(f"its bbox must be [x, y, width, height], not {box!r}")
    try:
        x, y, width, height = box
        return x + 0.0, y + 0.0, x + width, y + height
    except TypeError:  # text; or null, as which NaN is written
        x, y, width, height = (number("nan" if value is None else value) for value in box)
        return x, y, x + width, y + height


def _locate(file: Path, images: list[LabelledImage]) -> None:
    """Turn listed names into paths, in the usual place that holds most of a sample of them."""
    split = file.stem.removeprefix("instances_")
    places = (split, f"images/{split}", f"{split}/images", ".", "images", "data", "JPEGImages")
    folders = [base / place for base in (file.parent, file.parent.parent) for place in places]
    sample = images[:: len(images) // 100 + 1]
    # Leading parts of a listed path may be those of another computer.
    depth = max((image.file.count("/") for image in sample), default=0)
    ways = [(str(x), skipped) for skipped in range(depth + 1) for x in folders if x.is_dir()]

    @cache
    def listing(folder: str) -> tuple[set[str], dict[str, str]]:
        names = os.listdir(folder) if Path(folder).is_dir() else []  # noqa: PTH208
        return set(names), {plain(name): name for name in names}

    def find(listed: str, folder: str, skipped: int) -> str | None:
        below, slash, name = listed.split("/", skipped)[-1].rpartition("/")
        folder = os.path.join(folder, below or slash) if slash else folder  # noqa: PTH118
        exact, alike = listing(folder)
        found = name if name in exact else alike.get(plain(name))
        return found and f"{folder}/{found}"

    ways.sort(key=lambda way: -sum(bool(find(image.file, *way)) for image in sample))
    home, fewest_skipped = ways[0]
    for image in images:
        # Some paths may be staler than others, but all lead to one folder.
        for skipped in range(fewest_skipped, fewest_skipped + image.file.count("/") + 1):
            if found := find(image.file, home, skipped):
                break
        image.file = os.path.normpath(found or Path(home, listed_path(image.file)))


def as_coco(images: list[LabelledImage], category_ids: dict[str, int]) -> dict[str, Any]:
    """Checked images as COCO JSON that `read_file` reads back the same."""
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
