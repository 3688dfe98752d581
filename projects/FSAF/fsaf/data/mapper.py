"""From a record to the model's input: read, resize, augment."""

from collections.abc import Sequence

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.data.detection_utils import build_augmentation
from detectron2.structures import Boxes, BoxMode, Instances

from .catalog import Record
from .pictures import read_picture, to_model_input


class _Resize(T.ResizeShortestEdge):
    """Keeps at least one pixel of a picture that is very long and thin."""

    def get_transform(self, image: np.ndarray) -> T.Transform:
        transform = super().get_transform(image)
        if isinstance(transform, T.ResizeTransform):
            transform.new_h, transform.new_w = max(1, transform.new_h), max(1, transform.new_w)
        return transform


class Mapper:
    """Does what Detectron2's `DatasetMapper` does for boxes, on pictures from `read_picture`."""

    def __init__(self, cfg: CfgNode, training: bool) -> None:
        resize, *flips = build_augmentation(cfg, training)
        resize = _Resize(resize.short_edge_length, resize.max_size, resize.sample_style)
        augmentations = [resize, *flips]
        if training and cfg.INPUT.CROP.ENABLED:
            augmentations.insert(0, T.RandomCrop(cfg.INPUT.CROP.TYPE, cfg.INPUT.CROP.SIZE))
        self.augmentations = T.AugmentationList(augmentations)
        self.channel_order = cfg.INPUT.FORMAT
        self.training = training

    def __call__(self, record: Record) -> Record:
        size = (record["height"], record["width"]) if "height" in record else None
        objects = [a for a in record.get("annotations", []) if not a.get("iscrowd")]
        entry = self.from_picture(read_picture(record["file_name"], size), objects)
        return {key: value for key, value in record.items() if key != "annotations"} | entry

    def from_picture(self, bgr: np.ndarray, objects: Sequence[Record] = ()) -> Record:
        boxes = [BoxMode.convert(a["bbox"], a["bbox_mode"], BoxMode.XYXY_ABS) for a in objects]
        sample = T.AugInput(bgr, boxes=np.array(boxes, dtype=float).reshape(-1, 4))
        self.augmentations(sample)
        image = to_model_input(sample.image, self.channel_order)
        entry = {"image": image, "height": bgr.shape[0], "width": bgr.shape[1]}
        if self.training:
            size = sample.image.shape[:2]
            gt_boxes = Boxes(torch.from_numpy(sample.boxes))
            gt_boxes.clip(size)
            classes = torch.tensor([a["category_id"] for a in objects], dtype=torch.int64)
            instances = Instances(size, gt_boxes=gt_boxes, gt_classes=classes)
            entry["instances"] = instances[gt_boxes.nonempty(1e-5)]
        return entry
