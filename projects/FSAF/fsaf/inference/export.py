"""Writes a model as one ONNX file, from pixels to detections, and checks it in onnxruntime."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from detectron2.structures import Instances
from onnxscript import opset18
from torch import Tensor, nn
from torch.nn.functional import pad

from ..console import logger
from ..errors import UserError
from ..files import write_bytes
from ..modeling import FSAF
from ..modeling.batch import Images
from ..modeling.decoding import clipped, merge, rows_at, suppress
from ..modeling.structures import Candidates
from .predictor import Predictor

TRACED_SHAPE = (2, 300, 420, 3)
CHECKED_SHAPES = [(1, 190, 333, 3), (3, 97, 64, 3)]
BOX_TOLERANCE, SCORE_TOLERANCE = 0.1, 1e-4


@torch.library.custom_op("fsaf::survivors", mutates_args=())
def _survivors(
    boxes: Tensor, scores: Tensor, classes: Tensor, num_classes: int, iou: float, limit: int
) -> Tensor:
    """(N, C): each candidate's score if it survives NMS, else 0."""
    kept = torch.zeros_like(scores)
    for row, *fields in zip(kept, boxes, scores, classes, strict=True):
        indices = suppress(fields[0], fields[1], fields[2], iou, limit)
        row[indices] = fields[1][indices]
    return kept


_survivors.register_fake(lambda boxes, scores, *_: torch.empty_like(scores))


def _survivors_in_onnx(
    boxes: Any, scores: Any, classes: Any, num_classes: int, iou: float, limit: int
) -> Any:
    op: Any = opset18  # Its annotations do not allow for tracing.
    zero = op.Constant(value_float=0.0)
    each_class = op.Unsqueeze(op.Constant(value_ints=list(range(num_classes))), [1])
    own = op.Equal(op.Unsqueeze(classes, [1]), each_class)  # (N, K, C)
    chosen = op.NonMaxSuppression(
        boxes,
        op.Where(own, op.Unsqueeze(scores, [1]), zero),
        op.Constant(value_ints=[limit]),
        op.Constant(value_floats=[iou]),
        op.Constant(value_floats=[0.0]),
    )
    places = op.Gather(chosen, op.Constant(value_ints=[0, 2]), axis=1)  # image and candidate
    return op.ScatterND(op.Mul(scores, zero), places, op.GatherND(scores, places))


def _stable_sort_in_onnx(values: Any, stable: bool, dim: int, descending: bool) -> Any:
    op: Any = opset18
    return op.TopK(values, op.Shape(values, start=dim, end=dim + 1), axis=dim, largest=descending)


