"""FSAF for Detectron2. Importing this is quick: PyTorch loads when a name is first used."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .errors import UserError, require_detectron2

if TYPE_CHECKING:
    from detectron2.config import CfgNode

    from .api.check import check
    from .api.evaluate import evaluate
    from .api.export import export
    from .api.train import train
    from .data import register_dataset
    from .inference import Predictor
    from .modeling import SELECTION_REGISTRY, FSAFHead, Objects
    from .training import Trainer

__version__ = "0.2.0"
__all__ = [
    "SELECTION_REGISTRY",
    "FSAFHead",
    "Objects",
    "Predictor",
    "Trainer",
    "UserError",
    "add_fsaf_config",
    "check",
    "evaluate",
    "export",
    "register_dataset",
    "train",
]

_HOMES = {
    "SELECTION_REGISTRY": "modeling",
    "FSAFHead": "modeling",
    "Objects": "modeling",
    "Predictor": "inference",
    "Trainer": "training",
    "check": "api.check",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "register_dataset": "data",
    "train": "api.train",
}


def add_fsaf_config(cfg: CfgNode) -> None:
    """Add FSAF's keys to `cfg`, and teach Detectron2 our META_ARCHs and `hf://` weights."""
    for part in ("modeling", "checkpoint"):
        _load(part)
    _load("config").add_keys(cfg)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fsaf' has no attribute {name!r}")
    return getattr(_load(_HOMES[name]), name)


def _load(part: str) -> Any:
    require_detectron2()
    return importlib.import_module(f".{part}", __name__)
