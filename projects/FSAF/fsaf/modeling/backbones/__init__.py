"""Networks that turn an image into a feature pyramid, and what each says about itself."""

from .description import pretrained_depths, pretrained_parts
from .from_timm import build_timm_backbone
from .resnet import build_tiny_resnet_fpn_backbone, remove_relu_before_p7

__all__ = [
    "build_timm_backbone",
    "build_tiny_resnet_fpn_backbone",
    "pretrained_depths",
    "pretrained_parts",
    "remove_relu_before_p7",
]
