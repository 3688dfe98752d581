"""One reader per format. A reader only says what its files state: it looks for no image."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ...errors import UserError
from ..folder import Folder
from ..records import Split
from . import coco, cvat, label_studio, labelme, table, voc, yolo
from .sheets import for_each_image, for_each_list
from .yolo_names import names_classes

__all__ = ["FORMATS", "YOLO", "Format", "format_of", "formats_in", "names_classes"]


class Format(NamedTuple):
    name: str
    evidence: Callable[[Folder], list[Path]]  # its files
    # From those files, their folder and a file that may name the classes.
    read: Callable[[list[Path], Folder, Path | None], list[Split]]
    per_image: bool = False  # Each file is for one image.
    has_backgrounds: bool = False  # An image with no file has no objects.
    gives_way: bool = False  # Its file is often kept beside another format that was made from it.


COCO = Format("COCO JSON", coco.evidence, for_each_list(coco.read, numbered=True))
VOC = Format("Pascal VOC XML", voc.evidence, for_each_image(voc.read), per_image=True)
YOLO = Format("YOLO text", yolo.evidence, yolo.read, per_image=True, has_backgrounds=True)
LABELME = Format("labelme JSON", labelme.evidence, for_each_image(labelme.read), per_image=True)
CVAT = Format("CVAT XML", cvat.evidence, for_each_list(cvat.read), gives_way=True)
LABEL_STUDIO = Format(
    "Label Studio JSON", label_studio.evidence, for_each_list(label_studio.read), gives_way=True
)
TABLE = Format("CSV", table.evidence, for_each_list(table.read), gives_way=True)
FORMATS = (COCO, VOC, YOLO, LABELME, CVAT, LABEL_STUDIO, TABLE)


def formats_in(folder: Folder) -> dict[Format, list[Path]]:
    found = {format: files for format in FORMATS if (files := format.evidence(folder))}
    if len(found) > 1 and not any(map(folder.has_image_for, found.get(YOLO, []))):
        found.pop(YOLO, None)  # Rows of numbers may be anything, such as a camera's calibration.
    return found


def format_of(file: Path) -> Format:
    suffix = file.suffix.lower()
    if suffix == ".json":
        is_tasks = label_studio.is_label_studio(file)
        return LABEL_STUDIO if is_tasks else LABELME if labelme.is_labelme(file) else COCO
    if suffix == ".xml":
        return CVAT if cvat.is_cvat(file) else VOC
    if suffix in table.SUFFIXES:
        return TABLE
    raise UserError(f"{file} is not an annotation file. Give the dataset's folder.")
