"""Element-wise losses, shared by training and by online selection.

A class loss comes in two parts. Nearly every logit is a negative, so `negative` is taken over
all of them, and the few positives then swap theirs for `positive`. That needs no one-hot target,
and touches the largest tensor of the step about half as often.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

IOU_FLOOR = 1e-6


@dataclass(frozen=True)
class FocalLoss:
    """Sigmoid focal loss (Lin et al., 2017). A negative alpha weights both targets alike."""

    alpha: float = 0.25
    gamma: float = 2.0

    def negative(self, logits: Tensor) -> Tensor:
        """The loss for target 0, summed over the last dimension."""
        weight = 1 - self.alpha if self.alpha >= 0 else 1
        return weight * _focused(logits, self.gamma).sum(-1)

    def positive(self, logits: Tensor) -> Tensor:
        """The loss for target 1."""
        return (self.alpha if self.alpha >= 0 else 1) * _focused(-logits, self.gamma)

    def swap(self, logits: Tensor, quality: Tensor | None = None) -> Tensor:
        """What the loss gains when a logit's target turns from 0 to 1, at any `quality`."""
        return self.positive(logits) - self.negative(logits[..., None])


@dataclass(frozen=True)
class QualityFocalLoss:
    """Quality focal loss (Li et al., 2020): a positive's target is the IoU of its box."""

    beta: float = 2.0

    def negative(self, logits: Tensor) -> Tensor:
        """The loss for target 0, summed over the last dimension."""
        return _focused(logits, self.beta).sum(-1)

    def swap(self, logits: Tensor, quality: Tensor) -> Tensor:
        """What the loss gains when a logit's target turns from 0 to `quality`."""
        cross_entropy = softplus(logits) - logits * quality
        error = (quality - logits.sigmoid()).abs().clamp(min=1e-12)
        return error**self.beta * cross_entropy - _focused(logits, self.beta)


def _focused(logits: Tensor, gamma: float) -> Tensor:
    """-p^gamma * ln(1 - p), for p = sigmoid(logits)."""
    if gamma < 1:  # The plain power has an infinite slope where p underflows to 0.
        return torch.exp(-gamma * softplus(-logits)) * softplus(logits)
    return logits.sigmoid() ** gamma * softplus(logits)


def logits_of(logits: Tensor, classes: Tensor) -> Tensor:
    """Each position's logit for its own class: (N, X, K) and (N, X) to (N, X)."""
    return logits.gather(-1, classes.clamp(min=0)[..., None]).squeeze(-1)


def box_iou(first: Tensor, second: Tensor) -> Tensor:
    """The IoU of (..., 4) boxes that broadcast against each other."""
    intersection, union = _intersection_and_union(first, second)
    return intersection / union


def iou_loss(pred_boxes: Tensor, gt_boxes: Tensor) -> Tensor:
    """The paper's box loss, -ln IoU."""
    return -box_iou(pred_boxes, gt_boxes).clamp(min=IOU_FLOOR).log()


def giou_loss(pred_boxes: Tensor, gt_boxes: Tensor) -> Tensor:
    """1 - GIoU (Rezatofighi et al., 2019). The libraries' versions make the host wait."""
    intersection, union = _intersection_and_union(pred_boxes, gt_boxes)
    ax0, ay0, ax1, ay1 = pred_boxes.unbind(-1)
    bx0, by0, bx1, by1 = gt_boxes.unbind(-1)
    hull = (ax1.maximum(bx1) - ax0.minimum(bx0)) * (ay1.maximum(by1) - ay0.minimum(by0))
    return 2 - intersection / union - union / hull


def _intersection_and_union(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    ax0, ay0, ax1, ay1 = first.unbind(-1)
    bx0, by0, bx1, by1 = second.unbind(-1)
    width = (ax1.minimum(bx1) - ax0.maximum(bx0)).clamp(min=0)
    height = (ay1.minimum(by1) - ay0.maximum(by0)).clamp(min=0)
    intersection = width * height
    return intersection, (ax1 - ax0) * (ay1 - ay0) + (bx1 - bx0) * (by1 - by0) - intersection


BOX_LOSSES = {"iou": iou_loss, "giou": giou_loss}
