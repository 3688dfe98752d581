"""Mosaics and mixup, each of which makes one training input from several images."""

from collections.abc import Sequence

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor

from .catalog import Record
from .mapper import Mapper

# Mixing slows learning until the images have become familiar, and a run ends on real ones.
PLAIN_EPOCHS, PLAIN_SHARE_AT_END = 5, 0.15
LEAST_PART = 0.3  # of a mosaic's side
GREY = 128


def mixed_steps(cfg: CfgNode, images: int) -> range:
    solver = cfg.SOLVER
    first = PLAIN_EPOCHS * images // solver.IMS_PER_BATCH
    return range(first, round((1 - PLAIN_SHARE_AT_END) * solver.MAX_ITER))


def images_in_input(keys: CfgNode, chance: np.random.Generator) -> int:
    """Four for a mosaic, two for mixup, or else one."""
    if chance.random() < keys.MOSAIC:
        return 4
    return 2 if chance.random() < keys.MIXUP else 1


def mix(records: Sequence[Record], mapper: Mapper, side: int) -> Record:
    """The input for that many images. It has the first one's name."""
    if len(records) == 4:
        return _mosaic(records, mapper, side)
    first, *second = map(mapper, records)
    return _mixup(first, *second) if second else first


def _mosaic(records: Sequence[Record], mapper: Mapper, side: int) -> Record:
    """A random crop of each image, at its usual scale, around one point of a square."""
    x, y = (side * np.random.uniform(LEAST_PART, 1 - LEAST_PART, 2)).round().astype(int).tolist()
    corners = [(0, 0), (x, 0), (0, y), (x, y)]
    sizes = [(x, y), (side - x, y), (x, side - y), (side - x, side - y)]
    parts = [mapper.with_objects(*pair) for pair in zip(records, sizes, strict=True)]
    image = _blank(side, side)
    for part, corner in zip(parts, corners, strict=True):
        _paste(part["image"], image, *corner)
        part["instances"].gt_boxes.tensor += torch.tensor(corner * 2)
    return _joined(parts, image)


def _mixup(*parts: Record) -> Record:
    """The mean of the images, with the objects of both."""
    _, height, width = np.max([part["image"].shape for part in parts], 0).tolist()
    first, second = (_paste(part["image"], _blank(height, width), 0, 0) for part in parts)
    return _joined(parts, ((first.short() + second) // 2).byte())


def _blank(height: int, width: int) -> Tensor:
    return torch.full((height, width, 3), GREY, dtype=torch.uint8).permute(2, 0, 1)


def _paste(part: Tensor, image: Tensor, x: int, y: int) -> Tensor:
    image[:, y : y + part.shape[1], x : x + part.shape[2]] = part
    return image


def _joined(parts: Sequence[Record], image: Tensor) -> Record:
    objects = [part["instances"] for part in parts]
    instances = Instances(
        tuple(image.shape[1:]),
        gt_boxes=Boxes.cat([x.gt_boxes for x in objects]),
        gt_classes=torch.cat([x.gt_classes for x in objects]),
    )
    return parts[0] | {"image": image, "instances": instances}
