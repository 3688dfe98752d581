"""Resizing and augmentation, from the INPUT keys, on Detectron2's transforms."""

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import transforms as T

FLIPS = ("horizontal", "vertical", "both", "none")
CROPS = ("relative", "relative_range", "absolute", "absolute_range")


class Resize(T.ResizeShortestEdge):
    """Keeps at least one pixel of a picture that is very long and thin."""

    def get_transform(self, image: np.ndarray) -> T.Transform:
        transform = super().get_transform(image)
        if isinstance(transform, T.ResizeTransform):
            transform.new_h, transform.new_w = max(1, transform.new_h), max(1, transform.new_w)
        return transform


def build_augmentations(keys: CfgNode, training: bool) -> list[T.Augmentation]:
    if not training:
        return [Resize(keys.MIN_SIZE_TEST, keys.MAX_SIZE_TEST, "choice")]
    steps = [T.RandomCrop(keys.CROP.TYPE, keys.CROP.SIZE)] if keys.CROP.ENABLED else []
    steps.append(Resize(keys.MIN_SIZE_TRAIN, keys.MAX_SIZE_TRAIN, keys.MIN_SIZE_TRAIN_SAMPLING))
    for direction in ("horizontal", "vertical"):
        if keys.RANDOM_FLIP in (direction, "both"):
            horizontal = direction == "horizontal"
            steps.append(T.RandomFlip(horizontal=horizontal, vertical=not horizontal))
    jitter = keys.COLOR_JITTER
    for kind, amount in (
        (T.RandomBrightness, jitter.BRIGHTNESS),
        (T.RandomContrast, jitter.CONTRAST),
        (T.RandomSaturation, jitter.SATURATION),
    ):
        if amount:
            steps.append(kind(1 - amount, 1 + amount))
    return steps
