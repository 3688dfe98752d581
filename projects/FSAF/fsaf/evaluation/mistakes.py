"""What goes wrong at one confidence threshold: the numbers behind report.html."""

from collections import Counter
from typing import Any

import numpy as np
from hotcoco import COCOeval

from .crowds import overlapping
from .tables import Detections, Truth, by_image

HIT_IOU, NEAR_IOU = 0.5, 0.1
WORST_IMAGES = 12
FALSE_ALARMS = ("duplicate", "misplaced", "background")
MISSES = ("low_score", "unseen")


def analyse(
    truth: Truth, found: Detections, evaluation: COCOeval, threshold: float | None = None
) -> dict[str, Any]:
    """Plain values, at `threshold` or else at the one with the best F1.

    In "confusion", a class of -1 stands for no object or for no detection.
    """
    # COCO's own matching, in which ids count from 1. A hit on a crowd has no status.
    matching = evaluation.image_diagnostics(HIT_IOU)
    counted, hit = np.zeros(len(found.scores), bool), np.full(len(found.scores), -1)
    counted[np.fromiter(matching["dt_status"], int) - 1] = True
    pairs = np.array(list(matching["dt_match"].items()), int).reshape(-1, 2) - 1
    hit[pairs[:, 0]] = pairs[:, 1]

    real = ~truth.crowd
    analysis = _thresholds(found.scores[counted], hit[counted] >= 0, int(real.sum()), threshold)
    shown = counted & (found.scores > analysis["threshold"])
    # Each is "hit", "wrong_class", one of FALSE_ALARMS or of MISSES, or "" if it does not count.
    detection_kinds = np.where(shown, "hit", "").astype(object)
    object_kinds = np.where(real, "unseen", "").astype(object)
    object_kinds[hit[hit >= 0]] = "low_score"
    object_kinds[hit[shown & (hit >= 0)]] = "hit"
    _explain_false_ones(truth, found, shown & (hit < 0), hit, detection_kinds, object_kinds)

    missed = np.isin(object_kinds, MISSES)
    true_classes = np.append(truth.classes, -1)[hit[shown]]
    confusion = Counter(zip(true_classes.tolist(), found.classes[shown].tolist(), strict=True))
    confusion.update((label, -1) for label in truth.classes[missed].tolist())
    kinds = Counter(detection_kinds) + Counter(object_kinds[missed])
    return analysis | {
        "images": len(truth.records),
        "class_names": truth.class_names,
        "kinds": {kind: kinds[kind] for kind in ("hit", "wrong_class", *FALSE_ALARMS, *MISSES)},
        "confusion": [[*pair, count] for pair, count in confusion.items()],
        "worst": _worst_images(truth, found, hit, detection_kinds, object_kinds),
    }


def _thresholds(
    scores: np.ndarray, hits: np.ndarray, objects: int, given: float | None
) -> dict[str, Any]:
    """Precision, recall and F1 at the given threshold or the best one, and at a hundred others."""
    order = np.argsort(-scores, kind="stable")
    scores, true = scores[order], np.append(0, hits[order].cumsum())
    shown = np.arange(len(true))  # with the best 0, 1, 2... detections
    columns = {
        "precision": true / shown.clip(min=1),
        "recall": true / max(objects, 1),
        "f1": 2 * true / (shown + objects).clip(min=1),
    }
    edges = np.concatenate([[1], scores, scores[-1:] * 0.999 if len(scores) else [0]])
    best = int(np.where(edges[:-1] > edges[1:], columns["f1"], 0).argmax())  # not within a tie
    # With no hit, every threshold is as bad: show the user all that was found.
    threshold = (edges[best] + edges[best + 1]) / 2 if true[best] else 0.0
    if given is not None:
        threshold, best = given, int((scores > given).sum())
    grid = np.linspace(edges[-1], scores[0], 100, endpoint=False) if len(scores) else scores
    above = np.searchsorted(-scores, -grid)
    return {
        "threshold": float(threshold),
        "threshold_is_given": given is not None,
        **{name: float(column[best]) for name, column in columns.items()},
        "by_threshold": {"threshold": grid.tolist()}
        | {name: column[above].tolist() for name, column in columns.items()},
    }


def _explain_false_ones(
    truth: Truth,
    found: Detections,
    false: np.ndarray,
    hit: np.ndarray,
    detection_kinds: np.ndarray,
    object_kinds: np.ndarray,
) -> None:
    """Name each false detection's kind, in place. One of the wrong class takes its object."""
    detection_kinds[false] = "background"
    objects_in = by_image(truth.images, np.flatnonzero(~truth.crowd))
    for image, detections in by_image(found.images, np.flatnonzero(false)).items():
        if (objects := objects_in.get(image)) is None:
            continue
        detections = detections[np.argsort(-found.scores[detections], kind="stable")]
        rows, columns, overlaps = overlapping(
            found.boxes[detections], truth.boxes[objects], NEAR_IOU
        )
        detection_kinds[detections[rows]] = "misplaced"
        close = overlaps >= HIT_IOU
        detection_kinds[detections[rows[close]]] = "duplicate"
        # The best detection chooses first, and takes the nearest object that is free.
        pairs = np.column_stack([detections[rows], objects[columns]])
        confused = close & (found.classes[pairs[:, 0]] != truth.classes[pairs[:, 1]])
        for detection, taken in pairs[confused][np.lexsort([-overlaps[confused], rows[confused]])]:
            if hit[detection] < 0 and object_kinds[taken] in MISSES:
                hit[detection] = taken
                detection_kinds[detection] = object_kinds[taken] = "wrong_class"


def _worst_images(
    truth: Truth,
    found: Detections,
    hit: np.ndarray,
    detection_kinds: np.ndarray,
    object_kinds: np.ndarray,
) -> list[dict[str, Any]]:
    missed, shown = np.isin(object_kinds, MISSES), detection_kinds != ""
    mistakes = Counter(truth.images[missed].tolist())
    mistakes.update(found.images[shown & (detection_kinds != "hit")].tolist())
    worst = []
    for image, _ in sorted(mistakes.items(), key=lambda x: (-x[1], x[0]))[:WORST_IMAGES]:
        boxes = [
            _box(truth.boxes[n], object_kinds[n], -1, truth.classes[n], 0)
            for n in np.flatnonzero(missed & (truth.images == image))
        ]
        for n in np.flatnonzero(shown & (found.images == image)):
            true = truth.classes[hit[n]] if hit[n] >= 0 else -1
            boxes.append(
                _box(found.boxes[n], detection_kinds[n], found.classes[n], true, found.scores[n])
            )
        record = truth.records[image]
        size = [record["height"], record["width"]] if "height" in record else None
        worst.append({"file": str(record["file_name"]), "size": size, "boxes": boxes})
    return worst


def _box(box: np.ndarray, kind: str, found: int, true: int, score: float) -> dict[str, Any]:
    return {
        "box": box.round(1).tolist(),
        "kind": kind,
        "found": int(found),
        "true": int(true),
        "score": float(score),
    }
