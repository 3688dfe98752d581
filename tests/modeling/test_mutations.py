"""Each small fault in the method fails a test."""

import os
import shutil
import subprocess
import sys

import pytest

from helpers import ROOT

MUTATIONS = {
    "argmax for argmin": ("selection", "costs.argmin(-1), costs", "costs.argmax(-1), costs"),
    "no box cost": (
        "selection",
        "choice.class_costs() + choice.box_costs()",
        "choice.class_costs()",
    ),
    "a sum for the mean": ("selection", " / sum_per_level(self.effective)", ""),
    "the heuristic rounds": ("selection", "torch.floor(5", "torch.round(5"),
    "no adjacent ignore": ("targets", "cells.level >= level - 1", "cells.level >= level"),
    "the larger object wins": (
        "targets",
        "objects.areas().argsort(",
        "(-objects.areas()).argsort(",
    ),
    "positives are ignored": ("targets", " & ~positive", ""),
    "all levels train": ("targets", " & on_level", ""),
    "lambda dropped": ("head", "self.loss_weight / positive", "1 / positive"),
    "S dropped": ("head", "self.offset_normalizer * cells.stride", "cells.stride"),
    "sides swapped": ("head", "left, top, right, bottom =", "top, left, bottom, right ="),
    "a half-cell shift": ("structures", "(torch.cat(columns) + center)", "torch.cat(columns)"),
    "only centres count": ("regions", "cells.stride / 2", "cells.stride * 0"),
    "alpha swapped": ("losses", "weight = 1 - self.alpha if", "weight = self.alpha if"),
    "a bin too far": ("offsets", "clamp(0, self.bins - 1)", "clamp(0, self.bins)"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MUTATIONS)
def test_a_fault_in_the_method_fails_a_test(name, tmp_path):
    module, right, wrong = MUTATIONS[name]
    file = shutil.copytree(ROOT / "projects/FSAF/fsaf", tmp_path / "fsaf") / f"modeling/{module}.py"
    assert file.read_text().count(right) == 1
    file.write_text(file.read_text().replace(right, wrong))
    options = [
        "-xq",
        "--tb=line",
        "-p",
        "no:cacheprovider",
        "--hypothesis-profile",
        "first_failure",
    ]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, ROOT / "tests/modeling/test_head.py"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == pytest.ExitCode.TESTS_FAILED
    assert "assert" in result.stdout  # A value was wrong; nothing merely crashed.
