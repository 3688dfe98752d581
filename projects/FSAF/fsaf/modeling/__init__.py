"""The method. Read `meta_arch`, then `head`; `structures` names the tensors and dimensions."""

from .backbone import build_tiny_resnet_fpn_backbone
from .head import FSAFHead
from .meta_arch import FSAF
from .structures import Objects

__all__ = ["FSAF", "FSAFHead", "Objects", "build_tiny_resnet_fpn_backbone"]
