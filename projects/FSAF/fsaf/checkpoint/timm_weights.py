"""Weights as timm publishes them: a state dict, and beside it a card that names the network."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from detectron2.modeling import build_backbone
from torch import Tensor, nn

from ..config import as_overrides, load_config
from ..errors import UserError, some_of
from ..modeling.backbones import pretrained_parts

# Others, such as timm's anti-aliased ones, may have the same weights' names but other layers.
_PLAIN_RESNET = r"(tv_|wide_)?(resnet|resnext)(18|34|50|101|152)(_\d+x\d+d|_2)?"
_ODD_SHAPE = (1, 3, 96, 160)  # on which a network that is tied to one size fails


class Card(NamedTuple):
    """What timm's config.json says. The statistics are for RGB values from 0 to 255."""

    architecture: str
    pixel_mean: list[float]
    pixel_std: list[float]

    @property
    def is_plain_resnet(self) -> bool:
        """Whether Detectron2's own ResNet reproduces it."""
        return bool(re.fullmatch(_PLAIN_RESNET, self.architecture))

    def settings(self) -> dict[str, Any]:
        """The config keys under which the weights compute what they were trained to."""
        pixels = {"MODEL.PIXEL_MEAN": self.pixel_mean, "MODEL.PIXEL_STD": self.pixel_std}
        if self.is_plain_resnet:
            return pixels
        network = {
            "MODEL.BACKBONE.NAME": "build_timm_backbone",
            "MODEL.TIMM.NAME": self.architecture,
        }
        return network | {"INPUT.FORMAT": "RGB"} | pixels


def card_beside(file: Path) -> Card | None:
    beside = file.with_name("config.json")
    try:
        card = json.loads(beside.read_bytes())
        architecture, statistics = card["architecture"], card["pretrained_cfg"]
        mean, std = ([round(255 * x, 6) for x in statistics[key]] for key in ("mean", "std"))
    except (FileNotFoundError, KeyError):  # None is there, or it is not timm's.
        return None
    except (ValueError, TypeError) as error:
        raise UserError(f"{beside} is not JSON as timm writes it. Mend or move it.") from error
    return Card(architecture, mean, std)


@torch.no_grad()
def from_timm(weights: dict[str, Tensor], card: Card, file: Path) -> dict[str, Any]:
    """A checkpoint under our model's names, which Detectron2's own loader takes as well."""
    cfg = load_config("fsaf_plus_R_18_small", as_overrides(card.settings()))
    with torch.random.fork_rng([]):  # A run must not depend on whether it converts the weights.
        backbone = build_backbone(cfg).eval()
        theirs = _loaded_by_timm(weights, card, file)
    try:
        backbone(torch.zeros(_ODD_SHAPE))
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"timm's {card.architecture} gives no feature pyramid for images of any size "
            f"({error}). Choose another network."
        ) from error
    (part,) = pretrained_parts(backbone)
    prefix = next(name for name, module in backbone.named_modules() if module is part)
    renamed = _under_names_of(part, theirs, file)
    return {
        "model": {f"backbone.{prefix}.{name}": value for name, value in renamed.items()},
        "__author__": "timm",
        "conventions": card.settings(),
    }


def _loaded_by_timm(weights: dict[str, Tensor], card: Card, file: Path) -> dict[str, Tensor]:
    """timm updates the layouts of its older files, and refuses weights of another network."""
    import timm

    try:
        return timm.create_model(
            card.architecture,
            pretrained=True,
            pretrained_cfg_overlay={"state_dict": weights, "custom_load": False},
            num_classes=0,
        ).state_dict()
    except (RuntimeError, KeyError) as error:
        raise UserError(
            f"{file} does not hold the weights of timm's {card.architecture}, which the "
            "config.json beside it names. Keep each file in a folder with its own config.json."
        ) from error


def _under_names_of(part: nn.Module, weights: dict[str, Tensor], file: Path) -> dict[str, Tensor]:
    """Wrappers put names in front of a network's own, and may write its `.` as `_`."""
    flat = {name.replace(".", "_"): value for name, value in weights.items()}
    renamed = {}
    for name in part.state_dict():
        words = name.split(".")
        endings = ("_".join(words[start:]) for start in range(3))
        renamed[name] = next((flat[x] for x in endings if x in flat), None)
    if missing := [name for name, value in renamed.items() if value is None]:
        raise UserError(f"{file} has no weights for {some_of(missing, 3)}. Choose another network.")
    return {name: value for name, value in renamed.items() if value is not None}
