"""The form in which a reader hands over annotations, and the checks on that form."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..console import logger
from ..errors import UserError, some_of


@dataclass(frozen=True, slots=True)
class Annotation:
    label: str
    box: tuple[float, float, float, float]  # x0, y0, x1, y1
    crowd: bool = False
    area: float | None = None  # of the object's mask, by which COCO sorts objects into sizes


@dataclass(slots=True)
class Picture:
    id: int
    file: Path
    width: int
    height: int
    annotations: list[Annotation] = field(default_factory=list)


@dataclass
class Split:
    source: Path
    category_ids: dict[str, int]  # by class name, in the order of the classes
    pictures: list[Picture]


def check(split: Split) -> None:
    """Repair, in place, what needs no guess, and say so. Stop at the rest."""
    if not split.pictures:
        raise UserError(f"{split.source} lists no pictures.")
    missing = [picture.file for picture in split.pictures if not picture.file.is_file()]
    if missing:
        raise UserError(
            f"{split.source} lists {len(missing)} pictures that are not there: {some_of(missing)}. "
            "Put them beside the file or in images/ next to it."
        )
    dropped, clipped = [], []
    for picture in split.pictures:
        kept = []
        for annotation in picture.annotations:
            limits = (picture.width, picture.height) * 2
            pairs = list(zip(annotation.box, limits, strict=True))
            x0, y0, x1, y1 = (min(max(value, 0), limit) for value, limit in pairs)
            if not (all(map(math.isfinite, annotation.box)) and x0 < x1 and y0 < y1):
                dropped.append(picture.file.name)
            elif any(not -0.5 <= value <= limit + 0.5 for value, limit in pairs):
                clipped.append(picture.file.name)
                kept.append(replace(annotation, box=(x0, y0, x1, y1), area=None))
            else:
                kept.append(annotation)
        picture.annotations = kept
    for files, repair in ((dropped, "dropped, with no area in"), (clipped, "clipped to")):
        if files:
            where = some_of(dict.fromkeys(files))
            logger.warning(f"{split.source}: {len(files)} boxes {repair} the picture ({where}).")
