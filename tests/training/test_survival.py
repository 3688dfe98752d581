"""Real processes, with loader workers, and real signals."""

import os
import random
import re
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from helpers import TINY, as_list, logged
from processes import Job, assert_same_weights, saved_steps

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SETTINGS = TINY | {
    "MODEL.RESNETS.NORM": "BN",
    "MODEL.RETINANET.SCORE_THRESH_TEST": 0.0,
    "DATALOADER.NUM_WORKERS": 2,
    "INPUT.CROP.ENABLED": True,
    "INPUT.MIN_SIZE_TRAIN": (64, 96),
    "SOLVER.IMS_PER_PASS": 1,
    "SOLVER.MAX_ITER": 100,
    "SOLVER.CHECKPOINT_PERIOD": 2,
    "TEST.EVAL_PERIOD": 16,
}


def job(data, folder, settings=None, **options):
    """With settings it starts a run. Without, it has only the run's own config to go by."""
    start = ["--config", "fsaf_R_50_FPN_1x", *as_list(SETTINGS | settings)] if settings else []
    words = ["train", data, "--output", folder, "--resume", *start]
    return Job(words, folder.with_suffix(".log"), **options)


def finish(data, folder, settings=None):
    with job(data, folder, settings) as running:
        assert running.wait() == 0, running.output()
        return running.output()


@pytest.fixture(scope="module")
def unbroken(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    output = finish(scenes, folder, {"SOLVER.CHECKPOINT_PERIOD": 1000})
    assert not re.search("Warning|Traceback", output)
    assert re.search(r"Best AP .*model_best\.pth\n.*\nReport: .*\nNext: fsaf predict .*\n$", output)
    return folder


def assert_as_unbroken(folder, unbroken):
    for name in ("model_final.pth", "model_best.pth"):
        assert_same_weights(folder, unbroken, name)
    ours, theirs = (
        {
            (x["iteration"], x["bbox/AP"], x["validation/total_loss"])
            for x in logged(run)
            if "bbox/AP" in x
        }
        for run in (folder, unbroken)
    )
    assert ours == theirs
    assert (folder / "report.html").exists()


@pytest.mark.slow
def test_twenty_kills_in_a_row_lose_nothing(scenes, tmp_path, unbroken):
    folder, chance, during_saves = tmp_path / "run", random.Random(0), 0
    for kill in range(20):
        before, leftovers = saved_steps(folder), set(folder.glob(".*.partial"))
        with job(scenes, folder, None if kill else SETTINGS) as running:
            running.wait_until(lambda: "Running on" in running.output())
            if kill % 4:  # The others die before they have saved anything.
                running.wait_until(lambda before=before: saved_steps(folder) > before)
            if kill % 2:
                running.wait_until(lambda old=leftovers: set(folder.glob(".*.partial")) - old)
            else:
                time.sleep(chance.uniform(0, 0.25))
            os.kill(running.process.pid, signal.SIGKILL)
            assert running.wait() == -signal.SIGKILL
        during_saves += any(folder.glob(".*.partial"))
        assert before <= saved_steps(folder) < 100
    assert during_saves >= 3
    finish(scenes, folder)
    assert_as_unbroken(folder, unbroken)
    assert not any(folder.glob(".*.partial"))


@pytest.mark.slow
def test_ctrl_c_and_sigterm_save_and_exit(scenes, tmp_path, unbroken):
    folder, chance = tmp_path / "run", random.Random(1)
    for turn, number in enumerate([signal.SIGINT, signal.SIGTERM] * 2):
        before, lines = saved_steps(folder), len(logged(folder)) if turn else 0
        with job(scenes, folder, None if turn else {"SOLVER.CHECKPOINT_PERIOD": 1000}) as running:
            running.wait_until(lambda: "Running on" in running.output())
            if turn < 2:  # in a step
                metrics = folder / "metrics.json"
                running.wait_until(metrics.exists)
                running.wait_until(lambda file=metrics, n=lines: file.read_text().count("\n") > n)
                time.sleep(chance.uniform(0, 0.05))
            else:  # in a validation
                running.wait_until(lambda: "Validation after" in running.output())
            running.signal_all(number)
            assert running.wait(20) == 128 + number
            assert running.leftovers() == {}
            assert "Traceback" not in running.output()
            assert f"It has saved {saved_steps(folder)} steps" in running.output()
            assert saved_steps(folder) > before or turn >= 2
    finish(scenes, folder)
    assert_as_unbroken(folder, unbroken)


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole(scenes, tmp_path, unbroken):
    folder = tmp_path / "run"
    with job(scenes, folder, SETTINGS) as running:
        running.wait_until(lambda: saved_steps(folder) > 2)
        with job(scenes, folder.parent / "run" / ".." / "run") as second:
            assert (second.wait(), "A run is going on" in second.output()) == (1, True)
    before = saved_steps(folder)
    with job(scenes, folder, largest_file=100_000) as running:
        assert running.wait() == 1
        assert re.search(r"error: There is no room to write \S*model_\w+\.pth", running.output())
        assert "Traceback" not in running.output()
    assert saved_steps(folder) == before
    finish(scenes, folder, {"SOLVER.CHECKPOINT_PERIOD": 1000})
    assert_as_unbroken(folder, unbroken)


def least_held(running):
    """Processes, open files and megabytes. A validation's workers come and go, and a leak stays."""
    looks = []
    while len(looks) < 40:
        time.sleep(0.1)
        with suppress(FileNotFoundError, ProcessLookupError):  # A worker has just ended.
            members = running.members()
            memory = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in members)
            # Our share of the libraries' pages would vary with the other tests that use them.
            megabytes = sum(map(int, re.findall(r"Pss_(?:Anon|Shmem):\s*(\d+)", memory))) / 1024
            assert megabytes > 0
            files = len(list(Path(f"/proc/{running.process.pid}/fd").iterdir()))
            looks.append((len(members), files, megabytes))
    return [min(figure) for figure in zip(*looks, strict=True)]


@pytest.mark.slow
def test_memory_processes_and_open_files_level_off(scenes, tmp_path):
    folder = tmp_path / "run"
    settings = {"SOLVER.MAX_ITER": 10**4, "SOLVER.CHECKPOINT_PERIOD": 50, "TEST.EVAL_PERIOD": 50}
    samples = []
    with job(scenes, folder, settings | {"SOLVER.IMS_PER_BATCH": 1}) as running:
        for steps in (500, 3000):
            running.wait_until(lambda steps=steps: saved_steps(folder) >= steps, 900)
            samples.append(least_held(running))
    (processes, files, megabytes), later = samples
    assert later[0] == processes
    assert later[1] <= files + 5
    assert later[2] < megabytes + 60
