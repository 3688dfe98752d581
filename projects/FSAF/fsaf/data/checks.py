"""The checks, which run once on the records of any format. They repair what needs no guess."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from itertools import chain
from operator import attrgetter
from pathlib import Path

from msgspec.structs import replace

from ..errors import some_of
from .records import SPLITS, Annotation, LabelledImage, Problem, Split
from .scan import Facts
from .sizes import settle_sizes

MAX_BOXES_PER_IMAGE = 100_000
ROUNDING = 0.5  # pixels by which a box may cross the edge without a word
LARGEST_SHARE = 1.5  # that a box's far edge has, if it is a share counted from the box's centre
RARE = 10  # A class is rare with fewer boxes than this, if another has this many times more.


def check(splits: dict[str, Split], facts: dict[str, Facts], path: Path) -> None:
    """Settle each image's size, id and boxes, in place, and add to each split's problems."""
    for split in splits.values():
        for place, image in enumerate(split.images, 1):
            image.id = place if image.id is None else image.id
        usable = [x for x in split.images if _is_usable(x, facts[x.file], split.problems)]
        for image in settle_sizes(usable, facts, split.problems):
            _check_boxes(image, split.problems)
        _check_repeats(split)
    _find_shared_images(splits)
    _check_classes(splits, str(path))


def _is_usable(image: LabelledImage, facts: Facts, problems: list[Problem]) -> bool:
    if facts.error:
        listed = f"named in {image.labels_file}" if image.labels_file != image.file else ""
        problems.append(Problem("error", facts.error, image.file, listed))
    elif len(image.annotations) > MAX_BOXES_PER_IMAGE:
        kind = f"has over {MAX_BOXES_PER_IMAGE:,} boxes, the limit. Cut it into tiles"
        problems.append(Problem("error", kind, image.file))
    elif not image.fractional and _are_shares(image.annotations):
        kind = "its boxes look like shares of the image, from 0 to 1. Write them in pixels"
        problems.append(Problem("error", kind, image.labels_file, image.file))
    else:
        image.digest, image.fingerprint = facts.digest, facts.fingerprint
    return bool(image.digest)


def _check_boxes(image: LabelledImage, problems: list[Problem]) -> None:
    annotations = image.annotations
    width, height = float(image.width), float(image.height)  # Like compares quicker with like.
    for annotation in annotations:
        x0, y0, x1, y1 = annotation.box
        if not (0.0 <= x0 < x1 <= width and 0.0 <= y0 < y1 <= height):
            repaired = (_repair(x, image, problems) for x in annotations)
            image.annotations = [x for x in repaired if x]
            return


def _are_shares(annotations: list[Annotation]) -> bool:
    if not annotations or annotations[0].box[2] > LARGEST_SHARE:
        return False
    sides = [(x1 - x0, y1 - y0) for x0, y0, x1, y1 in (a.box for a in annotations)]
    tiny = any(0 < width < 1 and 0 < height < 1 for width, height in sides)
    return tiny and all(max(a.box) <= LARGEST_SHARE for a in annotations)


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


def _check_repeats(split: Split) -> None:
    """One image with two sets of labels has two readings."""
    if len({image.file for image in split.images}) == len(split.images):
        return
    by_image = defaultdict(list)
    for image in split.images:
        by_image[image.file].append(image)
    for file, entries in by_image.items():
        if len({tuple((a.label, a.box) for a in x.annotations) for x in entries}) > 1:
            places = " and ".join(dict.fromkeys(entry.labels_file for entry in entries))
            kind = "is labelled twice, in different ways. Keep one"
            split.problems.append(Problem("error", kind, file, f"in {places}"))


def _find_shared_images(splits: dict[str, Split]) -> None:
    if len(splits) == 1:
        return
    first: dict[str, tuple[str, str]] = {}
    for name in filter(splits.__contains__, SPLITS):
        for image in splits[name].images:
            earlier, file = first.setdefault(image.digest, (name, image.file))
            if image.digest and earlier != name:
                kind = f"is identical to an image of the {earlier} split, which flatters the AP"
                splits[name].problems.append(Problem("note", kind, image.file, file))


def _check_classes(splits: dict[str, Split], path: str) -> None:
    """Whether there is something to learn, and to score, for each class."""
    counts = {}
    for name, split in splits.items():
        annotations = chain.from_iterable(image.annotations for image in split.images)
        counts[name] = Counter(map(attrgetter("label"), annotations))
        if not counts[name] and not any(x.severity == "error" for x in split.problems):
            where = f"its {name} split has" if len(splits) > 1 else "it has"
            lack = "no boxes. Label its images" if split.images else "no images. Add some"
            # A test split often comes without its labels, and training does not need it.
            optional = name == "test" and len(splits) > 1 and bool(split.images)
            kind = f"{where} {lack}, and export it again"
            split.problems.append(Problem("note" if optional else "error", kind, path))
    problems = next(iter(splits.values())).problems
    if "train" not in splits:
        kind = "has no train split, so it serves for evaluation alone"
        problems.append(Problem("note", kind, path))
    if not (trained := counts.get("train")):
        return
    classes = {name: 0 for split in splits.values() for name in split.category_ids}
    scored = [x for x in classes if not trained[x] and any(own[x] for own in counts.values())]
    if scored:
        kind = "has classes that are scored but have no boxes to train on"
        problems.append(Problem("note", kind, path, some_of(scored, 20)))
    limit = min(RARE - 1, max(trained.values()) // RARE)
    if rare := [
        f"{x}: {trained[x]}" for x in classes if x not in scored and max(trained[x], 1) <= limit
    ]:
        kind = "has classes with too few boxes to learn from. Label more, or mend a misspelling"
        problems.append(Problem("note", kind, path, some_of(rare, 20)))
    spellings = defaultdict(list)
    for name in classes:
        spellings[re.sub(r"[\s._-]", "", unicodedata.normalize("NFKC", name).casefold())].append(
            name
        )
    for names in spellings.values():
        if len(names) > 1:
            kind = "has classes that are spelt nearly alike, and are kept apart"
            problems.append(Problem("note", kind, path, " and ".join(names)))
