"""The simulation in benchmarks/recording.py."""

import runpy

from fsaf.runtime import is_recording_round
from helpers import ROOT

simulation = runpy.run_path(str(ROOT / "benchmarks/recording.py"))
simulate = simulation["simulate"]


def test_the_simulation_counts_as_one_does_by_hand():
    ranks = ["abbbbab", "aaaccca"]
    assert simulate(ranks, lambda step: True) == (3, 4, 2)  # It records before steps 0, 3 and 5.
    assert simulate(ranks, lambda step: step == 5) == (2, 4, 2)


def test_under_100_of_the_papers_steps_wait_for_a_recording():
    assert sum(map(is_recording_round, range(90_000))) < 99  # whatever the shapes
    ranks = [simulation["shapes_of_one_rank"](5000, seed) for seed in range(8)]
    in_rounds, at_once = simulate(ranks, is_recording_round), simulate(ranks, lambda step: True)
    assert 5 * in_rounds.waiting < at_once.waiting
    assert in_rounds.without_graph < 1.3 * at_once.without_graph
