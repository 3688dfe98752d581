"""The one form in which every reader hands over a dataset."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from json import JSONDecodeError
from pathlib import Path
from typing import Literal, NamedTuple

from defusedxml.ElementTree import ParseError
from msgspec import Struct

SPLITS = ("train", "val", "test")
# What Python raises for a file whose content is not as its format says.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, SyntaxError, ArithmeticError)

Box = tuple[float, float, float, float]  # x0, y0, x1, y1


class Annotation(Struct, frozen=True, gc=False):  # several times quicker to make than a NamedTuple
    label: str
    box: Box
    number: int  # its place in its file, from 1, for messages
    crowd: bool = False
    difficult: bool = False  # trains as any other object, and is a crowd in evaluation
    area: float | None = None  # of the object's mask, by which COCO sorts objects into sizes


@dataclass(slots=True)
class LabelledImage:
    file: str  # as stated, or empty; after pairing, the image's path
    labels_file: str
    width: int = 0  # as stated, or 0; after the checks, the size on which the boxes lie
    height: int = 0
    annotations: list[Annotation] = field(default_factory=list)
    id: int | None = None
    fractional: bool = False  # Its boxes are shares of its width and height, until the checks.
    digest: str = ""  # of the image's file
    fingerprint: bytes = b""  # of how it looks
    hint: str = ""  # another path that it may have, which counts for less than the stated one
    split: str | None = None  # as its labels state it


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
    """Labelled images: those of a split or, from a reader, those of its files."""

    images: list[LabelledImage] = field(default_factory=list)
    category_ids: dict[str, int] = field(default_factory=dict)  # by name, in the classes' order
    problems: list[Problem] = field(default_factory=list)

    @contextmanager
    def reading(self, file: str | Path, place: str = "") -> Iterator[None]:
        """Turn a failure to read `place` in `file` into an error on the list, and carry on."""
        try:
            yield
        except (*MALFORMED, OSError, RecursionError) as error:
            self.cannot_read(file, place, error)

    def cannot_read(self, file: str | Path, place: str, error: Exception) -> None:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        if language := {JSONDecodeError: "JSON", ParseError: "XML"}.get(type(error)):
            cause = f"it is not valid {language}: {cause}"
        detail = f"{place}: {cause}" if place else cause
        self.problems.append(Problem("error", "mend this file", str(file), detail))

    def leave_out_shape(self, file: str | Path, place: str, cause: str = "has no area") -> None:
        self.problems.append(
            Problem("repaired", f"left out a shape that {cause}", str(file), place)
        )
