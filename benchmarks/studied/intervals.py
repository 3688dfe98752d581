"""The difference between two rows, with a 95% interval that allows for other seeds and images.

Both rows are scored on the same images, and seed by seed they see the same batches, so the
differences are paired. The images' part of the variance comes from a grouped jackknife.
"""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

from fsaf.evaluation.metrics import Grouping, ap_by_group
from fsaf.evaluation.tables import Detections, Truth

GROUPS = 10  # of images, each of which is left out once


class Interval(NamedTuple):
    mean: float
    margin: float

    def __str__(self) -> str:
        low, high = self.mean - self.margin, self.mean + self.margin
        shown = "" if low > 0 or high < 0 else ", not shown"
        return f"{self.mean:+.1f} ({low:+.1f} to {high:+.1f}){shown}".replace("-", "−")


def paired(first: np.ndarray, second: np.ndarray) -> Interval:
    """From each row's (seeds, 1 + GROUPS) APs: on all images, then without each group."""
    gaps = first - second
    seeds, groups = len(gaps), gaps.shape[1] - 1
    variances = np.array([gaps[:, 0].var(ddof=1) / seeds, (groups - 1) * gaps[:, 1:].mean(0).var()])
    if not variances.any():
        return Interval(gaps[:, 0].mean(), 0)
    freedom = variances.sum() ** 2 / (variances**2 / [seeds - 1, groups - 1]).sum()  # Welch's
    return Interval(gaps[:, 0].mean(), stats.t.ppf(0.975, freedom) * variances.sum() ** 0.5)


class Scores:
    """Each run's (1 + GROUPS, figures) APs, which are kept in its folder."""

    def __init__(self, truth: Truth, grouping: Grouping) -> None:
        self.truth, self.grouping = truth, grouping
        self.of_run = cache(self._of_run)

    def of_row(self, folders: list[Path]) -> np.ndarray:
        """(figures, seeds, 1 + GROUPS)."""
        return np.array([self.of_run(folder) for folder in folders]).transpose(2, 0, 1)

    def _of_run(self, folder: Path) -> np.ndarray:
        if not (file := folder / f"jackknife-{len(self.grouping.ranges)}.npy").exists():
            found = self._detections(folder)
            np.save(file, [self._without(group, found) for group in range(-1, GROUPS)])
        return np.load(file)

    def _detections(self, folder: Path) -> Detections:
        images = {record["image_id"]: n for n, record in enumerate(self.truth.records)}
        classes = {number: k for k, number in enumerate(self.truth.category_ids)}
        rows = [
            [images[x["image_id"]], classes[x["category_id"]], *x["bbox"], x["score"]]
            for x in json.loads((folder / "inference/coco_instances_results.json").read_text())
        ]
        return Detections.from_rows(np.array(rows, float).reshape(-1, 7))

    def _without(self, group: int, found: Detections) -> list[float]:
        kept = self.truth.images % GROUPS != group
        columns = ("images", "classes", "boxes", "areas", "crowd")
        truth = self.truth._replace(**{x: getattr(self.truth, x)[kept] for x in columns})
        found = Detections(*(column[found.images % GROUPS != group] for column in found))
        return list(ap_by_group(truth, found, 100, self.grouping).values())
