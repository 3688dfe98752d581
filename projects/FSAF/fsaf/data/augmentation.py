"""Resizing and augmentation, from the INPUT keys, on Detectron2's transforms."""

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from torchvision.transforms.v2.functional import resize

from .scale import correction

FLIPS = ("horizontal", "vertical", "both", "none")
CROPS = ("relative", "relative_range", "absolute", "absolute_range")
SHARE_AROUND_OBJECTS = 0.7  # The other windows lie anywhere, so that all background is seen.
LEAST_VISIBLE = 0.25  # A window that holds less of a box's area is not said to hold the object.


class _Resizing(T.ResizeTransform):
    """PyTorch has Pillow's filter, to within one grey level, and is several times faster."""

    def apply_image(self, img: np.ndarray, interp: int | None = None) -> np.ndarray:
        if (self.new_h, self.new_w) == img.shape[:2]:
            return img
        pixels = torch.from_numpy(np.require(img, requirements=["C", "W"])).permute(2, 0, 1)
        return resize(pixels, [self.new_h, self.new_w]).permute(1, 2, 0).numpy()


class Resize(T.ResizeShortestEdge):
    """Keeps at least one pixel of an image that is very long and thin."""

    def get_transform(self, image: np.ndarray) -> T.Transform:
        plain = super().get_transform(image)
        if not isinstance(plain, T.ResizeTransform):
            return plain
        return _Resizing(plain.h, plain.w, max(1, plain.new_h), max(1, plain.new_w))


class ResizeToScale(Resize):
    """To one of the training or the test sizes, with the exceptions that `scale_in_test` makes."""

    def __init__(self, keys: CfgNode, training: bool) -> None:
        if training:
            super().__init__(keys.MIN_SIZE_TRAIN, keys.MAX_SIZE_TRAIN, keys.MIN_SIZE_TRAIN_SAMPLING)
        else:
            super().__init__(keys.MIN_SIZE_TEST, keys.MAX_SIZE_TEST, "choice")
        self._keys, self._stretch = keys, keys.STRETCH * training

    def get_transform(self, image: np.ndarray) -> T.Transform:
        resize = self._to_scale(image)
        if not self._stretch:
            return resize
        # Here, and not as a step of its own, so that the image is resampled only once.
        factors = np.random.uniform(1 - self._stretch, 1 + self._stretch, 2)
        height, width = image.shape[:2]
        sides = resize.apply_coords(np.array([[width, height]], float))[0] * factors
        return _Resizing(height, width, *(max(1, round(side)) for side in sides[::-1]))

    def _to_scale(self, image: np.ndarray) -> T.Transform:
        plain, factor = super().get_transform(image), correction(self._keys, *image.shape[:2])
        if factor == 1 or not isinstance(plain, T.ResizeTransform):
            return plain
        # From the longer side, since the shorter may have been rounded to a few pixels.
        scale = factor * max(plain.new_h, plain.new_w) / max(plain.h, plain.w)
        return _Resizing(plain.h, plain.w, *(max(1, round(scale * x)) for x in image.shape[:2]))


class Window(T.Augmentation):
    """A random crop of the resized image, most often around one of its objects.

    A step then costs the same at any scale, needs no padding, and sees objects however sparse.
    """

    def __init__(self, width: int, height: int) -> None:
        self.size = width, height

    def get_transform(self, image: np.ndarray, boxes: np.ndarray) -> T.Transform:
        whole = np.array(image.shape[1::-1])
        size = np.minimum(whole, self.size)
        corner = np.random.randint(whole - size + 1)
        if len(boxes) and np.random.rand() < SHARE_AROUND_OBJECTS:
            box = boxes[np.random.randint(len(boxes))]
            # Anywhere that holds the box or, if that is too large, lies within it.
            corner = box[:2] + np.random.rand(2) * (box[2:] - size - box[:2])
            corner = corner.clip(0, whole - size).astype(int)
        return T.CropTransform(*corner.tolist(), *size.tolist())


def tile_around(box: np.ndarray, image: np.ndarray, side: int) -> T.Transform:
    whole = np.array(image.shape[1::-1])
    size = np.minimum(whole, side)
    corner = ((box[:2] + box[2:] - size) / 2).clip(0, whole - size).astype(int)
    return T.CropTransform(*corner.tolist(), *size.tolist())


def usual_pixels(keys: CfgNode, training: bool) -> float:
    """The area of the network's input for a 4:3 image, to estimate costs by."""
    if training and keys.WINDOW:
        return keys.WINDOW**2
    shorter = max(keys.MIN_SIZE_TRAIN) if training else keys.MIN_SIZE_TEST
    longer = keys.MAX_SIZE_TRAIN if training else keys.MAX_SIZE_TEST
    return min(shorter or longer, longer * 3 / 4) ** 2 * 4 / 3


def spare_reduction(keys: CfgNode, height: int, width: int) -> int:
    """By which of 1, 2, 4 and 8 an image can shrink and still never be enlarged in training."""
    if 0 in keys.MIN_SIZE_TRAIN or (keys.CROP.ENABLED and keys.CROP.TYPE.startswith("absolute")):
        return 1
    shorter, longer = sorted([height, width])
    spare = max(shorter / max(keys.MIN_SIZE_TRAIN), longer / keys.MAX_SIZE_TRAIN)
    spare /= correction(keys, height, width) * (1 + keys.STRETCH)
    spare *= min(keys.CROP.SIZE) if keys.CROP.ENABLED else 1
    return max(factor for factor in (1, 2, 4, 8) if factor <= max(spare, 1))


def build_augmentations(
    keys: CfgNode, training: bool, window: tuple[int, int] | None = None
) -> list[T.Augmentation]:
    if not training:
        return [ResizeToScale(keys, training)]
    steps = [T.RandomCrop(keys.CROP.TYPE, keys.CROP.SIZE)] if keys.CROP.ENABLED else []
    steps.append(ResizeToScale(keys, training))
    if keys.WINDOW:
        steps.append(Window(*window or (keys.WINDOW, keys.WINDOW)))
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
