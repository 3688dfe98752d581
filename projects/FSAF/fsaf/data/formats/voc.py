"""Pascal VOC XML, one file per image."""

import math
import re
from pathlib import Path
from typing import Any

from ..folder import Folder
from ..records import Annotation, Box, LabelledImage, Split
from ..shapes import centred, turned
from ..text import class_name, flag, listed_path, number, peek, read_xml, side
from .cvat import is_cvat


def evidence(folder: Folder) -> list[Path]:
    files = folder.files(".xml")
    if not any(map(_is_voc, files)):
        return []
    # A damaged file is known by its image.
    return [x for x in files if _is_voc(x) or (folder.has_image_for(x) and not is_cvat(x))]


def _is_voc(file: Path) -> bool:
    return bool(re.search(r"<annotation\b", peek(file)))


def read(file: Path, image: LabelledImage, sheet: Split) -> None:
    root = read_xml(file, "annotation")
    image.width, image.height = (side(_text(root, f"size/{x}")) for x in ("width", "height"))
    image.file = listed_path(_text(root, "filename"))
    image.hint = (
        listed_path(_text(root, "path"))
        or f"{listed_path(_text(root, 'folder')) or '.'}/{image.file}"
    )
    most = 2 * max(image.width, image.height)
    for place, entry in enumerate(root.findall("object") + root.findall("objects/object"), 1):
        with sheet.reading(file, f"object {place}"):
            label, difficult = class_name(_text(entry, "name")), flag(_text(entry, "difficult"))
            image.annotations.append(
                Annotation(label, _box(entry, most), place, difficult=difficult)
            )


def _box(entry: Any, most: int) -> Box:
    def numbers(tag: str, *names: str) -> list[float]:
        if absent := [name for name in names if not _text(entry, f"{tag}/{name}")]:
            raise KeyError(absent[0])
        return [number(_text(entry, f"{tag}/{name}"), most) for name in names]

    if entry.find("robndbox") is not None:  # roLabelImg's
        x, y, width, height, angle = numbers("robndbox", "cx", "cy", "w", "h", "angle")
        return turned(centred(x, y, width, height), math.degrees(angle))
    x0, y0, x1, y1 = numbers("bndbox", "xmin", "ymin", "xmax", "ymax")
    degrees = _text(entry, "attributes/attribute[name='rotation']/value")  # CVAT's
    return turned((x0, y0, x1, y1), number(degrees or 0, 360))


def _text(element: Any, path: str) -> str:
    return (element.findtext(path) or "").strip()
