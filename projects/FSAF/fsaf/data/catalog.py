"""Registers datasets with Detectron2's catalogs, with classes matched by name."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from ..errors import UserError, some_of
from ..files import cache_folder, write_json
from .dataset import Dataset, load_dataset, paused_garbage_collection
from .formats.coco import as_coco
from .records import SPLITS, Split

Record = dict[str, Any]  # one image in Detectron2's standard format

_kept: list[dict[str, list[Record]]] = []


def register_dataset(path: str | Path) -> dict[str, str]:
    """Register each split of a dataset, and return their names: {"train": ..., "val": ...}."""
    dataset = load_dataset(path)
    classes = class_names_in(dataset)
    return {split: _register(dataset, split, classes) for split in dataset.splits}


def records_of(name: str) -> list[Record]:
    kept = _kept[0] if _kept else {}
    if name not in kept:
        kept[name] = DatasetCatalog.get(name)
    return kept[name]


@contextmanager
def keeping_records() -> Iterator[None]:
    """Within this, `records_of` reads each dataset once, not at each call."""
    _kept.append({})
    try:
        yield
    finally:
        _kept.pop()


def class_names_in(dataset: Dataset) -> list[str]:
    return list({name: 0 for split in dataset.splits.values() for name in split.category_ids})


def class_names_of(entries: Sequence[str]) -> list[str]:
    """The classes of entries of DATASETS; none if a registered one does not say."""
    names: list[str] = []
    for entry in entries:
        if entry in DatasetCatalog:  # Its labels are numbers already, so its order stands.
            return list(MetadataCatalog.get(entry).get("thing_classes", []))
        names += class_names_in(_find(entry, "")[0])
    return list(dict.fromkeys(names))


def registered_name(entry: str, split: str, class_names: Sequence[str]) -> str:
    """The catalogs' name for an entry of DATASETS, whose labels index `class_names`.

    Args:
        entry: a registered name or a path. A path may end in #train, #val or #test.
        split: the split to take where a path holds several and names none.
        class_names: the model's classes, or none to take the entry's own.
    """
    if entry not in DatasetCatalog:
        dataset, split = _find(entry, split)
        return _register(dataset, split, list(class_names) or class_names_in(dataset))
    own = MetadataCatalog.get(entry).get("thing_classes")
    if class_names and own and list(own) != list(class_names):
        raise UserError(
            f"The dataset {entry} has the classes {some_of(own, 10)}, but the model has "
            f"{some_of(class_names, 10)}. Register it with the model's classes in their order, "
            "or give the path of its annotation file, whose classes are matched by name."
        )
    return entry


def _find(entry: str, split: str) -> tuple[Dataset, str]:
    path, _, named = entry.rpartition("#")
    if named in SPLITS and path and not Path(entry).exists():
        entry, split = path, named
    if not Path(entry).expanduser().exists():
        raise UserError(f"{entry} is neither a registered dataset nor a path that exists.")
    return load_dataset(entry), split


def _register(dataset: Dataset, wanted: str, classes: list[str]) -> str:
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
    DatasetCatalog.register(name, lambda: _records(split, classes))
    MetadataCatalog.get(name).set(
        thing_classes=classes,
        evaluator_type="coco",
        own_category_ids=split.category_ids,
        most_objects=max(len(image.annotations) for image in split.images),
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
def _records(split: Split, class_names: list[str]) -> list[Record]:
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
