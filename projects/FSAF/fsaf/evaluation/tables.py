"""A dataset's objects and a model's detections, as columns of numbers."""

from typing import Any, NamedTuple

import msgspec
import numpy as np
from detectron2.data import MetadataCatalog
from detectron2.structures import BoxMode

from ..data.catalog import Record
from ..data.sources import records_of
from ..path_manager import PathManager


class Detections(NamedTuple):
    images: np.ndarray  # (D,) indices of `Truth.records`
    classes: np.ndarray  # (D,)
    boxes: np.ndarray  # (D, 4): x, y, width, height
    scores: np.ndarray  # (D,)

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> "Detections":
        return cls(rows[:, 0].astype(int), rows[:, 1].astype(int), rows[:, 2:6], rows[:, 6])

    def best(self, count: int) -> "Detections":
        """The `count` best of each class in each image, which is how COCO applies its limit."""
        if np.bincount(self.images).max(initial=0) <= count:
            return self
        groups = self.images * (self.classes.max() + 1) + self.classes
        order = np.lexsort([-self.scores, groups])
        ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
        kept = np.sort(order[ranks < count])
        return Detections(*(column[kept] for column in self))


class Truth(NamedTuple):
    records: list[Record]  # in the order of their ids, by which COCO breaks ties between scores
    class_names: list[str]
    category_ids: list[int]  # each class's id in the annotation file
    images: np.ndarray  # (G,)
    classes: np.ndarray  # (G,)
    boxes: np.ndarray  # (G, 4): x, y, width, height
    areas: np.ndarray  # (G,)
    crowd: np.ndarray  # (G,): neither a miss when it is missed, nor a hit when it is found


def by_image(images: np.ndarray, indices: np.ndarray) -> dict[int, np.ndarray]:
    """These indices of a column of images, grouped by their image."""
    indices = indices[np.argsort(images[indices], kind="stable")]
    numbers, starts = np.unique(images[indices], return_index=True)
    return dict(zip(numbers.tolist(), np.split(indices, starts)[1:], strict=True))


def read_truth(name: str) -> Truth:
    """The labels of a registered dataset, as they are now."""
    records = sorted(records_of(name), key=lambda record: record["image_id"])
    metadata = MetadataCatalog.get(name)
    class_of_id = metadata.get("thing_dataset_id_to_contiguous_id")
    if class_of_id and metadata.get("json_file"):
        annotations = _in_file(metadata.json_file, records, class_of_id)
    else:
        annotations = [(n, a) for n, x in enumerate(records) for a in x.get("annotations", [])]
    rows = np.array([(image, *_row(a)) for image, a in annotations], float).reshape(-1, 8)
    images, classes = rows[:, :2].astype(int).T
    names = metadata.get("thing_classes") or [str(n) for n in range(classes.max(initial=0) + 1)]

    if class_of_id:
        ids = sorted(class_of_id, key=class_of_id.get)
    else:  # Classes that the annotation file lacks get spare ids.
        own = metadata.get("own_category_ids", {})
        spare = max(own.values(), default=-1) + 1
        ids = [own.get(label, spare + index) for index, label in enumerate(names)]
    return Truth(
        records, list(names), ids, images, classes, rows[:, 2:6], rows[:, 6], rows[:, 7] > 0
    )


def _in_file(
    file: str, records: list[Record], class_of_id: dict[int, int]
) -> list[tuple[int, dict[str, Any]]]:
    """Detectron2's COCO reader drops "area", which decides whether an object is small."""
    with PathManager.open(file, "rb") as stream:
        annotations = msgspec.json.decode(stream.read()).get("annotations", [])
    place = {record["image_id"]: index for index, record in enumerate(records)}
    return [
        (place[a["image_id"]], a | {"category_id": class_of_id[a["category_id"]]})
        for a in annotations
        if a["image_id"] in place
    ]


def _row(annotation: dict[str, Any]) -> tuple[float, ...]:
    x, y, width, height = annotation["bbox"]
    if annotation.get("bbox_mode") == BoxMode.XYXY_ABS:
        width, height = width - x, height - y
    area = annotation.get("area") or width * height
    crowd = bool(annotation.get("iscrowd") or annotation.get("difficult"))
    return annotation["category_id"], x, y, width, height, area, crowd
