"""`fsaf.export`: a model as one ONNX file, in float32 or in int8."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import BoxMode

from ..checkpoint import EXPORT_SUFFIX, Checkpoint, export_metadata
from ..config import variant
from ..console import WithProgress, logger, speaking
from ..data import load_dataset
from ..data.mapper import Mapper
from ..data.records import Split
from ..data.scale import needs_tiles, tile_side
from ..data.sources import Reader, Record
from ..errors import EXTRAS, UserError, require
from ..evaluation import Evaluator, headline
from ..files import write_bytes
from ..inference import as_detector
from ..inference.loading import UNVALIDATED_THRESHOLD, load_model
from ..inference.onnx_model import OnnxModel
from ..modeling import FSAF
from ..outputs import owning
from ..planning import Request, prepare_evaluation
from ..planning.prepare import history_of
from .options import Settings

CALIBRATION_IMAGES = 64
MOST_AP_LOST = 2.0
_TRACEABLE = {
    "MODEL.DEVICE": "cpu",
    "MODEL.FSAF.PRECISION": "float32",
    "MODEL.FSAF.COMPILE": "never",
}


class _Score(NamedTuple):
    ap: float
    milliseconds: float  # for the median image


@speaking()
def export(
    model: str | Path,
    file: str | Path,
    int8: str | Path | None = None,
    settings: Settings | None = None,
    *,
    image_size: int | None = None,
) -> Path:
    """Write a model as one ONNX file, from pixels to detections, and return its path.

    Args:
        model: a run folder (its best checkpoint, else its last) or a checkpoint file.
        int8: a dataset. The file is quantized with its training images, and is written only if
            it loses at most 2 AP on its validation images.
    """
    file = Path(file).expanduser()
    if file.suffix != EXPORT_SUFFIX:
        raise UserError(f"The name {file} must end in {EXPORT_SUFFIX}.")
    onnx, *_ = [require(module, "onnx") for module in EXTRAS["onnx"]]
    from ..inference.export import to_onnx

    network, cfg, threshold, checkpoint = load_model(
        model, {**(settings or {}), **_TRACEABLE}, image_size
    )
    if "graph" in checkpoint.content:
        raise UserError(f"{model} is an export already. Give its run folder or its checkpoint.")
    if not isinstance(network, FSAF) or cfg.TEST.AUG.ENABLED:
        raise UserError(
            f"Only FSAF at one scale can be exported, and {model} is another model or has "
            "TEST.AUG.ENABLED."
        )
    data = _Data(int8, cfg, checkpoint) if int8 is not None else None
    with owning(file.parent, "export", [file.name]):
        logger.info("Tracing the model, which can take a minute.")
        graph, compared = to_onnx(network, cfg.INPUT.FORMAT == "RGB", network.test_score_thresh)
        logger.info(f"On test inputs, ONNX Runtime and PyTorch agree on {compared} detections.")
        graph = _quantized(graph, data, file) if data else graph
        threshold = UNVALIDATED_THRESHOLD if threshold is None else threshold
        onnx.helper.set_model_props(graph, export_metadata(cfg, threshold, _history(checkpoint)))
        write_bytes(file, graph.SerializeToString())
    logger.info(f"Wrote {file}, of {file.stat().st_size / 1e6:.1f} MB.")
    return file


def _history(checkpoint: Checkpoint) -> dict[str, str] | None:
    """Fingerprints of the training images travel only if no stated split tells them apart."""
    history = history_of(checkpoint, Split())
    return history.to_plain() if history.held_out else None


def _quantized(graph: Any, data: "_Data", file: Path) -> Any:
    from ..inference.quantization import quantize

    small = quantize(graph, data.calibration_images())
    before, after = data.score(graph.SerializeToString(), small.SerializeToString())
    threads = torch.get_num_threads()
    logger.info(
        f"On {len(data.validation.records)} validation images, in ONNX Runtime with {threads} "
        f"thread{'s' * (threads > 1)}:\n"
        f"  float32  AP {before.ap:5.1f}  {before.milliseconds:7.1f} ms an image\n"
        f"  int8     AP {after.ap:5.1f}  {after.milliseconds:7.1f} ms an image, "
        f"{before.milliseconds / after.milliseconds:.1f} times the speed"
    )
    if not before.ap - after.ap <= MOST_AP_LOST:
        raise UserError(
            f"In int8 the model loses {before.ap - after.ap:.1f} AP, which is more than "
            f"{MOST_AP_LOST:g}, so {file} was not written. Export it without --int8."
        )
    return small


class _Data:
    """A dataset's training and validation images, as an export takes them."""

    def __init__(self, data: str | Path, cfg: CfgNode, checkpoint: Checkpoint) -> None:
        self._cfg = variant(cfg, {"INPUT.FORMAT": "BGR"})
        self._mapper, names = Mapper(self._cfg, training=False), cfg.MODEL.FSAF.CLASS_NAMES
        dataset = load_dataset(data)
        training = Reader(dataset).source(str(dataset.path), "train", names).records
        if "val" not in dataset.splits:  # The hold-out validates; a test split decides nothing.
            dataset = replace(dataset, splits={"train": dataset.splits["train"]})
        request = Request(None, {"MODEL.FSAF.CLASS_NAMES": names})
        self._plan = prepare_evaluation(request, checkpoint, dataset)
        (self.validation,) = self._plan.data.test.values()
        scored = {record["file_name"] for record in self.validation.records}
        training = [record for record in training if record["file_name"] not in scored] or training
        self._calibration = training[:: -(-len(training) // CALIBRATION_IMAGES)]

    def calibration_images(self) -> Iterator[np.ndarray]:
        for record in WithProgress(self._calibration, "Calibrating"):
            image = self._mapper(record)["image"].permute(1, 2, 0).numpy()
            large = needs_tiles(self._cfg.INPUT, *image.shape[:2])
            yield (
                _tile_with_an_object(image, record, tile_side(self._cfg.INPUT)) if large else image
            )

    def score(self, *graphs: bytes) -> list[_Score]:
        """They take turns on each image, so that a busy machine slows them alike."""
        cfg, (name, records, _) = self._cfg, self.validation
        limit = cfg.TEST.DETECTIONS_PER_IMAGE
        detectors = [as_detector(cfg, OnnxModel(graph, limit)) for graph in graphs]
        seconds: list[list[float]] = [[] for _ in graphs]
        with tempfile.TemporaryDirectory() as folder, self._plan.data.in_use():
            evaluators = [Evaluator(name, Path(folder), limit) for _ in graphs]
            for record in WithProgress(records, "Validating"):
                inputs = [self._mapper(record)]
                for detect, evaluator, times in zip(detectors, evaluators, seconds, strict=True):
                    started, outputs = time.perf_counter(), detect(inputs)
                    times.append(time.perf_counter() - started)
                    evaluator.process(inputs, outputs)
            aps = [headline(evaluator.evaluate()) for evaluator in evaluators]
        return [_Score(ap, 1000 * median(times)) for ap, times in zip(aps, seconds, strict=True)]


def _tile_with_an_object(image: np.ndarray, record: Record, side: int) -> np.ndarray:
    boxes = (
        BoxMode.convert(x["bbox"], x["bbox_mode"], BoxMode.XYXY_ABS) for x in record["annotations"]
    )
    corner = np.multiply(next(boxes, [0, 0])[:2], len(image) / record["height"]) - side / 2
    x, y = corner.clip(0, np.subtract(image.shape[1::-1], side).clip(0)).astype(int)
    return image[y : y + side, x : x + side]
