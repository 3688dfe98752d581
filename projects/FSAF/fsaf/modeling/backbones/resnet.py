"""Variants of Detectron2's backbone: a tiny one for the demo and tests, and MMDetection's P7."""

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, ResNet
from detectron2.modeling.backbone.fpn import LastLevelP6P7
from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem
from torch import Tensor

from ...errors import UserError


@BACKBONE_REGISTRY.register()
def build_tiny_resnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """A ResNet with one block per stage and of any width, which Detectron2's builder refuses."""
    resnets, fpn = cfg.MODEL.RESNETS, cfg.MODEL.FPN
    stem = BasicStem(input_shape.channels, resnets.STEM_OUT_CHANNELS, resnets.NORM)
    widths = [stem.out_channels] + [resnets.RES2_OUT_CHANNELS * factor for factor in (1, 2, 3, 4)]
    stages = [
        [BasicBlock(widths[n], widths[n + 1], stride=2 if n else 1, norm=resnets.NORM)]
        for n in range(4)
    ]
    bottom_up = ResNet(stem, stages, out_features=resnets.OUT_FEATURES)
    return FPN(
        bottom_up.freeze(cfg.MODEL.BACKBONE.FREEZE_AT),
        fpn.IN_FEATURES,
        fpn.OUT_CHANNELS,
        norm=fpn.NORM,
        top_block=LastLevelP6P7(widths[-1], fpn.OUT_CHANNELS),
        fuse_type=fpn.FUSE_TYPE,
    )


class _LinearP7(LastLevelP6P7):
    def forward(self, c5: Tensor) -> list[Tensor]:
        p6 = self.p6(c5)
        return [p6, self.p7(p6)]


def remove_relu_before_p7(backbone: FPN) -> None:
    if type(getattr(backbone, "top_block", None)) is not LastLevelP6P7:
        raise UserError("MODEL.FSAF.RELU_BEFORE_P7 must be True, as this backbone has no such P7.")
    backbone.top_block.__class__ = _LinearP7
