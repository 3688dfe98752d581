"""Detectron2's anchor matching for a whole batch at once, without waiting for the device."""

import torch
from torch import Tensor

from .structures import Objects


def compare_anchors(
    anchors: list[Tensor], gt_boxes: Tensor, gt_classes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Compare each level's (H, W, A, 4) anchors with the objects.

    Returns:
        Three (N, R * A) tensors: each anchor's highest IoU, the first object that has it, and
        whether the anchor is one of some object's best.
    """
    objects = Objects(gt_boxes, gt_classes)
    best_iou, best_object, is_favourite = _results(anchors, gt_boxes, gt_classes)
    for group in objects.groups(best_iou.shape[1]):
        part = objects.part(group)
        ious = [_iou(level, part) for level in anchors]
        highest = torch.stack([iou.amax(-1) for iou in ious]).amax(0)[..., None]
        highest = highest.masked_fill(highest == 0, -1)  # no overlap, no favourite
        is_favourite |= torch.cat([(iou == highest).any(1) for iou in ious], dim=1)
        values, indices = (
            torch.cat(x, dim=1) for x in zip(*(iou.max(1) for iou in ious), strict=True)
        )
        best_object = torch.where(values > best_iou, indices + group.start, best_object)
        best_iou = best_iou.maximum(values)
    return best_iou, best_object, is_favourite


def _results(
    anchors: list[Tensor], gt_boxes: Tensor, gt_classes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    shape = (gt_boxes.shape[0], sum(level.numel() // 4 for level in anchors))
    zeros = gt_boxes.new_zeros(shape)
    return zeros, zeros.long(), zeros.bool()


def _iou(anchors: Tensor, objects: Objects) -> Tensor:
    """(N, M, H * W * A), bit for bit as `pairwise_iou` has it; 0 for padding."""
    x0, y0, x1, y1 = objects.boxes[:, :, None, None, None].unbind(-1)
    # A column of anchors shares its x range and a row its y range: compare each only once.
    columns, rows = anchors[:1], anchors[:, :1]
    width = (x1.minimum(columns[..., 2]) - x0.maximum(columns[..., 0])).clamp(min=0)
    height = (y1.minimum(rows[..., 3]) - y0.maximum(rows[..., 1])).clamp(min=0)
    intersection = width * (height * objects.is_real()[:, :, None, None, None])
    anchor_area = (columns[..., 2] - columns[..., 0]) * (rows[..., 3] - rows[..., 1])
    union = ((x1 - x0) * (y1 - y0) + anchor_area).sub_(intersection)
    return intersection.div_(union).flatten(2)


# An operator of its own, so that the compiler leaves its arithmetic alone. A small object ties
# between many anchors and the last bit of the IoU settles which are positive: fused or reordered
# arithmetic would pick others than Detectron2 does, or none.
match_anchors = torch.library.custom_op("fsaf::match_anchors", compare_anchors, mutates_args=())
match_anchors.register_fake(_results)
