"""Feature selection: the pyramid level on which each object trains.

A rule gives each object a cost on each level. The object goes to the cheapest of the levels on
which it has effective cells.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from detectron2.utils.registry import Registry
from torch import Tensor

from .losses import FocalLoss
from .regions import effective_cells
from .structures import CellPredictions, Objects

SELECTION_REGISTRY = Registry("FSAF_SELECTION")
SELECTION_REGISTRY.__doc__ = """Rules for MODEL.FSAF.SELECTION: from a `Choice` to (N, M, L) costs.

A rule runs without gradients and inside CUDA graphs, so it must not ask the device for a value.
"""


class Choice(NamedTuple):
    """All that a rule may look at."""

    objects: Objects
    effective: Tensor  # (N, M, R): each object's effective cells, on every level
    predictions: CellPredictions
    focal_loss: FocalLoss
    box_loss: Callable[[Tensor, Tensor], Tensor]

    def mean_per_level(self, values: Tensor) -> Tensor:
        """(N, M, R) values to their (N, M, L) means over each object's effective cells."""
        sum_per_level = self.predictions.cells.sum_per_level
        return sum_per_level(torch.where(self.effective, values, 0)) / sum_per_level(self.effective)

    def class_costs(self) -> Tensor:
        """(N, M, R): each cell's focal loss over all classes, were it the object's positive."""
        logits = self.predictions.logits
        own_class = self.objects.classes.clamp(min=0)[..., None].expand_as(self.effective)
        own_logits = logits.transpose(1, 2).gather(1, own_class)
        return self.focal_loss.negative(logits)[:, None] + self.focal_loss.swap(own_logits)

    def box_costs(self) -> Tensor:
        """(N, M, R): the loss between each cell's box and the object's."""
        return self.box_loss(self.predictions.boxes[:, None], self.objects.boxes[:, :, None])


SelectionRule = Callable[[Choice], Tensor]


@SELECTION_REGISTRY.register()
def online(choice: Choice) -> Tensor:
    """The paper's rule: l* = argmin over l of L_FL(l) + L_IoU(l), each a mean over its cells."""
    return choice.mean_per_level(choice.class_costs() + choice.box_costs())


@SELECTION_REGISTRY.register()
def heuristic(choice: Choice) -> Tensor:
    """The paper's ablation, which is FPN's rule: l' = floor(5 + log2(√(wh) / 224))."""
    return _distance_from_fpn_level(choice.objects, choice.predictions.cells.level_strides)


def _distance_from_fpn_level(objects: Objects, strides: Sequence[int]) -> Tensor:
    wanted = torch.floor(5 + torch.log2(objects.areas().sqrt() / 224))
    return torch.stack([(wanted - math.log2(stride)).abs() for stride in strides], dim=-1)


class Selection(NamedTuple):
    levels: Tensor  # (N, M): 0 for the finest, which also wins a tie
    costs: Tensor  # (N, M, L): infinite where the object has no effective cells

    def tally(self, objects: Objects, strides: Sequence[int]) -> Tensor:
        """(L + 1,): the objects on each level, then those that are on the heuristic's level."""
        distance = _distance_from_fpn_level(objects, strides)
        agrees = self.levels == distance.masked_fill(self.costs == math.inf, math.inf).argmin(-1)
        on_level = self.levels[..., None] == torch.arange(len(strides), device=agrees.device)
        marks = torch.cat([on_level, agrees[..., None]], dim=-1)
        return (marks & objects.is_real()[..., None]).sum((0, 1))


@torch.no_grad()
def select_levels(
    rule: SelectionRule,
    objects: Objects,
    predictions: CellPredictions,
    effective_scale: float,
    focal_loss: FocalLoss,
    box_loss: Callable[[Tensor, Tensor], Tensor],
) -> Selection:
    cells = predictions.cells
    by_group = []
    for group in objects.groups(cells.level.shape[0]):
        part = objects.part(group)
        effective = effective_cells(part, cells, effective_scale)
        costs = rule(Choice(part, effective, predictions, focal_loss, box_loss))
        possible = cells.sum_per_level(effective) > 0
        if costs.shape != possible.shape:
            raise ValueError(f"A selection rule returned {costs.shape}, not {possible.shape}.")
        # A level without cells loses even to a rule's infinite cost.
        by_group.append(torch.where(possible, costs.float().clamp(max=1e38), math.inf))
    costs = torch.cat(by_group, dim=1)
    return Selection(costs.argmin(-1), costs)
