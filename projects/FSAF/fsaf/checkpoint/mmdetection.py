"""Turns a checkpoint of MMDetection's FSAF into one of ours."""

import ast
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detectron2.modeling import build_model
from torch import Tensor

from ..config import as_overrides, load_config
from ..console import logger
from ..errors import UserError, some_of
from .fine_tuning import coco_class_names
from .reading import read_file
from .resnet import rename_resnet_weights, resnet_architecture
from .stored import write_checkpoint

RENAMINGS = {
    r"neck\.lateral_convs\.(\d)\.conv": lambda m: f"backbone.fpn_lateral{int(m[1]) + 3}",
    r"neck\.fpn_convs\.([012])\.conv": lambda m: f"backbone.fpn_output{int(m[1]) + 3}",
    r"neck\.fpn_convs\.([34])\.conv": lambda m: f"backbone.top_block.p{int(m[1]) + 3}",
    r"bbox_head\.cls_convs\.(\d+)\.conv": lambda m: f"head.cls_subnet.{2 * int(m[1])}",
    r"bbox_head\.reg_convs\.(\d+)\.conv": lambda m: f"head.bbox_subnet.{2 * int(m[1])}",
    r"bbox_head\.retina_cls": lambda m: "fsaf_head.cls_logits",
    r"bbox_head\.retina_reg": lambda m: "fsaf_head.box_offsets",
}
LEFT_TOP_RIGHT_BOTTOM = [2, 0, 3, 1]  # of its top, bottom, left, right
CONVENTIONS = {
    "MODEL.FSAF.CELL_CENTER": 0.0,
    "MODEL.FSAF.RELU_BEFORE_P7": False,
    "MODEL.FSAF.CLIP_BEFORE_NMS": True,
}


def convert_mmdetection(source: Path, target: Path, overrides: Mapping[str, Any]) -> None:
    if target.suffix != ".pth":
        raise UserError(f"The name {target} must end in .pth.")
    content = read_file(source)
    theirs, meta = content.get("state_dict", content), content.get("meta", {})
    theirs = {name.removeprefix("module."): value for name, value in theirs.items()}
    if len(theirs.get("bbox_head.retina_reg.bias", [])) != 4:
        raise UserError(
            f"{source} is not a checkpoint of MMDetection's FSAF. A backbone, or Detectron2's "
            "RetinaNet, needs no conversion: give it to training as MODEL.WEIGHTS."
        )
    weights, text = _renamed(theirs), meta.get("cfg") or meta.get("config") or ""
    settings: dict[str, Any] = CONVENTIONS | _architecture(weights) | _settings_in(text)
    settings["MODEL.FSAF.CLASS_NAMES"] = _class_names(meta, settings["MODEL.RETINANET.NUM_CLASSES"])
    settings |= {**overrides, "MODEL.DEVICE": "cpu", "MODEL.WEIGHTS": str(source)}
    cfg = load_config("fsaf_anchor_free_R_50_FPN_1x", as_overrides(settings))
    if len(cfg.MODEL.FSAF.CLASS_NAMES) != cfg.MODEL.RETINANET.NUM_CLASSES:
        raise UserError(f"MODEL.FSAF.CLASS_NAMES needs {cfg.MODEL.RETINANET.NUM_CLASSES} names.")

    model = build_model(cfg)
    theirs, ours = ({k: v.shape for k, v in x.items()} for x in (weights, model.state_dict()))
    if misfits := sorted(key for key in theirs | ours if theirs.get(key) != ours.get(key)):
        raise UserError(f"{source} is not a plain ResNet FPN: it differs at {some_of(misfits, 3)}.")
    model.load_state_dict(weights)
    write_checkpoint(target, model, cfg, iteration=-1, display_threshold=None)
    if not text:
        logger.info(f"{source} carries no config, so MMDetection's stock settings are assumed.")
    logger.info(f"Wrote {target}, with the classes {some_of(cfg.MODEL.FSAF.CLASS_NAMES)}.")


def _renamed(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    resnet = {
        k.removeprefix("backbone."): v for k, v in theirs.items() if k.startswith("backbone.")
    }
    weights = {f"backbone.bottom_up.{k}": v for k, v in rename_resnet_weights(resnet).items()}
    for name, value in theirs.items():
        if not name.startswith("backbone."):
            for pattern, replacement in RENAMINGS.items():
                name = re.sub(pattern, replacement, name)
            weights[name] = value[LEFT_TOP_RIGHT_BOTTOM] if "box_offsets" in name else value
    return weights


def _architecture(weights: dict[str, Tensor]) -> dict[str, Any]:
    def count(pattern: str) -> int:
        return sum(bool(re.search(pattern, name)) for name in weights)

    return resnet_architecture(weights) | {
        "MODEL.FPN.OUT_CHANNELS": weights["fsaf_head.cls_logits.weight"].shape[1],
        "MODEL.RETINANET.NUM_CONVS": count(r"cls_subnet\.\d+\.weight"),
        "MODEL.RETINANET.NUM_CLASSES": len(weights["fsaf_head.cls_logits.bias"]),
    }


def _settings_in(config: str) -> dict[str, Any]:
    """From the text of its config, which is Python and so is searched, never run."""

    def last(name: str) -> Any:
        literal = r"(\[[-\d.,\se]*\]|\([\d,\s]*\)|'\w*'|True|False|[\d.]+(?:e-?\d+)?)"
        found = re.findall(rf"\b(?:{name})={literal}", config)
        return ast.literal_eval(found[-1]) if found else None

    if (source := last("add_extra_convs")) not in (None, True, "on_input"):
        raise UserError(f"Its P6 comes {source}, but Detectron2's comes from the backbone.")
    scale = last("img_scale|scale")
    settings = {
        "INPUT.FORMAT": {True: "RGB", False: "BGR"}.get(last("bgr_to_rgb|to_rgb")),
        "MODEL.PIXEL_MEAN": last("mean"),
        "MODEL.PIXEL_STD": last("std"),
        "MODEL.RESNETS.STRIDE_IN_1X1": last("style") == "caffe",
        "MODEL.FSAF.OFFSET_NORMALIZER": last("normalizer"),
        "MODEL.FSAF.RELU_BEFORE_P7": last("relu_before_extra_convs"),
        "MODEL.FSAF.CELL_CENTER": last("center_offset"),
        "MODEL.RETINANET.TOPK_CANDIDATES_TEST": last("nms_pre"),
        "MODEL.RETINANET.SCORE_THRESH_TEST": last("score_thr"),
        "MODEL.RETINANET.NMS_THRESH_TEST": last("iou_threshold|iou_thr"),
        "TEST.DETECTIONS_PER_IMAGE": last("max_per_img"),
    }
    if isinstance(scale, list | tuple):
        for part in ("TRAIN", "TEST"):
            settings |= {f"INPUT.MIN_SIZE_{part}": min(scale), f"INPUT.MAX_SIZE_{part}": max(scale)}
    return {key: value for key, value in settings.items() if value is not None}


def _class_names(meta: dict[str, Any], count: int) -> list[str]:
    named = {key.lower(): value for key, value in (meta | meta.get("dataset_meta", {})).items()}
    names, coco = list(named.get("classes") or coco_class_names()), coco_class_names()
    if [name.replace("_", " ") for name in names] == coco:  # as its older versions spell them
        names = coco
    return names if len(names) == count else [str(number) for number in range(count)]
