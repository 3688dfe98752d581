"""YOLO text: rows of a class's index and a box or polygon, in shares of the image's size."""

import re
from functools import cache
from pathlib import Path

from ...errors import UserError
from ..folder import Folder, plain, read_text, swap_folder
from ..records import Annotation, LabelledImage, Problem, Split, bounds, number
from .yolo_names import Names, images_by_split, names_classes, names_for

__all__ = ["NAME", "evidence", "names_classes", "read"]

NAME = "YOLO text"
LARGEST_SHARE = 2  # A box may reach outside the image, but a larger number is in pixels.


def evidence(folder: Folder) -> list[Path]:
    """Labels files with rows. A list of classes alone shows nothing: other tools keep one too."""
    folder_of_labels = _labels_folder(folder.root)
    beside = Folder(folder_of_labels).files(".txt") if folder_of_labels != folder.root else []
    return [file for file in (*folder.files(".txt"), *beside) if _has_rows(file)]


def _has_rows(file: Path) -> bool:
    row = r"\s*-?\d[\d.]*([ \t,;]+[-+.\d][-+.,\deE]*){3}"
    return bool(re.match(row, read_text(file, 1024)))


def read(folder: Folder, files: list[Path]) -> dict[str, Split]:
    given = files[0] if names_classes(files[0]) else None
    with_rows = evidence(folder) if given else files
    images = folder.images or Folder(swap_folder(folder.root, "labels", "images")).images
    listing = cache(
        lambda place: {plain(x.name): x for x in place.iterdir()} if place.is_dir() else {}
    )
    names_in = cache(lambda place: names_for(place, folder.root, given))

    def labels_of(image: Path) -> Path | None:
        name = f"{image.stem}.txt"
        for place in (_labels_folder(image.parent), image.parent, image.parent / "labels"):
            if (place / name).is_file():
                return place / name
            if plain(name) in listing(place):
                return listing(place)[plain(name)]
        return None

    labels = {image: labels_of(image) for image in images}
    # An image with no labels is background, unless it lies apart from all labelled ones.
    places = {image.parent for image, file in labels.items() if file}
    places |= {
        x for x in {y.parent for y in images} if folder.split_of(x) or _labels_folder(x) != x
    }
    members = [image for image in images if image.parent in places]
    top = names_in(with_rows[0].parent if with_rows else folder.root)
    splits = {}
    for name, own in images_by_split(folder, members, top).items():
        split = splits[name] = Split()
        for image in own:
            file = labels.get(image) or labels_of(image)
            names = names_in(file.parent) if file else top
            for label in names.classes:
                split.category_ids.setdefault(label, len(split.category_ids))
            split.images.append(LabelledImage(str(image), str(file or image), fractional=True))
            if file:
                with split.reading(file):
                    split.images[-1].annotations = _read_rows(file, names, split)
    first = next(iter(splits.values()), None) or splits.setdefault("train", Split())
    for file in sorted(set(with_rows) - set(labels.values())):
        first.problems.append(Problem("error", "add its image, or remove it", str(file)))
    return splits


def _labels_folder(images_folder: Path) -> Path:
    usual = swap_folder(images_folder, "images", "labels")
    return usual if usual != images_folder else swap_folder(usual, "jpegimages", "labels")


def _read_rows(file: Path, names: Names, split: Split) -> list[Annotation]:
    annotations = []
    for line, row in enumerate(read_text(file).splitlines(), 1):
        if not row.strip():
            continue
        with split.reading(file, f"line {line}"):
            fields = [field.rstrip(",;") for field in row.split()]
            index, *values = map(number, fields if len(fields) > 1 else re.split("[,;]", row))
            if not (index.is_integer() and 0 <= index < len(names.classes)):
                last = len(names.classes) - 1
                raise UserError(f"class {index:g} is not one of the 0 to {last} in {names.file}")
            values = values[:4] if names.has_key_points else values
            if any(LARGEST_SHARE < abs(value) < float("inf") for value in values):
                raise UserError("its numbers look like pixels; divide them by the image's size")
            if len(values) == 4:
                x, y, width, height = values
                box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
            elif len(values) >= 6 and len(values) % 2 == 0:
                box = bounds(values[0::2], values[1::2])
            else:
                raise UserError("a row is a class, then x y width height or a polygon's points")
            annotations.append(Annotation(names.classes[int(index)], box, line))
    return annotations
