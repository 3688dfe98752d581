"""A CSV file with a row for each box: an image, a class and the corners."""

import csv
import io
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from ..folder import Folder, split_and_subject
from ..images import IMAGE_SUFFIXES
from ..records import Annotation, LabelledImage, Split
from ..text import class_name, flag, listed_path, number, peek, read_text, side
from .sheets import with_stumps

SUFFIXES = (".csv", ".tsv")
CORNERS = ("xmin", "ymin", "xmax", "ymax")
NEEDED = ("filename", "class", *CORNERS)
# Each column's names in lower case and without separators, the surest first.
COLUMNS = {
    "filename": "filename filepath imagepath imgpath imagefile imagename file image img path "
    "imageid frame name",
    "class": "classname labelname categoryname class label category name classid categoryid",
    "xmin": "xmin x1 left xtl",
    "ymin": "ymin y1 top ytl",
    "xmax": "xmax x2 right xbr",
    "ymax": "ymax y2 bottom ybr",
    "width": "imagewidth imgwidth width",
    "height": "imageheight imgheight height",
    "split": "split subset set",
    "difficult": "difficult",
}
MOST_ROWS_ABOVE = 20  # the header
_NUMBER = re.compile(r"-?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)


class _Layout(NamedTuple):
    separator: str
    first_row: int
    columns: dict[str, int]


def evidence(folder: Folder) -> list[Path]:
    files = folder.files(*SUFFIXES)
    return with_stumps([file for file in files if _layout(peek(file, 2**16))], files, folder)


def read(file: Path, sheet: Split) -> None:
    text = read_text(file)
    layout = _layout(text)
    if absent := [name for name in NEEDED if not layout or name not in layout.columns]:
        raise ValueError(f"it has no column {absent[0]}. Name the columns {', '.join(NEEDED)}")
    assert layout
    rows = []
    try:
        for line, cells in islice(
            enumerate(_rows(text, layout.separator), 1), layout.first_row, None
        ):
            row = {k: _cell(cells[n]) if n < len(cells) else "" for k, n in layout.columns.items()}
            if any(row.values()) and not cells[0].startswith("```"):
                rows.append((line, row))
    except csv.Error as error:
        raise ValueError(f"{error}; look for a quote that is not closed") from error
    _drop_thousands_marks([row for _, row in rows])

    images: dict[tuple[str, str], LabelledImage] = {}
    for line, row in rows:
        with sheet.reading(file, f"row {line}"):
            if not row["filename"]:
                raise ValueError("it names no image")
            path, subset = listed_path(row["filename"]), row.get("split", "")
            size = side(row.get("width")), side(row.get("height"))
            corners = _corners(row, 2 * max(size))
            new = LabelledImage(path, str(file), split=split_and_subject(subset)[0])
            image = images.setdefault((path, subset), new)
            if corners:
                label, hard = class_name(row["class"]), flag(row.get("difficult"))
                image.annotations.append(Annotation(label, corners, line, difficult=hard))
            # In some tables, width and height are the box's.
            x0, y0, x1, y1 = corners or (0, 0, -9, -9)
            if abs(x1 - x0 - size[0]) > 1 or abs(y1 - y0 - size[1]) > 1:
                image.width, image.height = size
    sheet.images = list(images.values())
    if all(max(a.box) <= 1 for image in sheet.images for a in image.annotations):
        for image in sheet.images:
            image.fractional = True


def _corners(row: dict[str, str], most: int) -> tuple[float, float, float, float] | None:
    """None for the row of an image with no objects."""
    if not any(row[name] for name in NEEDED[1:]):
        return None
    values = []
    for name in CORNERS:
        if (
            not _NUMBER.fullmatch(text := "".join(normalize("NFKC", row[name]).split()))
            and text.lower() != "nan"
        ):
            raise ValueError(f"its {name} is {row[name]!r}, not a number")
        values.append(number(text, most))
    return values[0], values[1], values[2], values[3]


def _rows(text: str, separator: str) -> "csv.Reader":  # type: ignore[name-defined]
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)


def _cell(text: str) -> str:
    """An apostrophe keeps a spreadsheet from taking what follows for a formula."""
    return re.sub(r"^'(?='*[=+\-@\t\r])", "", text).strip()


def _layout(text: str) -> _Layout | None:
    for separator in ",;\t":
        with suppress(csv.Error):
            for index, cells in enumerate(islice(_rows(text, separator), MOST_ROWS_ABOVE)):
                columns = _named_columns(cells)
                if (
                    len(columns.keys() & set(CORNERS)) >= 2
                    and len(columns.keys() & set(NEEDED)) >= 4
                ):
                    return _Layout(separator, index + 1, columns)
                if columns := _unnamed_columns([cell.strip() for cell in cells]):
                    return _Layout(separator, 0, columns)
    return None


def _named_columns(cells: list[str]) -> dict[str, int]:
    names = [re.sub(r"\(.*\)|[\W_]", "", cell.lower()).removeprefix("bbox") for cell in cells]
    columns: dict[str, int] = {}
    for column, aliases in COLUMNS.items():
        places = (names.index(alias) for alias in aliases.split() if alias in names)
        if (place := next((x for x in places if x not in columns.values()), None)) is not None:
            columns[column] = place
    return columns


def _unnamed_columns(cells: list[str]) -> dict[str, int]:
    """Keras RetinaNet's table has no header: an image, the corners, and a class's name."""
    numeric = [bool(_NUMBER.fullmatch(cell)) for cell in cells[1:]]
    if cells and cells[0].lower().endswith(IMAGE_SUFFIXES) and numeric == [*[True] * 4, False]:
        return {name: place for place, name in enumerate(("filename", *CORNERS, "class"))}
    return {}


def _drop_thousands_marks(rows: list[dict[str, str]]) -> None:
    """A number such as 12,5 or 12.5 shows which mark is the decimal one in the whole table."""
    cells = [row[name] for row in rows for name in CORNERS]
    sure = {x[1] for cell in cells if (x := re.search(r"([.,])(\d{1,2}|\d{4,})$", cell))}
    if len(sure) == 1:
        grouped = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}")
        for row in rows:
            for name in CORNERS:
                if found := grouped.fullmatch(row[name]):
                    row[name] = row[name].replace(found[1], "." if found[1] in sure else "")
