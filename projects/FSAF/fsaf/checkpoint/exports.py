"""What an ONNX file from `fsaf export` says about itself: writing it, and reading it back."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..config import default_config, plain, setting, variant
from ..errors import UserError, require
from .reading import EXPORT_SUFFIX, FORMAT_VERSION
from .stored import find_checkpoint
from .value import Checkpoint

# With the sizes and the classes, these are all that prediction needs beside the graph. The whole
# config would give away the paths of the data.
_KEYS = (
    *("INPUT.WINDOW", "INPUT.TILE", "INPUT.ENLARGE", "TEST.AUG.MIN_SIZES", "TEST.AUG.MAX_SIZE"),
    *("MODEL.RETINANET.SCORE_THRESH_TEST", "MODEL.RETINANET.NMS_THRESH_TEST"),
)


def export_metadata(
    cfg: CfgNode, display_threshold: float, history: Mapping[str, str] | None
) -> dict[str, str]:
    """`history` lets an evaluation leave out the images that the model trained on."""
    most = "min(min_size / shorter side, max_size / longer side" + ", 1" * (not cfg.INPUT.ENLARGE)
    return {
        "class_names": json.dumps(list(cfg.MODEL.FSAF.CLASS_NAMES)),
        "display_threshold": str(display_threshold),
        "min_size": str(cfg.INPUT.MIN_SIZE_TEST),
        "max_size": str(cfg.INPUT.MAX_SIZE_TEST),
        "resize": f"Scale by {most}), round each side, and filter bilinearly with antialiasing. "
        "If min_size is 0, do not resize.",
        "input": "images: uint8 (batch, height, width, 3) in BGR, resized and not padded.",
        "outputs": "boxes (x0, y0, x1, y1 in the input's pixels), scores and classes, best first. "
        "Rows with a score of 0 are padding.",
        "settings": json.dumps({key: plain(setting(cfg, key)) for key in _KEYS}),
    } | ({"history": json.dumps(history)} if history else {})


def find_model(model: str | Path) -> Checkpoint:
    """As `find_checkpoint`, for the jobs that also take an export."""
    path = Path(model).expanduser()
    if path.suffix.lower() == EXPORT_SUFFIX and path.is_file():
        return read_export(path, path.read_bytes())
    return find_checkpoint(model)


def read_export(file: Path, graph: bytes) -> Checkpoint:
    """A checkpoint whose "graph" stands in for the weights."""
    onnx = require("onnx", "onnx")
    try:
        proto = onnx.load_from_string(graph)
    except Exception:  # protobuf's own errors
        proto = None
    if not proto or not proto.graph.node:
        raise UserError(f"{file} is not an ONNX file, or is damaged. Export the model again.")
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    try:
        content = _content(metadata, proto.graph.output[1].type.tensor_type.shape.dim[1].dim_value)
    except (LookupError, ValueError, TypeError, AttributeError):
        raise UserError(
            f"{file} lacks the metadata that `fsaf export` writes, so it is another program's, or "
            "a tool has rewritten it. Give the file as it was exported, or a checkpoint."
        ) from None
    return Checkpoint(str(file), file, content | {"graph": graph})


def _content(metadata: dict[str, str], rows: int) -> dict[str, Any]:
    names, stored = json.loads(metadata["class_names"]), json.loads(metadata.get("settings", "{}"))
    settings = {key: value for key, value in stored.items() if key in _KEYS} | {
        "MODEL.META_ARCHITECTURE": "FSAF",
        "MODEL.FSAF.CLASS_NAMES": names,
        "MODEL.RETINANET.NUM_CLASSES": len(names),
        "INPUT.FORMAT": "BGR",
        "INPUT.MIN_SIZE_TEST": int(metadata["min_size"]),
        "INPUT.MAX_SIZE_TEST": int(metadata["max_size"]),
        "TEST.DETECTIONS_PER_IMAGE": rows,
    }
    return {
        "format_version": FORMAT_VERSION,
        "model": {},
        "config": variant(default_config(), settings).dump(),
        "class_names": names,
        "display_threshold": float(metadata["display_threshold"]),
        "history": json.loads(metadata.get("history", "null")),
    }
