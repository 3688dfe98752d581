import subprocess
import sys

import pytest
import yaml

from helpers import ROOT, TINY, as_list


def study(data, output, *more):
    command = [sys.executable, ROOT / "benchmarks/study.py", "levels", data, "--output", output]
    return subprocess.run([*map(str, command), *map(str, more)], capture_output=True, text=True)


def test_a_study_never_scores_the_images_that_it_trained_on(scenes, tmp_path):
    assert "needs a train and a val split" in study(scenes / "train.json", tmp_path).stderr


@pytest.mark.slow
def test_a_rule_of_ones_own_gets_its_row(scenes, tmp_path):
    rules, settings = ROOT / "examples/selection_rule.py", TINY | {"SOLVER.MAX_ITER": 100}
    result = study(scenes, tmp_path, "--seeds", 1, "--rules", rules, "--set", *as_list(settings))
    assert "| Anchor-free, best_box |" in result.stdout
    (config,) = tmp_path.glob("best_box-*/0/config.yaml")
    assert yaml.safe_load(config.read_text())["MODEL"]["FSAF"]["SELECTION"] == "best_box"
