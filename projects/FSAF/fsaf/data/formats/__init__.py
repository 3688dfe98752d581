"""One reader per format. Each has a NAME, `evidence(folder)` and `read(folder, evidence)`."""

from pathlib import Path

from ...errors import UserError
from ..folder import Folder
from ..records import Split
from . import coco, labelme, voc, yolo

READERS = (coco, voc, yolo, labelme)


def read_any(path: Path) -> tuple[str, dict[str, Split]]:
    """The format of a folder or annotation file, and its splits, which are not yet checked."""
    if path.is_file():
        return _read_file(path)
    folder = Folder(path)
    found = {reader: files for reader in READERS if (files := reader.evidence(folder))}
    if len(found) > 1:
        readings = " and as ".join(f"{x.NAME} ({files[0]})" for x, files in found.items())
        raise UserError(
            f"{path} can be read as {readings}. Move one away, or give its annotation file or "
            "its own folder instead."
        )
    if not found:
        raise UserError(
            f"{path} holds no labels in COCO JSON, Pascal VOC XML, YOLO text or labelme JSON."
        )
    ((reader, files),) = found.items()
    return reader.NAME, reader.read(folder, files)


def _read_file(file: Path) -> tuple[str, dict[str, Split]]:
    suffix = file.suffix.lower()
    if suffix == ".json" and not labelme.is_labelme(file):
        return coco.NAME, {"train": coco.read_file(file)}
    if voc.is_image_set(file):
        return voc.NAME, {"train": voc.read_image_set(file)}
    reader = {".json": labelme, ".xml": voc}.get(suffix, yolo if yolo.names_classes(file) else None)
    if reader is None:
        raise UserError(f"{file} is not an annotation file. Give the dataset's folder.")
    return reader.NAME, reader.read(Folder(file.parent), [file])
