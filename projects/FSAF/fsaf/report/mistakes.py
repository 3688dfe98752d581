"""Lays out an evaluation's analysis.json for the page: classes, confusions and images."""

from collections import Counter
from pathlib import Path
from typing import Any

from ..data import read_image
from ..errors import UserError
from .curves import plot_thresholds
from .page import MOST_BOXES_DRAWN, place_of, thumbnail

MOST_CLASSES_IN_MATRIX = 20
BACKGROUND, OTHERS = -1, -2


def lay_out(analysis: dict[str, Any]) -> dict[str, Any]:
    names = analysis["class_names"]
    confusion = Counter({(true, found): count for true, found, count in analysis["confusion"]})
    classes = _classes(analysis, confusion)
    swaps = [(pair, n) for pair, n in confusion.most_common() if 0 <= min(pair) < max(pair)]
    return analysis | {
        "objects": sum(row["objects"] for row in classes),
        "classes": classes,
        "swaps": [(names[true], names[found], count) for (true, found), count in swaps[:3]],
        "matrix": _matrix(names, confusion),
        "threshold_plot": plot_thresholds(analysis),
        "worst": [shown for entry in analysis["worst"] if (shown := _image(entry, names))],
    }


def _classes(analysis: dict[str, Any], confusion: Counter[tuple[int, int]]) -> list[dict[str, Any]]:
    """Weakest first, and those with no objects last."""
    objects, detections = Counter[int](), Counter[int]()
    for (true, found), count in confusion.items():
        objects[true] += count
        detections[found] += count
    rows = [
        {
            "name": name,
            "ap": analysis["scores"][f"AP-{name}"],
            "ap50": 100 * sum(curve) / len(curve) if objects[k] else None,
            "precision": 100 * confusion[k, k] / detections[k] if detections[k] else None,
            "recall": 100 * confusion[k, k] / objects[k] if objects[k] else None,
            "objects": objects[k],
            "hits": confusion[k, k],
            "false": detections[k] - confusion[k, k],
            "curve": " ".join(f"{x},{100 * (1 - y):.0f}" for x, y in enumerate(curve) if y >= 0),
        }
        for k, (name, curve) in enumerate(
            zip(analysis["class_names"], analysis["precision_by_recall"], strict=True)
        )
    ]
    return sorted(rows, key=lambda row: (row["ap"] is None, row["ap"]))


def _matrix(names: list[str], confusion: Counter[tuple[int, int]]) -> dict[str, Any]:
    """Of many classes, those with the most mistakes; the others share a row and a column."""
    mistakes = Counter[int]()
    for (true, found), count in confusion.items():
        mistakes.update({true: count, found: count} if true != found else {})
    shown = sorted(sorted(range(len(names)), key=lambda k: -mistakes[k])[:MOST_CLASSES_IN_MATRIX])
    order = [*shown, *[OTHERS] * (len(shown) < len(names)), BACKGROUND]
    cells = Counter[tuple[int, ...]]()
    for pair, count in confusion.items():
        cells[tuple(k if k in order else OTHERS for k in pair)] += count
    return {
        "names": [names[k] if k >= 0 else "(other classes)" for k in order[:-1]],
        "rows": [[cells[true, found] for found in order] for true in order],
    }


def _image(entry: dict[str, Any], names: list[str]) -> dict[str, Any] | None:
    try:
        bgr = read_image(entry["file"], tuple(entry["size"]) if entry["size"] else None)
    except UserError:  # It has gone since it was scored.
        return None
    boxes = []
    for box in sorted(entry["boxes"], key=lambda box: box["kind"] == "hit")[:MOST_BOXES_DRAWN]:
        x, y, width, height = box["box"]
        place = place_of([x, y, x + width, y + height], bgr.shape)
        labels = {key: names[box[key]] if box[key] >= 0 else None for key in ("found", "true")}
        boxes.append(box | labels | {"place": place})
    return {
        "name": Path(entry["file"]).name,
        "jpeg": thumbnail(bgr, 720),
        "boxes": boxes[::-1],  # mistakes on top
        "kinds": Counter(box["kind"] for box in entry["boxes"]),
    }
