"""A trained model from its checkpoint, ready to predict."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model

from ..checkpoint import Checkpoint, Checkpointer, find_model
from ..config import variant
from ..modeling import SELECTION_REGISTRY
from ..planning import Purpose, Request, resolve
from ..planning.requirements import check_device
from ..runtime import fix_weights, network_dtype, own_generators, reuse_freed_memory
from .onnx_model import exported_model

UNVALIDATED_THRESHOLD = 0.4


class Loaded(NamedTuple):
    model: Any
    cfg: CfgNode  # frozen; its EXPLICIT_KEYS are those that the user set
    display_threshold: float | None  # the confidence threshold with the best F1 on validation
    checkpoint: Checkpoint


def load_model(
    model: str | Path, settings: Mapping[str, Any], image_size: int | None = None
) -> Loaded:
    """A run folder's best checkpoint, one checkpoint or an export, with the user's settings."""
    checkpoint = find_model(settings.get("MODEL.WEIGHTS", model))
    cfg = resolve(Request(None, settings, image_size), checkpoint, None, Purpose.USE).cfg
    check_device(cfg)
    return Loaded(trained_model(cfg, checkpoint), cfg, checkpoint.display_threshold, checkpoint)


def trained_model(cfg: CfgNode, checkpoint: Checkpoint) -> Any:
    """Made ready to predict with these weights and with no others."""
    if "graph" in checkpoint.content:
        return exported_model(cfg, checkpoint)
    if cfg.MODEL.FSAF.SELECTION not in SELECTION_REGISTRY:  # Only training needs the rule.
        cfg = variant(cfg, {"MODEL.FSAF.SELECTION": "online"})
    device = torch.device(cfg.MODEL.DEVICE)
    with own_generators(torch.device("cpu")):  # for the initial weights
        model = build_model(cfg).eval()
    Checkpointer(model, cfg).load_whole(checkpoint)
    fix_weights(model, network_dtype(device, cfg.MODEL.FSAF.PRECISION))
    if device.type == "cpu":
        reuse_freed_memory()
    return model
