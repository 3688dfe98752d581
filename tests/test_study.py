import subprocess
import sys

import numpy as np
import pytest
import yaml
from scipy import stats
from studied import scenes as generated
from studied.intervals import paired

from helpers import ROOT, TINY, as_list


def study(data, output, *more):
    command = [sys.executable, ROOT / "benchmarks/study.py", "levels", data, "--output", output]
    return subprocess.run([*map(str, command), *map(str, more)], capture_output=True, text=True)


def test_a_study_never_scores_the_images_that_it_trained_on(scenes, tmp_path):
    assert "needs a train and a val split" in study(scenes / "train.json", tmp_path).stderr


def test_with_no_variance_from_the_images_the_interval_is_the_paired_t_tests():
    first, second = np.array([30.0, 32, 35]), np.array([28.0, 31, 31])
    found = paired(*(np.tile(x[:, None], 11) for x in (first, second)))
    expected = stats.ttest_rel(first, second).confidence_interval()
    assert (found.mean - found.margin, found.mean + found.margin) == pytest.approx(expected)
    assert str(found) == "+2.3 (−1.5 to +6.1), not shown"


def test_with_equal_seeds_the_interval_is_that_of_a_mean_over_the_groups():
    groups = np.random.default_rng(0).normal(5, 1, 10)
    row = [groups.mean(), *(np.delete(groups, n).mean() for n in range(10))]
    found = paired(np.array([row] * 3), np.zeros((3, 11)))
    expected = stats.ttest_1samp(groups, 0).confidence_interval()
    assert (found.mean - found.margin, found.mean + found.margin) == pytest.approx(expected)
    assert "not shown" not in str(found)


def test_bins_and_anchors_of_generated_objects():
    # An anchor of 32 pixels has its centre on each eighth pixel.
    boxes = np.array([[48, 48, 32, 32], [60, 60, 10, 12], [20, 60, 200, 12], [9, 9, 25, 75.0]])
    assert generated.bin_numbers(boxes).tolist() == [2, 0, 6, 4]
    assert generated.has_no_anchor(boxes).tolist() == [False, True, True, False]


@pytest.mark.slow
def test_a_rule_of_ones_own_gets_its_row(scenes, tmp_path):
    rules, settings = ROOT / "examples/selection_rule.py", TINY | {"SOLVER.MAX_ITER": 30}
    settings["SOLVER.CHECKPOINT_PERIOD"] = 12
    result = study(scenes, tmp_path, "--seeds", 1, "--rules", rules, "--set", *as_list(settings))
    assert "| Anchor-free, best_box |" in result.stdout
    assert "| 40% | 80% | 100% |" in result.stdout  # after steps 12, 24 and 30
    (config,) = tmp_path.glob("best_box-*/0/config.yaml")
    assert yaml.safe_load(config.read_text())["MODEL"]["FSAF"]["SELECTION"] == "best_box"
