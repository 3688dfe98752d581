"""An image of one object's cells and cost on each pyramid level."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from ..files import write_bytes
from ..modeling import FSAF
from ..modeling.regions import effective_cells
from ..modeling.structures import level_number
from .page import as_png

STYLES: dict[str, dict[str, Any]] = {
    "Positive: effective cells on the chosen level": {
        "facecolor": "#00e050c0",
        "edgecolor": "black",
    },
    "Effective cells on other levels: they give the cost": {
        "fill": False,
        "edgecolor": "#40d8ff",
        "lw": 1.3,
    },
    "Ignored for this class": {"facecolor": "#ffa000a0", "edgecolor": "black", "lw": 0.5},
}


@torch.no_grad()
def plot_regions(model: FSAF, entry: dict[str, Any], title: str, file: Path) -> None:
    """Draw how `model` would train on the one object of `entry`."""
    grey = entry["image"].float().mean(0).numpy()  # so that only the cells have colour
    head = model.fsaf_head
    assert head is not None
    objects, predictions, selection = model.inspect_selection([entry])
    cells = predictions.cells
    targets = head.build_targets(cells, objects, selection.levels)
    positive = targets.classes[0] >= 0
    effective = effective_cells(objects, cells, head.effective_scale)[0, 0] & ~positive
    ignored = torch.zeros_like(positive) if targets.ignored is None else targets.ignored[0].any(-1)
    masks = dict(zip(STYLES, (positive, effective, ignored), strict=True))

    figure = Figure(figsize=(max(8, 2.6 * len(head.strides)), 4), layout="constrained")
    panels = figure.subplots(1, len(head.strides), squeeze=False)[0]
    for level, (axes, stride) in enumerate(zip(panels, head.strides, strict=True)):
        _draw_object(axes, grey, objects.boxes[0, 0].tolist(), stride)
        for name in reversed(STYLES):
            mask = masks[name] & (cells.level == level)
            for x, y in zip(cells.x[mask].tolist(), cells.y[mask].tolist(), strict=True):
                corner = (x - stride / 2, y - stride / 2)
                axes.add_patch(Rectangle(corner, stride, stride, **STYLES[name]))
        cost, chosen = selection.costs[0, 0, level].item(), level == selection.levels[0, 0].item()
        verdict = f"cost {cost:.2f}" if cost < math.inf else "no effective cells"
        name = f"P{level_number(stride)}, stride {stride}"
        axes.set_title(
            f"{name}\n{verdict}" + ": chosen" * chosen, weight="bold" if chosen else None
        )
    handles = [Patch(label=name, **STYLES[name]) for name in STYLES if masks[name].any()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(title, parse_math=False)
    write_bytes(file, as_png(figure, dpi=100))


def _draw_object(axes: Axes, grey: np.ndarray, box: list[float], stride: int) -> None:
    """The object's box and surroundings, under the level's grid."""
    height, width = grey.shape
    x0, y0, x1, y1 = box
    axes.imshow(grey, cmap="gray", vmin=0, vmax=255, extent=(0, width, height, 0))
    grid: dict[str, Any] = {"color": "white", "lw": 0.5, "alpha": 0.5}
    axes.vlines(range(0, width + stride, stride), 0, height, **grid)
    axes.hlines(range(0, height + stride, stride), 0, width, **grid)
    axes.add_patch(Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, color="red", lw=1.5, zorder=3))
    reach, x, y = max(x1 - x0, y1 - y0, 40) * 0.8, (x0 + x1) / 2, (y0 + y1) / 2
    axes.set(xlim=(x - reach, x + reach), ylim=(y + reach, y - reach), xticks=[], yticks=[])
