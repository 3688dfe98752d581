"""ResNets in torchvision's and timm's layout."""

import re
from typing import Any

from torch import Tensor

from .timm_weights import Card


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


def resnet_architecture(weights: dict[str, Tensor]) -> dict[str, int]:
    """The keys of MODEL.RESNETS that fit weights under Detectron2's names, with any prefix."""

    def matching(pattern: str) -> list[Tensor]:
        return [value for name, value in weights.items() if re.search(pattern, name)]

    grouped = matching(r"res2\.0\.conv2\.weight")
    channels, width = grouped[0].shape[:2] if grouped else (64, 64)
    per_block = 3 if matching(r"res2\.0\.conv3\.weight") else 2
    depth = 2 + per_block * len(matching(r"res\d\.\d+\.conv1\.weight"))
    return {
        "MODEL.RESNETS.DEPTH": depth if depth in (18, 34, 101, 152) else 50,
        "MODEL.RESNETS.RES2_OUT_CHANNELS": 256 if per_block == 3 else 64,
        "MODEL.RESNETS.NUM_GROUPS": channels // width,
        "MODEL.RESNETS.WIDTH_PER_GROUP": width,
    }


def from_torchvision(weights: dict[str, Tensor], card: Card | None) -> dict[str, Any]:
    """A checkpoint for Detectron2's loader, with the statistics on timm's card, if any."""
    # The flag makes Detectron2 find the ResNet wherever the model keeps it.
    content = {
        "model": rename_resnet_weights(weights),
        "__author__": "torchvision",
        "matching_heuristics": True,
    }
    return content | {"conventions": card.settings()} if card else content
