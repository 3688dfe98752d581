"""ResNets in torchvision's and timm's layout."""

import json
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import UserError

# Others, such as timm's anti-aliased ones, may have the same weights' names but other layers.
_PLAIN = r"(tv_|wide_)?(resnet|resnext)\d+(_\d+x\d+d|_2)?"


def rename_resnet_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """To Detectron2's names, without the classifier."""
    renamed = {}
    for name, value in weights.items():
        name = name.removeprefix("module.")
        if name.startswith("fc.") or name.endswith("num_batches_tracked"):
            continue
        name, in_stage = re.subn(r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}", name)
        name = re.sub(r"\bbn(\d)", r"conv\1.norm", name)
        name = name.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
        renamed[name if in_stage else f"stem.{name}"] = value
    return renamed


def from_torchvision(weights: dict[str, Tensor], file: Path) -> dict[str, Any]:
    """A checkpoint for Detectron2's loader, with the statistics in timm's config.json, if any."""
    # The flag makes Detectron2 find the ResNet wherever the model keeps it.
    content = {
        "model": rename_resnet_weights(weights),
        "__author__": "torchvision",
        "matching_heuristics": True,
    }
    beside = file.with_name("config.json")
    try:
        card = json.loads(beside.read_bytes())
        architecture, statistics = card["architecture"], card["pretrained_cfg"]
        mean, std = ([round(255 * x, 6) for x in statistics[key]] for key in ("mean", "std"))
    except (FileNotFoundError, KeyError):  # None is there, or it is not timm's.
        return content
    except (ValueError, TypeError) as error:
        raise UserError(f"{beside} is not JSON as timm writes it. Mend or move it.") from error
    if not re.fullmatch(_PLAIN, architecture):
        raise UserError(
            f"{file} is timm's {architecture}, which Detectron2's ResNet cannot reproduce. Use a "
            "plain ResNet or ResNeXt, such as hf://timm/resnet50.tv_in1k."
        )
    return content | {"conventions": {"MODEL.PIXEL_MEAN": mean, "MODEL.PIXEL_STD": std}}
