"""Scores a model on a registered dataset, in the way of Detectron2's `COCOEvaluator`."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from ..errors import UserError
from ..files import write_bytes, write_json
from .crowds import in_pieces
from .metrics import SHAPES, ap_by_class, ap_by_group, coco_figures, curves, match
from .mistakes import analyse
from .results import Results, with_nulls
from .tables import Detections, Truth, read_truth

ANALYSIS_FILE = "analysis.json"


class Evaluator(DatasetEvaluator):
    """Gives `COCOEvaluator`'s figures and more, and leaves the detections and their analysis.

    Args:
        threshold: the confidence threshold that validation chose. Precision, recall, F1 and the
            mistakes are counted at it. Without one, they are counted at this data's best F1.
    """

    def __init__(
        self, name: str, folder: Path, max_detections: int = 100, threshold: float | None = None
    ) -> None:
        self._name, self._folder, self._cap = name, folder, max(100, max_detections)
        self._threshold = threshold
        self.reset()

    def reset(self) -> None:
        self._rows: dict[Any, np.ndarray] = {}  # by image id: class, x, y, width, height, score

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        for entry, output in zip(inputs, outputs, strict=True):
            found = output["instances"]
            corner, end = found.pred_boxes.tensor.split(2, dim=1)
            columns = [found.pred_classes[:, None], corner, end - corner, found.scores[:, None]]
            self._rows[entry["image_id"]] = torch.cat(columns, dim=1).cpu().numpy()

    def evaluate(self) -> Results:
        rows = {key: value for part in comm.gather(self._rows) for key, value in part.items()}
        if not comm.is_main_process():
            return {}
        truth = read_truth(self._name)
        found = self._detections(truth, rows)
        write_bytes(self._folder / "coco_instances_results.json", _as_coco_results(truth, found))
        (self._folder / ANALYSIS_FILE).unlink(missing_ok=True)
        if not len(truth.classes):  # as on COCO's test-dev
            return {}

        found = found.best(self._cap)
        pieces = in_pieces(truth, found)
        matched = pieces or (truth, found)
        evaluation = match(*matched, self._cap)
        precision, recall = curves(evaluation)
        if pieces:  # AR1 and AR10 count the best detections of whole images.
            recall[..., :2] = curves(match(truth, found.best(10)))[1][..., :2]
        analysis = analyse(truth, found, evaluation, self._threshold)
        scores = coco_figures(precision, recall) | ap_by_group(*matched, self._cap, SHAPES)
        scores |= {"F1": 100 * analysis["f1"], "F1_threshold": analysis["threshold"]}
        scores |= ap_by_class(precision, truth.class_names)
        at_half_iou = precision[0, :, :, 0, -1].T.round(4).tolist()
        write_json(
            self._folder / ANALYSIS_FILE,
            analysis | {"scores": with_nulls(scores), "precision_by_recall": at_half_iou},
        )
        return {"bbox": scores}

    def _detections(self, truth: Truth, rows: dict[Any, np.ndarray]) -> Detections:
        ids = [record["image_id"] for record in truth.records]
        if len(set(ids)) < len(ids):
            raise UserError(f"Images of {self._name} share an image_id. Give each its own.")
        parts = [rows.get(key, np.zeros((0, 6))) for key in ids]
        images = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        found = Detections.from_rows(np.column_stack([images, np.concatenate(parts)]))
        if found.classes.max(initial=0) >= len(truth.class_names):
            raise UserError(
                f"The model has more classes than the {len(truth.class_names)} of {self._name}. "
                "Register that dataset with the model's classes as its thing_classes."
            )
        return found


def _as_coco_results(truth: Truth, found: Detections) -> bytes:
    ids = [record["image_id"] for record in truth.records]
    results = [
        {"image_id": ids[n], "category_id": truth.category_ids[k], "bbox": box, "score": score}
        for n, k, box, score in zip(*(column.tolist() for column in found), strict=True)
    ]
    return msgspec.json.encode(results)
