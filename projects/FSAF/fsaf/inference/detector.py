"""A model made safe to call on any list of images."""

from typing import Any

from detectron2.config import CfgNode
from torch import nn

from ..data.batching import equal_batches
from ..data.scale import tile_side
from ..modeling.batch import Inputs
from ..runtime import explaining_lack_of_memory
from .augmented import AugmentedModel
from .tiled import TiledModel

LESS_MEMORY = "Lower INPUT.MIN_SIZE_TEST and INPUT.MAX_SIZE_TEST, or set MODEL.DEVICE to cpu."


class BatchedModel(nn.Module):
    """Batches the inputs so that no image's detections depend on the others."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.training = model.training  # Detectron2's evaluation restores this mode afterwards.

    def forward(self, batched_inputs: Inputs) -> list[dict[str, Any]]:
        outputs: dict[int, dict[str, Any]] = {}
        with explaining_lack_of_memory(LESS_MEMORY):
            for batch in batches_for(self.model, batched_inputs):
                found = self.model([batched_inputs[index] for index in batch])
                outputs.update(zip(batch, found, strict=True))
        return [outputs[index] for index in range(len(batched_inputs))]


def batches_for(model: Any, inputs: Inputs) -> list[list[int]]:
    """Indices of the inputs that may share a batch. A model with no backbone gets one at a time."""
    if not hasattr(model, "backbone"):
        return [[index] for index in range(len(inputs))]
    sizes = [entry["image"].shape[-2:] for entry in inputs]
    return equal_batches(sizes, max(1, model.backbone.size_divisibility), model.device.type)


def as_detector(cfg: CfgNode, model: nn.Module) -> nn.Module:
    """With tiles for images that need them, and multi-scale testing if TEST.AUG.ENABLED is set.

    A user's own wrapper gets its batches as they come.
    """
    detector = BatchedModel(model) if hasattr(model, "backbone") else model
    unlimited_above = getattr(model, "unlimited_above", 1.0)
    if tile_side(cfg.INPUT):
        detector = TiledModel(cfg, detector, unlimited_above)
    return AugmentedModel(cfg, detector, unlimited_above) if cfg.TEST.AUG.ENABLED else detector
