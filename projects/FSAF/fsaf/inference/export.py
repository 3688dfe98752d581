"""Traces a model into one ONNX graph, from pixels to detections, and checks it in ONNX Runtime."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import torch
from detectron2.structures import Instances
from onnxscript import opset18
from torch import Tensor, nn
from torch.nn.functional import gelu, interpolate, pad
from torch.overrides import TorchFunctionMode

from ..errors import UserError
from ..modeling import FSAF
from ..modeling.batch import Images
from ..modeling.decoding import clipped, merge, suppress
from ..modeling.voting import voted_boxes
from .onnx_model import open_session

OPSET, IR_VERSION = 18, 8  # That opset needs no later format, and older runtimes refuse one.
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


class _PortableSteps(TorchFunctionMode):
    """Spells out two functions whose usual translation serves some runtimes badly."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is gelu and kwargs.get("approximate", "none") == "none":
            # ONNX Runtime fuses the steps only in this order.
            return args[0] * (torch.erf(args[0] / math.sqrt(2)) + 1) * 0.5
        # A ViT resizes its position embeddings in this way, and OpenVINO does it differently.
        smooth = func is interpolate and kwargs["mode"] == "bicubic" and kwargs["antialias"]
        if not smooth or kwargs["size"] is None or kwargs["align_corners"]:
            return func(*args, **kwargs)
        rows, columns = map(_bicubic_weights, args[0].shape[-2:], kwargs["size"])
        return rows @ args[0] @ columns.T


def _bicubic_weights(old: int, new: int) -> Tensor:
    """(new, old): Keys's cubic with a = -0.5, widened when it shrinks."""
    step = old / torch.full((), new).float()
    centres = (torch.arange(new).float() + 0.5) * step
    x = (torch.arange(old).float() + 0.5 - centres[:, None]).abs() / step.clamp(min=1)
    near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    weights = torch.where(x < 1, near, far) * (x < 2)
    return weights / weights.sum(1, keepdim=True)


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
        # A plain permutation would be moved past the normalisation, which is slow channels-last.
        pixels = images.flatten(1, 2).transpose(1, 2).contiguous().view(count, 3, height, width)
        pixels = (pixels.flip(1) if self.rgb else pixels).float()
        sizes = torch.stack([torch.full((count,), side) for side in (height, width)], dim=1)
        padded = Images(pad(pixels, (0, right, 0, below)), sizes)

        with _PortableSteps():
            found = model.find_candidates(padded, model.test_topk_candidates)
        scores = found.scores * (found.scores > threshold)
        scores = _survivors(
            found.boxes, scores, found.classes, model.num_classes, model.test_nms_thresh, limit
        )
        # A small image may have fewer candidates than that.
        scores, best = pad(scores, (0, limit)).topk(limit)
        kept = found.take(best * (scores > 0))._replace(scores=scores)
        if found.spreads is not None:
            kept = kept._replace(boxes=voted_boxes(kept, found))
        boxes, scores, classes, *_ = merge([clipped(kept, sizes)])
        return boxes * (scores[..., None] > 0), scores, classes * (scores > 0)


def to_onnx(model: FSAF, rgb: bool, threshold: float) -> tuple[onnx.ModelProto, int]:
    """The graph, and the count of PyTorch's detections that it was seen to repeat.

    Args:
        model: in float32 on the CPU.
        rgb: whether the model takes RGB. The graph takes BGR either way.
    """
    graph = _trace(_WholeDetector(model, rgb).eval())
    # At the real threshold, images of noise might have no detections to compare.
    compared = check(_with_threshold(graph, 0.0).SerializeToString(), model, rgb)
    return _with_threshold(graph, threshold), compared


@contextmanager
def quiet(*names: str) -> Iterator[None]:
    """These libraries' loggers, which report their ordinary work as warnings."""
    levels = {(log := logging.getLogger(name)): log.level for name in names}
    try:
        for log in levels:
            log.setLevel(logging.ERROR)
        yield
    finally:
        for log, level in levels.items():
            log.setLevel(level)


def _trace(detector: nn.Module) -> onnx.ModelProto:
    with quiet("torch.onnx", "onnxscript", "onnx_ir"):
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
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return in_portable_form(program.model_proto)


def in_portable_form(proto: onnx.ModelProto) -> onnx.ModelProto:
    """With the oldest version of the format that suffices, and with ONNX's own operators alone."""
    graph, proto.ir_version = proto.graph, IR_VERSION
    if foreign := {node.domain for node in graph.node} - {""}:
        raise UserError(f"The graph needs operators of {foreign}, which are not standard ONNX.")
    del proto.opset_import[:]
    proto.opset_import.add(domain="", version=OPSET)
    # These notes are not part of that version, and would give away this machine's paths.
    values = *graph.input, *graph.output, *graph.value_info, *graph.initializer
    for part in (graph, *graph.node, *values):
        part.ClearField("metadata_props")
    return proto


def _with_threshold(graph: onnx.ModelProto, threshold: float) -> onnx.ModelProto:
    """A copy with a constant in place of the second input."""
    fixed = onnx.ModelProto()
    fixed.CopyFrom(graph)
    constant = onnx.numpy_helper.from_array(np.array(threshold, np.float32), "threshold")
    fixed.graph.initializer.append(constant)
    del fixed.graph.input[1]
    return fixed


def check(content: bytes, model: FSAF, rgb: bool) -> int:
    """Compare at sizes other than the traced one, and return the count of detections compared."""
    session = open_session(content)
    model.test_score_thresh, chance = 0.0, np.random.default_rng(0)
    agreeing, total = 0, 0
    for shape in CHECKED_SHAPES:
        bgr = chance.integers(256, size=shape, dtype=np.uint8)
        pixels = torch.from_numpy(bgr).flip(-1) if rgb else torch.from_numpy(bgr)
        expected = model([{"image": x.permute(2, 0, 1)} for x in pixels])
        for ours, *theirs in zip(expected, *session.run(None, {"images": bgr}), strict=True):
            agreeing += _count_agreeing(ours["instances"], *theirs)
            total += max(len(ours["instances"]), int((theirs[1] > 0).sum()))
    # Scores that differ by rounding can swap places at the cap, or in NMS.
    if agreeing < 0.95 * total:
        raise UserError(
            f"ONNX Runtime and PyTorch agree on only {agreeing} of {total} detections, so the "
            "export was not written. Upgrade onnxruntime and onnxscript."
        )
    return agreeing


def _count_agreeing(
    ours: Instances, boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray
) -> int:
    near = abs(ours.pred_boxes.tensor.numpy()[:, None] - boxes).max(-1) < BOX_TOLERANCE
    alike = abs(ours.scores.numpy()[:, None] - scores) < SCORE_TOLERANCE
    return int((near & alike & (ours.pred_classes.numpy()[:, None] == classes)).any(1).sum())
