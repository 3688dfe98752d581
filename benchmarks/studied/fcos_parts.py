"""Gives the anchor-free branch FCOS's positive region, and offers FCOS's rule for the level."""

import torch
from torch import Tensor

import fsaf
from fsaf.modeling import regions
from fsaf.modeling.selection import Choice
from fsaf.modeling.structures import Cells, Objects

RADIUS = 1.5  # in strides


def near_the_centre(objects: Objects, cells: Cells, scale: float) -> Tensor:
    """In place of the cells that touch the effective box."""
    x, y = ((objects.boxes[..., :2] + objects.boxes[..., 2:]) / 2).split(1, dim=-1)
    distance = (cells.x - x).abs().maximum((cells.y - y).abs())
    return (distance < RADIUS * cells.stride) & objects.is_real()[..., None]


@fsaf.SELECTION_REGISTRY.register()
def by_reach(choice: Choice) -> Tensor:
    """The level on which the centre is 4 to 8 strides from the farthest side.

    FCOS asks that of each cell, so it may split an object between two levels.
    """
    reach = (choice.objects.boxes[..., 2:] - choice.objects.boxes[..., :2]).amax(-1) / 2
    strides = choice.predictions.cells.level_strides
    return torch.stack([(reach / (32**0.5 * stride)).log().abs() for stride in strides], -1)


regions.cells_touching = near_the_centre
