import json
import re
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from PIL import Image

from fsaf.data import read_image
from helpers import ROOT, TINY, as_list, edit_json, load
from helpers import command as fsaf


def train_net(*words):
    command = [
        sys.executable,
        ROOT / "train_net.py",
        "--config-file",
        ROOT / "configs/fsaf_R_50_FPN_1x.yaml",
    ]
    return subprocess.run([*command, *map(str, words)], capture_output=True, text=True)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_eval_repeats_the_runs_result_in_a_new_folder_each_time(run, scenes, tmp_path):
    fsaf("eval", run, scenes)
    fsaf("eval", run, scenes, "--split", "train")
    assert load(tmp_path / "runs/eval/results.json") == load(run / "results.json")
    assert load(tmp_path / "runs/eval-2/results.json") != load(run / "results.json")


def test_explain_draws_ignored_cells_only_where_there_are_some(run, scenes, tmp_path):
    fsaf("explain", run, scenes, "--picture", "0002.png", "MODEL.FSAF.IGNORE_SCALE", 0.9)
    fsaf("explain", run, scenes, "--picture", "0002.png")
    shares = []
    for name in ("explain", "explain-2"):
        red, green, blue = np.array(Image.open(f"runs/{name}/0002-1-levels.png"), int).T[:3]
        positive = (green > red + 100) & (green > blue + 60)
        ignored = (red > green + 40) & (green > blue + 80)
        shares.append((positive.sum() > 200, ignored.sum() > 200))
    assert shares == [(True, True), (True, False)]


def test_eval_with_multi_scale_testing(run, scenes, tmp_path):
    one_plain_view = ["TEST.AUG.MIN_SIZES", 128, "TEST.AUG.FLIP", False]
    fsaf("eval", run, scenes, "TEST.AUG.ENABLED", True, *one_plain_view)
    fsaf("eval", run, scenes, "TEST.AUG.ENABLED", True)
    same, other = (
        load(tmp_path / f"runs/{n}/results.json")["bbox"]["AP"] for n in ("eval", "eval-2")
    )
    assert same == pytest.approx(load(run / "results.json")["bbox"]["AP"], abs=0.2)
    assert other != same


@pytest.mark.slow
def test_train_net_on_built_in_coco_and_results_for_its_server(scenes, tmp_path):
    categories = [{"id": c["id"], "name": c["name"]} for c in COCO_CATEGORIES if c["isthing"]]
    coco = tmp_path / "datasets/coco"
    (coco / "annotations").mkdir(parents=True)
    for split, file in (
        ("train", "instances_train"),
        ("val", "instances_val"),
        ("test", "image_info_test-dev"),
    ):
        shutil.copytree(scenes / "val", coco / f"{split}2017")
        content = load(scenes / "val.json") | {"categories": categories}
        if split == "test":
            del content["annotations"]
        (coco / f"annotations/{file}2017.json").write_text(json.dumps(content))
    settings = as_list(
        TINY | {"MODEL.RETINANET.NUM_CLASSES": 80, "MODEL.RETINANET.SCORE_THRESH_TEST": 0.0}
    )
    assert train_net(*settings).returncode == 0
    assert "AP-person" in load(tmp_path / "output/results.json")["bbox"]

    weights = ["MODEL.WEIGHTS", "output/model_final.pth", "OUTPUT_DIR", "dev"]
    scales = ["TEST.AUG.ENABLED", True, "TEST.AUG.MIN_SIZES", "96,128"]
    result = train_net(
        "--eval-only", *settings, *weights, *scales, "DATASETS.TEST", "coco_2017_test-dev"
    )
    assert "dev/inference/coco_instances_results.json" in result.stdout
    found = load(tmp_path / "dev/inference/coco_instances_results.json")
    assert {frozenset(x) for x in found} == {
        frozenset(["image_id", "category_id", "bbox", "score"])
    }
    assert Counter(x["image_id"] for x in found) == dict.fromkeys(range(1, 7), 100)
    assert {x["category_id"] for x in found} <= {category["id"] for category in categories}
    assert max(x["category_id"] for x in found) > 80  # COCO's own ids, not 0 to 79
    assert all(x + w <= 128.01 and y + h <= 128.01 for x, y, w, h in (d["bbox"] for d in found))


