"""The method. Read `meta_arch`, then `head`; `structures` names the tensors and dimensions.

The head's steps are tensor functions: `regions`, `selection`, `targets`, `losses` and `voting`.
"""

from .backbones import build_tiny_resnet_fpn_backbone
from .fcos import FCOS
from .head import FSAFHead
from .meta_arch import FSAF
from .selection import SELECTION_REGISTRY
from .structures import Objects

__all__ = [
    "FCOS",
    "FSAF",
    "SELECTION_REGISTRY",
    "FSAFHead",
    "Objects",
    "build_tiny_resnet_fpn_backbone",
]
