"""Registers datasets with Detectron2's catalogs, with classes matched by name."""

import hashlib
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from ..errors import UserError, some_of
from ..files import cache_folder, write_json
from .dataset import Dataset, load_dataset, paused_garbage_collection
from .formats.coco import as_coco
from .records import Split

Record = dict[str, Any]  # one image in Detectron2's standard format


def register_dataset(path: str | Path) -> dict[str, str]:
    """Register each split of a dataset, and return their names: {"train": ..., "val": ...}."""
    dataset = load_dataset(path)
    classes = class_names_in(dataset)
    return {split: register_split(dataset, split, classes) for split in dataset.splits}


def class_names_in(dataset: Dataset) -> list[str]:
    return list({name: 0 for split in dataset.splits.values() for name in split.category_ids})


def register_split(dataset: Dataset, wanted: str, classes: list[str]) -> str:
    split, split_name = dataset.usable(wanted), dataset.split_name(wanted)
    # The name changes with the files, so that nothing cached under it can be stale.
    key = hashlib.sha256(ascii((dataset.path, dataset.version, classes)).encode()).hexdigest()
    name = f"{dataset.path.stem}_{split_name}_{key[:10]}"
    if name in DatasetCatalog:
        return name
    unknown = set(split.category_ids) - set(classes)
    if unknown and (used := unknown & {a.label for x in split.images for a in x.annotations}):
        raise UserError(
            f"{dataset.path} has boxes of {some_of(sorted(used))}, but the model knows only "
            f"{some_of(classes, 10)}. Rename those classes, or train on data that has them."
        )
    DatasetCatalog.register(name, lambda: as_records(split, classes))
    MetadataCatalog.get(name).set(
        thing_classes=classes,
        evaluator_type="coco",
        own_category_ids=split.category_ids,
    )
    if any(a.difficult for image in split.images for a in image.annotations):
        _mark_difficult_as_crowd(name, split, classes)
    return name


def _mark_difficult_as_crowd(name: str, split: Split, classes: list[str]) -> None:
    """For Detectron2's own evaluator, which would make its ground truth from the records."""
    content = as_coco(split.images, {label: index for index, label in enumerate(classes)})
    for annotation in content["annotations"]:
        annotation["iscrowd"] |= annotation["difficult"]
    file = cache_folder() / f"{name}.json"
    write_json(file, content)
    MetadataCatalog.get(name).json_file = str(file)


@paused_garbage_collection()
def as_records(split: Split, class_names: list[str]) -> list[Record]:
    index = {name: number for number, name in enumerate(class_names)}
    corners = BoxMode.XYXY_ABS
    return [
        {
            "file_name": image.file,
            "image_id": image.id,
            "width": image.width,
            "height": image.height,
            "annotations": [
                {
                    "bbox": list(a.box),
                    "bbox_mode": corners,
                    "category_id": index[a.label],
                    "iscrowd": 1 if a.crowd else 0,
                    "difficult": a.difficult,
                    "area": a.area,
                }
                for a in image.annotations
            ],
        }
        for image in split.images
    ]
