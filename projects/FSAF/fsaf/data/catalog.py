"""Registers annotation files with Detectron2's catalogs, with classes matched by name."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from ..console import logger
from ..errors import UserError, some_of
from .coco import read_coco
from .layout import find_split, find_splits
from .records import Split, check

Record = dict[str, Any]  # one picture in Detectron2's standard format


def register_dataset(path: str | Path) -> dict[str, str]:
    """Register each split of a data set, and return their names: {"train": ..., "val": ...}."""
    files = {split: str(file) for split, file in find_splits(path).items()}
    ordered = sorted(files, key=["train", "val", "test"].index)
    class_names = class_names_of([(files[split], split) for split in ordered])
    return {split: registered_name(files[split], split, class_names) for split in ordered}


def class_names_of(entries: Sequence[tuple[str, str]]) -> list[str]:
    """The classes of (entry of DATASETS, split) pairs; none if a registered one does not say."""
    names: list[str] = []
    for entry, split in entries:
        if entry in DatasetCatalog:  # Its labels are numbers already, so its order stands.
            return list(MetadataCatalog.get(entry).get("thing_classes", []))
        names += _read(_find(entry, split))[0].category_ids
    return list(dict.fromkeys(names))


def registered_name(entry: str, split: str, class_names: Sequence[str]) -> str:
    """The catalogs' name for an entry of DATASETS, whose labels index `class_names`.

    Args:
        entry: a registered name or a path.
        split: the split to take where a path holds several.
        class_names: the model's classes, or none to take the entry's own.
    """
    if entry in DatasetCatalog:
        own = MetadataCatalog.get(entry).get("thing_classes")
        if class_names and own and list(own) != list(class_names):
            raise UserError(
                f"The data set {entry} has the classes {some_of(own, 10)}, but the model has "
                f"{some_of(class_names, 10)}. Register it with the model's classes in their order, "
                "or give the path of its annotation file, whose classes are matched by name."
            )
        return entry

    data, digest = _read(_find(entry, split))
    classes = list(class_names or data.category_ids)
    unknown = {a.label for picture in data.pictures for a in picture.annotations} - set(classes)
    if unknown:
        raise UserError(
            f"{data.source} has boxes of {some_of(sorted(unknown))}, but the model knows only "
            f"{some_of(classes, 10)}. Rename those classes, or train on data that has them."
        )
    # The name changes with the content, so that nothing cached under it can be stale.
    key = hashlib.sha256(repr((data.source, digest, classes)).encode()).hexdigest()[:10]
    name = f"{data.source.parent.name}_{data.source.stem}_{key}"
    if name not in DatasetCatalog:
        DatasetCatalog.register(name, lambda: _records(data, classes))
        MetadataCatalog.get(name).set(
            thing_classes=classes, evaluator_type="coco", own_category_ids=data.category_ids
        )
    return name


def _find(entry: str, split: str) -> Path:
    if not Path(entry).expanduser().exists():
        raise UserError(f"{entry} is neither a registered data set nor a path that exists.")
    return find_split(entry, split)


def _read(file: Path) -> tuple[Split, str]:
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    return _read_once(file, digest), digest


@lru_cache(maxsize=8)
def _read_once(file: Path, digest: str) -> Split:
    split = read_coco(file)
    check(split)
    boxes = sum(len(picture.annotations) for picture in split.pictures)
    classes = len(split.category_ids)
    logger.info(f"{file}: {len(split.pictures)} pictures, {boxes} boxes, {classes} classes.")
    return split


def _records(split: Split, class_names: list[str]) -> list[Record]:
    index = {name: number for number, name in enumerate(class_names)}
    return [
        {
            "file_name": str(picture.file),
            "image_id": picture.id,
            "width": picture.width,
            "height": picture.height,
            "annotations": [
                {
                    "bbox": list(annotation.box),
                    "bbox_mode": BoxMode.XYXY_ABS,
                    "category_id": index[annotation.label],
                    "iscrowd": int(annotation.crowd),
                    "area": annotation.area,
                }
                for annotation in picture.annotations
            ],
        }
        for picture in split.pictures
    ]
