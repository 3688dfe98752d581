"""Detectron2's FCOS, built from a yaml as the META_ARCH "FCOS": a baseline to set beside FSAF."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, build_backbone
from detectron2.modeling.meta_arch import fcos
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor

from ..runtime import autocast, speed_up_layers
from .batch import Inputs, check_objects
from .guard import WeightsGuard
from .norms import tower_norm
from .settings import check_model_settings, level_shapes

MOST_CANDIDATES = 20_000  # on each level, in a crowd


@META_ARCH_REGISTRY.register()
class FCOS(fcos.FCOS):
    """It reads the `MODEL.RETINANET` keys that apply, `MODEL.FSAF.CENTERNESS` and `PRECISION`."""

    test_score_thresh: float
    max_detections_per_image: int
    unlimited_above = 1.0

    @configurable
    def __init__(self, *, centerness: bool = True, precision: str = "auto", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.centerness = centerness
        self.precision = precision
        if not centerness:
            self.head.ctrness = _AlwaysCentral()
        self.set_score_threshold(self.test_score_thresh)
        self.weights_guard = WeightsGuard(self)
        speed_up_layers(self, precision)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        check_model_settings(cfg)
        backbone, keys = build_backbone(cfg), cfg.MODEL.RETINANET
        shapes = level_shapes(cfg, backbone)
        return {
            "backbone": backbone,
            "head": fcos.FCOSHead(
                input_shape=shapes,
                num_classes=keys.NUM_CLASSES,
                conv_dims=[shapes[0].channels] * keys.NUM_CONVS,
                norm=tower_norm(keys.NORM),
                prior_prob=keys.PRIOR_PROB,
            ),
            "head_in_features": keys.IN_FEATURES,
            "num_classes": keys.NUM_CLASSES,
            "focal_loss_alpha": keys.FOCAL_LOSS_ALPHA,
            "focal_loss_gamma": keys.FOCAL_LOSS_GAMMA,
            "test_score_thresh": keys.SCORE_THRESH_TEST,
            "test_topk_candidates": keys.TOPK_CANDIDATES_TEST,
            "test_nms_thresh": keys.NMS_THRESH_TEST,
            "max_detections_per_image": cfg.TEST.DETECTIONS_PER_IMAGE,
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "centerness": cfg.MODEL.FSAF.CENTERNESS,
            "precision": cfg.MODEL.FSAF.PRECISION,
        }

    def set_score_threshold(self, threshold: float) -> None:
        # Without centre-ness the base class compares the score's root; see forward_inference.
        self.test_score_thresh = threshold if self.centerness else threshold**0.5

    def keep_all_above(self, score: float) -> None:
        """As FSAF's. The base class keeps all that pass the threshold, and the limit comes last."""
        if self.unlimited_above == 1:
            self._limit = self.max_detections_per_image
        self.unlimited_above = score
        self.test_topk_candidates = self.max_detections_per_image = MOST_CANDIDATES

    def forward(self, batched_inputs: Inputs) -> Any:
        if self.training:
            check_objects(batched_inputs, self.num_classes)
            self.weights_guard.release_if_learning()
        else:
            self.weights_guard.check()
        learning = self.training and torch.is_grad_enabled()
        with autocast(self.device, self.precision), torch.set_grad_enabled(learning):
            return super().forward(batched_inputs)

    def forward_training(
        self,
        images: ImageList,
        features: list[Tensor],
        predictions: list[list[Tensor]],
        gt_instances: list[Instances],
    ) -> dict[str, Tensor]:
        # Detectron2 0.6 fails on an image with no boxes. One outside it matches nothing.
        outside = Instances(
            (1, 1),
            gt_boxes=Boxes(self.pixel_mean.new_tensor([[-2, -2, -1, -1]])),
            gt_classes=torch.zeros(1, dtype=torch.int64, device=self.device),
        )
        gt_instances = [instances if len(instances) else outside for instances in gt_instances]
        # TorchScript would rewrite the focal loss after a few calls, so resuming would be inexact.
        with autocast(self.device, "float32"), torch.jit.optimized_execution(False):
            losses = super().forward_training(images, features, _float(predictions), gt_instances)
        if not self.centerness:
            del losses["loss_fcos_ctr"]
        return losses

    def forward_inference(
        self, images: ImageList, features: list[Tensor], predictions: list[list[Tensor]]
    ) -> list[Instances]:
        with autocast(self.device, "float32"):
            results = super().forward_inference(images, features, _float(predictions))
        if not self.centerness:  # The base class gave the root of the class score times 1.
            for instances in results:
                instances.scores = instances.scores**2
        if self.unlimited_above < 1:
            strong = (int((x.scores > self.unlimited_above).sum()) for x in results)
            results = [x[: max(self._limit, n)] for x, n in zip(results, strong, strict=True)]
        return results


class _AlwaysCentral(torch.nn.Module):
    """A logit whose sigmoid is 1, in place of the centre-ness convolution."""

    def forward(self, features: Tensor) -> Tensor:
        return torch.full_like(features[:, :1], 30)


def _float(predictions: list[list[Tensor]]) -> list[list[Tensor]]:
    return [[level.float() for level in output] for output in predictions]
