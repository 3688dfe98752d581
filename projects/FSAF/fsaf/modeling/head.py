"""The FSAF module: an anchor-free branch for any detector that has a feature pyramid."""

import math
from collections.abc import Sequence

import torch
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from ..errors import UserError
from .decoding import best_pairs, detections, level_numbers, merge
from .losses import BOX_LOSSES, FocalLoss, QualityFocalLoss, box_iou, logits_of
from .offsets import BinnedOffsets, DirectOffsets
from .selection import SELECTION_REGISTRY, Selection, select_levels
from .structures import (
    Candidates,
    CellPredictions,
    Cells,
    CellTargets,
    Objects,
    flatten_level,
    rows_at,
)
from .targets import build_targets, centerness_targets
from .voting import certainty

CLS_LOSSES = ("focal", "quality_focal")


class FSAFHead(nn.Module):
    """Two convolutions on a detector's towers, with their selection, targets, losses and decoding.

        predictions = head(cls_tower_outputs, box_tower_outputs)
        losses = head.compute_losses(predictions, Objects.pad(boxes, classes))
        instances = head.detect(predictions, image_sizes)

    The defaults are the paper's. Only `detect` waits for the device.

    Args:
        in_channels: channels of the towers' outputs.
        num_classes: K. Classes run from 0 to K - 1, and there is none for the background.
        strides: each level's stride in pixels, finest first.
        selection: a name in `SELECTION_REGISTRY`, such as "online" or "heuristic".
        effective_scale, ignore_scale: the paper's ε_e and ε_i. With ε_i = 0 nothing is ignored.
        offset_normalizer: the paper's S.
        loss_weight: the paper's λ, by which every loss is multiplied.
        cls_loss: "focal", or "quality_focal" with β = `focal_gamma`. Selection uses focal loss.
        box_loss: "iou" or "giou", times `box_loss_weight` in training and in selection.
        box_bins: 0, or predict each offset as a distribution over this many whole numbers.
        box_voting: with `box_bins`, lower the scores of vague boxes and let cells vote on sides.
        centerness: add FCOS's third output, its loss and its part in the score.
        prior_prob, box_bias: the initial score and the initial offsets.
        cell_center: cell j's centre is at (j + cell_center) × stride.

    Attributes:
        tally: `Selection.tally` summed over training, on the device, until someone zeroes it.
    """

    tally: Tensor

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
        box_bins: int = 0,
        box_voting: bool = False,
        centerness: bool = False,
        prior_prob: float = 0.01,
        box_bias: float = 0.1,
        cell_center: float = 0.5,
    ) -> None:
        super().__init__()
        if list(strides) != sorted(set(strides)):
            raise UserError(f"Strides must run from fine to coarse, unlike {strides}.")
        if cls_loss not in CLS_LOSSES:
            raise UserError(f"cls_loss must be one of {CLS_LOSSES}, not {cls_loss!r}.")
        if box_voting and not box_bins:
            raise UserError("box_voting needs box_bins, whose distributions weigh the votes.")
        self.num_classes = num_classes
        self.strides = tuple(strides)
        self.cell_center = cell_center
        self.selection_rule = SELECTION_REGISTRY.get(selection)
        self.effective_scale = effective_scale
        self.ignore_scale = ignore_scale
        self.offset_normalizer = offset_normalizer
        self.loss_weight = loss_weight
        self.focal_loss = FocalLoss(focal_alpha, focal_gamma)
        self.cls_loss = self.focal_loss if cls_loss == "focal" else QualityFocalLoss(focal_gamma)
        self.unweighted_box_loss = BOX_LOSSES[box_loss]
        self.box_loss_weight = box_loss_weight
        self.offsets = BinnedOffsets(box_bins) if box_bins else DirectOffsets()
        self.box_voting = box_voting

        prior = torch.full((num_classes,), -math.log(1 / prior_prob - 1))
        self.cls_logits = _output_conv(in_channels, prior)
        self.box_offsets = _output_conv(in_channels, self.offsets.initial_outputs(box_bias))
        self.centerness = _output_conv(in_channels, torch.zeros(1)) if centerness else None
        self.register_buffer("tally", torch.zeros(len(strides) + 1).long(), persistent=False)

    def forward(
        self, cls_features: Sequence[Tensor], box_features: Sequence[Tensor]
    ) -> CellPredictions:
        """Predict from the two towers' (N, C, H, W) outputs on each level.

        A cell's box reaches offset × S × stride pixels from its centre, on each side.
        """
        return self.predictions([self.cls_logits(x) for x in cls_features], box_features)

    def predictions(
        self, level_logits: Sequence[Tensor], box_features: Sequence[Tensor]
    ) -> CellPredictions:
        """The rest of `forward`, for a caller that needed the outputs of `cls_logits` earlier."""
        cells = Cells.of(level_logits, self.strides, self.cell_center)
        logits = _joined(level_logits)
        box_outputs = _joined([self.box_offsets(x) for x in box_features])
        centerness = None
        if self.centerness is not None:
            centerness = _joined([self.centerness(x) for x in box_features]).squeeze(-1)
        reach = self.offsets.decode(box_outputs) * self._pixels_per_offset(cells)
        left, top, right, bottom = reach.unbind(-1)
        boxes = torch.stack([cells.x - left, cells.y - top, cells.x + right, cells.y + bottom], -1)
        return CellPredictions(cells, logits, box_outputs, boxes, centerness)

    @property
    def scores_by_class_alone(self) -> bool:
        return self.centerness is None and not self.box_voting

    def compute_losses(self, predictions: CellPredictions, objects: Objects) -> dict[str, Tensor]:
        """Choose each object's level, label the cells, and score the predictions."""
        selection = self.select_levels(predictions, objects)
        self._count(selection, objects)
        targets = self.build_targets(predictions.cells, objects, selection.levels)
        return self.losses(predictions, targets)

    def select_levels(self, predictions: CellPredictions, objects: Objects) -> Selection:
        """The level on which each object trains. No gradient flows through the choice."""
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
        """λ times each loss's sum over the cells, divided by the batch's positive cells."""
        positive = targets.classes >= 0
        iou = box_iou(predictions.boxes.detach(), targets.boxes)
        distances = predictions.cells.distances_to_sides(targets.boxes)

        logits, own_logits = predictions.logits, logits_of(predictions.logits, targets.classes)
        if targets.ignored is not None:
            logits = logits.masked_fill(targets.ignored, -1e4)  # a negative that costs exactly 0
        cls_loss = self.cls_loss.negative(logits)
        cls_loss = cls_loss + torch.where(positive, self.cls_loss.swap(own_logits, iou), 0)

        wanted_offsets = distances / self._pixels_per_offset(predictions.cells)
        box_loss = self.box_loss(predictions.boxes, targets.boxes)
        box_loss = box_loss + self.offsets.loss(predictions.box_outputs, wanted_offsets, iou)

        per_cell = {"loss_af_cls": cls_loss, "loss_af_box_reg": torch.where(positive, box_loss, 0)}
        if predictions.centerness is not None:
            per_cell["loss_af_centerness"] = positive * binary_cross_entropy_with_logits(
                predictions.centerness, centerness_targets(distances), reduction="none"
            )
        weight = self.loss_weight / positive.sum().clamp(min=1)
        return {name: weight * loss.sum() for name, loss in per_cell.items()}

    def box_loss(self, pred_boxes: Tensor, gt_boxes: Tensor) -> Tensor:
        return self.box_loss_weight * self.unweighted_box_loss(pred_boxes, gt_boxes)

    def candidates(self, predictions: CellPredictions, per_level: int = 1000) -> list[Candidates]:
        """Each level's `per_level` best pairs of cell and class."""
        scores = predictions.logits.sigmoid()
        if predictions.centerness is not None:
            scores = (scores * predictions.centerness.sigmoid()[..., None]).sqrt()
        spreads = None
        if self.box_voting and isinstance(self.offsets, BinnedOffsets):
            spreads = self.offsets.spreads(predictions.box_outputs)
            spreads = spreads * self._pixels_per_offset(predictions.cells)
            scores = scores * certainty(predictions.boxes, spreads)[..., None]
        found, first_cell = [], 0
        by_level = scores.split(predictions.cells.level_counts, 1)
        for stride, level_scores in zip(self.strides, by_level, strict=True):
            positions, classes, best = best_pairs(level_scores, per_level)
            cells, first_cell = first_cell + positions, first_cell + level_scores.shape[1]
            source = level_numbers(classes, stride), torch.ones_like(classes, dtype=torch.bool)
            own = None if spreads is None else rows_at(spreads, cells)
            found.append(Candidates(rows_at(predictions.boxes, cells), best, classes, *source, own))
        return found

    @torch.no_grad()
    def detect(
        self,
        predictions: CellPredictions,
        image_sizes: Sequence[tuple[int, int]],
        score_threshold: float = 0.05,
        nms_threshold: float = 0.5,
        limit: int = 100,
    ) -> list[Instances]:
        """This branch's detections by themselves, for images of these heights and widths."""
        found = merge(self.candidates(predictions))
        results = detections(found, image_sizes, score_threshold, nms_threshold, limit)
        for instances in results:
            instances.pred_boxes.clip(instances.image_size)
        return results

    def _pixels_per_offset(self, cells: Cells) -> Tensor:
        return self.offset_normalizer * cells.stride[:, None]

    def _count(self, selection: Selection, objects: Objects) -> None:
        if torch.is_grad_enabled():
            self.tally.add_(selection.tally(objects, self.strides))


def _output_conv(in_channels: int, bias: Tensor) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, len(bias), kernel_size=3, padding=1)
    nn.init.normal_(conv.weight, std=0.01)
    conv.bias = nn.Parameter(bias.float())
    return conv


def _joined(outputs: Sequence[Tensor]) -> Tensor:
    """Each level's (N, C, H, W) as one (N, R, C), in float32."""
    return torch.cat([flatten_level(x, x.shape[1]) for x in outputs], dim=1).float()
