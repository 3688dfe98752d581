"""RetinaNet's own branch: Detectron2's losses and candidates, computed on whole batches."""

from typing import NamedTuple

import torch
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from fvcore.nn import smooth_l1_loss
from torch import Tensor, nn

from .anchor_matching import match_anchors
from .decoding import best_pairs, level_numbers
from .losses import FocalLoss, giou_loss, logits_of
from .structures import Candidates, Objects, rows_at

BOX_LOSS_TYPES = ("smooth_l1", "giou")


class AnchorPredictions(NamedTuple):
    """One entry per level. Logits stay apart because joining them would copy the largest tensor."""

    anchors: list[Tensor]  # (H, W, A, 4)
    logits: list[Tensor]  # (N, H * W * A, K)
    deltas: list[Tensor]  # (N, H * W * A, 4)


def anchor_grids(generator: DefaultAnchorGenerator, features: list[Tensor]) -> list[Tensor]:
    """The generator's anchors, as (H, W, A, 4) on each level.

    Detectron2's main branch builds them on the host, which a CUDA graph cannot record.
    """
    grids = []
    levels = zip(generator.cell_anchors.buffers(), generator.strides, features, strict=True)
    for cell_anchors, stride, feature in levels:
        rows, columns = (torch.arange(n, device=feature.device) for n in feature.shape[-2:])
        x, y = torch.meshgrid(columns, rows, indexing="xy")
        shifts = (torch.stack([x, y, x, y], dim=-1) + generator.offset) * stride
        grids.append(shifts[:, :, None] + cell_anchors)
    return grids


class AnchorBranch(nn.Module):
    """Everything after RetinaNet's two output convolutions. It has no weights."""

    loss_normalizer: Tensor

    def __init__(
        self,
        *,
        strides: list[int],
        matcher: Matcher,
        box_transform: Box2BoxTransform,
        focal_loss: FocalLoss,
        box_loss_type: str,
        smooth_l1_beta: float,
    ) -> None:
        super().__init__()
        self.strides = strides
        self.matcher = matcher
        self.box_transform = box_transform
        self.focal_loss = focal_loss
        self.box_loss_type = box_loss_type
        self.smooth_l1_beta = smooth_l1_beta
        # Detectron2's running mean of the number of positives, kept on the device.
        self.register_buffer("loss_normalizer", torch.tensor(100.0), persistent=False)

    def losses(self, predictions: AnchorPredictions, objects: Objects) -> dict[str, Tensor]:
        matched, positive, counted = self._label(predictions.anchors, objects)
        normalizer = 0.9 * self.loss_normalizer + 0.1 * positive.sum().clamp(min=1)
        self.loss_normalizer.copy_(normalizer)

        negative, own_logits = [], []
        level_classes = matched.classes.split([x.shape[1] for x in predictions.logits], dim=1)
        for logits, classes in zip(predictions.logits, level_classes, strict=True):
            negative.append(self.focal_loss.negative(logits.float()))
            own_logits.append(logits_of(logits, classes).float())
        swap = torch.where(positive, self.focal_loss.swap(torch.cat(own_logits, dim=1)), 0)
        cls_loss = torch.where(counted, torch.cat(negative, dim=1) + swap, 0)

        anchors = torch.cat([level.flatten(0, 2) for level in predictions.anchors])
        deltas = torch.cat(predictions.deltas, dim=1).float()
        box_loss = torch.where(positive, self._box_loss(anchors, deltas, matched.boxes), 0)
        return {
            "loss_cls": cls_loss.sum() / normalizer,
            "loss_box_reg": box_loss.sum() / normalizer,
        }

    def _label(self, anchors: list[Tensor], objects: Objects) -> tuple[Objects, Tensor, Tensor]:
        """Each anchor's object, whether the anchor is positive, and whether it is not ignored."""
        iou, index, is_favourite = match_anchors(anchors, objects.boxes, objects.classes)
        labels = torch.full_like(index, self.matcher.labels[0])
        for label, low in zip(self.matcher.labels[1:], self.matcher.thresholds[1:-1], strict=True):
            labels = labels.masked_fill(iou >= low, label)
        if self.matcher.allow_low_quality_matches:
            labels = labels.masked_fill(is_favourite, 1)
        matched = objects.take(index)
        return matched, (labels == 1) & matched.is_real(), labels >= 0

    def _box_loss(self, anchors: Tensor, deltas: Tensor, gt_boxes: Tensor) -> Tensor:
        if self.box_loss_type == "giou":
            return giou_loss(self._decode(anchors.expand_as(deltas), deltas), gt_boxes)
        # Box2BoxTransform.get_deltas, less its assertion, which waits for the device.
        size, gt_size = anchors[..., 2:] - anchors[..., :2], gt_boxes[..., 2:] - gt_boxes[..., :2]
        shift = ((gt_boxes[..., :2] + gt_size / 2) - (anchors[..., :2] + size / 2)) / size
        parts = (*shift.unbind(-1), *(gt_size / size).log().unbind(-1))
        weighted = [w * part for w, part in zip(self.box_transform.weights, parts, strict=True)]
        return smooth_l1_loss(deltas, torch.stack(weighted, -1), self.smooth_l1_beta).sum(-1)

    def _decode(self, anchors: Tensor, deltas: Tensor) -> Tensor:
        boxes = self.box_transform.apply_deltas(deltas.flatten(0, 1), anchors.flatten(0, 1))
        return boxes.view(deltas.shape)

    def candidates(self, predictions: AnchorPredictions, per_level: int) -> list[Candidates]:
        """Each level's `per_level` best pairs of anchor and class."""
        found = []
        for stride, anchors, logits, deltas in zip(self.strides, *predictions, strict=True):
            positions, classes, best = best_pairs(logits, per_level)
            chosen = anchors.view(-1, 4)[positions], rows_at(deltas, positions)
            found.append((*chosen, best, classes, level_numbers(classes, stride)))
        anchors, deltas, best, classes, levels = (torch.cat(x, 1) for x in zip(*found, strict=True))
        anchor_free = torch.zeros_like(classes, dtype=torch.bool)
        boxes = self._decode(anchors, deltas)
        return [Candidates(boxes, best.sigmoid(), classes, levels, anchor_free)]
