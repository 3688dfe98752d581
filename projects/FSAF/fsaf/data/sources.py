"""A job's datasets as values: each is read once, and passed along."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog

from ..errors import UserError, some_of
from .catalog import Record, class_names_in, register_split
from .dataset import Dataset, load_dataset
from .records import SPLITS

_in_use: list["Data"] = []


class Source(NamedTuple):
    """What an entry of DATASETS holds."""

    name: str  # in Detectron2's catalogs
    records: list[Record]
    metadata: dict[str, Any]


@dataclass
class Data:
    """The sources of DATASETS.TRAIN and DATASETS.TEST, by their entries."""

    train: dict[str, Source]
    test: dict[str, Source]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Detectron2's `build_*` methods get only a config. Within this, they find these values."""
        for name, records, metadata in (*self.train.values(), *self.test.values()):
            if name not in DatasetCatalog:  # in a process that did not read them itself
                DatasetCatalog.register(name, records.copy)
            known = MetadataCatalog.get(name)
            known.set(**{key: x for key, x in metadata.items() if known.get(key) is None})
        _in_use.append(self)
        try:
            yield
        finally:
            _in_use.pop()


class Reader:
    """Reads entries of DATASETS: registered names, or paths that may end in a #split."""

    def __init__(self, *known: Dataset) -> None:
        self._datasets = {str(dataset.path): dataset for dataset in known}
        self._records: dict[str, list[Record]] = {}

    def add(self, dataset: Dataset) -> None:
        """One that is not yet, or not as it is, on the disk."""
        self._datasets[str(dataset.path)] = dataset

    def dataset(self, entry: str, split: str) -> tuple[Dataset, str]:
        """A path's dataset, and the split that the entry names, or else `split`."""
        path, _, named = entry.rpartition("#")
        if named in SPLITS and path and not Path(entry).exists():
            entry, split = path, named
        key = os.path.abspath(Path(entry).expanduser())  # noqa: PTH100  (as `load_dataset` has it)
        if key not in self._datasets:
            if not Path(key).exists():
                raise UserError(f"{entry} is neither a registered dataset nor a path that exists.")
            self._datasets[key] = load_dataset(entry)
        return self._datasets[key], split

    def class_names(self, entries: Sequence[str]) -> list[str]:
        """None if a registered dataset does not say."""
        names: list[str] = []
        for entry in entries:
            if entry in DatasetCatalog:  # Its labels are numbers already, so its order stands.
                return self._registered_classes(entry)
            names += class_names_in(self.dataset(entry, "")[0])
        return list(dict.fromkeys(names))

    def source(self, entry: str, split: str, class_names: Sequence[str]) -> Source:
        """With labels that index `class_names`, or the entry's own classes if there are none."""
        name = entry
        if entry not in DatasetCatalog:
            dataset, split = self.dataset(entry, split)
            name = register_split(dataset, split, list(class_names) or class_names_in(dataset))
        elif class_names and (own := self._registered_classes(entry)) not in ([], [*class_names]):
            raise UserError(
                f"The dataset {entry} has the classes {some_of(own, 10)}, but the model has "
                f"{some_of(class_names, 10)}. Register it with the model's classes in their order, "
                "or give the path of its annotation file, whose classes are matched by name."
            )
        records = self._read(name)
        metadata = MetadataCatalog.get(name).as_dict()
        return Source(name, records, {key: x for key, x in metadata.items() if key != "name"})

    def _registered_classes(self, name: str) -> list[str]:
        self._read(name)  # `register_coco_instances` learns them only now.
        return list(MetadataCatalog.get(name).get("thing_classes", []))

    def _read(self, name: str) -> list[Record]:
        if name not in self._records:
            try:
                self._records[name] = DatasetCatalog.get(name)
            except FileNotFoundError as error:
                images = MetadataCatalog.get(name).get("image_root")
                raise UserError(
                    f"The dataset {name} needs {Path(error.filename).absolute()}"
                    + (f", and its images in {Path(images).absolute()}" if images else "")
                    + ". Put them there, or point $DETECTRON2_DATASETS at the folder that holds "
                    "coco/, or set DATASETS.TRAIN and DATASETS.TEST to the paths of your own "
                    "annotation files."
                ) from error
        return self._records[name]


def source_of(cfg: CfgNode, entry: str, split: str) -> Source:
    """An entry of DATASETS.TRAIN if `split` is "train", and else of DATASETS.TEST."""
    for data in reversed(_in_use):
        if entry in (sources := data.train if split == "train" else data.test):
            return sources[entry]
    return Reader().source(entry, split, cfg.MODEL.FSAF.CLASS_NAMES)


def records_of(name: str) -> list[Record]:
    sources = (x for data in _in_use for x in (*data.train.values(), *data.test.values()))
    return next((x.records for x in sources if x.name == name), None) or DatasetCatalog.get(name)


def images_to_learn_from(records: list[Record], skip_empty: bool) -> list[Record]:
    def has_objects(record: Record) -> bool:
        return any(not a.get("iscrowd") for a in record.get("annotations", []))

    if not any(map(has_objects, records)):
        raise UserError(
            "DATASETS.TRAIN holds no boxes to learn from. Label some, or give other data."
        )
    return list(filter(has_objects, records)) if skip_empty else records
