"""The anchor-free branch's targets, once each object has its level."""

import torch
from torch import Tensor

from .regions import cells_touching, effective_cells
from .structures import Cells, CellTargets, Objects


def build_targets(
    objects: Objects,
    levels: Tensor,
    cells: Cells,
    num_classes: int,
    effective_scale: float,
    ignore_scale: float,
) -> CellTargets:
    """Label every cell, given the (N, M) `levels` that selection chose."""
    boxes, classes = _owners(objects, levels, cells, effective_scale)
    if ignore_scale == 0:
        return CellTargets(classes, boxes, None)
    positive = classes[..., None] == torch.arange(num_classes, device=classes.device)
    ignored = _in_ignore_box(objects, levels, cells, num_classes, ignore_scale) & ~positive
    return CellTargets(classes, boxes, ignored)


def centerness_targets(distances: Tensor) -> Tensor:
    """FCOS's centre-ness, from (..., 4) distances to the sides: 1 in the middle, 0 outside."""
    near, far = (
        distances[..., :2].minimum(distances[..., 2:]),
        distances[..., :2].maximum(distances[..., 2:]),
    )
    balance = near.clamp(min=0) / far
    return (balance[..., 0] * balance[..., 1]).sqrt()


def _owners(objects: Objects, levels: Tensor, cells: Cells, effective_scale: float) -> Objects:
    """The object for which each cell is positive: the smallest claimant, then the first listed."""
    by_area = objects.areas().argsort(dim=1, stable=True)
    rank = by_area.argsort(dim=1).int()
    nobody = rank.shape[1]
    best_rank = rank.new_full((rank.shape[0], cells.level.shape[0]), nobody)
    for group in objects.groups(cells.level.shape[0]):
        on_level = cells.level == levels[:, group, None]
        claims = effective_cells(objects.part(group), cells, effective_scale) & on_level
        best_rank = best_rank.minimum(torch.where(claims, rank[:, group, None], nobody).amin(1))
    owners = objects.take(by_area.gather(1, best_rank.long().clamp(max=nobody - 1)))
    return Objects(owners.boxes, owners.classes.masked_fill(best_rank == nobody, -1))


def _in_ignore_box(
    objects: Objects, levels: Tensor, cells: Cells, num_classes: int, ignore_scale: float
) -> Tensor:
    """(N, R, K): the cell touches an ignore box of that class, on its level or an adjacent one."""
    hits = cells.x.new_zeros((levels.shape[0], num_classes, cells.level.shape[0]))
    for group in objects.groups(cells.level.shape[0]):
        part, level = objects.part(group), levels[:, group, None]
        nearby = (cells.level >= level - 1) & (cells.level <= level + 1)
        touched = cells_touching(part, cells, ignore_scale) & nearby
        hits.scatter_add_(
            1, part.classes.clamp(min=0)[..., None].expand_as(touched), touched.float()
        )
    return hits.transpose(1, 2) > 0
