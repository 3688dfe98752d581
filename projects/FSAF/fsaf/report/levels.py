"""Plots of level selection, drawn from a run folder's metrics.json and levels.json."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter, PercentFormatter, ScalarFormatter

from ..modeling.structures import level_number
from .page import plot

LEVELS_FILE = "levels.json"


def plot_levels(run: Path, logged: dict[int, dict[str, float]]) -> dict[str, bytes]:
    """The three plots as PNG files, from the rows of metrics.json by step."""
    if not (run / LEVELS_FILE).exists():
        return {}
    tracked = json.loads((run / LEVELS_FILE).read_text())
    by_step = {step: row for step, row in logged.items() if "selection/as_heuristic" in row}
    numbers = np.array([level_number(stride) for stride in tracked["strides"]])
    plots = {
        "level_shares": lambda axes: _shares(axes, by_step, numbers),
        "level_changes": lambda axes: _changes(axes, tracked),
        "level_by_size": lambda axes: _by_size(axes, tracked, numbers),
    }
    return {name: plot(draw) for name, draw in plots.items()}


def _shares(axes: Axes, rows: dict[int, dict[str, float]], numbers: np.ndarray) -> None:
    keys = [f"selection/P{number}" for number in numbers] + ["selection/as_heuristic"]
    table = np.array([[step, *(row[key] for key in keys)] for step, row in rows.items()])
    # A row covers the steps since the one before. A long run's rows are averaged into 60.
    parts = np.array_split(table, min(len(table), 60)) if rows else []
    edges = [0, *(part[-1, 0] for part in parts)]
    *shares, agreement = np.array([part[:, 1:].mean(0) for part in parts]).reshape(-1, len(keys)).T
    top = np.zeros(len(parts))
    colours = colormaps["viridis"](np.linspace(0.25, 1, len(numbers)))
    for number, share, colour in zip(numbers, shares, colours, strict=True):
        label = f"P{number} (stride {2**number})"
        axes.bar(edges[:-1], share, np.diff(edges), top, align="edge", color=colour, label=label)
        top = top + share
    axes.stairs(
        agreement,
        edges,
        baseline=None,
        color="red",
        lw=1.5,
        label="Share that agrees with\nthe size heuristic",
    )
    axes.set(title="Which level do objects train on?", xlim=(0, max(edges[-1], 1)), ylim=(0, 1))
    axes.set(xlabel="Training step", ylabel="Share of the objects in training batches")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), reverse=True, frameon=False)


def _changes(axes: Axes, tracked: dict[str, Any]) -> None:
    steps = [look["step"] for look in tracked["looks"]]
    levels = np.array([look["levels"] for look in tracked["looks"]])
    changed = (levels[1:] != levels[:-1]).sum(1) / max(levels.shape[1], 1)
    axes.plot(steps[1:], changed, "o-", clip_on=False)
    axes.set(title=f"When do levels settle? The same {levels.shape[1]} objects, at each look")
    axes.set(xlabel="Training step", ylabel="Share that changed level since the last look")
    axes.set(xlim=(steps[0], None), ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)


def _by_size(axes: Axes, tracked: dict[str, Any], numbers: np.ndarray) -> None:
    sizes, last = np.array(tracked["sizes"]), tracked["looks"][-1]
    spread = np.random.default_rng(0).uniform(-0.2, 0.2, len(sizes))
    chosen = numbers[np.array(last["levels"], dtype=int)]
    axes.scatter(sizes, chosen + spread, s=16, alpha=0.6, label="An object (spread out vertically)")
    line = np.geomspace(sizes.min(initial=16) / 1.2, sizes.max(initial=256) * 1.2, 1000)
    heuristic = np.floor(5 + np.log2(line / 224)).clip(numbers[0], numbers[-1])
    axes.plot(line, heuristic, color="red", label="The size heuristic")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(numbers, [f"P{number}" for number in numbers])
    axes.set(title=f"Does size decide the level? After step {last['step']}", ylabel="Chosen level")
    axes.set(xlabel="Object size, √(width × height), in pixels of the network's input")
    axes.set_ylim(numbers[0] - 0.5, numbers[-1] + 0.5)
    axes.legend(loc="upper left")
