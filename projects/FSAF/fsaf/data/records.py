"""The one form in which every reader hands over a dataset."""

import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

SPLITS = ("train", "val", "test")


class Annotation(Struct, frozen=True, gc=False):  # several times quicker to make than a NamedTuple
    label: str
    box: tuple[float, float, float, float]  # x0, y0, x1, y1
    number: int  # its place in its file, from 1, for messages
    crowd: bool = False
    difficult: bool = False  # trains as any other object, and is a crowd in evaluation
    area: float | None = None  # of the object's mask, by which COCO sorts objects into sizes


@dataclass(slots=True)
class LabelledImage:
    file: str
    labels_file: str
    width: int = 0  # as stated, or 0; after the checks, the size on which the boxes lie
    height: int = 0
    annotations: list[Annotation] = field(default_factory=list)
    id: int | None = None
    fractional: bool = False  # Its boxes are shares of its width and height, until the checks.
    digest: str = ""  # of the image's file
    fingerprint: bytes = b""  # of how it looks


class Problem(NamedTuple):
    """An "error" stops a run. What is "repaired" needed no guess. A "note" changes nothing."""

    severity: Literal["error", "repaired", "note"]
    kind: str  # alike for all problems that are counted together
    file: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.file}: {self.kind}" + (f" ({self.detail})" if self.detail else "")


@dataclass
class Split:
    images: list[LabelledImage] = field(default_factory=list)
    category_ids: dict[str, int] = field(default_factory=dict)  # by name, in the classes' order
    problems: list[Problem] = field(default_factory=list)

    @contextmanager
    def reading(self, file: str | Path, place: str = "") -> Iterator[None]:
        """Turn a failure to read `place` in `file` into an error on the list, and carry on."""
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, SyntaxError, OSError) as error:
            self.cannot_read(file, place, error)

    def cannot_read(self, file: str | Path, place: str, error: Exception) -> None:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        detail = f"{place}: {cause}" if place else cause
        self.problems.append(Problem("error", "mend this file", str(file), detail))


def class_name(value: object) -> str:
    """A class name is always text, and the same however its accents were composed."""
    text = unicodedata.normalize("NFC", "" if value is None else str(value))
    name = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()  # nothing that drives a terminal
    if not name:
        raise ValueError("a class name is empty")
    return name


def number(value: object) -> float:
    """From a number, or from text with a decimal point or a decimal comma."""
    if isinstance(value, str) and not re.fullmatch(r"\s*-?[1-9]\d{0,2},\d{3}\s*", value):
        return float(value.replace(",", "."))  # 1,234 has two readings, and stays an error.
    return float(value)  # type: ignore[arg-type]


def flag(value: object) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "true", "yes")


def bounds(xs: list[float], ys: list[float]) -> tuple[float, float, float, float]:
    if any(map(math.isnan, xs + ys)):  # min and max would pass over it
        return (math.nan,) * 4
    return min(xs), min(ys), max(xs), max(ys)


def turned(
    box: tuple[float, float, float, float], degrees: float
) -> tuple[float, float, float, float]:
    """The bounds of a box that is rotated about its centre, as CVAT stores one."""
    if not degrees:
        return box
    x0, y0, x1, y1 = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    dx, dy = (cos * (x1 - x0) + sin * (y1 - y0)) / 2, (sin * (x1 - x0) + cos * (y1 - y0)) / 2
    x, y = (x0 + x1) / 2, (y0 + y1) / 2
    return x - dx, y - dy, x + dx, y + dy


def name_classes(splits: dict[str, Split]) -> dict[str, Split]:
    """For a format that lists no classes: those that occur, in alphabetical order."""
    images = (image for split in splits.values() for image in split.images)
    labels = sorted({a.label for image in images for a in image.annotations})
    for split in splits.values():
        split.category_ids = {label: index for index, label in enumerate(labels, 1)}
    return splits
