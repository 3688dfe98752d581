"""The tensors that the method's steps hand to each other.

Dimensions, here and in the whole package:
    N images, M objects per image (padded to a common count), K classes, L pyramid levels,
    R cells of all levels (finest level first, then row by row), A anchors per cell.
Boxes are (x0, y0, x1, y1) in pixels of the resized image.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Objects are compared with cells in groups of at most this many pairs, which bounds memory.
PAIRS_PER_GROUP = 2**25


class Objects(NamedTuple):
    """The ground truth of a batch. Rows of class -1 are padding and hold any box with an area."""

    boxes: Tensor  # (N, M, 4)
    classes: Tensor  # (N, M)

    @classmethod
    def pad(
        cls, boxes: Sequence[Tensor], classes: Sequence[Tensor], count: int | None = None
    ) -> "Objects":
        """Stack each image's (n, 4) boxes and (n,) classes. A box with no area becomes padding."""
        count = count or max(1, *map(len, boxes))
        padded_boxes = boxes[0].new_zeros((len(boxes), count, 4), dtype=torch.float32)
        padded_classes = padded_boxes.new_zeros((len(boxes), count), dtype=torch.int64)
        for image, (image_boxes, image_classes) in enumerate(zip(boxes, classes, strict=True)):
            padded_boxes[image, : len(image_boxes)] = image_boxes
            padded_classes[image, : len(image_boxes)] = image_classes
        empty = (padded_boxes[..., 2:] <= padded_boxes[..., :2]).any(-1)
        padded_boxes[..., :2].masked_fill_(empty[..., None], 0)
        padded_boxes[..., 2:].masked_fill_(empty[..., None], 1)
        return cls(padded_boxes, padded_classes.masked_fill_(empty, -1))

    def is_real(self) -> Tensor:
        """(N, M): False for padding."""
        return self.classes >= 0

    def areas(self) -> Tensor:
        """(N, M), in float64: float32 cannot tell two large areas apart."""
        boxes = self.boxes.double()
        return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])

    def groups(self, positions: int) -> list[slice]:
        """Slices along M, each small enough to compare with `positions` cells or anchors."""
        if torch.compiler.is_compiling():  # It fuses the pairs away, and M stays free to vary.
            return [slice(None)]
        images, count = self.classes.shape
        size = max(1, PAIRS_PER_GROUP // (images * positions))
        return [slice(start, start + size) for start in range(0, count, size)]

    def part(self, group: slice) -> "Objects":
        return Objects(self.boxes[:, group], self.classes[:, group])

    def take(self, indices: Tensor) -> "Objects":
        """The objects at (N, X) `indices`."""
        return Objects(rows_at(self.boxes, indices), self.classes.gather(1, indices))


class Cells(NamedTuple):
    """Where each cell of the pyramid lies."""

    x: Tensor  # (R,) centres, in pixels
    y: Tensor  # (R,)
    stride: Tensor  # (R,) the side of the cell's square
    level: Tensor  # (R,) 0 for the finest
    level_counts: list[int]  # cells on each level
    level_strides: Sequence[int]

    @classmethod
    def of(cls, features: Sequence[Tensor], strides: Sequence[int], center: float = 0.5) -> "Cells":
        """The cells of (N, C, H, W) feature maps."""
        rows, columns, sides, levels = [], [], [], []
        for level, (feature, stride) in enumerate(zip(features, strides, strict=True)):
            height, width = feature.shape[-2:]
            index = torch.arange(height * width, device=feature.device)
            rows.append(index // width)
            columns.append(index - rows[-1] * width)  # ONNX export has no % by a free size.
            sides.append(torch.full_like(index, stride))
            levels.append(torch.full_like(index, level))
        side = torch.cat(sides).float()
        x, y = (torch.cat(columns) + center) * side, (torch.cat(rows) + center) * side
        return cls(x, y, side, torch.cat(levels), [row.shape[0] for row in rows], strides)

    def distances_to_sides(self, boxes: Tensor) -> Tensor:
        """From each centre to the left, top, right and bottom of its (N, R, 4) box."""
        x0, y0, x1, y1 = boxes.unbind(-1)
        return torch.stack([self.x - x0, self.y - y0, x1 - self.x, y1 - self.y], dim=-1)

    def sum_per_level(self, values: Tensor) -> Tensor:
        """(..., R) to (..., L)."""
        return torch.stack([part.sum(-1) for part in values.split(self.level_counts, -1)], -1)


class CellPredictions(NamedTuple):
    """What the anchor-free branch predicts, in float32."""

    cells: Cells
    logits: Tensor  # (N, R, K)
    box_outputs: Tensor  # (N, R, 4 or 4 × bins): as the convolution gives them
    boxes: Tensor  # (N, R, 4)
    centerness: Tensor | None  # (N, R) logits


class CellTargets(NamedTuple):
    """What the anchor-free branch should have predicted."""

    classes: Tensor  # (N, R): the class of a positive cell, -1 elsewhere
    boxes: Tensor  # (N, R, 4): the box of a positive cell, any box elsewhere
    ignored: Tensor | None  # (N, R, K): pairs of cell and class that carry no loss


class Candidates(NamedTuple):
    """C scored boxes per image, before the score threshold and NMS."""

    boxes: Tensor  # (N, C, 4)
    scores: Tensor  # (N, C)
    classes: Tensor  # (N, C)
    levels: Tensor  # (N, C): 3 for P3
    anchor_free: Tensor  # (N, C): which branch proposed it
    spreads: Tensor | None = None  # (N, C, 4): each side's standard deviation, for box voting

    def map(self, function: Callable[[Tensor], Tensor]) -> "Candidates":
        fields: list[Any] = [None if field is None else function(field) for field in self]
        return Candidates(*fields)

    def take(self, indices: Tensor) -> "Candidates":
        """Those at (N, X) `indices`."""
        return self.map(lambda x: rows_at(x, indices) if x.dim() == 3 else x.gather(1, indices))


def rows_at(values: Tensor, positions: Tensor) -> Tensor:
    """(N, X, D) values at (N, C) positions."""
    return values.gather(1, positions[..., None].expand(-1, -1, values.shape[-1]))


def level_number(stride: int) -> int:
    """3 for P3, whose stride is 8."""
    return round(math.log2(stride))


def flatten_level(output: Tensor, width: int) -> Tensor:
    """(N, A * width, H, W) to (N, H * W * A, width); a view when it is channels-last."""
    return output.permute(0, 2, 3, 1).reshape(output.shape[0], -1, width)
