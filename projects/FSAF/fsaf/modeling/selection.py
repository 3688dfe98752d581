"""Feature selection: the pyramid level on which each object trains.

A rule gives each object a cost on each level. The object goes to the cheapest of the levels on
which it has effective cells.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .losses import FocalLoss
from .regions import effective_cells
from .structures import CellPredictions, Objects


class Choice(NamedTuple):
    """All that a rule may look at."""

    objects: Objects
    effective: Tensor  # (N, M, R): each object's effective cells, on every level
    predictions: CellPredictions
    focal_loss: FocalLoss
    box_loss: Callable[[Tensor, Tensor], Tensor]


SelectionRule = Callable[[Choice], Tensor]  # returns (N, M, L) costs


def online(choice: Choice) -> Tensor:
    """The mean of focal loss plus box loss over the object's effective cells on the level."""
    objects, effective, (cells, logits, _, pred_boxes), focal_loss, box_loss = choice
    own_class = objects.classes.clamp(min=0)[..., None].expand_as(effective)
    own_logits = logits.transpose(1, 2).gather(1, own_class)  # (N, M, R)
    class_cost = focal_loss.negative(logits)[:, None] + focal_loss.swap(own_logits)
    box_cost = box_loss(pred_boxes[:, None], objects.boxes[:, :, None])
    cost = torch.where(effective, class_cost + box_cost, 0)
    return cells.sum_per_level(cost) / cells.sum_per_level(effective)


def heuristic(choice: Choice) -> Tensor:
    """The distance from the level that FPN's rule gives to a box of this size."""
    boxes = choice.objects.boxes.double()
    size = (boxes[..., 2:] - boxes[..., :2]).prod(-1).sqrt()
    wanted = torch.floor(5 + torch.log2(size / 224))
    strides = choice.predictions.cells.level_strides
    return torch.stack([(wanted - math.log2(stride)).abs() for stride in strides], dim=-1)


SELECTION_RULES: dict[str, SelectionRule] = {"online": online, "heuristic": heuristic}


@torch.no_grad()
def select_levels(
    rule: SelectionRule,
    objects: Objects,
    predictions: CellPredictions,
    effective_scale: float,
    focal_loss: FocalLoss,
    box_loss: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """(N, M): each object's level, 0 for the finest, which also wins a tie."""
    cells = predictions.cells
    levels = []
    for group in objects.groups(cells.level.shape[0]):
        part = objects.part(group)
        effective = effective_cells(part, cells, effective_scale)
        costs = rule(Choice(part, effective, predictions, focal_loss, box_loss))
        levels.append(costs.masked_fill(cells.sum_per_level(effective) == 0, math.inf).argmin(-1))
    return torch.cat(levels, dim=1)
