import re
from unittest.mock import Mock

import pytest
import torch

from fsaf.api import doctor
from fsaf.runtime import routes, trial
from graphs import FailingTape, broken_compiler, imitate_graphs
from helpers import TINY, as_list, command


@pytest.fixture
def examine(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(doctor, "SECONDS_PER_TIMING", 0)
    monkeypatch.setattr(doctor, "SIZES", dict.fromkeys(["cpu", "cuda"], (64, 96)))

    def run(settings=None):
        command("doctor", *as_list(TINY | (settings or {})))
        assert not list(tmp_path.iterdir())
        return capsys.readouterr().out

    return run


def test_it_prints_the_versions_the_verdicts_and_the_times(examine, device):
    text = examine({"MODEL.DEVICE": device, "MODEL.FSAF.COMPILE": "never"})
    for line in (
        f"PyTorch {torch.__version__}",
        "Precision: float32",
        "CUDA graphs for training: passed",
        "CUDA graphs for prediction: passed",
        "Compiled code: turned off",
    ):
        assert line in text
    assert len(re.findall(r"[\d.]+ ms against [\d.]+ ms", text)) == 2
    assert text.endswith("Training works here.\n")


def test_a_fast_path_that_fails_is_a_verdict_and_no_error(examine, monkeypatch):
    imitate_graphs(monkeypatch, FailingTape)
    monkeypatch.setattr(torch, "compile", broken_compiler)
    text = examine({"MODEL.FSAF.COMPILE": "always"})
    for purpose in ("training", "prediction"):
        assert re.search(f"CUDA graphs for {purpose}: failed.*not permitted", text)
        assert re.search(f"Compiled code for {purpose}: failed.*Python.h", text)


@pytest.mark.parametrize(
    ("outcome", "verdict"),
    [([True], "passed"), (trial.FailedTrial("no gcc"), "failed.*no gcc"), (None, "not decided")],
)
def test_where_long_runs_compile_the_compiler_gets_the_time_that_is_left(
    examine, monkeypatch, outcome, verdict
):
    monkeypatch.setattr(routes, "should_compile", lambda mode, device, pixels: pixels > 0)
    monkeypatch.setattr(doctor, "SECONDS", 0)
    if outcome:
        monkeypatch.setattr(trial, "run_trial", Mock(side_effect=outcome))
    assert re.search(f"Compiled code: {verdict}", examine())


def test_it_fails_where_training_cannot_work(examine, monkeypatch):
    with pytest.raises(SystemExit, match=r"error: MODEL\.DEVICE must be"):
        examine({"MODEL.DEVICE": "cuda:99"})
    broken = Mock(side_effect=RuntimeError("operator torchvision::nms does not exist"))
    monkeypatch.setattr("fsaf.modeling.decoding.batched_nms", broken)
    with pytest.raises(SystemExit, match=r"error: Training cannot work here: .*nms does not"):
        examine()
