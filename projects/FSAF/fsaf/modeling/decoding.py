"""From dense predictions to detections: the best of each level, then one NMS over them all."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torch.nn.functional import pad
from torchvision.ops import batched_nms

from .structures import PAIRS_PER_GROUP, Candidates, level_number, rows_at
from .voting import LEAST_SCORE_RATIO, voted_boxes

MOST_PER_LEVEL = 2**17  # Candidates grow no further for a crowd, since NMS is quadratic.


def best_pairs(values: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The (N, C) positions, classes and values of the `count` highest of (N, X, K) values."""
    num_classes = values.shape[-1]
    # The best pairs lie at the positions with the best maxima, so only those need a search.
    best_per_position = values.amax(-1).float()
    shortlist = best_per_position.topk(_at_most(values.shape[1], count), sorted=False).indices
    pairs = rows_at(values, shortlist).flatten(1).float()
    best, index = pairs.topk(_at_most(pairs.shape[1], count), sorted=False)
    return shortlist.gather(1, index // num_classes), index % num_classes, best


def _at_most(size: Any, limit: int) -> Any:
    """In a TorchScript trace a size is a tensor, whose comparison would be frozen."""
    return size.clamp(max=limit) if isinstance(size, Tensor) else min(limit, size)


def level_numbers(like: Tensor, stride: int) -> Tensor:
    """A tensor full of the level's number."""
    return torch.full_like(like, level_number(stride))


def clipped(candidates: Candidates, sizes: Tensor) -> Candidates:
    """Inside images of (N, 2) heights and widths. A box that has no area there scores 0."""
    boxes = candidates.boxes.clamp(min=0).minimum(sizes.flip(1).repeat(1, 2)[:, None])
    has_area = (boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1])
    return candidates._replace(boxes=boxes, scores=candidates.scores * has_area)


def merge(parts: Sequence[Candidates]) -> Candidates:
    """All the candidates, best first."""
    fields = (field for field in zip(*parts, strict=True) if field[0] is not None)
    joined = Candidates(*(torch.cat(field, dim=1) for field in fields))
    return joined.take(joined.scores.sort(dim=1, descending=True, stable=True).indices)


def may_hide_more(candidates: Candidates, per_level: int, score: float) -> bool:
    """Whether a level may have had more boxes above this score than its `per_level` places."""
    if score >= 1 or per_level >= MOST_PER_LEVEL:
        return False
    # Not quite all places, since boxes that lie outside the image have lost their scores.
    return bool((candidates.scores > score).sum(1).max() >= 0.9 * per_level)


def detections(
    candidates: Candidates,
    image_sizes: Sequence[tuple[int, int]],
    score_threshold: float = 0.05,
    nms_threshold: float = 0.5,
    limit: int = 100,
    unlimited_above: float = 1.0,
) -> list[Instances]:
    """Each image's best boxes after one class-wise NMS, from merged candidates.

    This is the one step whose sizes depend on the values, so it waits for the device.
    """
    results = []
    for image, size in enumerate(image_sizes):
        own = candidates.map(itemgetter(image))
        count = _count_above(own, score_threshold)
        if own.scores[0].isnan():  # NaN sorts first
            raise FloatingPointError("The model's scores are NaN: its training has diverged.")
        rivals = own.boxes[:count], own.scores[:count], own.classes[:count]
        kept = own.map(itemgetter(suppress(*rivals, nms_threshold, limit, unlimited_above)))
        results.append(
            Instances(
                size,
                pred_boxes=Boxes(kept.boxes if own.spreads is None else _after_vote(kept, own)),
                scores=kept.scores,
                pred_classes=kept.classes,
                pred_levels=kept.levels,
                pred_anchor_free=kept.anchor_free,
            )
        )
    return results


def _count_above(own: Candidates, score: float | Tensor) -> Any:
    count = (own.scores > score).sum()
    return count if torch.jit.is_tracing() else int(count)


def _after_vote(kept: Candidates, own: Candidates) -> Tensor:
    """For one image. A crowd's boxes take turns, which bounds the memory."""
    if torch.jit.is_tracing():  # which would freeze the loop
        return voted_boxes(kept, own)
    parts, size = [kept.boxes[:0]], max(1, PAIRS_PER_GROUP // 8 // len(own.scores))
    for start in range(0, len(kept.scores), size):
        part = kept.map(itemgetter(slice(start, start + size)))
        voters = slice(_count_above(own, LEAST_SCORE_RATIO * part.scores[-1]))
        parts.append(voted_boxes(part, own.map(itemgetter(voters))))
    return torch.cat(parts)


def suppress(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor,
    iou: float,
    limit: int,
    unlimited_above: float = 1.0,
) -> Tensor:
    """Indices of the first `limit` boxes that survive class-wise NMS. Boxes come best first.

    The limit cuts none whose score is above `unlimited_above`.
    """
    # torchvision keeps classes apart by shifting their boxes. That lets boxes with negative
    # coordinates suppress another class's, and in float32 it blurs the boxes of the later classes.
    boxes, scores = boxes.double() - pad(boxes.flatten(), (0, 1)).min(), scores.double()
    if torch.jit.is_tracing():  # which would freeze the loop
        return batched_nms(boxes, scores, classes, iou)[:limit]
    # NMS is quadratic, and a box's fate depends on better boxes alone: stop when enough survive.
    strong = int((scores > unlimited_above).sum()) if unlimited_above < 1 else 0
    count = max(10 * limit, strong)
    while True:
        kept = batched_nms(boxes[:count], scores[:count], classes[:count], iou)
        if len(kept) >= limit or count >= len(boxes):
            return kept[: max(limit, int((kept < strong).sum()) if strong else 0)]
        count *= 4
