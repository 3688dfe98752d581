"""The checks, which run once on the records of any format. They repair what needs no guess."""

import math
from collections import defaultdict

from msgspec.structs import replace

from .records import SPLITS, Annotation, Picture, Problem, Split
from .scan import Facts

MAX_BOXES_PER_PICTURE = 100_000
ROUNDING = 0.5  # pixels by which a box may cross the edge without a word


def check(splits: dict[str, Split], facts: dict[str, Facts]) -> None:
    """Settle each picture's size, id and boxes, in place, and add to each split's problems."""
    for split in splits.values():
        for place, picture in enumerate(split.pictures, 1):
            picture.id = place if picture.id is None else picture.id
            _check_picture(picture, facts[picture.file], split.problems)
        _check_pairing(split)
    _find_shared_pictures(splits)


def _check_picture(picture: Picture, facts: Facts, problems: list[Problem]) -> None:
    if facts.error:
        listed = f"named in {picture.labels_file}" if picture.labels_file != picture.file else ""
        problems.append(Problem("error", facts.error, picture.file, listed))
        return
    if len(picture.annotations) > MAX_BOXES_PER_PICTURE:
        kind = f"has over {MAX_BOXES_PER_PICTURE:,} boxes, the limit. Cut it into tiles"
        problems.append(Problem("error", kind, picture.file))
        return
    picture.digest = facts.digest
    _settle_size(picture, facts, problems)
    width, height = float(picture.width), float(picture.height)  # Like compares quicker with like.
    kept = []
    for annotation in picture.annotations:
        x0, y0, x1, y1 = annotation.box
        if picture.fractional:
            annotation = replace(annotation, box=(x0 * width, y0 * height, x1 * width, y1 * height))
            x0, y0, x1, y1 = annotation.box
        if 0.0 <= x0 < x1 <= width and 0.0 <= y0 < y1 <= height:
            kept.append(annotation)
        elif repaired := _repair(annotation, picture, problems):
            kept.append(repaired)
    picture.annotations, picture.fractional = kept, False


def _settle_size(picture: Picture, facts: Facts, problems: list[Problem]) -> None:
    stated, stored = (picture.width, picture.height), (facts.width, facts.height)
    upright = stored[::-1] if facts.turned else stored
    if stated in (stored, upright):  # The stated size tells on which of the two the boxes lie.
        return
    picture.width, picture.height = upright
    if min(stated) <= 0:
        return
    sizes = f"{picture.file} is {upright[0]}×{upright[1]}, not {stated[0]}×{stated[1]}"

    def fit(size: tuple[int, ...]) -> bool:
        boxes = (annotation.box for annotation in picture.annotations)
        return not any(x1 > size[0] + 1 or y1 > size[1] + 1 for _, _, x1, y1 in boxes)

    if fit(stated) and not fit(upright):
        kind = "its boxes were drawn on a picture of another size. Use that one, or scale them"
        problems.append(Problem("error", kind, picture.labels_file, sizes))
    else:
        kind = "took the picture's own size in place of the stated one"
        problems.append(Problem("repaired", kind, picture.labels_file, sizes))


def _repair(annotation: Annotation, picture: Picture, problems: list[Problem]) -> Annotation | None:
    box, limits = annotation.box, (picture.width, picture.height) * 2
    x0, y0, x1, y1 = clipped = tuple(
        min(max(x, 0), top) for x, top in zip(box, limits, strict=True)
    )
    usable = all(map(math.isfinite, box)) and x0 < x1 and y0 < y1
    if usable and all(abs(a - b) <= ROUNDING for a, b in zip(box, clipped, strict=True)):
        return replace(annotation, box=(x0, y0, x1, y1))
    kind = "clipped a box to the picture" if usable else "dropped a box with no area in the picture"
    corners = ", ".join(f"{x:g}" for x in box)
    name = picture.file.rpartition("/")[2]
    detail = f"annotation {annotation.number}, {annotation.label} at {corners} in {name}"
    problems.append(Problem("repaired", kind, picture.labels_file, detail))
    return replace(annotation, box=(x0, y0, x1, y1), area=None) if usable else None


def _check_pairing(split: Split) -> None:
    """One picture with two sets of labels, or the reverse, has two readings."""
    by_picture, by_labels = defaultdict(list), defaultdict(list)
    for picture in split.pictures:
        by_picture[picture.file].append(picture)
        if picture.labels_file.endswith(".txt"):
            by_labels[picture.labels_file].append(picture.file)
    for file, entries in by_picture.items():
        if (
            len(entries) > 1
            and len({tuple((a.label, a.box) for a in x.annotations) for x in entries}) > 1
        ):
            places = " and ".join(dict.fromkeys(entry.labels_file for entry in entries))
            kind = "is labelled twice, in different ways. Keep one"
            split.problems.append(Problem("error", kind, file, f"in {places}"))
    for file, pictures in by_labels.items():
        if len(set(pictures)) > 1:
            kind = "could belong to two pictures. Rename one"
            split.problems.append(Problem("error", kind, file, " and ".join(pictures)))


def _find_shared_pictures(splits: dict[str, Split]) -> None:
    first: dict[str, tuple[str, str]] = {}
    for name in filter(splits.__contains__, SPLITS):
        for picture in splits[name].pictures:
            earlier, file = first.setdefault(picture.digest, (name, picture.file))
            if picture.digest and earlier != name:
                kind = f"is identical to a picture of the {earlier} split, which flatters the AP"
                splits[name].problems.append(Problem("note", kind, picture.file, file))
