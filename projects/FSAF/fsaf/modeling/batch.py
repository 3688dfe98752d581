"""Detectron2's list of dicts as a few padded tensors: the last step that runs on the host."""

from typing import Any, NamedTuple

import torch
from detectron2.layers import shapes_to_tensor
from detectron2.structures import ImageList
from torch import Tensor

from ..errors import UserError
from .structures import Objects

Inputs = list[dict[str, Any]]


class Images(NamedTuple):
    """Images in their own type, usually uint8, each in the top left corner of its slot."""

    pixels: Tensor  # (N, 3, H, W), channels-last
    sizes: Tensor  # (N, 2): height and width without the padding

    def normalized(self, mean: Tensor, std: Tensor) -> Tensor:
        """As Detectron2 feeds them to the backbone: the padding is 0 after normalisation."""
        height, width = self.pixels.shape[-2:]
        rows = torch.arange(height, device=mean.device) < self.sizes[:, :1]
        columns = torch.arange(width, device=mean.device) < self.sizes[:, 1:]
        inside = rows[:, None, :, None] & columns[:, None, None, :]
        normalized = (self.pixels - mean) / std * inside
        return normalized.contiguous(memory_format=torch.channels_last)


def pad_images(inputs: Inputs, multiple: int, device: torch.device) -> Images:
    images = [entry["image"] for entry in inputs]
    if torch.jit.is_tracing():  # Detectron2's own padding keeps the sizes free in a trace.
        padded = ImageList.from_tensors([image.to(device) for image in images], multiple)
        traced = torch.stack([shapes_to_tensor(list(image.shape[-2:])) for image in images])
        return Images(padded.tensor, traced.to(device))
    sizes = [tuple(image.shape[-2:]) for image in images]
    multiple = max(multiple, 1)
    height, width = (-(-max(side) // multiple) * multiple for side in zip(*sizes, strict=True))
    dtype = torch.uint8 if all(image.dtype == torch.uint8 for image in images) else torch.float32
    shape = (len(images), height, width, len(images[0]))
    pixels = torch.zeros(shape, dtype=dtype, device=device).permute(0, 3, 1, 2)
    for slot, image, (h, w) in zip(pixels, images, sizes, strict=True):
        slot[:, :h, :w] = _send(image, device)
    return Images(pixels, _send(torch.tensor(sizes), device))


def check_objects(inputs: Inputs, num_classes: int) -> None:
    """Detectron2 would train a class equal to `num_classes` as background, without a word."""
    for entry in inputs:
        name, instances = entry.get("file_name", "A training image"), entry["instances"]
        if not instances.gt_boxes.tensor.isfinite().all():
            raise UserError(f"{name} has a box that is NaN or infinite. Mend or remove it.")
        if ((instances.gt_classes < 0) | (instances.gt_classes >= num_classes)).any():
            raise UserError(
                f"{name} has classes {instances.gt_classes.unique().tolist()}, but they must run "
                f"from 0 to {num_classes - 1}. Set MODEL.RETINANET.NUM_CLASSES to fit the data."
            )


def pad_objects(inputs: Inputs, num_classes: int, device: torch.device, least: int = 1) -> Objects:
    check_objects(inputs, num_classes)
    boxes = [entry["instances"].gt_boxes.tensor.cpu() for entry in inputs]
    classes = [entry["instances"].gt_classes.cpu() for entry in inputs]
    count = max(least, *map(len, boxes))
    if device.type == "cuda":
        count = padded_count(count)
    return Objects(*(_send(tensor, device) for tensor in Objects.pad(boxes, classes, count)))


def padded_count(objects: int) -> int:
    """Each count needs a CUDA graph of its own, so keep to a few."""
    return max(16, 1 << (objects - 1).bit_length())


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    # Only a copy towards the GPU may run on: one towards the host would be read too early.
    return tensor.to(device, non_blocking=device.type == "cuda")
