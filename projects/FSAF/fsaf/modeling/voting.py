"""Box voting by variance, after He et al. (2019). The paper has none.

Binned offsets say how sure a cell is of each side of its box. That lowers the score of a vague
box, and lets the cells that NMS would discard correct the sides that they know better.
"""

import torch
from torch import Tensor

from .losses import box_iou
from .structures import Candidates

LEAST_SCORE_RATIO, FULL_SCORE_RATIO = 0.5, 0.75  # of a voter's score to the box's own


def certainty(boxes: Tensor, spreads: Tensor) -> Tensor:
    """(N, R) factors for the scores: 1 for exact sides, and 0.83 if they vary by a tenth."""
    sizes = (boxes[..., 2:] - boxes[..., :2]).clamp(min=1)
    return (1 + (spreads / sizes.repeat(1, 1, 2)).mean(-1)) ** -2


def voted_boxes(kept: Candidates, voters: Candidates) -> Tensor:
    """Each side of the kept boxes, as a mean over the voters of their class, who include them.

    A voter counts by the fourth power of its IoU with the box, over its variance on that side. Weak
    voters fade out, so that neither rounding nor the confidence threshold moves a box.
    """
    assert voters.spreads is not None
    ratio = voters.scores[..., None, :] / kept.scores[..., None].clamp(min=1e-12)
    strength = ratio.clamp(LEAST_SCORE_RATIO, FULL_SCORE_RATIO) - LEAST_SCORE_RATIO
    overlap = box_iou(kept.boxes[..., None, :], voters.boxes[..., None, :, :]).square()
    same_class = kept.classes[..., None] == voters.classes[..., None, :]
    weights = (strength * overlap.square()).where(same_class, 0)
    precision = voters.spreads**-2
    with torch.autocast(weights.device.type, enabled=False):  # A caller's would round the sums.
        total, moments = weights @ precision, weights @ (precision * voters.boxes)
    return (moments / total).where(total > 0, kept.boxes)
