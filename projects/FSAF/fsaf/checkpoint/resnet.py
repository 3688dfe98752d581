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


def from_torchvision(weights: dict[str, Tensor], card: Card | None) -> dict[str, Any]:
    """A checkpoint for Detectron2's loader, with the statistics on timm's card, if any."""
    # The flag makes Detectron2 find the ResNet wherever the model keeps it.
    content = {
        "model": rename_resnet_weights(weights),
        "__author__": "torchvision",
        "matching_heuristics": True,
    }
    return content | {"conventions": card.settings()} if card else content
