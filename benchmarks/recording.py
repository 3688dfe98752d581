"""Simulates how often the paper's eight ranks wait for one of them to record a CUDA graph.

    ./run python benchmarks/recording.py

It needs no GPU and no data. The images are a stand-in for COCO's, not a sample of them.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from detectron2.data.transforms import ResizeShortestEdge

from fsaf.modeling.batch import pad_images, padded_count
from fsaf.runtime import is_recording_round
from fsaf.runtime.capture import MAX_GRAPHS
from fsaf.training.step import SIGHTINGS_BEFORE_GRAPH

RANKS, IMAGES_PER_RANK, STEPS = 8, 2, 90_000
LANDSCAPE = 0.7  # the share of batches; Detectron2 puts images of one orientation together
# Ratios of the longer side to the shorter. The other quarter is log-normal around 1.4.
COMMON_RATIOS = {4 / 3: 0.34, 3 / 2: 0.34, 1: 0.04, 16 / 9: 0.03}
BOXES_LOG_MEAN, MOST_BOXES = 1.5, 93  # log-normal with sigma 1, for a mean of 7.3


class Outcome(NamedTuple):
    waiting: int  # steps before which some rank records
    without_graph: int  # steps in which some rank runs without a graph
    graphs: int  # the most that a rank has


@cache
def padded_size(shorter_side: int) -> tuple[int, ...]:
    """Of a landscape image that is 640 pixels wide, under the paper's config."""
    size = ResizeShortestEdge.get_output_shape(shorter_side, 640, 800, 1333)
    image = torch.empty(3, *size, device="meta")
    return pad_images([{"image": image}], 32, image.device).pixels.shape[2:]


def shapes_of_one_rank(steps: int, seed: int) -> list[Hashable]:
    chance, shape = np.random.default_rng(seed), (steps, IMAGES_PER_RANK)
    shares = [*COMMON_RATIOS.values(), 1 - sum(COMMON_RATIOS.values())]
    ratios = chance.choice([*COMMON_RATIOS, 0], shape, p=shares)
    ratios = np.where(ratios, ratios, np.exp(abs(chance.normal(np.log(1.4), 0.25, shape))))
    sides = np.round(640 / ratios).astype(int).tolist()
    boxes = np.minimum(np.round(chance.lognormal(BOXES_LOG_MEAN, 1, shape)), MOST_BOXES).max(1)
    landscape = chance.random(steps) < LANDSCAPE
    return [
        (wide, *map(max, *map(padded_size, batch)), padded_count(int(count)))
        for wide, batch, count in zip(landscape.tolist(), sides, boxes, strict=True)
    ]


def simulate(ranks: Sequence[Sequence[Hashable]], records_before: Callable[[int], bool]) -> Outcome:
    """Each rank records its first shape in the check, before step 0."""
    rounds = [records_before(step) for step in range(len(ranks[0]))]
    waiting, without_graph, most = {0}, set(), 0
    for shapes in ranks:
        graphs, sightings = {shapes[0]}, Counter[Hashable]()
        for step, shape in enumerate(shapes):
            if rounds[step]:
                ready = [x for x, count in sightings.items() if count >= SIGHTINGS_BEFORE_GRAPH]
                for new in ready[: MAX_GRAPHS - len(graphs)]:
                    graphs.add(new)
                    del sightings[new]
                    waiting.add(step)
            if shape not in graphs:
                sightings[shape] += 1
                without_graph.add(step)
        most = max(most, len(graphs))
    return Outcome(len(waiting), len(without_graph), most)


def main() -> None:
    ranks = [shapes_of_one_rank(STEPS, seed) for seed in range(RANKS)]
    columns = (
        "Steps that wait for one | Steps with a rank that has no graph | Most graphs on a rank"
    )
    print(f"| Recording | {columns} |")
    print("|---|---|---|---|")
    policies = {
        "In rounds": is_recording_round,
        "Each rank as soon as it has seen a size twice": lambda step: True,
    }
    for name, policy in policies.items():
        print(f"| {name} | {' | '.join(f'{x:,}' for x in simulate(ranks, policy))} |")


if __name__ == "__main__":
    main()
