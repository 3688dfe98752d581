"""Turns the model's config keys into arguments, and refuses values that it could not honour."""

import math
from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone, RetinaNet, build_backbone

from ..config import (
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    Requirement,
    check_settings,
    one_of,
    variant,
)
from ..errors import UserError
from ..runtime import COMPILE_MODES, PRECISIONS
from .anchor_branch import BOX_LOSS_TYPES
from .backbones import pretrained_parts, remove_relu_before_p7
from .bottom_up_path import BottomUpPath
from .head import CLS_LOSSES, FSAFHead
from .losses import BOX_LOSSES
from .norms import use_cell_norms
from .selection import SELECTION_REGISTRY
from .towers import Towers

IN_32_GROUPS: Requirement = (lambda n: n > 0 and n % 32 == 0, "a multiple of 32, for GroupNorm")
FINITE: Requirement = (math.isfinite, "a finite number")
OFF: Requirement = (lambda value: not value, "off, since FSAF detects boxes only")


def model_arguments(cfg: CfgNode) -> dict[str, Any]:
    """The arguments of the META_ARCH "FSAF"."""
    check_model_settings(cfg)
    cfg = with_anchors_for_levels(cfg)
    # RetinaNet also builds a head of its own, which fails on GroupNorm in Detectron2 0.6.
    try:
        arguments = RetinaNet.from_config(variant(cfg, {"MODEL.RETINANET.NORM": ""}))
    except KeyError:
        level_shapes(cfg, build_backbone(cfg))  # explains it, if the cause is a missing level
        raise
    shapes, fsaf = level_shapes(cfg, arguments["backbone"]), cfg.MODEL.FSAF
    if not fsaf.RELU_BEFORE_P7:
        remove_relu_before_p7(arguments["backbone"])
    towers = Towers(cfg, shapes)
    head = FSAFHead(**fsaf_head_arguments(cfg, shapes)) if fsaf.ANCHOR_FREE else None
    path = BottomUpPath(shapes) if fsaf.BOTTOM_UP_PATH else None
    if fsaf.LAYER_NORM:  # Detectron2 0.6 cannot build a pyramid with it.
        for part in filter(None, [arguments["backbone"], path, towers]):
            use_cell_norms(part, shapes[0].channels, pretrained_parts(arguments["backbone"]))
    return arguments | {
        "head": towers,
        "fsaf_head": head,
        "bottom_up_path": path,
        "clip_before_nms": fsaf.CLIP_BEFORE_NMS,
        "precision": fsaf.PRECISION,
        "compile_prediction": fsaf.COMPILE == "always",
        "cuda_graphs": fsaf.CUDA_GRAPHS,
    }


def check_model_settings(cfg: CfgNode) -> None:
    if "FSAF" not in cfg.MODEL:
        raise UserError("The config has no MODEL.FSAF. Call fsaf.add_fsaf_config(cfg) first.")
    check_settings(
        cfg,
        {
            "MODEL.FSAF.ANCHOR_FREE": (
                lambda on: on or cfg.MODEL.FSAF.ANCHOR_BASED,
                "True when MODEL.FSAF.ANCHOR_BASED is False",
            ),
            "MODEL.BACKBONE.NAME": one_of(name for name, _ in BACKBONE_REGISTRY),
            "MODEL.FSAF.SELECTION": one_of(name for name, _ in SELECTION_REGISTRY),
            "MODEL.FSAF.EFFECTIVE_SCALE": (lambda scale: 0 < scale <= 1, "above 0 and at most 1"),
            "MODEL.FSAF.IGNORE_SCALE": FRACTION,
            "MODEL.FSAF.OFFSET_NORMALIZER": POSITIVE,
            "MODEL.FSAF.LOSS_WEIGHT": POSITIVE,
            "MODEL.FSAF.CLS_LOSS": one_of(CLS_LOSSES),
            "MODEL.FSAF.BOX_LOSS": one_of(BOX_LOSSES),
            "MODEL.FSAF.BOX_LOSS_WEIGHT": POSITIVE,
            "MODEL.FSAF.BOX_BINS": (lambda bins: bins == 0 or bins > 1, "0, or 2 or more"),
            "MODEL.FSAF.BOX_VOTING": (
                lambda on: not on or (cfg.MODEL.FSAF.BOX_BINS and not cfg.MODEL.FSAF.ANCHOR_BASED),
                "False with the anchor-based branch or without MODEL.FSAF.BOX_BINS",
            ),
            "MODEL.FSAF.BOX_BIAS": POSITIVE if cfg.MODEL.FSAF.BOX_BINS else FINITE,
            "MODEL.FSAF.CELL_CENTER": one_of([0.0, 0.5]),
            "MODEL.FSAF.PRECISION": one_of(PRECISIONS),
            "MODEL.FSAF.COMPILE": one_of(COMPILE_MODES),
            "MODEL.FPN.OUT_CHANNELS": IN_32_GROUPS if cfg.MODEL.FPN.NORM == "GN" else POSITIVE,
            "MODEL.RETINANET.NUM_CLASSES": POSITIVE,
            "MODEL.RETINANET.NUM_CONVS": POSITIVE,
            "MODEL.RETINANET.NORM": one_of(["", "GN", "BN", "SyncBN", "FrozenBN"]),
            "MODEL.RETINANET.PRIOR_PROB": (lambda p: 0 < p < 1, "above 0 and below 1"),
            "MODEL.RETINANET.FOCAL_LOSS_ALPHA": (lambda alpha: alpha <= 1, "at most 1"),
            "MODEL.RETINANET.FOCAL_LOSS_GAMMA": NOT_NEGATIVE,
            "MODEL.RETINANET.BBOX_REG_LOSS_TYPE": one_of(BOX_LOSS_TYPES),
            "MODEL.RETINANET.SCORE_THRESH_TEST": FRACTION,
            "MODEL.RETINANET.NMS_THRESH_TEST": FRACTION,
            "MODEL.RETINANET.TOPK_CANDIDATES_TEST": POSITIVE,
            "MODEL.ANCHOR_GENERATOR.NAME": one_of(["DefaultAnchorGenerator"]),
            "MODEL.MASK_ON": OFF,
            "MODEL.KEYPOINT_ON": OFF,
            "MODEL.LOAD_PROPOSALS": OFF,
            "TEST.DETECTIONS_PER_IMAGE": POSITIVE,
            "VIS_PERIOD": (lambda period: period == 0, "0, since RetinaNet draws nothing"),
        },
    )


