"""report.html for a run or an evaluation, drawn from the files in its folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..checkpoint import BEST, FINAL
from ..evaluation import ANALYSIS_FILE
from ..files import write_bytes
from .curves import Log, ap_key, plot_progress, read_log, series
from .levels import plot_levels
from .mistakes import lay_out
from .page import render

REPORT_FILE = "report.html"
BEST_ANALYSIS_FILE = "analysis_best.json"  # of the validation that gave model_best.pth


def write_report(
    folder: Path,
    evaluations: Mapping[str, Path],
    weights: str = "",
    best: tuple[int, float] | None = None,
) -> None:
    """Write the page, and the plots of training as files too.

    Args:
        evaluations: each dataset's name, and the folder that its evaluator wrote.
        weights: the checkpoint that was evaluated. Without one, the page is of the run's best.
        best: the steps done and the AP of the run's best checkpoint.
    """
    log = {} if weights else read_log(folder)
    progress, levels = plot_progress(log), {} if weights else plot_levels(folder, log)
    for name, content in (progress | levels).items():
        write_bytes(folder / "plots" / f"{name}.png", content)
    name = ANALYSIS_FILE if weights else BEST_ANALYSIS_FILE
    analyses = {
        entry: lay_out(json.loads((part / name).read_bytes()))
        for entry, part in evaluations.items()
        if (part / name).exists()
    }
    render(
        "run.html",
        folder / REPORT_FILE,
        title=folder.absolute().name,
        weights=weights or folder / (BEST if analyses else FINAL),
        trend=_trend(log, *best) if best else None,
        analyses=analyses,
        progress=progress,
        levels=levels,
    )


def _trend(log: Log, best_step: int, best_ap: float) -> dict[str, Any] | None:
    aps = series(log, ap_key(log))
    if not aps:
        return None
    *earlier, last = aps
    return {
        "best_step": best_step,
        "best_ap": best_ap,
        "last_step": last,
        "last_ap": aps[last],
        "last_gain": aps[last] - aps[earlier[-1]] if earlier else None,
    }
