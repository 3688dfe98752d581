"""The checks, which run once on the records of any format. They repair what needs no guess."""

import math
from collections import defaultdict

from msgspec.structs import replace

from .records import SPLITS, Annotation, LabelledImage, Problem, Split
from .scan import Facts

MAX_BOXES_PER_IMAGE = 100_000
ROUNDING = 0.5  # pixels by which a box may cross the edge without a word


def check(splits: dict[str, Split], facts: dict[str, Facts]) -> None:
    """Settle each image's size, id and boxes, in place, and add to each split's problems."""
    for split in splits.values():
        for place, image in enumerate(split.images, 1):
            image.id = place if image.id is None else image.id
            _check_image(image, facts[image.file], split.problems)
        _check_pairing(split)
    _find_shared_images(splits)


def _check_image(image: LabelledImage, facts: Facts, problems: list[Problem]) -> None:
    if facts.error:
        listed = f"named in {image.labels_file}" if image.labels_file != image.file else ""
        problems.append(Problem("error", facts.error, image.file, listed))
        return
    if len(image.annotations) > MAX_BOXES_PER_IMAGE:
        kind = f"has over {MAX_BOXES_PER_IMAGE:,} boxes, the limit. Cut it into tiles"
        problems.append(Problem("error", kind, image.file))
        return
    image.digest, image.fingerprint = facts.digest, facts.fingerprint
    _settle_size(image, facts, problems)
    width, height = float(image.width), float(image.height)  # Like compares quicker with like.
    kept = []
    for annotation in image.annotations:
        x0, y0, x1, y1 = annotation.box
        if image.fractional:
            annotation = replace(annotation, box=(x0 * width, y0 * height, x1 * width, y1 * height))
            x0, y0, x1, y1 = annotation.box
        if 0.0 <= x0 < x1 <= width and 0.0 <= y0 < y1 <= height:
            kept.append(annotation)
        elif repaired := _repair(annotation, image, problems):
            kept.append(repaired)
    image.annotations, image.fractional = kept, False


def _settle_size(image: LabelledImage, facts: Facts, problems: list[Problem]) -> None:
    stated, stored = (image.width, image.height), (facts.width, facts.height)
    upright = stored[::-1] if facts.turned else stored
    if stated in (stored, upright):  # The stated size tells on which of the two the boxes lie.
        return
    image.width, image.height = upright
    if min(stated) <= 0:
        return
    sizes = f"{image.file} is {upright[0]}×{upright[1]}, not {stated[0]}×{stated[1]}"

    def fit(size: tuple[int, ...]) -> bool:
        boxes = (annotation.box for annotation in image.annotations)
        return not any(x1 > size[0] + 1 or y1 > size[1] + 1 for _, _, x1, y1 in boxes)

    if fit(stated) and not fit(upright):
        kind = "its boxes were drawn on an image of another size. Use that one, or scale them"
        problems.append(Problem("error", kind, image.labels_file, sizes))
    else:
        kind = "took the image's own size in place of the stated one"
        problems.append(Problem("repaired", kind, image.labels_file, sizes))


def _repair(
    annotation: Annotation, image: LabelledImage, problems: list[Problem]
) -> Annotation | None:
    box, limits = annotation.box, (image.width, image.height) * 2
    x0, y0, x1, y1 = clipped = tuple(
        min(max(x, 0), top) for x, top in zip(box, limits, strict=True)
    )
    usable = all(map(math.isfinite, box)) and x0 < x1 and y0 < y1
    if usable and all(abs(a - b) <= ROUNDING for a, b in zip(box, clipped, strict=True)):
        return replace(annotation, box=(x0, y0, x1, y1))
    kind = "clipped a box to the image" if usable else "dropped a box with no area in the image"
    corners = ", ".join(f"{x:g}" for x in box)
    name = image.file.rpartition("/")[2]
    detail = f"annotation {annotation.number}, {annotation.label} at {corners} in {name}"
    problems.append(Problem("repaired", kind, image.labels_file, detail))
    return replace(annotation, box=(x0, y0, x1, y1), area=None) if usable else None


def _check_pairing(split: Split) -> None:
    """One image with two sets of labels, or the reverse, has two readings."""
    by_image, by_labels = defaultdict(list), defaultdict(list)
    for image in split.images:
        by_image[image.file].append(image)
        if image.labels_file.endswith(".txt"):
            by_labels[image.labels_file].append(image.file)
    for file, entries in by_image.items():
        if (
            len(entries) > 1
            and len({tuple((a.label, a.box) for a in x.annotations) for x in entries}) > 1
        ):
            places = " and ".join(dict.fromkeys(entry.labels_file for entry in entries))
            kind = "is labelled twice, in different ways. Keep one"
            split.problems.append(Problem("error", kind, file, f"in {places}"))
    for file, images in by_labels.items():
        if len(set(images)) > 1:
            kind = "could belong to two images. Rename one"
            split.problems.append(Problem("error", kind, file, " and ".join(images)))


def _find_shared_images(splits: dict[str, Split]) -> None:
    first: dict[str, tuple[str, str]] = {}
    for name in filter(splits.__contains__, SPLITS):
        for image in splits[name].images:
            earlier, file = first.setdefault(image.digest, (name, image.file))
            if image.digest and earlier != name:
                kind = f"is identical to an image of the {earlier} split, which flatters the AP"
                splits[name].problems.append(Problem("note", kind, image.file, file))
