"""Multi-scale and flip testing, as TEST.AUG sets it. Detectron2's own class serves only R-CNN."""

from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import nn

from ..config import POSITIVE, check_settings
from ..data.augmentation import Resize
from ..modeling.batch import Inputs
from ..modeling.decoding import suppress


class AugmentedModel(nn.Module):
    """Runs a model on each size and flip of an image, and merges its detections by NMS."""

    def __init__(self, cfg: CfgNode, model: nn.Module, unlimited_above: float = 1.0) -> None:
        super().__init__()
        sizes = (lambda sizes: len(sizes) > 0 and min(sizes) > 0, "a list of sizes")
        check_settings(cfg, {"TEST.AUG.MIN_SIZES": sizes, "TEST.AUG.MAX_SIZE": POSITIVE})
        self.model = model
        self.train(model.training)  # Detectron2's evaluation restores this mode afterwards.
        self.resizes = [Resize(size, cfg.TEST.AUG.MAX_SIZE) for size in cfg.TEST.AUG.MIN_SIZES]
        self.flip = cfg.TEST.AUG.FLIP
        self.nms_threshold = cfg.MODEL.RETINANET.NMS_THRESH_TEST
        self.limit, self.unlimited_above = cfg.TEST.DETECTIONS_PER_IMAGE, unlimited_above

    def forward(self, batched_inputs: Inputs) -> list[dict[str, Instances]]:
        return [{"instances": self._detect(entry)} for entry in batched_inputs]

    def _detect(self, entry: dict[str, Any]) -> Instances:
        image = entry["image"].permute(1, 2, 0).cpu().numpy()
        height, width = entry.get("height", image.shape[0]), entry.get("width", image.shape[1])
        found = []
        for resize in self.resizes:
            resized = np.array(resize.get_transform(image).apply_image(image))
            view = torch.from_numpy(resized).permute(2, 0, 1)
            views = [view, view.flip(-1)] if self.flip else [view]
            outputs = self.model([{"image": x, "height": height, "width": width} for x in views])
            found += [output["instances"] for output in outputs]
            if self.flip:
                boxes = found[-1].pred_boxes.tensor
                boxes[:, 0::2] = width - boxes[:, 0::2].flip(1)
        merged = Instances.cat(found)
        merged = merged[merged.scores.argsort(descending=True, stable=True)]
        fields = merged.pred_boxes.tensor, merged.scores, merged.pred_classes
        return merged[suppress(*fields, self.nms_threshold, self.limit, self.unlimited_above)]
