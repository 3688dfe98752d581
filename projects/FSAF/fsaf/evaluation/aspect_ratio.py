"""AP by the shape of the object, since the paper claims its gains on thin ones."""

import copy
import math
from typing import Any

from pycocotools.coco import COCO

# The longer side over the shorter: from the first number, up to but not including the second.
SHAPES = {"APsquare": (1, 2), "APlong": (2, 4), "APthin": (4, math.inf)}


def ap_by_aspect_ratio(evaluation: Any) -> dict[str, float]:
    """Repeats a finished `COCOeval`, with each box's aspect ratio where COCO has its area."""
    ground_truth, found = (_by_ratio(coco) for coco in (evaluation.cocoGt, evaluation.cocoDt))
    repeat = type(evaluation)(ground_truth, found, "bbox")
    repeat.params = copy.copy(evaluation.params)
    repeat.params.areaRng = [[low, math.nextafter(high, 0)] for low, high in SHAPES.values()]
    repeat.params.areaRngLbl = list(SHAPES)
    repeat.evaluate()
    repeat.accumulate()
    scores = {}
    for index, name in enumerate(SHAPES):
        precision = repeat.eval["precision"][:, :, :, index, -1]  # -1 where there are no objects
        measured = precision[precision > -1]
        scores[name] = float(100 * measured.mean()) if measured.size else math.nan
    return scores


def _by_ratio(coco: COCO) -> COCO:
    def ratio(width: float, height: float) -> float:
        return max(width, height, 1e-9) / max(min(width, height), 1e-9)

    annotations = [a | {"area": ratio(*a["bbox"][2:])} for a in coco.dataset["annotations"]]
    twin = COCO()
    twin.dataset = coco.dataset | {"annotations": annotations}
    twin.createIndex()
    return twin
