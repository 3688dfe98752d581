"""Plots of a run's progress, from its metrics.json, and of the choice of a threshold."""

import json
import math
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from .page import plot

Log = dict[int, dict[str, float]]  # rows by the number of steps done


def read_log(run: Path) -> Log:
    file = run / "metrics.json"  # A trainer with writers of its own may keep none.
    # A run that is going on, or was killed, may have written only a part of its last line.
    rows = [json.loads(x) for x in (file.read_text() if file.exists() else "").split("\n")[:-1]]
    last = max((row["iteration"] for row in rows if "lr" in row), default=0)
    log: Log = {}
    for row in rows:  # The final validation is logged one step late.
        log.setdefault(min(row["iteration"], last) + 1, {}).update(row)
    return dict(sorted(log.items()))


def series(log: Log, key: str) -> dict[int, float]:
    return {step: row[key] for step, row in log.items() if math.isfinite(row.get(key, math.nan))}


def ap_key(log: Log) -> str:
    """With several datasets each key starts with one's name, and the first one's is shown."""
    return next((key for row in log.values() for key in row if key.endswith("bbox/AP")), "")


def plot_progress(log: Log) -> dict[str, bytes]:
    plots = {"losses": plot(lambda axes: _losses(axes, log))} if series(log, "total_loss") else {}
    return plots | ({"ap": plot(lambda axes: _ap(axes, log))} if series(log, ap_key(log)) else {})


def _line(axes: Axes, points: dict[int, float], style: str = "-", **options: Any) -> None:
    if points:
        axes.plot(list(points), list(points.values()), style, **options)


def _losses(axes: Axes, log: Log) -> None:
    training, validation = series(log, "total_loss"), series(log, "validation/total_loss")
    _line(axes, training, "-" if len(training) > 1 else "o", color="black", label="Training")
    _line(axes, validation, "o-", color="red", label="Validation")
    for key in dict.fromkeys(key for row in log.values() for key in row if key.startswith("loss")):
        _line(axes, series(log, key), lw=0.8, label=f"Training: {key}")
    # The first steps' losses would flatten the rest.
    later = [*list(training.values())[len(training) // 20 :], *validation.values()]
    axes.set(title="Loss: lower is better", xlabel="Training step", xlim=(0, None))
    axes.set_ylim(0, 1.1 * max(*later, 1e-6))
    axes.legend()
    axes.grid(alpha=0.3)


def _ap(axes: Axes, log: Log) -> None:
    for suffix in ("", "50", "75"):
        points = series(log, ap_key(log) + suffix)
        _line(axes, points, "o-", label=f"AP{suffix}", lw=1 if suffix else 2.5, clip_on=False)
    axes.set(title="Validation AP: higher is better", xlabel="Training step")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.legend()
    axes.grid(alpha=0.3)


def plot_thresholds(analysis: dict[str, Any]) -> bytes:
    def draw(axes: Axes) -> None:
        columns, chosen = analysis["by_threshold"], analysis["threshold"]
        labels = {
            "precision": "Precision: detections that are right",
            "recall": "Recall: objects that are found",
            "f1": "F1: both at once",
        }
        for key, label in labels.items():
            axes.plot(columns["threshold"], columns[key], label=label, lw=2.5 if key == "f1" else 1)
        source = "The model's own" if analysis.get("threshold_is_given") else "Best F1"
        axes.axvline(chosen, color="grey", ls="--", label=f"{source}: {chosen:.2f}")
        axes.set(xlabel="Confidence threshold", xlim=(0, 1), ylim=(0, 1.02))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend()
        axes.grid(alpha=0.3)

    return plot(draw)
