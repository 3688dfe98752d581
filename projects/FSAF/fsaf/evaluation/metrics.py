"""COCO's twelve figures, and AP by class and by shape. hotcoco does the matching."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from hotcoco import COCO, COCOeval

from .tables import Detections, Truth


class Grouping(NamedTuple):
    """Stands where COCO has its ranges of area."""

    measure: Callable[[np.ndarray], np.ndarray]  # of each box, given as x, y, width and height
    ranges: Mapping[str, tuple[float, float]]  # from the first number, to just below the second


def _aspect_ratios(boxes: np.ndarray) -> np.ndarray:
    sides = boxes[:, 2:].clip(min=1e-9)
    return sides.max(1) / sides.min(1)


# The paper claims its gains on thin objects.
SHAPES = Grouping(_aspect_ratios, {"APsquare": (1, 2), "APlong": (2, 4), "APthin": (4, math.inf)})


def match(truth: Truth, found: Detections, cap: int = 100, by: Grouping | None = None) -> COCOeval:
    """A finished evaluation."""
    images = [{"id": index} for index in range(len(truth.records))]
    categories = [{"id": k, "name": str(k)} for k in range(len(truth.class_names))]
    objects = COCO.from_arrays(
        images,
        categories,
        truth.images,
        truth.classes,
        truth.boxes,
        area=by.measure(truth.boxes) if by else truth.areas,
        iscrowd=truth.crowd,
    )
    detections = objects.load_res(
        np.column_stack([found.images, found.boxes, found.scores, found.classes])
    )
    if by:
        ids = np.arange(1, len(found.scores) + 1)
        detections.update_anns(ids=ids, area=by.measure(found.boxes))
    evaluation = COCOeval(objects, detections, "bbox")
    evaluation.params.max_dets = [cap] if by else [1, 10, cap]
    if by:
        evaluation.params.area_rng = [
            [low, math.nextafter(end, 0)] for low, end in by.ranges.values()
        ]
        evaluation.params.area_rng_lbl = list(by.ranges)
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation


def curves(evaluation: COCOeval) -> tuple[np.ndarray, np.ndarray]:
    """Precision by (IoU, recall, class, range, cap) and recall by (IoU, class, range, cap).

    Both are -1 where there are no objects.
    """
    tables = evaluation.eval
    assert tables is not None
    return tables["precision"], tables["recall"]


def coco_figures(precision: np.ndarray, recall: np.ndarray) -> dict[str, float]:
    """In percent, and NaN where there are no objects. AR is the recall at the full cap."""
    precision = precision[..., -1]
    return {
        "AP": _mean(precision[..., 0]),
        "AP50": _mean(precision[0, ..., 0]),
        "AP75": _mean(precision[5, ..., 0]),
        **{f"AP{size}": _mean(precision[..., n]) for n, size in enumerate("sml", 1)},
        **{name: _mean(recall[..., 0, n]) for n, name in enumerate(["AR1", "AR10", "AR"])},
        **{f"AR{size}": _mean(recall[..., n, -1]) for n, size in enumerate("sml", 1)},
    }


def ap_by_class(precision: np.ndarray, names: list[str]) -> dict[str, float]:
    return {f"AP-{name}": _mean(precision[:, :, k, 0, -1]) for k, name in enumerate(names)}


def ap_by_group(truth: Truth, found: Detections, cap: int, by: Grouping) -> dict[str, float]:
    precision, _ = curves(match(truth, found, cap, by))
    return {name: _mean(precision[..., n, -1]) for n, name in enumerate(by.ranges)}


def _mean(values: np.ndarray) -> float:
    measured = values[values > -1]
    return float(100 * measured.mean()) if measured.size else math.nan
