"""Predicts in tiles on an image that is too large for the network at the scale of training."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import detector_postprocess
from detectron2.structures import Instances
from torch import Tensor, nn
from torchvision.transforms.v2.functional import resize

from ..console import WithProgress
from ..data.scale import needs_tiles, tile_side
from ..modeling.batch import Inputs
from .tiling import merge_views, views_of

TILES_AT_ONCE = 8


class TiledModel(nn.Module):
    """Takes resized images, and passes on those of an ordinary size as they are."""

    def __init__(self, cfg: CfgNode, model: nn.Module, unlimited_above: float = 1.0) -> None:
        super().__init__()
        self.model = model
        self.training = model.training  # Detectron2's evaluation restores this mode afterwards.
        self._keys, self._side = cfg.INPUT, tile_side(cfg.INPUT)
        self.nms_threshold = cfg.MODEL.RETINANET.NMS_THRESH_TEST
        self.limit, self.unlimited_above = cfg.TEST.DETECTIONS_PER_IMAGE, unlimited_above

    def forward(self, batched_inputs: Inputs) -> list[dict[str, Any]]:
        large = [needs_tiles(self._keys, *entry["image"].shape[-2:]) for entry in batched_inputs]
        pairs = list(zip(batched_inputs, large, strict=True))
        ordinary = [entry for entry, is_large in pairs if not is_large]
        whole = iter(self.model(ordinary) if ordinary else [])
        return [
            {"instances": self._in_tiles(entry)} if is_large else next(whole)
            for entry, is_large in pairs
        ]

    def _in_tiles(self, entry: dict[str, Any]) -> Instances:
        image = entry["image"]
        height, width = image.shape[-2:]
        views, waiting = views_of(height, width, self._side), []
        found: list[Instances] = []
        for x0, y0, x1, y1 in WithProgress(views.tolist(), "Tiles", "tile"):
            view = self._within_a_tile(image[:, y0:y1, x0:x1])
            waiting.append({"image": view, "height": y1 - y0, "width": x1 - x0})
            if len(waiting) == TILES_AT_ONCE or len(found) + len(waiting) == len(views):
                found += [output["instances"].to("cpu") for output in self.model(waiting)]
                waiting = []
        merged = merge_views(found, views, self.nms_threshold)
        merged = merged[: max(self.limit, int(torch.sum(merged.scores > self.unlimited_above)))]
        return detector_postprocess(merged, entry.get("height", height), entry.get("width", width))

    def _within_a_tile(self, view: Tensor) -> Tensor:
        """The first view is the whole image, which is shrunk to show the largest objects."""
        scale = self._side / max(view.shape[-2:])
        if scale >= 1:
            return view
        return resize(view, [max(1, round(side * scale)) for side in view.shape[-2:]])