class _WholeDetector(nn.Module):
    """`FSAF.forward` with outputs of one size: after the detections come rows of zeros."""

    def __init__(self, model: FSAF, rgb: bool) -> None:
        super().__init__()
        self.model, self.rgb = model, rgb

    def forward(self, images: Tensor, threshold: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        model, limit = self.model, self.model.max_detections_per_image
        count, height, width, _ = images.shape
        multiple = max(1, model.backbone.size_divisibility)
        below, right = ((x + multiple - 1) // multiple * multiple - x for x in (height, width))
        pixels = (images.flip(-1) if self.rgb else images).permute(0, 3, 1, 2).float()
        sizes = torch.stack([torch.full((count,), side) for side in (height, width)], dim=1)
        padded = Images(pad(pixels, (0, right, 0, below)), sizes)

        found = model.find_candidates(padded, model.test_topk_candidates)
        scores = found.scores * (found.scores > threshold)
        scores = _survivors(
            found.boxes, scores, found.classes, model.num_classes, model.test_nms_thresh, limit
        )
        # A small image may have fewer candidates than that.
        scores, best = pad(scores, (0, limit)).topk(limit)
        best = best * (scores > 0)
        classes = found.classes.gather(1, best)
        kept = Candidates(rows_at(found.boxes, best), scores, classes, classes, classes)
        boxes, scores, classes, *_ = merge([clipped(kept, sizes)])
        return boxes * (scores[..., None] > 0), scores, classes * (scores > 0)


def export_onnx(model: str | Path, file: Path, settings: Mapping[str, Any]) -> None:
    if file.suffix != ".onnx":
        raise UserError(f"The name {file} must end in .onnx.")
    if torch.__version__ < "2.8":  # Earlier ones cannot trace the free sizes.
        raise UserError(f"Export needs PyTorch 2.8 or later, not {torch.__version__}. Upgrade it.")
    plain = {
        "MODEL.DEVICE": "cpu",
        "MODEL.FSAF.PRECISION": "float32",
        "MODEL.FSAF.COMPILE": "never",
    }
    predictor = Predictor(model, 0.05, settings={**settings, **plain})
    predictor.model.unlimited_above = 1.0
    if not isinstance(predictor.model, FSAF) or predictor.cfg.TEST.AUG.ENABLED:
        raise UserError(
            f"Only FSAF at one scale can be exported, and {model} is FCOS or has TEST.AUG.ENABLED."
        )
    logger.info("Tracing the model, which can take a minute.")
    graph = _trace(_WholeDetector(predictor.model, predictor.cfg.INPUT.FORMAT == "RGB").eval())
    onnx.helper.set_model_props(graph, _metadata(predictor))
    # At the real threshold, images of noise might have no detections to compare.
    compared = _check(_with_threshold(graph, 0.0), predictor.model, predictor.cfg.INPUT.FORMAT)
    write_bytes(file, _with_threshold(graph, predictor.cfg.MODEL.RETINANET.SCORE_THRESH_TEST))
    logger.info(f"Wrote {file}. In onnxruntime it repeats {compared} of PyTorch's detections.")


def _trace(detector: nn.Module) -> onnx.ModelProto:
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):  # They report their passes as warnings.
        logging.getLogger(name).setLevel(logging.ERROR)
    program = torch.onnx.export(
        detector,
        (torch.zeros(TRACED_SHAPE, dtype=torch.uint8), torch.tensor(0.5)),
        input_names=["images", "threshold"],
        output_names=["boxes", "scores", "classes"],
        dynamic_shapes=({0: "batch", 1: "height", 2: "width"}, {}),
        custom_translation_table={
            torch.ops.fsaf.survivors.default: _survivors_in_onnx,
            torch.ops.aten.sort.stable: _stable_sort_in_onnx,
        },
        opset_version=18,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    graph = program.model_proto
    for node in graph.graph.node:  # Its stack trace would give away this machine's paths.
        node.ClearField("metadata_props")
    return graph


def _with_threshold(graph: onnx.ModelProto, threshold: float) -> bytes:
    """The file's bytes, with a constant in place of the second input."""
    fixed = onnx.ModelProto()
    fixed.CopyFrom(graph)
    constant = onnx.numpy_helper.from_array(np.array(threshold, np.float32), "threshold")
    fixed.graph.initializer.append(constant)
    del fixed.graph.input[1]
    return fixed.SerializeToString()


def _metadata(predictor: Predictor) -> dict[str, str]:
    keys = predictor.cfg.INPUT
    return {
        "class_names": json.dumps(predictor.class_names),
        "display_threshold": str(predictor.display_threshold),
        "min_size": str(keys.MIN_SIZE_TEST),
        "max_size": str(keys.MAX_SIZE_TEST),
        "resize": "Scale by min(min_size / shorter side, max_size / longer side), round each side, "
        "and filter bilinearly with antialiasing. If min_size is 0, do not resize.",
        "input": "images: uint8 (batch, height, width, 3) in BGR, resized and not padded.",
        "outputs": "boxes (x0, y0, x1, y1 in the input's pixels), scores and classes, best first. "
        "Rows with a score of 0 are padding.",
    }


def _check(content: bytes, model: FSAF, channel_order: str) -> int:
    """Compare at sizes other than the traced one, and return the count of detections compared."""
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    model.test_score_thresh, chance = 0.0, np.random.default_rng(0)
    agreeing, total = 0, 0
    for shape in CHECKED_SHAPES:
        bgr = chance.integers(256, size=shape, dtype=np.uint8)
        pixels = torch.from_numpy(bgr).flip(-1) if channel_order == "RGB" else torch.from_numpy(bgr)
        expected = model([{"image": x.permute(2, 0, 1)} for x in pixels])
        for ours, *theirs in zip(expected, *session.run(None, {"images": bgr}), strict=True):
            agreeing += _count_agreeing(ours["instances"], *theirs)
            total += max(len(ours["instances"]), int((theirs[1] > 0).sum()))
    # Scores that differ by rounding can swap places at the cap, or in NMS.
    if agreeing < 0.95 * total:
        raise UserError(
            f"In onnxruntime {onnxruntime.__version__} the export repeats only {agreeing} of "
            f"{total} detections, so it was not written. Upgrade onnxruntime and onnxscript."
        )
    return agreeing


def _count_agreeing(
    ours: Instances, boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray
) -> int:
    near = abs(ours.pred_boxes.tensor.numpy()[:, None] - boxes).max(-1) < BOX_TOLERANCE
    alike = abs(ours.scores.numpy()[:, None] - scores) < SCORE_TOLERANCE
    return int((near & alike & (ours.pred_classes.numpy()[:, None] == classes)).any(1).sum())
