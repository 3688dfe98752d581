"""The Python functions, with the defaults that users get, and as guests in their programs."""

import logging
import random
import re
import shutil
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import fsaf
from fsaf.checkpoint import reading
from fsaf.data import dataset
from fsaf.data.scenes import write_scenes
from helpers import TINY, load, logged, tiny_config

# The released plus recipe with a small network. Its sizes, crops, precision and length stay.
PLUS = "fsaf_plus_R_18_small"
NETWORK = {key: TINY[key] for key in ("MODEL.WEIGHTS", "MODEL.BACKBONE.NAME", "SEED")} | {
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "MODEL.RESNETS.NORM": "BN",
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 16,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.FPN.OUT_CHANNELS": 32,
    "SOLVER.BACKBONE_LR_FACTOR": 1.0,
}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def held_out(run):
    return {Path(line).name for line in (run / "holdout/held_out.txt").read_text().splitlines()}


def scored(folder):
    return {x["image_id"] for x in load(Path(folder, "inference/coco_instances_results.json"))}


@pytest.mark.slow
def test_the_plus_recipe_learns_with_its_defaults_and_all_interfaces_agree(scenes):
    run = fsaf.train(scenes, config=PLUS, epochs=15, settings=NETWORK)
    best = torch.load(run / "model_best.pth")
    assert best["AP"] > 5
    assert sorted(x.name for x in run.glob("*.pth")) == ["model_best.pth", "model_final.pth"]
    scores, predictor = fsaf.evaluate(run, scenes)["bbox"], fsaf.Predictor(run)
    assert (scores["AP"], scores["F1_threshold"]) == (best["AP"], predictor.threshold)
    assert predictor.cfg.INPUT.MIN_SIZE_TEST != 416  # It was fitted to the objects.


def test_the_hold_out_survives_more_images_a_move_a_fine_tune_and_a_lone_checkpoint(tmp_path):
    write_scenes(tmp_path / "data", "train", 20, seed=0)
    settings = NETWORK | {"MODEL.RETINANET.SCORE_THRESH_TEST": 0.0}
    run = fsaf.train("data", config=PLUS, epochs=1, image_size=96, settings=settings)
    first, trained = held_out(run), {f"{n:04d}.png" for n in range(1, 21)} - held_out(run)
    shutil.rmtree("data")
    write_scenes(tmp_path / "moved", "train", 40, seed=0)
    lone = shutil.copy(run / "model_final.pth", tmp_path)

    fsaf.evaluate(lone, "moved", output="scored")
    assert {f"{n:04d}.png" for n in scored("scored")} == first | {
        f"{n:04d}.png" for n in range(21, 41)
    }
    tuned = fsaf.train("moved", epochs=1, settings={"MODEL.WEIGHTS": lone})
    fsaf.train("moved", output=run, resume=True, epochs=2)
    for folder in (run, tuned):
        assert first < held_out(folder) and not trained & held_out(folder)


def test_the_test_split_is_counted_at_validations_threshold(run, own_scenes):
    write_scenes(own_scenes, "test", 6, seed=5)
    stored = torch.load(run / "model_best.pth")["display_threshold"]
    assert fsaf.evaluate(run, own_scenes, split="test")["bbox"]["F1_threshold"] == stored
    assert fsaf.evaluate(run, own_scenes / "test.json")["bbox"]["F1_threshold"] == stored


def test_a_checkpoint_and_a_dataset_are_read_once(run, own_scenes, monkeypatch):
    reads = []
    for module, name in ((reading, "read_file"), (dataset, "scan")):
        read = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda x, *rest, read=read: reads.append(x) or read(x, *rest)
        )
    fsaf.evaluate(run, own_scenes)
    assert (len(reads), reads[0]) == (2, run / "model_best.pth")
    copy = shutil.copytree(run, Path("copy"))
    reads.clear()
    fsaf.train(own_scenes, output=copy, resume=True)
    assert [x.name for x in reads if isinstance(x, Path)] == ["model_final.pth", "model_best.pth"]


def test_the_callers_generators_warnings_and_logging_are_left_alone(run, scenes, on_scenes):
    def state():
        log = logging.getLogger("detectron2")
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state()
        settings = list(warnings.filters), warnings.showwarning, log.handlers[:], log.propagate
        return generators[:2], generators[2].tolist(), settings, torch.backends.cudnn.benchmark

    def work(folder):
        fsaf.train(scenes, config="fsaf_demo", settings={"SOLVER.MAX_ITER": 1, "SEED": -1})
        fsaf.Predictor(run)(scenes / "val/0001.png")
        cfg = tiny_config(on_scenes | {"OUTPUT_DIR": folder, "CUDNN_BENCHMARK": True})
        next(iter(fsaf.Trainer.build_train_loader(cfg)))
        fsaf.Trainer(cfg).train()

    work("first")  # Libraries add filters as they are imported.
    before = state()
    work("second")
    assert state() == before


def test_minutes_end_a_run_on_time_with_its_learning_rate_decayed(scenes, monkeypatch, capsys):
    """By a clock on which each step takes a second."""
    monkeypatch.setattr("fsaf.console.SECONDS_BETWEEN_LINES", -1)
    clock, real = [time.time()], fsaf.Trainer.run_step
    monkeypatch.setattr(time, "time", lambda: clock[0])
    monkeypatch.setattr(
        fsaf.Trainer, "run_step", lambda self: (real(self), clock.append(clock.pop() + 1))
    )
    settings = NETWORK | {"SOLVER.MAX_ITER": 2000, "SOLVER.WARMUP_ITERS": 100}
    began = clock[0]
    run = fsaf.train(scenes, config=PLUS, minutes=1, batch=1, image_size=64, settings=settings)
    assert 35 < clock[0] - began < 60
    assert re.search(r"Training 10/[345]\d,", capsys.readouterr().out)  # not of the planned 2,000
    rates = [row["lr"] for row in logged(run) if "lr" in row]
    assert (rates[0], rates[-1] < 0.01 * rates[0]) == (pytest.approx(0.002), True)


def test_an_option_and_a_setting_that_disagree_are_refused(scenes):
    with pytest.raises(fsaf.UserError, match="IMS_PER_BATCH is set to 4, and by an option to 2"):
        fsaf.train(scenes, batch=2, settings={"SOLVER.IMS_PER_BATCH": 4})


def test_check_raises_where_the_command_fails(own_scenes):
    assert fsaf.check(own_scenes) == Path("runs/check/report.html")
    (own_scenes / "val/0001.png").write_text("damaged")
    with pytest.raises(fsaf.UserError, match="1 in all"):
        fsaf.check(own_scenes)


def test_no_way_to_name_the_data_trains_on_or_scores_the_wrong_images(tmp_path):
    for seed, name in enumerate(["flat", "extra"]):
        write_scenes(tmp_path / name, "train", 20, seed)
    settings = TINY | {"DATASETS.TRAIN": ["flat", "extra"], "MODEL.RETINANET.SCORE_THRESH_TEST": 0}
    run = fsaf.train("flat", config="fsaf_demo", settings=settings)
    for again in (settings, {}):
        fsaf.train("flat", output=run, resume=True, settings=again)
        entries = yaml.safe_load((run / "config.yaml").read_text())["DATASETS"]["TRAIN"]
        assert entries == [str(run.absolute() / "holdout"), "extra"]
    fsaf.evaluate(run, "extra", output="scored", settings={"DATASETS.TEST": "flat"})
    assert {f"{n:04d}.png" for n in scored("scored")} == held_out(run)
