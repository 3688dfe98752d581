"""A study's table, from its runs' folders. A cell is the seeds' mean ± their standard deviation."""

import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fsaf.report.curves import read_log, series

FIGURES = ("AP", "AP50", "APs", "APm", "APl", "APthin")
PARTS = 5  # of a run


def accuracy(rows: dict[str, list[Path]]) -> Iterator[str]:
    yield from _heading(["Model", *FIGURES, "Step, ms", "AP of each seed"])
    for row, folders in rows.items():
        results = [json.loads((x / "results.json").read_text())["bbox"] for x in folders]
        cells = [_spread([scores[figure] for scores in results]) for figure in FIGURES]
        lines = (line for x in folders for line in (x / "metrics.json").read_text().splitlines())
        seconds = statistics.median(x["time"] for x in map(json.loads, lines) if "time" in x)
        each = ", ".join(f"{scores['AP']:.1f}" for scores in results)
        yield _line([row, *cells, f"{1000 * seconds:.0f}", each])


def levels(rows: dict[str, list[Path]]) -> Iterator[str]:
    yield from _heading(["Model", "Share of objects, %", *(f"Fifth {n + 1}" for n in range(PARTS))])
    for row, folders in rows.items():
        by_seed = [_level_figures(folder) for folder in folders]
        for index, name in enumerate(by_seed[0]):
            columns = zip(*(figures[name] for figures in by_seed), strict=True)
            yield _line([row * (not index), name, *map(_spread, columns)])


def _level_figures(folder: Path) -> dict[str, list[float]]:
    looks, log = json.loads((folder / "levels.json").read_text())["looks"], read_log(folder)
    steps = np.array([look["step"] for look in looks])
    nearest = [abs(steps - steps[-1] * n / PARTS).argmin() for n in range(PARTS + 1)]
    chosen = np.array([looks[index]["levels"] for index in nearest])

    def by_part(key: str) -> list[float]:
        values = np.array(list(series(log, key).values()))
        return [100 * part.mean() for part in np.array_split(values, PARTS)]

    return {
        "That end it on another level": (100 * (chosen[1:] != chosen[:-1]).mean(1)).tolist(),
        "On P3": by_part("selection/P3"),
        "On the heuristic's level": by_part("selection/as_heuristic"),
    }


def _spread(values: Sequence[float | None]) -> str:
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return f"{known[0]:.1f}" if known else "none"
    return f"{statistics.mean(known):.1f} ± {statistics.stdev(known):.1f}"


def _heading(names: Sequence[str]) -> list[str]:
    return [_line(names), "|---" * len(names) + "|"]


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
