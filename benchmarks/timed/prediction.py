"""Prediction and evaluation through each interface. Loading the model is not timed."""

import contextlib
import io
import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from detectron2 import _C
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.evaluation import COCOEvaluator
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import fsaf
from fsaf.api.predict import PredictionJob
from fsaf.evaluation.metrics import coco_figures, curves, match
from fsaf.evaluation.tables import Detections, read_truth
from fsaf.inference.sources import find_sources

from . import models
from .common import Workload


def _predictor(contender: str, workload: Workload) -> Any:
    cfg = models.as_if_trained(contender, workload)
    if models.is_peer(contender) or "DefaultPredictor" in contender:
        predictor = DefaultPredictor(cfg)
        models.in_best_layout(predictor.model, cfg)
        return predictor
    keys = {f"MODEL.FSAF.{key}": cfg.MODEL.FSAF[key] for key in ("PRECISION", "COMPILE")}
    keys["MODEL.DEVICE"] = workload.device
    # The peer's limit and threshold, so that both report as many detections.
    keys["TEST.DETECTIONS_PER_IMAGE"] = cfg.TEST.DETECTIONS_PER_IMAGE
    return fsaf.Predictor(cfg.MODEL.WEIGHTS, cfg.MODEL.RETINANET.SCORE_THRESH_TEST, keys)


def _autocast(contender: str, workload: Workload) -> torch.autocast:
    return torch.autocast(workload.device, enabled="AMP" in contender)


def _folder(workload: Workload) -> tuple[Path, int]:
    count = 512 if workload.device == "cuda" else 7
    return workload.files(count), count


def one_image(contender: str, workload: Workload) -> list[float]:
    """From a 640×480 array to detections on the host."""
    predictor, image = _predictor(contender, workload), workload.image()
    with _autocast(contender, workload):
        if isinstance(predictor, DefaultPredictor):
            return workload.repeat(lambda: predictor(image)["instances"].to("cpu"))
        times = workload.repeat(lambda: predictor(image))
    models.require_fast_path(predictor.model.fast_prediction.path)
    return times


def sized(contender: str, workload: Workload) -> list[float]:
    """From an array of the workload's size to detections, at the model's own input size."""
    file = models.plus_size("fast" if "fast" in contender else "accurate", workload)
    if "ONNX" in contender:
        data = workload.files(4) / "data.json" if "int8" in contender else None
        file = fsaf.export(file, Path(workload.folder, f"{contender}.onnx"), data)
    predictor, image = (
        fsaf.Predictor(file, 0.05, {"MODEL.DEVICE": workload.device}),
        workload.array(),
    )
    assert len(predictor(image)) > 10, "NMS should have had to choose"
    return workload.repeat(lambda: predictor(image))


def folder(contender: str, workload: Workload) -> list[float]:
    """From JPEG files to one JSON file."""
    predictor, (source, count) = _predictor(contender, workload), _folder(workload)
    output = Path(workload.folder)
    files = find_sources([source])
    if not models.is_peer(contender):
        return workload.repeat(
            lambda: PredictionJob(predictor, output, draw=False).run(files), count
        )

    def loop() -> None:
        found = [predictor(cv2.imread(str(file)))["instances"].to("cpu") for file in files]
        (output / "peer.json").write_text(json.dumps([instances_to_coco_json(x, 0) for x in found]))

    with _autocast(contender, workload):
        return workload.repeat(loop, count)


def evaluation(contender: str, workload: Workload) -> list[float]:
    """From JPEG files to AP."""
    model, (source, count) = _predictor(contender, workload).model, _folder(workload)
    cfg = models.config(contender, workload)
    cfg.DATASETS.TEST = models.registered(source)
    if not models.is_peer(contender):
        return workload.repeat(lambda: fsaf.Trainer.test(cfg, model), count)
    fast = hasattr(_C, "COCOevalEvaluateImages")  # Detectron2 may come without its compiled part.
    evaluator = COCOEvaluator(cfg.DATASETS.TEST[0], output_dir=cfg.OUTPUT_DIR, use_fast_impl=fast)
    with _autocast(contender, workload):
        return workload.repeat(lambda: DefaultTrainer.test(cfg, model, evaluator), count)


def metrics(contender: str, workload: Workload) -> list[float]:
    """The twelve figures for 5,000 images of 100 detections each, from an annotation file."""
    chance, images = np.random.default_rng(0), np.repeat(np.arange(5000), 7)
    boxes = np.hstack([chance.uniform(0, 400, (35_000, 2)), 2 ** chance.uniform(3, 8, (35_000, 2))])
    classes = chance.integers(80, size=35_000)
    annotations = [
        {"id": n, "image_id": i, "category_id": k + 1, "bbox": x, "area": x[2] * x[3], "iscrowd": 0}
        for n, (i, k, x) in enumerate(
            zip(*(v.tolist() for v in (images, classes, boxes)), strict=True), 1
        )
    ]
    content = {
        "info": {},
        "images": [{"id": n, "file_name": "", "height": 640, "width": 640} for n in range(5000)],
        "annotations": annotations,
        "categories": [{"id": k + 1, "name": str(k)} for k in range(80)],
    }
    file = Path(workload.folder, "data.json")
    file.write_text(json.dumps(content))
    near = np.repeat(7 * np.arange(5000), 100) + chance.integers(7, size=500_000)
    labels = np.where(
        chance.random(500_000) < 0.8, classes[near], chance.integers(80, size=500_000)
    )
    error = chance.normal(0, 0.2, (500_000, 4))
    shifted = boxes[near] + error * boxes[near][:, [2, 3, 2, 3]] / 2
    found = Detections(images[near], labels, shifted, np.exp(-abs(error).sum(1)))
    (name,) = models.registered(file.parent)

    def ours() -> list[float]:
        return list(coco_figures(*curves(match(read_truth(name), found))).values())

    if contender == "FSAF":
        return workload.repeat(ours)
    start = workload.now()  # Once is enough of this.
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(file)
        rows = np.column_stack([found.images, found.boxes, found.scores, found.classes + 1])
        reference = COCOeval(truth, truth.loadRes(rows), "bbox")
        reference.evaluate()
        reference.accumulate()
        reference.summarize()
    seconds = workload.now() - start
    np.testing.assert_allclose(ours(), 100 * reference.stats, atol=1e-9)
    return [1000 * seconds]
