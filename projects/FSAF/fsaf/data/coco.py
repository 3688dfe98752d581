"""Reads COCO JSON."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import UserError
from .records import Annotation, Picture, Split


def read_coco(file: Path) -> Split:
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON ({error}). Export it again.") from error
    if not isinstance(content, dict) or not {"images", "annotations", "categories"} <= set(content):
        raise UserError(f'{file} is not COCO JSON, with "images", "annotations" and "categories".')

    def each(section: str, read: Callable[[Any], Any]) -> list[Any]:
        found = []
        for number, entry in enumerate(content[section] or [], 1):
            try:
                found.append(read(entry))
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                cause = f"it has no {error}" if isinstance(error, KeyError) else error
                raise UserError(f'{file}: mend entry {number} of "{section}": {cause}.') from error
        return found

    def by_id(section: str, values: list[Any]) -> dict[int | str, Any]:
        table = dict(zip(each(section, lambda entry: _id(entry["id"])), values, strict=True))
        if len(table) < len(values):
            raise UserError(f'{file}: two of its "{section}" have the same id. Give each its own.')
        return table

    names = by_id("categories", each("categories", lambda entry: str(entry["name"])))
    locate = _locator(file, each("images", _listed_path)[:100])
    pictures = by_id("images", each("images", lambda entry: _picture(entry, locate)))

    def attach(entry: dict[str, Any]) -> None:
        for key, table in (("image_id", pictures), ("category_id", names)):
            if _id(entry[key]) not in table:
                raise ValueError(f"its {key}, {entry[key]!r}, is not listed")
        annotation = _annotation(entry, names[_id(entry["category_id"])])
        pictures[_id(entry["image_id"])].annotations.append(annotation)

    each("annotations", attach)
    for picture, number in zip(pictures.values(), _numbers(pictures), strict=True):
        picture.id = number

    # Roboflow lists the parent of all classes as one more category, with no boxes.
    parents = {
        str(c.get("supercategory"))
        for c in content["categories"]
        if c.get("supercategory") != c["name"]
    }
    used = {a.label for picture in pictures.values() for a in picture.annotations}
    numbered = sorted(zip(_numbers(names), names.values(), strict=True))
    category_ids = {
        name: number for number, name in numbered if name in used or name not in parents
    }
    return Split(file, category_ids, list(pictures.values()))


def _id(value: Any) -> int | str:
    """7, 7.0 and "7" are one id."""
    text = str(value).removesuffix(".0")
    return int(text) if text.removeprefix("-").isdecimal() else text


def _numbers(table: dict[int | str, Any]) -> list[int]:
    """The ids themselves where all are numbers, else 1, 2, 3 and so on."""
    numbers = [key for key in table if isinstance(key, int)]
    return numbers if len(numbers) == len(table) else list(range(1, len(table) + 1))


def _listed_path(entry: dict[str, Any]) -> PurePosixPath:
    return PurePosixPath(entry["file_name"].replace("\\", "/"))


def _picture(entry: dict[str, Any], locate: Callable[[PurePosixPath], Path]) -> Picture:
    width, height = int(float(entry["width"])), int(float(entry["height"]))
    if width <= 0 or height <= 0:
        raise ValueError(f"its size is {width}×{height}")
    return Picture(0, locate(_listed_path(entry)), width, height)


def _annotation(entry: dict[str, Any], label: str) -> Annotation:
    box = entry["bbox"]
    if not isinstance(box, list) or len(box) != 4:
        raise ValueError(f"its bbox must be [x, y, width, height], not {box!r}")
    x, y, width, height = map(float, box)
    crowd = bool(float(entry.get("iscrowd") or 0))
    return Annotation(
        label, (x, y, x + width, y + height), crowd, float(entry.get("area") or 0) or None
    )


def _locator(file: Path, sample: list[PurePosixPath]) -> Callable[[PurePosixPath], Path]:
    """Where the pictures are: the usual place that holds most of a sample, the nearest on a tie."""
    split = file.stem.removeprefix("instances_")
    folders = [
        base / below
        for base in (file.parent, file.parent.parent)
        for below in (split, f"images/{split}", f"{split}/images", ".", "images")
    ]

    def place(folder: Path, skipped: int, path: PurePosixPath) -> Path:
        # Leading parts of a listed path may be those of another computer.
        return folder.joinpath(*path.parts[min(skipped, len(path.parts) - 1) :])

    depth = max((len(path.parts) for path in sample), default=1)
    ways = [(folder, skipped) for skipped in range(depth) for folder in folders if folder.is_dir()]
    locators = [partial(place, *way) for way in ways]
    return max(locators, key=lambda locate: sum(locate(path).is_file() for path in sample))
