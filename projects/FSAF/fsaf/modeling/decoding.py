"""From dense predictions to detections: the best of each level, then one NMS over them all."""

from collections.abc import Sequence

import torch
from detectron2.layers import batched_nms
from torch import Tensor

from .structures import Candidates


def best_pairs(logits: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The (N, C) positions, classes and scores of the `count` highest of (N, X, K) logits."""
    num_classes = logits.shape[-1]
    # The best pairs lie at the positions with the best maxima, so only those need a search.
    best_per_position = logits.amax(-1).float()
    shortlist = best_per_position.topk(min(count, logits.shape[1]), sorted=False).indices
    pairs = rows_at(logits, shortlist).flatten(1).float()
    best, index = pairs.topk(min(count, pairs.shape[1]), sorted=False)
    return shortlist.gather(1, index // num_classes), index % num_classes, best.sigmoid()


def rows_at(values: Tensor, positions: Tensor) -> Tensor:
    """(N, X, D) values at (N, C) positions."""
    return values.gather(1, positions[..., None].expand(-1, -1, values.shape[-1]))


def merge(parts: Sequence[Candidates]) -> Candidates:
    """All the candidates, best first."""
    boxes, scores, classes = (torch.cat(field, dim=1) for field in zip(*parts, strict=True))
    scores, order = scores.sort(dim=1, descending=True, stable=True)
    return Candidates(rows_at(boxes, order), scores, classes.gather(1, order))


def suppress(boxes: Tensor, scores: Tensor, classes: Tensor, iou: float, limit: int) -> Tensor:
    """Indices of the first `limit` boxes that survive class-wise NMS. Boxes come best first."""
    # NMS is quadratic, and a box's fate depends on better boxes alone: stop when enough survive.
    count = 10 * limit
    while True:
        kept = batched_nms(boxes[:count], scores[:count], classes[:count], iou)
        if len(kept) >= limit or count >= len(boxes):
            return kept[:limit]
        count *= 4
