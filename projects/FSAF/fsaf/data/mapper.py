"""From a record to the model's input: read, resize, augment."""

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.structures import Boxes, BoxMode, Instances

from .augmentation import LEAST_VISIBLE, build_augmentations, spare_reduction, tile_around
from .catalog import Record
from .images import read_image, to_model_input
from .scale import needs_tiles, tile_side


class Mapper:
    """Does what Detectron2's `DatasetMapper` does for boxes, on images from `read_image`."""

    def __init__(self, cfg: CfgNode, training: bool) -> None:
        self.augmentations = T.AugmentationList(build_augmentations(cfg.INPUT, training))
        self.channel_order = cfg.INPUT.FORMAT
        self.training, self._keys = training, cfg.INPUT
        # Multi-scale testing makes each of its sizes from the original.
        self.keeps_size = not training and cfg.TEST.AUG.ENABLED

    def __call__(self, record: Record) -> Record:
        if self.training:
            return self.with_objects(record)
        return _without_annotations(record) | self.from_image(_image(record))

    def from_image(self, bgr: np.ndarray) -> Record:
        resized = bgr if self.keeps_size else self._resizing(bgr).apply_image(bgr)
        image = to_model_input(self._in_channel_order(resized))
        return {"image": image, "height": bgr.shape[0], "width": bgr.shape[1]}

    def _resizing(self, image: np.ndarray) -> T.Transform:
        return self.augmentations.augs[0].get_transform(image)

    def test_size(self, record: Record) -> tuple[int, int] | None:
        """The height and width that `from_image` will give, if the record states its own."""
        if "height" not in record or self.keeps_size:
            return None
        size = record["height"], record["width"]
        resize = self._resizing(np.broadcast_to(0, size))
        return (resize.new_h, resize.new_w) if isinstance(resize, T.ResizeTransform) else size

    def with_objects(self, record: Record, window: tuple[int, int] | None = None) -> Record:
        """The input along with its "instances", which leave out crowds.

        Outside training, of an image that needs tiles it gives the one around the first object.
        In training, `window` is a width and height to crop in place of INPUT.WINDOW's.
        """
        reduction = 1
        if self.training and "height" in record:
            reduction = spare_reduction(self._keys, record["height"], record["width"])
        bgr = _image(record, reduction)
        objects = [a for a in record.get("annotations", []) if not a.get("iscrowd")]
        corners = [BoxMode.convert(a["bbox"], a["bbox_mode"], BoxMode.XYXY_ABS) for a in objects]
        boxes = np.array(corners, float).reshape(-1, 4)
        if bgr.shape[:2] != (record.get("height"), record.get("width")):
            boxes /= reduction
        sample = T.AugInput(self._in_channel_order(bgr), boxes=boxes)
        if window:
            T.AugmentationList(build_augmentations(self._keys, self.training, window))(sample)
        else:
            self.augmentations(sample)
        is_cut = self.training and self._keys.WINDOW > 0
        if not self.training and needs_tiles(self._keys, *sample.image.shape[:2]):
            first = sample.boxes[0] if objects else np.zeros(4)
            sample.transform(tile_around(first, sample.image, tile_side(self._keys)))
            is_cut = True
        size = sample.image.shape[:2]
        gt_boxes = Boxes(torch.from_numpy(sample.boxes))
        whole_areas = gt_boxes.area()
        gt_boxes.clip(size)
        kept = gt_boxes.nonempty(1e-5)
        if is_cut:
            kept &= gt_boxes.area() > LEAST_VISIBLE * whole_areas.clamp(max=size[0] * size[1])
        classes = torch.tensor([a["category_id"] for a in objects], dtype=torch.int64)
        instances = Instances(size, gt_boxes=gt_boxes, gt_classes=classes)[kept]
        as_read = {"height": bgr.shape[0], "width": bgr.shape[1]} | _without_annotations(record)
        return as_read | {"image": to_model_input(sample.image), "instances": instances}

    def _in_channel_order(self, bgr: np.ndarray) -> np.ndarray:
        return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB) if self.channel_order == "RGB" else bgr


def _image(record: Record, reduction: int = 1) -> np.ndarray:
    size = (record["height"], record["width"]) if "height" in record else None
    return read_image(record["file_name"], size, reduction)


def _without_annotations(record: Record) -> Record:
    return {key: value for key, value in record.items() if key != "annotations"}
