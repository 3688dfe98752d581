"""YOLO text: rows of a class's index and a box or polygon, in shares of the image's size."""

import math
import re
from collections import defaultdict
from functools import cache
from itertools import combinations
from pathlib import Path

from ..folder import Folder, images_folder_for
from ..records import Annotation, Box, LabelledImage, Problem, Split
from ..shapes import Point, bounds, centred
from ..text import number, peek, plain, read_text
from .yolo_names import Names, NamesFinder, names_classes

LARGEST_SHARE = 2  # A box may reach outside the image, but a larger number is in pixels.
_ROW = re.compile(r"(?m)^\s*-?\d[\d.]*([ \t,;]+[-+.\d][-+.,\deE]*){3}")
_MORE_COLUMNS = (
    "a row is a class, then x y width height or a polygon's points. Remove further columns, such "
    "as a confidence, a track's id or an angle"
)


def evidence(folder: Folder) -> list[Path]:
    """The labels files. A list of classes alone shows nothing: other tools keep one too."""
    files = folder.files(".txt")
    with_rows = {file for file in files if _ROW.search(peek(file, 1024))}
    places, stems = {x.parent for x in with_rows}, {plain(x.stem) for x in with_rows}
    # An empty or damaged one is known by its image, unless it is a caption that lies elsewhere.
    return [
        file
        for file in (files if with_rows else [])
        if file in with_rows
        or (
            folder.has_image_for(file)
            and not names_classes(file)
            and (file.parent in places or plain(file.stem) not in stems or not peek(file).strip())
        )
    ]


def read(files: list[Path], folder: Folder, given: Path | None) -> list[Split]:
    sheet, finder = Split(), NamesFinder(folder, given)
    images_folder = cache(images_folder_for)
    by_names: dict[Names, list[LabelledImage]] = defaultdict(list)
    polygons: list[tuple[Path, list[float]]] = []
    for file in files:
        names, mirror = finder.names_for(file.parent), images_folder(file.parent)
        hint = f"{mirror}/{file.stem}" if mirror else ""
        image = LabelledImage("", str(file), fractional=True, hint=hint)
        sheet.images.append(image)
        by_names[names].append(image)
        with sheet.reading(file):
            for line, row in enumerate(read_text(file).splitlines(), 1):
                if row.strip() and not row.lstrip().startswith("#"):
                    with sheet.reading(file, f"line {line}"):
                        index, values = _numbers(row, names.task)
                        image.annotations.append(Annotation(str(index), _box(values), line))
                        if len(values) > 4 and names.task not in ("segment", "obb"):
                            polygons.append((file, values))
    if polygons and _are_boxes_and_more([values for _, values in polygons]):
        kind = (
            "its rows could be polygons, or boxes with more columns. Remove a confidence or a "
            "track's id; or put `kpt_shape` for key points, or `task: segment`, in a data.yaml"
        )
        sheet.problems.append(Problem("error", kind, str(polygons[0][0].parent)))
    for names, images in by_names.items():
        _name_classes(images, names, sheet)
    sheet.problems.sort(key=lambda x: (x.file, x.detail.partition(":")[0].rjust(16)))  # by line
    return [sheet]


def _numbers(row: str, task: str) -> tuple[int, list[float]]:
    """A row's class, and the numbers of its box or polygon."""
    fields = [field.rstrip(",;") for field in row.split()]
    fields = fields if len(fields) > 1 else re.split("[,;]", row.strip().rstrip(",;"))
    index, *values = (number(field, LARGEST_SHARE) for field in fields if field)
    if not (index.is_integer() and index >= 0):
        raise ValueError(f"class {index:g} is not one of 0, 1, 2 and so on")
    visible = set(values[6::3])  # Key points come as x, y and a visibility of 0, 1 or 2.
    if task == "pose" or (len(values) % 3 == 1 and visible <= {0, 1, 2} and 2 in visible):
        values = values[:4]
    if any(LARGEST_SHARE < abs(value) < math.inf for value in values[:4]):
        raise ValueError("its numbers look like pixels; divide them by the image's size")
    too_large = any(LARGEST_SHARE <= abs(value) < math.inf for value in values[4:])
    if len(values) < 4 or len(values) % 2 or too_large:
        raise ValueError(_MORE_COLUMNS)
    return int(index), values


def _box(values: list[float]) -> Box:
    return centred(*values) if len(values) == 4 else bounds(_points(values))


def _points(values: list[float], step: int = 2) -> list[Point]:
    return list(zip(values[0::step], values[1::step], strict=True))


def _are_boxes_and_more(rows: list[list[float]]) -> bool:
    """Polygons differ in length and keep to no pattern. Rows with more columns do."""
    length = len(rows[0])
    if any(len(row) != length for row in rows):
        return False
    if length == 6 and any(all(row[n].is_integer() for row in rows) for n in (4, 5)):
        return True  # a track's id

    def holds(row: list[float], points: list[Point]) -> bool:
        x0, y0, x1, y1 = centred(row[0], row[1], 1.2 * row[2], 1.2 * row[3])
        return all((x0 <= x <= x1 and y0 <= y <= y1) or x == y == 0 for x, y in points)

    steps = [step for step in (2, 3) if (length - 4) % step == 0]
    key_points = any(all(holds(row, _points(row[4:], step)) for row in rows) for step in steps)
    # Taken for a polygon's point, a box's size lies far from the others or crosses their line.
    return key_points and any(
        not holds(row, _points(row[2:4])) or _crosses_itself(_points(row)) for row in rows
    )


def _crosses_itself(points: list[Point]) -> bool:
    def turn(a: Point, b: Point, c: Point) -> float:
        return (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0])

    edges = zip(points, [*points[1:], points[0]], strict=True)
    return any(
        turn(a, b, c) * turn(a, b, d) < 0 and turn(c, d, a) * turn(c, d, b) < 0
        for (a, b), (c, d) in combinations(edges, 2)
    )


def _name_classes(images: list[LabelledImage], names: Names, sheet: Split) -> None:
    """Replace each annotation's index by its name."""
    used = {int(a.label) for image in images for a in image.annotations}
    classes = names.by_index(used)
    if not names.lines:
        kind = "has no class names, so the classes go by their numbers. A classes.txt gives names"
        sheet.problems.append(Problem("note", kind, str(Path(images[0].labels_file).parent)))
    for label in classes.values():
        sheet.category_ids.setdefault(label, len(sheet.category_ids))
    for image in images:
        numbered, image.annotations = image.annotations, []
        for a in numbered:
            if name := classes.get(int(a.label)):
                image.annotations.append(Annotation(name, a.box, a.number))
            else:
                cause = f"class {a.label} is not one of the 0 to {max(classes)} in {names.file}"
                sheet.cannot_read(image.labels_file, f"line {a.number}", ValueError(cause))
