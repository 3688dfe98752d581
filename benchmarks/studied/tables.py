"""A study's table, from its runs' folders. A cell is the seeds' mean ± their standard deviation."""

import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fsaf.config import load_config

from . import scenes
from .intervals import Scores, paired
from .settling import chosen_levels

FIGURES = ("AP", "AP50", "APs", "APm", "APl", "APthin")
Rows = dict[str, list[Path]]  # each row's folders, by seed


def accuracy(rows: Rows) -> Iterator[str]:
    yield from _heading(["Model", *FIGURES, "Step, ms", "AP of each seed"])
    for row, folders in rows.items():
        results = [json.loads((x / "results.json").read_text())["bbox"] for x in folders]
        cells = [_spread([scores[figure] for scores in results]) for figure in FIGURES]
        lines = (line for x in folders for line in (x / "metrics.json").read_text().splitlines())
        seconds = statistics.median(x["time"] for x in map(json.loads, lines) if "time" in x)
        each = ", ".join(f"{scores['AP']:.1f}" for scores in results)
        yield _line([row, *cells, f"{1000 * seconds:.0f}", each])


def by_bin(rows: Rows, scores: Scores) -> Iterator[str]:
    """For generated scenes."""
    numbers = scenes.bin_numbers(scores.truth.boxes)
    unmatched, aps = scenes.has_no_anchor(scores.truth.boxes), map(scores.of_row, rows.values())
    members = [numbers >= 0, *(numbers == n for n in range(len(scenes.BINS)))]
    yield from _heading(["Objects", "Count", "With no anchor", *rows])
    for name, own, *by_row in zip(scores.grouping.ranges, members, *aps, strict=True):
        cells = [_spread(seeds[:, 0].tolist()) for seeds in by_row]
        yield _line([name, f"{own.sum():,}", f"{unmatched[own].mean():.0%}", *cells])


def differences(rows: Rows, pairs: list[tuple[str, str]], scores: Scores) -> Iterator[str]:
    """A line for each pair or, if there are several figures, a column."""
    table = [["Difference in AP", *scores.grouping.ranges]]
    for first, second in pairs:
        intervals = map(paired, scores.of_row(rows[first]), scores.of_row(rows[second]))
        table.append([f"{first} − {second}", *map(str, intervals)])
    heading, *lines = zip(*table, strict=True) if len(table[0]) > 2 else table
    yield from [*_heading(heading), *map(_line, lines)]


def levels(rows: Rows) -> Iterator[str]:
    for index, (row, folders) in enumerate(rows.items()):
        chosen = np.array([chosen_levels(folder) for folder in folders])
        _, looks, objects = chosen.shape
        if not index:
            solver = load_config(folders[0] / "config.yaml").SOLVER
            share = solver.CHECKPOINT_PERIOD / solver.MAX_ITER
            names = [f"{min(1, (n + 1) * share):.0%}" for n in range(looks)]
            yield from _heading(["Model", f"Share of {objects} objects, %, after", *names])
        moved = np.diff(chosen, axis=1) != 0
        yield _line([row, "That have just moved", "", *_shares(moved)])
        yield _line(["", "On their last level", *_shares(chosen == chosen[:, -1:])])
        yield _line(["", "On the finest level", *_shares(chosen == 0)])


def _shares(marks: np.ndarray) -> list[str]:
    """(seeds, looks, objects) to a mean for each look."""
    return [f"{100 * share:.0f}" for share in marks.mean((0, 2))]


def _spread(values: Sequence[float | None]) -> str:
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return f"{known[0]:.1f}" if known else "none"
    return f"{statistics.mean(known):.1f} ± {statistics.stdev(known):.1f}"


def _heading(names: Sequence[str]) -> list[str]:
    return [_line(names), "|---" * len(names) + "|"]


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
