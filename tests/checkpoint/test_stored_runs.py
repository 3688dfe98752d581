"""Run folders of each format version open, whole, in today's code. Never regenerate them.

Each is from `train_net.py`, with the config.yaml that it holds, on the demo's scenes. Its
detections.json is what that version found in picture.png.
"""

import shutil
from pathlib import Path

import cv2
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from detectron2.structures import Boxes, Instances

import fsaf
from fsaf.checkpoint.reading import FORMAT_VERSION
from fsaf.config import load_config
from helpers import assert_same_detections, command, load

STORED = Path(__file__).parent / "stored"
IMAGE = STORED / "picture.png"
each_run = pytest.mark.parametrize("run", sorted(STORED.glob("v*")), ids=lambda run: run.name)


def expected(run):
    rows = torch.tensor(load(run / "detections.json"))
    return Instances(
        (0, 0), pred_boxes=Boxes(rows[:, :4]), scores=rows[:, 4], pred_classes=rows[:, 5]
    )


def test_every_version_has_a_run():
    versions = {torch.load(file)["format_version"] for file in STORED.glob("*/model_final.pth")}
    assert versions == set(range(1, FORMAT_VERSION + 1))


@each_run
def test_it_predicts_as_it_did(run):
    predictor = fsaf.Predictor(run, 0.0, {"MODEL.DEVICE": "cpu"})
    assert predictor.class_names == ["disc", "block", "wedge", "rod"]
    assert_same_detections(predictor(IMAGE), expected(run), tolerance=0.02)


@each_run
def test_its_config_serves_detectron2s_predictor(run):
    cfg = get_cfg()
    fsaf.add_fsaf_config(cfg)
    cfg.merge_from_file(str(run / "config.yaml"))
    cfg.MODEL.WEIGHTS = str(run / "model_final.pth")
    found = DefaultPredictor(cfg)(cv2.imread(str(IMAGE)))["instances"]
    assert_same_detections(found, expected(run), tolerance=0.02)


@each_run
def test_it_resumes(run, scenes, tmp_path, capsys):
    folder = shutil.copytree(run, tmp_path / "run")
    command("train", scenes, "--output", folder, "--resume", "SOLVER.MAX_ITER", 302)
    assert "after step 300" in capsys.readouterr().out
    assert torch.load(folder / "model_final.pth")["iteration"] == 301


@each_run
def test_each_parameter_gets_its_own_momentum_back(run, scenes, tmp_path):
    cfg = load_config(run / "config.yaml", ["OUTPUT_DIR", shutil.copytree(run, tmp_path / "run")])
    cfg.DATASETS.TRAIN = cfg.DATASETS.TEST = (str(scenes),)
    trainer = fsaf.Trainer(cfg)
    trainer.resume_or_load(resume=True)
    saved = torch.load(run / "model_final.pth")["trainer"]["_trainer"]["optimizer"]["state"]
    ours = [x for p in trainer.optimizer.state.values() for x in p.values() if x.dim()]
    theirs = [x for _, p in sorted(saved.items()) for x in p.values() if x.dim()]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    for parameter, state in trainer.optimizer.state.items():
        assert {x.shape for x in state.values() if x.dim()} == {parameter.shape}
