"""RetinaNet with the FSAF module: the META_ARCH "FSAF"."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, RetinaNet, detector_postprocess
from detectron2.structures import Instances
from torch import Tensor, nn

from ..runtime import (
    ModelWatch,
    autocast,
    autocast_to,
    expect_sparse_gradients,
    reads_only_neighbours,
    run_at,
    runs_eagerly_on_cpu,
    speed_up_layers,
)
from .anchor_branch import AnchorBranch, AnchorPredictions, anchor_grids
from .batch import Images, Inputs, pad_images, pad_objects
from .decoding import clipped, detections, may_hide_more, merge
from .fast_prediction import FastPrediction
from .guard import WeightsGuard
from .head import FSAFHead
from .losses import FocalLoss
from .selection import Selection
from .settings import model_arguments
from .structures import Candidates, CellPredictions, Objects, flatten_level
from .towers import Towers


@META_ARCH_REGISTRY.register()
class FSAF(RetinaNet):
    """RetinaNet's anchor-based branch, the paper's anchor-free branch, or both on shared towers.

    `compute_losses` and `find_candidates` take padded tensors and never wait for the device, so the
    same code runs eagerly, compiled and as a CUDA graph.
    """

    @configurable
    def __init__(
        self,
        *,
        fsaf_head: FSAFHead | None,
        bottom_up_path: nn.Module | None = None,
        clip_before_nms: bool = False,
        precision: str = "auto",
        compile_prediction: bool = False,
        cuda_graphs: bool = True,
        **kwargs: Any,
    ) -> None:
        """Takes RetinaNet's arguments, with `Towers` as its `head`, and:

        Args:
            fsaf_head: the anchor-free branch, or None for RetinaNet's alone.
            bottom_up_path: a module between the pyramid and the towers.
            clip_before_nms: whether NMS compares only the parts of boxes inside the image.
            precision: the network's number type: "auto", "bfloat16", "float16" or "float32".
            compile_prediction: whether `find_candidates` is compiled at its first call.
            cuda_graphs: whether prediction may be recorded and replayed on a GPU.
        """
        super().__init__(**kwargs)
        self.fsaf_head = fsaf_head
        self.bottom_up_path = bottom_up_path or nn.Identity()
        self.anchor_branch = None
        if hasattr(self.head, "cls_score"):
            self.anchor_branch = AnchorBranch(
                strides=self.anchor_generator.strides,
                matcher=self.anchor_matcher,
                box_transform=self.box2box_transform,
                focal_loss=FocalLoss(self.focal_loss_alpha, self.focal_loss_gamma),
                box_loss_type=self.box_reg_loss_type,
                smooth_l1_beta=self.smooth_l1_beta,
            )
        self.clip_before_nms = clip_before_nms
        self.precision = precision
        self.unlimited_above = 1.0
        self._least_objects = 2 if compile_prediction else 1  # 1 would be compiled separately.
        self.weights_guard = WeightsGuard(self)
        self.fast_prediction = FastPrediction(compile_prediction, cuda_graphs)
        speed_up_layers(self, precision)
        if isinstance(self.head, Towers) and reads_only_neighbours(self.head.bbox_subnet):
            expect_sparse_gradients(self.head.bbox_subnet)  # Only positive cells have a box loss.

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return model_arguments(cfg)

    def forward(self, batched_inputs: Inputs) -> dict[str, Tensor] | list[dict[str, Instances]]:
        """Detectron2's model interface: losses in training, detections otherwise."""
        if self.training:
            return self.compute_losses(*self.training_batch(batched_inputs))
        self.weights_guard.check()
        images = pad_images(batched_inputs, self.backbone.size_divisibility, self.device)
        per_level = self.test_topk_candidates
        with torch.no_grad():
            while True:
                candidates = self.fast_prediction(self, images, per_level)
                if not may_hide_more(candidates, per_level, self.unlimited_above):
                    break
                per_level *= 16
        found = detections(
            candidates,
            [tuple(entry["image"].shape[-2:]) for entry in batched_inputs],
            self.test_score_thresh,
            self.test_nms_thresh,
            self.max_detections_per_image,
            self.unlimited_above,
        )
        return [{"instances": _rescaled(*pair)} for pair in zip(found, batched_inputs, strict=True)]

    @property
    def steps_on_tensors(self) -> bool:
        """Whether `training_batch` and `compute_losses` are all that `forward` does in training."""
        return getattr(self.forward, "__func__", None) is FSAF.forward

    def set_score_threshold(self, threshold: float) -> None:
        self.test_score_thresh = threshold

    def keep_all_above(self, score: float) -> None:
        """Lift the limits on candidates and detections for those with a higher score."""
        self.unlimited_above = score

    def training_batch(self, batched_inputs: Inputs) -> tuple[Images, Objects]:
        """The arguments of `compute_losses`."""
        self.weights_guard.release_if_learning()
        images = pad_images(batched_inputs, self.backbone.size_divisibility, self.device)
        return images, pad_objects(
            batched_inputs, self.num_classes, self.device, self._least_objects
        )

    def compute_losses(self, images: Images, objects: Objects) -> dict[str, Tensor]:
        """The paper's total, L = L_ab + λ (L_af_cls + L_af_reg), term by term."""
        anchor_based, anchor_free = self.predict_densely(images)
        losses: dict[str, Tensor] = {}
        with autocast_to(self.device, torch.float32):
            if self.anchor_branch and anchor_based:
                losses |= self.anchor_branch.losses(anchor_based, objects)
            if self.fsaf_head and anchor_free:
                losses |= self.fsaf_head.compute_losses(anchor_free, objects)
        return losses

    @torch.no_grad()
    def inspect_selection(
        self, batched_inputs: Inputs
    ) -> tuple[Objects, CellPredictions, Selection]:
        """What the anchor-free branch would choose for these labelled inputs."""
        images, objects = self.training_batch(batched_inputs)
        _, predictions = self.predict_densely(images)
        assert self.fsaf_head and predictions, "only the anchor-free branch selects levels"
        return objects, predictions, self.fsaf_head.select_levels(predictions, objects)

    def find_candidates(
        self, images: Images, per_level: int, least_score: float = 0.0
    ) -> Candidates:
        """The `per_level` best boxes of each branch on each level, best first."""
        anchor_based, anchor_free = self.predict_densely(images, least_score)
        found = []
        if self.anchor_branch and anchor_based:
            found += self.anchor_branch.candidates(anchor_based, per_level)
        if self.fsaf_head and anchor_free:
            found += self.fsaf_head.candidates(anchor_free, per_level)
        return merge([clipped(x, images.sizes) for x in found] if self.clip_before_nms else found)

    def predict_densely(
        self, images: Images, least_score: float = 0.0
    ) -> tuple[AnchorPredictions | None, CellPredictions | None]:
        """The network: the outputs of the anchor-based and of the anchor-free branch.

        At a cell that has no score above `least_score`, the boxes may be anything.
        """
        with autocast(self.device, self.precision):
            features = self.backbone(images.normalized(self.pixel_mean, self.pixel_std))
            pyramid = self.bottom_up_path([features[name] for name in self.head_in_features])
            if least_score and self._can_skip_boxes(pyramid[0]):
                return self._predict_classes_first(pyramid, least_score)
            cls_features, box_features = self.head(pyramid)
            return (
                self._predict_from_anchors(self._anchor_logits(cls_features), box_features),
                self.fsaf_head(cls_features, box_features) if self.fsaf_head else None,
            )

    def _can_skip_boxes(self, features: Tensor) -> bool:
        """Scores must not depend on boxes, and nobody's code may expect the whole box tower."""
        head = self.fsaf_head
        return (
            runs_eagerly_on_cpu(features)
            and type(self.head) is Towers
            and reads_only_neighbours(self.head.bbox_subnet)
            and (head is None or (type(head) is FSAFHead and head.scores_by_class_alone))
            and not any(ModelWatch(x).has_hooks() for x in (self.head, head) if x)
        )

    def _predict_classes_first(
        self, pyramid: list[Tensor], least_score: float
    ) -> tuple[AnchorPredictions | None, CellPredictions | None]:
        """The box tower, a fifth of the paper's network, runs only around the likely cells."""
        cls_features, head = [self.head.cls_subnet(x) for x in pyramid], self.fsaf_head
        anchor_logits = self._anchor_logits(cls_features)
        cell_logits = [head.cls_logits(x) for x in cls_features] if head else []
        box_features = []
        for x, *logits in zip(pyramid, *filter(None, [anchor_logits, cell_logits]), strict=True):
            best = torch.stack([branch.amax(1) for branch in logits]).amax(0).float().sigmoid()
            box_features.append(run_at(self.head.bbox_subnet, x, best > least_score))
        return (
            self._predict_from_anchors(anchor_logits, box_features),
            head.predictions(cell_logits, box_features) if head else None,
        )

    def _anchor_logits(self, cls_features: list[Tensor]) -> list[Tensor]:
        return [self.head.cls_score(x) for x in cls_features] if self.anchor_branch else []

    def _predict_from_anchors(
        self, logits: list[Tensor], box_features: list[Tensor]
    ) -> AnchorPredictions | None:
        if not self.anchor_branch:
            return None
        return AnchorPredictions(
            anchor_grids(self.anchor_generator, logits),
            [flatten_level(x, self.num_classes) for x in logits],
            [flatten_level(self.head.bbox_pred(x), 4) for x in box_features],
        )


def _rescaled(instances: Instances, entry: dict[str, Any]) -> Instances:
    """In the pixels of the image before it was resized."""
    height, width = instances.image_size
    return detector_postprocess(instances, entry.get("height", height), entry.get("width", width))