def test_train_by_epochs_and_resume_with_the_runs_own_config(scenes, tmp_path, capsys):
    fsaf("train", scenes, "--config", "fsaf_demo", "--epochs", 1, "SOLVER.IMS_PER_BATCH", 32)
    assert "Training for 2 steps of 32" in capsys.readouterr().out
    fsaf("train", scenes, "--output", "runs/" + scenes.name, "--resume", "--epochs", 2)
    printed = capsys.readouterr().out
    assert "after step 2" in printed
    assert len(printed.splitlines()) < 16
    assert torch.load(tmp_path / "runs" / scenes.name / "model_final.pth")["iteration"] == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train gone", "gone does not exist"),
        ("train .", "holds no labels in COCO JSON"),
        ("train {data} --config fsaf_R_51", "no shipped config, such as .*fsaf_R_50_FPN_1x"),
        ("train {data} --output {run}", "already holds a run"),
        ("train {data} --resume", "--resume needs --output"),
        ("train {data} --num-gpus 99", "--num-gpus is 99"),
        ("train {data} SOLVER.BASE_RL 1", "Did you mean SOLVER.BASE_LR"),
        ("train {data} MODEL.FPN.OUT_CHANNELS 48", "OUT_CHANNELS must be a multiple of 32"),
        ("train {data} MODEL.FSAF.BOX_BINS 1", "BOX_BINS must be 0, or 2 or more"),
        ("train {data} INPUT.WINDOW -1", "WINDOW must be 0 or more"),
        ("eval . {data}", "holds no checkpoint"),
        ("eval {run} {data} --split test", "no test split"),
        ("eval {run} {data} MODEL.FSAF.ANCHOR_BASED True", "lacks, or has another shape for"),
        ("eval {run} {data} INPUT.FORMAT BGR", "was trained with INPUT.FORMAT RGB"),
        ("eval {run}/config.yaml {data}", "not a checkpoint"),
        ("predict {run} gone.jpg", "gone.jpg does not exist"),
        ("predict {run} .", "holds no images"),
        ("predict {run} {data}/*.gif", "does not exist"),
        ("predict {run} {data}/val --set MODEL.DEVISE cpu", "Did you mean MODEL.DEVICE"),
        ("export {run} {run}/model_best.pth", "must end in .onnx"),
        ("convert {run}/model_best.pth new.pth", "not a checkpoint of MMDetection's FSAF"),
        ("convert gone.pth {run}/model_best.pth", "Refusing to overwrite"),
        ("explain {run} {data} --picture gone.png", "lists no image gone.png"),
        ("explain {run} {data} --object 99", "--object is 99"),
        ("demo --output {run}", "not empty"),
    ],
)
def test_a_mistake_gets_one_short_message(run, scenes, words, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}") as stop:
        fsaf(*(word.format(run=run, data=scenes) for word in words.split()))
    assert "\n" not in str(stop.value)


def test_a_mistake_in_a_loader_worker_gets_a_short_message_too(scenes, monkeypatch):
    def vanished(*_):
        return read_image("gone.png")

    monkeypatch.setattr("fsaf.data.mapper._image", vanished)
    monkeypatch.setattr(
        "fsaf.training.trainer.LevelTracker", lambda *_: None
    )  # It would read first.
    with pytest.raises(SystemExit, match=r"^error: Cannot read gone.png[^\n]*$"):
        fsaf("train", scenes, "--config", "fsaf_demo", "DATALOADER.NUM_WORKERS", 1)


def test_eval_refuses_a_class_that_the_model_does_not_know(run, own_scenes):
    edit_json(
        own_scenes / "val.json",
        own_scenes / "val.json",
        lambda c: c["categories"][0].update(name="Disc"),
    )
    with pytest.raises(SystemExit, match="has boxes of Disc, but the model knows only disc"):
        fsaf("eval", run, own_scenes)


def test_train_net_trains_resumes_and_evaluates(on_scenes, tmp_path):
    settings = as_list(TINY | on_scenes | {"MODEL.RETINANET.SCORE_THRESH_TEST": 0.0})
    first = train_net(*settings)
    assert (first.returncode, first.stderr) == (0, "")
    assert "after step 6" in train_net("--resume", *settings, "SOLVER.MAX_ITER", 8).stdout
    weights = ["MODEL.WEIGHTS", tmp_path / "run/model_final.pth", "OUTPUT_DIR", "scored"]
    assert train_net("--eval-only", *settings, *weights).returncode == 0
    assert load(tmp_path / "scored/results.json") == load(tmp_path / "run/results.json")


def test_train_net_says_where_coco_belongs():
    result = train_net()
    assert result.returncode == 1
    assert re.fullmatch(
        r"error: .*datasets/coco/annotations/instances_train2017\.json.*\n", result.stderr
    )


def test_train_net_without_detectron2_gives_the_cure():
    without_packages = [sys.executable, "-S", ROOT / "train_net.py"]
    result = subprocess.run(without_packages, capture_output=True, text=True)
    assert re.fullmatch(r"error: .*'detectron2'.*\./run .*\n", result.stderr)
