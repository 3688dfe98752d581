"""A trained model from its checkpoint, ready to predict."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.config import CfgNode
from detectron2.modeling import build_model

from ..checkpoint import Checkpointer, find_checkpoint, read_checkpoint, stored_config
from ..config import apply_overrides, as_overrides, editable_copy
from ..modeling import SELECTION_REGISTRY
from ..runtime import fix_weights, network_dtype, reuse_freed_memory


class Loaded(NamedTuple):
    model: Any
    cfg: CfgNode  # frozen
    display_threshold: float | None  # the confidence threshold with the best F1 on validation


def load_model(model: str | Path, settings: Mapping[str, Any]) -> Loaded:
    """A run folder's best checkpoint, or one checkpoint file, with the user's config settings."""
    content = read_checkpoint(file := find_checkpoint(model))
    cfg = stored_config(file, content)
    apply_overrides(cfg, as_overrides(settings))
    cfg.freeze()
    return Loaded(trained_model(cfg), cfg, content.get("display_threshold"))


def trained_model(cfg: CfgNode) -> Any:
    """The model of MODEL.WEIGHTS, made ready to predict with them and with no others."""
    cfg = editable_copy(cfg)
    if cfg.MODEL.FSAF.SELECTION not in SELECTION_REGISTRY:  # Only training needs the rule.
        cfg.MODEL.FSAF.SELECTION = "online"
    model = build_model(cfg).eval()
    Checkpointer(model, cfg).load_whole(cfg.MODEL.WEIGHTS)
    fix_weights(model, network_dtype(model.device, cfg.MODEL.FSAF.PRECISION))
    if model.device.type == "cpu":
        reuse_freed_memory()
    return model
