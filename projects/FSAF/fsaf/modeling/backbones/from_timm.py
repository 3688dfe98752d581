"""A pyramid on any of timm's networks. timm is imported late, since that takes a second."""

from difflib import get_close_matches
from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone
from detectron2.modeling.backbone.fpn import LastLevelP6P7

from ...errors import UserError
from ...runtime import FastGELU
from .feature_maps import FeatureMaps
from .vit import ViTPyramid

# The files of timm's whose networks keep one stride throughout, and take any size on request.
PLAIN_VITS = ("vision_transformer", "deit", "eva")
SWINS = ("swin_transformer", "swin_transformer_v2")


@BACKBONE_REGISTRY.register()
def build_timm_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    """The architecture in MODEL.TIMM.NAME, with P3 to P7. Its weights come from MODEL.WEIGHTS."""
    import timm

    name, fpn, freeze_at = cfg.MODEL.TIMM.NAME, cfg.MODEL.FPN, cfg.MODEL.BACKBONE.FREEZE_AT
    if not timm.is_model(name):
        similar = get_close_matches(name, timm.list_models(), 1) or ["convnext_tiny"]
        raise UserError(
            f"MODEL.TIMM.NAME is {name!r}, which timm {timm.__version__} does not have. Upgrade "
            f"timm, or name one of its architectures, such as {similar[0]}."
        )
    if timm.models.is_model_in_modules(name, PLAIN_VITS):
        return ViTPyramid(_create(name, dynamic_img_size=True), fpn.OUT_CHANNELS, freeze_at)

    options = {"strict_img_size": False} if timm.models.is_model_in_modules(name, SWINS) else {}
    bottom_up = FeatureMaps(_create(name, features_only=True, **options), freeze_at)
    offered = list(bottom_up.output_shape())
    if not {*fpn.IN_FEATURES, "res5"} <= set(offered):
        raise UserError(
            f"timm's {name} has the feature maps {offered}, where res3 is the one at stride 8, "
            f"but MODEL.FPN.IN_FEATURES is {list(fpn.IN_FEATURES)}. Choose another network."
        )
    top_block = LastLevelP6P7(fpn.OUT_CHANNELS, fpn.OUT_CHANNELS, in_feature="p5")
    return FPN(bottom_up, fpn.IN_FEATURES, fpn.OUT_CHANNELS, fpn.NORM, top_block, fpn.FUSE_TYPE)


def _create(name: str, **options: Any) -> Any:
    import timm

    try:
        network = timm.create_model(name, pretrained=False, **options)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise UserError(
            f"timm's {name} gives no feature maps for images of any size ({error}). Choose "
            "another network."
        ) from error
    for module_name, module in list(network.named_modules()):
        if type(module) is timm.layers.GELU:
            network.set_submodule(module_name, FastGELU())
    # A few images are too few for batch statistics, as with the paper's ResNet.
    return timm.layers.freeze_batch_norm_2d(network)
