"""What readers share: going through the files, and naming the classes that occur."""

from collections.abc import Callable
from pathlib import Path

from ..folder import Folder
from ..records import LabelledImage, Problem, Split
from ..text import peek

STUMP = 20  # characters, too few to tell a format by
Read = Callable[[list[Path], Folder, Path | None], list[Split]]


def for_each_image(read: Callable[[Path, LabelledImage, Split], None]) -> Read:
    """`read` fills in the image of one file. That of a damaged file still finds its split."""

    def read_all(files: list[Path], *_: object) -> list[Split]:
        sheet = Split([LabelledImage("", str(file)) for file in files])
        for file, image in zip(files, sheet.images, strict=True):
            with sheet.reading(file):
                read(file, image, sheet)
        return _with_classes([sheet])

    return read_all


def for_each_list(read: Callable[[Path, Split], None], numbered: bool = False) -> Read:
    """`read` adds the images of one file to a sheet, and if `numbered` its classes' own ids."""

    def read_all(files: list[Path], *_: object) -> list[Split]:
        sheets = [Split() for _ in files]
        for file, sheet in zip(files, sheets, strict=True):
            with sheet.reading(file):
                read(file, sheet)
            if not sheet.images and all(problem.severity != "error" for problem in sheet.problems):
                kind = "lists no images with labels. Export it again, or remove it"
                sheet.problems.append(Problem("error", kind, str(file)))
        return sheets if numbered else _with_classes(sheets)

    return read_all


def with_stumps(found: list[Path], files: list[Path], folder: Folder) -> list[Path]:
    """A split's file that a failed export cut short must not pass for one that is absent."""
    stumps = (x for x in files if found and folder.split_of(x) and len(peek(x).strip()) < STUMP)
    return sorted({*found, *stumps})


def _with_classes(sheets: list[Split]) -> list[Split]:
    """Those that are listed, then the others that occur in alphabetical order."""
    listed = [name for sheet in sheets for name in sheet.category_ids]
    images = (image for sheet in sheets for image in sheet.images)
    used = sorted({a.label for image in images for a in image.annotations})
    for sheet in sheets:
        sheet.category_ids = {x: n for n, x in enumerate(dict.fromkeys(listed + used), 1)}
    return sheets
