"""The FSAF module: an anchor-free branch for any detector that has a feature pyramid."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..errors import UserError
from .decoding import best_pairs, rows_at
from .losses import BOX_LOSSES, IOU_FLOOR, FocalLoss, QualityFocalLoss, box_iou, logits_of
from .selection import SELECTION_RULES, select_levels
from .structures import Candidates, CellPredictions, Cells, CellTargets, Objects, flatten_level
from .targets import build_targets

OFFSET_FLOOR = 1e-4
CLS_LOSSES = ("focal", "quality_focal")


class FSAFHead(nn.Module):
    """Two convolutions on a detector's towers, with their selection, targets, losses and decoding.

    The defaults are the paper's. No method waits for the device, so each can be compiled.

    Args:
        in_channels: channels of the towers' outputs.
        num_classes: K.
        strides: each level's stride in pixels, finest first.
        selection: "online" or "heuristic".
        effective_scale, ignore_scale: the paper's ε_e and ε_i. With ε_i = 0 nothing is ignored.
        offset_normalizer: the paper's S.
        loss_weight: the paper's λ, by which both losses are multiplied.
        cls_loss: "focal", or "quality_focal" with β = `focal_gamma`. Selection uses focal loss.
        box_loss: "iou" or "giou", times `box_loss_weight` in training and in selection.
        prior_prob, box_bias: the initial score and the initial offsets.
    """

    def __init__(
        self,
        *,
        in_channels: int,
        num_classes: int,
        strides: Sequence[int],
        selection: str = "online",
        effective_scale: float = 0.2,
        ignore_scale: float = 0.5,
        offset_normalizer: float = 4.0,
        loss_weight: float = 0.5,
        focal_alpha: float = 0.25,
        focal_gamma: float = 2.0,
        cls_loss: str = "focal",
        box_loss: str = "iou",
        box_loss_weight: float = 1.0,
        prior_prob: float = 0.01,
        box_bias: float = 0.1,
    ) -> None:
        super().__init__()
        if list(strides) != sorted(set(strides)):
            raise UserError(
                f"Levels must run from fine to coarse, but their strides are {strides}."
            )
        if cls_loss not in CLS_LOSSES:
            raise UserError(f"cls_loss must be one of {CLS_LOSSES}, not {cls_loss!r}.")
        self.num_classes = num_classes
        self.strides = tuple(strides)
        self.selection_rule = SELECTION_RULES[selection]
        self.effective_scale = effective_scale
        self.ignore_scale = ignore_scale
        self.offset_normalizer = offset_normalizer
        self.loss_weight = loss_weight
        self.focal_loss = FocalLoss(focal_alpha, focal_gamma)
        self.quality_loss = QualityFocalLoss(focal_gamma) if cls_loss == "quality_focal" else None
        self.unweighted_box_loss = BOX_LOSSES[box_loss]
        self.box_loss_weight = box_loss_weight

        self.cls_logits = _output_conv(in_channels, num_classes, -math.log(1 / prior_prob - 1))
        self.box_offsets = _output_conv(in_channels, 4, box_bias)

    def forward(
        self, cls_features: Sequence[Tensor], box_features: Sequence[Tensor]
    ) -> CellPredictions:
        """Predict from the two towers' (N, C, H, W) outputs on each level."""
        cells = Cells.of(cls_features, self.strides)
        logits = [flatten_level(self.cls_logits(x), self.num_classes) for x in cls_features]
        per_level = [flatten_level(self.box_offsets(x), 4) for x in box_features]
        offsets = torch.cat(per_level, dim=1).float()
        reach = offsets.clamp(min=OFFSET_FLOOR) * (self.offset_normalizer * cells.stride[:, None])
        left, top, right, bottom = reach.unbind(-1)
        boxes = torch.stack([cells.x - left, cells.y - top, cells.x + right, cells.y + bottom], -1)
        return CellPredictions(cells, torch.cat(logits, dim=1).float(), offsets, boxes)

    def select_levels(self, predictions: CellPredictions, objects: Objects) -> Tensor:
        """(N, M): the level on which each object trains. No gradient flows through the choice."""
        return select_levels(
            self.selection_rule,
            objects,
            predictions,
            self.effective_scale,
            self.focal_loss,
            self.box_loss,
        )

    def build_targets(self, cells: Cells, objects: Objects, levels: Tensor) -> CellTargets:
        return build_targets(
            objects, levels, cells, self.num_classes, self.effective_scale, self.ignore_scale
        )

    def losses(self, predictions: CellPredictions, targets: CellTargets) -> dict[str, Tensor]:
        """Both losses, per positive cell of the batch and times λ."""
        positive = targets.classes >= 0
        iou = box_iou(predictions.boxes.detach(), targets.boxes)

        logits, own_logits = predictions.logits, logits_of(predictions.logits, targets.classes)
        if targets.ignored is not None:
            logits = logits.masked_fill(targets.ignored, -1e4)  # a negative that costs exactly 0
        if self.quality_loss is None:
            negative, swap = self.focal_loss.negative(logits), self.focal_loss.swap(own_logits)
        else:
            negative = self.quality_loss.negative(logits)
            swap = self.quality_loss.swap(own_logits, iou)
        cls_loss = negative + torch.where(positive, swap, 0)

        box_loss = self.box_loss(predictions.boxes, targets.boxes)
        box_loss = torch.where(positive, box_loss + self._revival(predictions, targets, iou), 0)

        weight = self.loss_weight / positive.sum().clamp(min=1)
        return {"loss_af_cls": weight * cls_loss.sum(), "loss_af_box_reg": weight * box_loss.sum()}

    def box_loss(self, pred_boxes: Tensor, gt_boxes: Tensor) -> Tensor:
        return self.box_loss_weight * self.unweighted_box_loss(pred_boxes, gt_boxes)

    def _revival(self, predictions: CellPredictions, targets: CellTargets, iou: Tensor) -> Tensor:
        """(N, R) zeros whose gradient raises each offset that is too short and stuck under a floor.

        Under the offset's floor or the IoU's the box loss is flat, and a cell would stay there.
        """
        cells, offsets = predictions.cells, predictions.offsets
        x0, y0, x1, y1 = targets.boxes.unbind(-1)
        wanted = torch.stack([cells.x - x0, cells.y - y0, x1 - cells.x, y1 - cells.y], -1)
        wanted = wanted / (self.offset_normalizer * cells.stride[:, None])
        stuck = (offsets < OFFSET_FLOOR) | (iou[..., None] < IOU_FLOOR)
        too_short = wanted > offsets.clamp(min=OFFSET_FLOOR)
        return torch.where(stuck & too_short, offsets.detach() - offsets, 0).sum(-1)

    def candidates(self, predictions: CellPredictions, per_level: int) -> list[Candidates]:
        """Each level's `per_level` best pairs of cell and class."""
        counts = predictions.cells.level_counts
        found = []
        for logits, boxes in zip(
            predictions.logits.split(counts, 1), predictions.boxes.split(counts, 1), strict=True
        ):
            positions, classes, scores = best_pairs(logits, per_level)
            found.append(Candidates(rows_at(boxes, positions), scores, classes))
        return found


def _output_conv(in_channels: int, out_channels: int, bias: float) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size=3, padding=1)
    assert conv.bias is not None
    nn.init.normal_(conv.weight, std=0.01)
    nn.init.constant_(conv.bias, bias)
    return conv
