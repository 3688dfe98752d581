"""An exported file as a model with Detectron2's interface, run by ONNX Runtime."""

from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import detector_postprocess
from detectron2.structures import Boxes, Instances
from torch import nn

from ..checkpoint import Checkpoint
from ..config import plain, setting, users_keys
from ..console import logger
from ..errors import UserError, require
from ..modeling.batch import Inputs

_IN_THE_GRAPH = ("MODEL.", "INPUT.FORMAT")
_FREE = ("WEIGHTS", "DEVICE", "CLASS_NAMES", "SCORE_THRESH_TEST", "COMPILE", "CUDA_GRAPHS")


def exported_model(cfg: CfgNode, export: Checkpoint) -> "OnnxModel":
    """Refuses the settings that it would otherwise ignore."""
    stored, asked = export.config, cfg.EXPLICIT_KEYS
    fixed = [key for key in asked if key.startswith(_IN_THE_GRAPH) and not key.endswith(_FREE)]
    for key in (*fixed, "MODEL.RETINANET.NUM_CLASSES"):
        if plain(setting(cfg, key)) not in (plain(setting(stored, key)), "float32"):
            raise UserError(
                f"{key} is a fixed part of {export.file}. Leave it out, or export the model again."
            )
    if cfg.MODEL.DEVICE != "cpu" and "MODEL.DEVICE" in users_keys(cfg):
        raise UserError(f"{export.file} runs on the CPU here. For a GPU, give its checkpoint.")
    lowest = stored.MODEL.RETINANET.SCORE_THRESH_TEST
    model = OnnxModel(export.content["graph"], cfg.TEST.DETECTIONS_PER_IMAGE, lowest)
    model.set_score_threshold(cfg.MODEL.RETINANET.SCORE_THRESH_TEST)
    return model


def open_session(content: bytes) -> Any:
    """On the CPU, with as many threads as PyTorch has."""
    onnxruntime = require("onnxruntime", "onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    # Threads that spin between calls would take the cores from decoding and drawing.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


class OnnxModel(nn.Module):
    """Takes BGR images, one at a time: on a CPU a batch is no faster.

    Args:
        limit: the most detections to give, of the rows that the graph has.
        lowest_score: the threshold within the graph.
    """

    device = torch.device("cpu")

    def __init__(self, content: bytes, limit: int, lowest_score: float = 0.0) -> None:
        super().__init__()
        self._session = open_session(content)
        self._limit, self._lowest_score = limit, lowest_score
        self._threshold, self.unlimited_above, self._was_full = 0.0, 1.0, False
        self.eval()

    def set_score_threshold(self, threshold: float) -> None:
        self._threshold = threshold
        if threshold < self._lowest_score:
            logger.warning(
                f"The export gives no score below {self._lowest_score}. For lower ones, export it "
                f"again with --set MODEL.RETINANET.SCORE_THRESH_TEST {threshold}."
            )

    def keep_all_above(self, score: float) -> None:
        """The file's outputs have a fixed size, so all it can do is to say when they are full."""
        self.unlimited_above = score

    def forward(self, batched_inputs: Inputs) -> list[dict[str, Instances]]:
        return [{"instances": self._detect(entry)} for entry in batched_inputs]

    def _detect(self, entry: dict[str, Any]) -> Instances:
        bgr = np.ascontiguousarray(entry["image"].permute(1, 2, 0).numpy(), np.uint8)
        outputs = self._session.run(None, {"images": bgr[None]})
        boxes, scores, classes = (torch.from_numpy(output[0]) for output in outputs)
        wanted_above = self._threshold if self._limit > len(scores) else self.unlimited_above
        # Boxes outside the image lose their rows last of all, so a few may be empty.
        if scores[len(scores) * 9 // 10] > wanted_above and not self._was_full:
            self._was_full = True
            logger.warning(
                f"An image fills the export's {len(scores)} rows, or nearly, so objects may be "
                f"missing. Export it with --set TEST.DETECTIONS_PER_IMAGE {10 * len(scores)}."
            )
        height, width = size = bgr.shape[:2]
        found = Instances(size, pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)
        found = found[scores > self._threshold][: self._limit]
        return detector_postprocess(found, entry.get("height", height), entry.get("width", width))
