"""The dict that an evaluation returns: reading, printing and writing it."""

import math
from pathlib import Path
from typing import Any

from ..files import write_json

Results = dict[str, Any]  # {"bbox": {"AP": ...}}, or one such dict for each dataset
_PRINTED = ("AP", "AP50", "AP75", "APs", "APm", "APl")


def _per_dataset(results: Results) -> dict[str, dict[str, float]]:
    named = {"": results} if "bbox" in results else results
    return {name: x["bbox"] for name, x in named.items() if isinstance(x, dict) and "bbox" in x}


def headline(results: Results, figure: str = "AP") -> float:
    """A figure on the first dataset, or NaN where there is none."""
    return float(next(iter(_per_dataset(results).values()), {}).get(figure, math.nan))


def summary(results: Results) -> str:
    lines = []
    for name, scores in _per_dataset(results).items():
        shown = [key for key in _PRINTED if not math.isnan(scores.get(key, math.nan))]
        lines.append("  ".join([name, *(f"{key} {scores[key]:.1f}" for key in shown)]).strip())
    return "\n".join(lines)


def write_results(results: Results, folder: Path) -> None:
    write_json(folder / "results.json", with_nulls(results))


def with_nulls(value: Any) -> Any:
    """JSON has no NaN, so a figure with no objects to measure becomes null."""
    if isinstance(value, dict):
        return {key: with_nulls(item) for key, item in value.items()}
    return None if math.isnan(value) else float(value)
