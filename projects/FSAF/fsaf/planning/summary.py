"""The few facts about the data from which settings follow."""

from dataclasses import dataclass, field

import numpy as np
from detectron2.structures import BoxMode

from ..data.catalog import Record
from ..data.sources import Data, images_to_learn_from

MOST_IMAGES_MEASURED = 5000


@dataclass(frozen=True)
class Summary:
    train: tuple[str, ...] = ()  # the entries of DATASETS
    test: tuple[str, ...] = ()
    class_names: tuple[str, ...] = ()  # none if the data does not name them
    train_images: int = 0
    test_images: int = 0
    most_objects: int = 0  # in one image
    # Of a sample of the training images:
    image_sides: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))  # shorter, longer
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))  # image, class, w, h


def summarize(data: Data, class_names: list[str], skip_empty: bool) -> Summary:
    records = [record for source in data.train.values() for record in source.records]
    records = images_to_learn_from(records, skip_empty) if data.train else []
    sources = [*data.train.values(), *data.test.values()]
    counted = (x for x in sources if not x.name.startswith("coco_201"))  # COCO fixes its limit.
    sample = [x for x in records[:: len(records) // MOST_IMAGES_MEASURED + 1] if "width" in x]
    return Summary(
        tuple(data.train),
        tuple(data.test),
        tuple(class_names),
        len(records),
        sum(len(source.records) for source in data.test.values()),
        max((len(x.get("annotations", [])) for s in counted for x in s.records), default=0),
        np.array([sorted([x["width"], x["height"]]) for x in sample], float).reshape(-1, 2),
        np.array([(n, *box) for n, x in enumerate(sample) for box in _boxes(x)]).reshape(-1, 4),
    )


def _boxes(record: Record) -> list[tuple[float, float, float]]:
    objects = [a for a in record.get("annotations", []) if not a.get("iscrowd")]
    sides = [BoxMode.convert(a["bbox"], a["bbox_mode"], BoxMode.XYWH_ABS)[2:] for a in objects]
    return [(a["category_id"], w, h) for a, (w, h) in zip(objects, sides, strict=True) if w * h > 0]
