"""RetinaNet's head, opened up so that a second branch can read its towers."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling.meta_arch.retinanet import RetinaNetHead
from torch import Tensor, nn

from .norms import tower_norm


class Towers(RetinaNetHead):
    """The classification and box towers. RetinaNet's two outputs exist only if `anchor_based`."""

    @configurable
    def __init__(self, *, anchor_based: bool, norm: Any = "", **kwargs: Any) -> None:
        super().__init__(norm=tower_norm(norm), **kwargs)
        if not anchor_based:
            del self.cls_score, self.bbox_pred
        for module in self.modules():
            if isinstance(module, nn.ReLU):
                module.inplace = True

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: list[ShapeSpec]) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | {"anchor_based": cfg.MODEL.FSAF.ANCHOR_BASED}

    def forward(self, features: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [self.cls_subnet(x) for x in features], [self.bbox_subnet(x) for x in features]
