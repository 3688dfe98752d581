"""An exported graph with 8-bit weights and activations, by ONNX Runtime's quantizer."""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx.helper import make_node
from onnxruntime import quantization

from .export import in_portable_form


def quantize(graph: onnx.ModelProto, images: Iterable[np.ndarray]) -> onnx.ModelProto:
    """The activations get their ranges from these resized BGR images."""
    with tempfile.TemporaryDirectory() as folder, _root_logger_left_alone():
        file = Path(folder, "model.onnx")
        _fold_constants(_with_linear_layers(graph), file)
        quantization.quantize_static(
            file,
            file,
            _Images(images),
            op_types_to_quantize=["Conv", "MatMul"],
            nodes_to_exclude=_kept_in_float(onnx.load(file).graph),
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # CPUs without VNNI add products in 16 bits, which 8 would overflow.
            extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
        )
        return in_portable_form(onnx.load(file))


class _Images(quantization.CalibrationDataReader):
    def __init__(self, images: Iterable[np.ndarray]) -> None:
        self._inputs = ({"images": np.ascontiguousarray(image[None])} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def _with_linear_layers(original: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which a network like ConvNeXt has matrix products for its 1×1 convolutions.

    Its activations have a transformer's outliers, and its LayerNorm is channels-last anyway.
    """
    if not any(node.op_type == "LayerNormalization" for node in original.graph.node):
        return original
    (model := onnx.ModelProto()).CopyFrom(original)
    del model.graph.node[:]
    weights = {tensor.name: tensor for tensor in original.graph.initializer}
    for node in original.graph.node:
        kernel = weights.get(node.input[1]) if node.op_type == "Conv" else None
        plain = all(max(x.i, *x.ints, 0) <= (x.name != "pads") for x in node.attribute)
        if not (kernel and plain and list(kernel.dims[2:]) == [1, 1]):
            model.graph.node.append(node)
            continue
        matrix = numpy_helper.to_array(kernel)[..., 0, 0].T
        model.graph.initializer.append(numpy_helper.from_array(matrix, f"{node.name}/matrix"))
        steps: list[tuple[str, list[str], dict[str, Any]]] = [
            ("Transpose", [], {"perm": [0, 2, 3, 1]}),
            ("MatMul", [f"{node.name}/matrix"], {}),
            *(("Add", [bias], {}) for bias in node.input[2:] if bias),
            ("Transpose", [], {"perm": [0, 3, 1, 2]}),
        ]
        value = node.input[0]
        for number, (kind, operands, attributes) in enumerate(steps, 1):
            name = f"{node.name}/{number}"
            result = node.output[0] if number == len(steps) else name
            model.graph.node.append(
                make_node(kind, [value, *operands], [result], name, **attributes)
            )
            value = result
    return model


def _fold_constants(graph: onnx.ModelProto, file: Path) -> None:
    """A frozen BatchNorm must join its convolution first, or it would stay behind in float."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(file), 3
    onnxruntime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])


def _kept_in_float(graph: onnx.GraphProto) -> list[str]:
    """Products of two activations, as in attention, and three kinds of convolution.

    Depthwise ones lose much AP and gain no time, and so do those that cut their input into patches.
    Those that give the scores would give only 256 different ones, with many ties.
    """
    matrices = {tensor.name for tensor in graph.initializer if len(tensor.dims) == 2}
    kernels = {tensor.name: list(tensor.dims[2:]) for tensor in graph.initializer}
    kept = []
    for conv in (node for node in graph.node if node.op_type == "Conv"):
        given = {x.name: onnx.helper.get_attribute_value(x) for x in conv.attribute}
        cuts_patches = given.get("strides", [1, 1]) == kernels.get(conv.input[1]) != [1, 1]
        kept += [conv.name] * (cuts_patches or given.get("group", 1) > 1)
    kept += [x.name for x in graph.node if x.op_type == "MatMul" and x.input[1] not in matrices]
    makers = {name: node for node in graph.node for name in node.output}
    nodes = [node for node in graph.node if node.op_type == "Sigmoid"]
    while nodes:
        if (node := nodes.pop()).op_type == "Conv":
            kept.append(node.name)
        elif node.op_type != "Add":  # Behind a sum lies a whole block, not one layer.
            inputs = node.input if node.op_type == "Concat" else node.input[:1]
            nodes += [makers[name] for name in inputs if name in makers]
    return kept


@contextmanager
def _root_logger_left_alone() -> Iterator[None]:
    """The quantizer logs to the root logger, which would then give itself a handler for good."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