def with_anchors_for_levels(cfg: CfgNode) -> CfgNode:
    """A config whose anchor sizes fit its levels, when a level was added or removed."""
    anchors, levels = cfg.MODEL.ANCHOR_GENERATOR, cfg.MODEL.RETINANET.IN_FEATURES
    if len(anchors.SIZES) in (1, len(levels)):
        return cfg
    stock = {f"p{n}": [2 ** (n + 2) * 2 ** (i / 3) for i in range(3)] for n in range(2, 9)}
    rounded = [[round(size, 2) for size in sizes] for sizes in (*anchors.SIZES, *stock.values())]
    if rounded[: len(anchors.SIZES)] != rounded[-6:-1] or not stock.keys() >= set(levels):
        raise UserError(
            f"MODEL.ANCHOR_GENERATOR.SIZES has {len(anchors.SIZES)} lists of sizes, but "
            f"MODEL.RETINANET.IN_FEATURES has {len(levels)} levels. Give one list per level."
        )
    return variant(cfg, {"MODEL.ANCHOR_GENERATOR.SIZES": [stock[level] for level in levels]})


def level_shapes(cfg: CfgNode, backbone: Backbone) -> list[ShapeSpec]:
    offered, wanted = backbone.output_shape(), list(cfg.MODEL.RETINANET.IN_FEATURES)
    by_stride = sorted(offered, key=lambda name: offered[name].stride)
    if not wanted or wanted != [name for name in by_stride if name in wanted]:
        raise UserError(
            f"MODEL.RETINANET.IN_FEATURES is {wanted}, but must be some of the backbone's levels, "
            f"in their order: {by_stride}. MODEL.FPN.IN_FEATURES adds finer ones."
        )
    return [offered[name] for name in wanted]


def fsaf_head_arguments(cfg: CfgNode, shapes: list[ShapeSpec]) -> dict[str, Any]:
    fsaf, retinanet = cfg.MODEL.FSAF, cfg.MODEL.RETINANET
    return {
        "in_channels": shapes[0].channels,
        "strides": [shape.stride for shape in shapes],
        "num_classes": retinanet.NUM_CLASSES,
        "focal_alpha": retinanet.FOCAL_LOSS_ALPHA,
        "focal_gamma": retinanet.FOCAL_LOSS_GAMMA,
        "prior_prob": retinanet.PRIOR_PROB,
        "selection": fsaf.SELECTION,
        "effective_scale": fsaf.EFFECTIVE_SCALE,
        "ignore_scale": fsaf.IGNORE_SCALE,
        "offset_normalizer": fsaf.OFFSET_NORMALIZER,
        "loss_weight": fsaf.LOSS_WEIGHT,
        "cls_loss": fsaf.CLS_LOSS,
        "box_loss": fsaf.BOX_LOSS,
        "box_loss_weight": fsaf.BOX_LOSS_WEIGHT,
        "box_bins": fsaf.BOX_BINS,
        "box_voting": fsaf.BOX_VOTING,
        "centerness": fsaf.CENTERNESS,
        "box_bias": fsaf.BOX_BIAS,
        "cell_center": fsaf.CELL_CENTER,
    }
