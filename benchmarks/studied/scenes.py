"""Generated scenes in which size and shape vary one at a time, and the bins that score them."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_anchor_generator
from detectron2.structures import Boxes, pairwise_iou

from fsaf.config import load_config
from fsaf.data.scenes import Scene, clutter, write_coco
from fsaf.evaluation.metrics import SHAPES

SIDE, CLASSES, STRIDES = 256, ("block", "ellipse"), (8, 16, 32, 64, 128)
IMAGES = {"train": 3000, "val": 1200}
MOST_COVERED = 0.25  # of a box, by another
# The root of the box's area in pixels, and its longer side over its shorter.
BINS = {
    "8 to 16 px": ((8, 16), (1, 2)),
    "16 to 32 px": ((16, 32), (1, 2)),
    "32 to 56 px": ((32, 56), (1, 2)),
    "56 to 96 px": ((56, 96), (1, 2)),
    "1:2 to 1:4": ((32, 56), (2, 4)),
    "1:4 to 1:10": ((32, 56), (4, 10)),
    "1:10 to 1:20": ((32, 56), (10, 20)),
}


def bin_numbers(boxes: np.ndarray) -> np.ndarray:
    """For boxes as x, y, width and height. The outer bins are open, so each detection has one."""
    by_shape = np.digitize(SHAPES.measure(boxes), [2, 4, 10])
    by_size = np.digitize(np.sqrt(boxes[:, 2:].prod(1)), [16, 32, 56])
    return np.where(by_shape, 3 + by_shape, by_size)


def write(folder: Path) -> None:
    """Unless it is there already."""
    for seed, (split, count) in enumerate(IMAGES.items()):
        if not (folder / f"{split}.json").exists():
            random = np.random.default_rng(seed)
            write_coco(folder, split, (_scene(random) for _ in range(count)), CLASSES, "jpg")


def _scene(random: np.random.Generator) -> Scene:
    image, objects = clutter(random, SIDE), []
    for x, y, width, height in _boxes(random):
        kind = int(random.integers(len(CLASSES)))
        u, v = np.meshgrid(*((2 * np.arange(n) + 1) / n - 1 for n in (width, height)))
        mask = np.zeros((SIDE, SIDE), np.uint8)
        mask[y : y + height, x : x + width] = u**2 + v**2 < (1 if kind else 2)
        image[cv2.dilate(mask, np.ones((3, 3), np.uint8)) > 0] *= 0.5  # a shadow
        image[mask > 0] = random.permutation([random.uniform(180, 255), *random.uniform(0, 255, 2)])
        objects.append((kind, list(cv2.boundingRect(mask))))
    image += 6 * random.standard_normal(image.shape, dtype=np.float32)
    return image.clip(0, 255).astype(np.uint8), objects


def _boxes(random: np.random.Generator) -> Iterator[list[int]]:
    """Two of each bin, the largest first, as far as there is room."""
    placed = np.zeros((0, 4))
    for ranges in sorted([*BINS.values()] * 2, reverse=True):
        size, ratio = (np.exp(random.uniform(*np.log(limits))) for limits in ranges)
        sides = random.permutation([size * ratio**0.5, size / ratio**0.5]).round().astype(int)
        for corner in random.integers(SIDE - sides + 1, size=(40, 2)):
            shared = np.minimum(placed[:, 2:], corner + sides) - np.maximum(placed[:, :2], corner)
            smaller = (placed[:, 2:] - placed[:, :2]).prod(1).clip(max=sides.prod())
            if (shared.clip(0).prod(1) <= MOST_COVERED * smaller).all():
                placed = np.vstack([placed, [*corner, *(corner + sides)]])
                yield [*corner, *sides]
                break


def has_no_anchor(boxes: np.ndarray) -> np.ndarray:
    """Whether none of RetinaNet's anchors has the IoU of 0.5 that makes a match."""
    shapes = [ShapeSpec(stride=stride) for stride in STRIDES]
    generator = build_anchor_generator(load_config("retinanet_R_50_FPN_1x"), shapes)
    anchors = Boxes.cat(generator([torch.empty(SIDE // n, SIDE // n) for n in STRIDES]))
    corners = torch.tensor(np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]))
    best = [pairwise_iou(Boxes(part), anchors).amax(1) for part in corners.split(256)]
    return (torch.cat(best) < 0.5).numpy()
