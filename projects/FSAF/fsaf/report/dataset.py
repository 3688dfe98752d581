"""What `fsaf check` tells about a dataset: as text, and as one self-contained page."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter
from tabulate import tabulate

from ..data import Dataset, read_image
from ..data.catalog import class_names_in
from ..data.records import LabelledImage, Problem
from ..data.scale import scale_in_test
from ..modeling.structures import level_number
from .page import MOST_BOXES_DRAWN, as_png, place_of, render, thumbnail

SAMPLES_PER_SPLIT = 6
MOST_PROBLEMS_ON_PAGE = 2000


def problems_of(dataset: Dataset) -> list[Problem]:
    """Errors first."""
    problems = [problem for split in dataset.splits.values() for problem in split.problems]
    problems += dataset.twins
    return sorted(
        problems, key=lambda problem: ("error", "repaired", "note").index(problem.severity)
    )


def _counts(dataset: Dataset) -> dict[str, list[tuple[int, int]]]:
    """For each class, its images and boxes in each split."""
    columns = []
    for split in dataset.splits.values():
        labels = [[a.label for a in image.annotations] for image in split.images]
        images = Counter(label for own in labels for label in set(own))
        columns.append((images, Counter(label for own in labels for label in own)))
    return {name: [(p[name], b[name]) for p, b in columns] for name in class_names_in(dataset)}


def _totals(dataset: Dataset) -> list[tuple[int, int]]:
    splits = dataset.splits.values()
    return [(len(x.images), sum(len(p.annotations) for p in x.images)) for x in splits]


def describe(dataset: Dataset) -> str:
    rows = [*_counts(dataset).items(), ("(all)", _totals(dataset))]
    headers = [f"{split} {unit}" for split in dataset.splits for unit in ("images", "boxes")]
    cells = [[name, *(str(n) for pair in pairs for n in pair)] for name, pairs in rows]
    alignment = ["left", *["right"] * len(headers)]
    table = tabulate(cells, ["class", *headers], disable_numparse=True, colalign=alignment)
    problems = [f"{problem.severity}: {problem}" for problem in problems_of(dataset)]
    return "\n".join(
        [f"{dataset.path} is {dataset.format}.\n", table, "", *(problems or ["No problems."])]
    )


def write_page(dataset: Dataset, keys: CfgNode, file: Path) -> None:
    """Boxes are plotted at the scale that these INPUT keys give."""
    readable = {k: [x for x in v.images if x.digest] for k, v in dataset.splits.items()}
    counts, problems = _counts(dataset), problems_of(dataset)
    hues = {name: round(360 * (index * 0.618 % 1)) for index, name in enumerate(counts)}
    samples = {}
    for name, images in readable.items():
        images = [image for image in images if image.annotations] or images
        spread = np.linspace(0, len(images) - 1, min(SAMPLES_PER_SPLIT, len(images)))
        samples[name] = [_sample(images[int(index)]) for index in spread]
    render(
        "dataset.html",
        file,
        dataset=dataset,
        counts=counts,
        totals=_totals(dataset),
        most=max([1, *(sum(boxes for _, boxes in pairs) for pairs in counts.values())]),
        hues=hues,
        problems=problems[:MOST_PROBLEMS_ON_PAGE],
        more_problems=max(0, len(problems) - MOST_PROBLEMS_ON_PAGE),
        samples=samples,
        input_sizes=(keys.MIN_SIZE_TEST, keys.MAX_SIZE_TEST),
        plot=_sizes_plot([x for images in readable.values() for x in images], keys),
    )


def _sample(image: LabelledImage) -> dict[str, Any]:
    size = (image.height, image.width)
    boxes = [(a.label, place_of(a.box, size)) for a in image.annotations[:MOST_BOXES_DRAWN]]
    jpeg = thumbnail(read_image(image.file, size))
    return {"name": Path(image.file).name, "jpeg": jpeg, "boxes": boxes}


def _sizes_plot(images: list[LabelledImage], keys: CfgNode) -> bytes:
    sides = [
        ((a.box[2] - a.box[0]) * scale, (a.box[3] - a.box[1]) * scale)
        for x in images
        for scale in [scale_in_test(keys, x.height, x.width)]
        for a in x.annotations
    ]
    width, height = np.array(sides).reshape(-1, 2).T
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    sizes, shapes = figure.subplots(1, 2)
    sizes.hist(np.sqrt(width * height).clip(2, 2048), np.geomspace(2, 2048, 61))
    sizes.set(title="Sizes, and the level that each size suggests", ylabel="Boxes", xlim=(2, 2048))
    sizes.set(xlabel="√(width × height), in pixels of the network's input")
    edges = [2, 8, 112, 224, 448, 896, 2048]
    for name, low, high in zip(
        ["below one\ncell of P3", "P3", "P4", "P5", "P6", "P7"], edges, edges[1:], strict=False
    ):
        sizes.axvline(low, color="grey", lw=0.8)
        sizes.text(
            (low * high) ** 0.5,
            0.98,
            name,
            ha="center",
            va="top",
            transform=sizes.get_xaxis_transform(),
        )
    sizes.margins(y=0.15)

    every = len(width) // 20_000 + 1
    shapes.scatter(width[::every], height[::every], s=6, alpha=0.35)
    for stride in (8, 32, 128):
        shapes.plot([stride, stride, 2048], [2048, stride, stride], color="grey", lw=0.8)
        shapes.text(
            1900, stride * 1.08, f"a cell of P{level_number(stride)}", ha="right", color="grey"
        )
    shapes.set(title="Shapes", xlabel="Width", ylabel="Height", xlim=(2, 2048), ylim=(2, 2048))
    shapes.set_yscale("log", base=2)
    shapes.yaxis.set_major_formatter(ScalarFormatter())
    for axes in (sizes, shapes):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(ScalarFormatter())
    return as_png(figure, dpi=100)
