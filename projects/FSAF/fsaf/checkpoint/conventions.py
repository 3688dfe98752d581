"""Keys under whose other values weights load cleanly, and then compute nonsense."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from detectron2.config import CfgNode

from ..config import flatten, setting
from ..errors import UserError
from .resnet import resnet_architecture
from .value import Checkpoint

TORCHVISION = {
    "INPUT.FORMAT": "RGB",
    "MODEL.PIXEL_MEAN": [123.675, 116.28, 103.53],
    "MODEL.PIXEL_STD": [58.395, 57.12, 57.375],
    "MODEL.RESNETS.STRIDE_IN_1X1": False,
}
CAFFE = {  # Detectron2's defaults, and its model zoo's
    "INPUT.FORMAT": "BGR",
    "MODEL.PIXEL_MEAN": [103.53, 116.28, 123.675],
    "MODEL.PIXEL_STD": [1.0, 1.0, 1.0],
    "MODEL.RESNETS.STRIDE_IN_1X1": True,
}
OF_OUR_HEAD = [
    *(f"MODEL.FSAF.{key}" for key in ("OFFSET_NORMALIZER", "BOX_BINS", "CELL_CENTER")),
    *(f"MODEL.FSAF.{key}" for key in ("RELU_BEFORE_P7", "BOTTOM_UP_PATH", "LAYER_NORM")),
]
# A user may train on with other anchors on purpose, so these are taken but never insisted on.
OF_ANCHORS = [
    *(f"MODEL.ANCHOR_GENERATOR.{key}" for key in ("SIZES", "ASPECT_RATIOS", "OFFSET")),
    "MODEL.RETINANET.BBOX_REG_WEIGHTS",
]
OF_TOWERS = ("MODEL.RETINANET.NORM", "MODEL.RETINANET.NUM_CONVS", "MODEL.FPN.OUT_CHANNELS")
STEM = "backbone.bottom_up.stem.conv1"


def conventions_of(checkpoint: Checkpoint, cfg: CfgNode) -> dict[str, Any]:
    """Those that a model built from `cfg` lacks, and needs in order to go on from these weights."""
    wanted = {**_resnet_of(checkpoint, cfg), **(_known(checkpoint, cfg) or checkpoint.guessed)}
    return {key: value for key, value in wanted.items() if not _same(setting(cfg, key), value)}


def check_conventions(checkpoint: Checkpoint, cfg: CfgNode) -> None:
    wrong = conventions_of(checkpoint, cfg).keys() & _known(checkpoint, cfg).keys() - {*OF_ANCHORS}
    if wrong:
        values = {key: x for key, x in _known(checkpoint, cfg).items() if key in wrong}
        raise UserError(f"{checkpoint.source} was trained with {_as_text(values)}. Set the same.")


def keeps_its_head(checkpoint: Checkpoint, cfg: CfgNode) -> bool:
    """Whether the towers of one of our checkpoints fit. If not, the whole head starts fresh."""
    return all(setting(checkpoint.config, key) == setting(cfg, key) for key in OF_TOWERS)


def guess_conventions(file: Path, content: Mapping[str, Any]) -> dict[str, Any]:
    """For a detector from Detectron2's own trainer, which records none."""
    if (
        content.keys() & {"format_version", "__author__"}
        or f"{STEM}.weight" not in content["model"]
    ):
        return {}
    return _from_stem(content["model"]) | _from_config_beside(file, content)


def _known(checkpoint: Checkpoint, cfg: CfgNode) -> dict[str, Any]:
    """What the file itself says, or its author's rule."""
    if checkpoint.is_ours:
        of_head = [*OF_OUR_HEAD, *OF_ANCHORS] if keeps_its_head(checkpoint, cfg) else []
        return {key: setting(checkpoint.config, key) for key in (*TORCHVISION, *of_head)}
    content = checkpoint.content
    author = content.get("__author__")
    if author == "timm":
        return content["conventions"]
    if author == "torchvision":
        return TORCHVISION | content.get("conventions", {})
    return _caffe(content["model"]) if author in ("Caffe2", "Detectron2 Model Zoo") else {}


def _resnet_of(checkpoint: Checkpoint, cfg: CfgNode) -> dict[str, Any]:
    """A ResNet's weights choose Detectron2's ResNet, as those of timm's other networks do."""
    author, keys = checkpoint.content.get("__author__"), dict[str, Any]()
    if author in ("torchvision", "Caffe2") and cfg.MODEL.BACKBONE.NAME == "build_timm_backbone":
        keys["MODEL.BACKBONE.NAME"] = "build_retinanet_resnet_fpn_backbone"
    if author == "torchvision":
        keys |= resnet_architecture(checkpoint.content["model"])
    return keys


def _caffe(weights: dict[str, Any]) -> dict[str, Any]:
    """FAIR's ResNeXts have their stride in the 3×3, and that of width 8 takes scaled pixels."""
    names = ("res2_0_branch2b_w", "backbone.bottom_up.res2.0.conv2.weight")
    outputs, inputs = next((weights[name].shape[:2] for name in names if name in weights), (1, 1))
    scaled = {"MODEL.PIXEL_STD": [57.375, 57.12, 58.395]} if (outputs, inputs) == (256, 8) else {}
    return CAFFE | {"MODEL.RESNETS.STRIDE_IN_1X1": inputs == outputs} | scaled


def _from_config_beside(file: Path, content: Mapping[str, Any]) -> dict[str, Any]:
    """Detectron2's scripts leave config.yaml beside their checkpoints."""
    beside = file.with_name("config.yaml")
    if not beside.is_file():
        return {}
    try:
        values = dict(flatten(yaml.safe_load(beside.read_bytes())))
    except (yaml.YAMLError, AttributeError) as error:
        raise UserError(f"{beside} is not a config in plain YAML. Mend or move it.") from error
    if values.get("INPUT.FORMAT", "RGB") not in ("RGB", "BGR"):
        raise UserError(f"{beside}: INPUT.FORMAT must be RGB or BGR.")
    has_our_head = "fsaf_head.cls_logits.weight" in content["model"]
    if has_our_head != (values.get("MODEL.META_ARCHITECTURE") == "FSAF"):
        return {}  # It is another model's.
    return {key: values[key] for key in (*TORCHVISION, *OF_OUR_HEAD, *OF_ANCHORS) if key in values}


def _from_stem(weights: dict[str, Any]) -> dict[str, Any]:
    """The first BatchNorm shows whether a RetinaNet saw raw or scaled pixels."""
    variance = weights.get(f"{STEM}.norm.running_var")
    if variance is None or "fsaf_head.cls_logits.weight" in weights:
        return {}
    gain = np.square(np.asarray(weights[f"{STEM}.weight"])).sum()
    # Raw pixels have 3,400 times the variance of scaled ones.
    raw = np.asarray(variance).sum() > 200 * gain
    # Caffe's files have the statistics folded into the scale and the shift.
    folded = not np.asarray(weights[f"{STEM}.norm.running_mean"]).any()
    return _caffe(weights) if raw or folded else TORCHVISION


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    return first == second or (isinstance(first, float) and abs(first - second) < 1e-3)


def _as_text(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in settings.items())
