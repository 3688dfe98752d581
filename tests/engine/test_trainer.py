import json
import math
from pathlib import Path

import pytest
import torch
from detectron2.engine import HookBase

import fsaf
from fsaf import UserError
from fsaf.config import load_config
from fsaf.engine.plan import plan_training
from fsaf.engine.step import Step
from helpers import as_list, edit_json, gradients, lively, random_batch, tiny_config, tiny_model


def train(settings, resume=False, hooks=()):
    trainer = fsaf.Trainer(tiny_config(settings))
    trainer.register_hooks(hooks)
    trainer.resume_or_load(resume)
    trainer.train()
    return trainer


class Crash(HookBase):
    def before_step(self):
        if self.trainer.iter == 5:
            raise InterruptedError


@pytest.mark.parametrize("limit", [0.0, 0.5])
def test_a_step_is_plain_gradient_descent_with_the_whole_gradient_clipped(limit):
    model, twin, batch = lively(tiny_model()), lively(tiny_model()), random_batch(0)
    slopes = gradients(twin, twin(batch))
    norm = math.sqrt(sum(slope.double().square().sum() for slope in slopes.values()))
    assert norm > 0.5
    Step(model, [], torch.optim.SGD(model.parameters(), lr=0.1, fused=True), limit)(batch)
    for name, slope in slopes.items():
        expected = twin.get_parameter(name) - 0.1 * (limit / norm or 1) * slope
        torch.testing.assert_close(model.get_parameter(name), expected)


def test_a_run_leaves_its_files(on_scenes):
    trainer = train(on_scenes | {"MODEL.RETINANET.NUM_CLASSES": 80, "TEST.EVAL_PERIOD": 4})
    folder = Path(on_scenes["OUTPUT_DIR"])
    assert (folder / "last_checkpoint").read_text() == "model_final.pth"
    assert json.dumps(load_config(folder / "config.yaml")) == json.dumps(trainer.cfg)
    assert trainer.cfg.MODEL.RETINANET.NUM_CLASSES == 4
    assert {"AP", "AP50"} <= set(json.loads((folder / "results.json").read_text())["bbox"])
    metrics = {
        k for line in (folder / "metrics.json").read_text().splitlines() for k in json.loads(line)
    }
    assert {
        "loss_cls",
        "loss_box_reg",
        "loss_af_cls",
        "loss_af_box_reg",
        "lr",
        "bbox/AP",
    } <= metrics
    for name in ("model_final.pth", "model_best.pth"):
        content = torch.load(folder / name, weights_only=True)
        assert (content["format_version"], content["class_names"]) == (
            1,
            ["disc", "block", "wedge", "rod"],
        )


def test_the_best_weights_are_kept_also_across_a_resume(on_scenes, monkeypatch):
    scores = iter([10.0, 30.0, 20.0, 25.0])
    monkeypatch.setattr(fsaf.Trainer, "test", lambda *_: {"bbox": {"AP": next(scores)}})
    settings = on_scenes | {"TEST.EVAL_PERIOD": 2}
    train(settings)
    train(settings | {"SOLVER.MAX_ITER": 8}, resume=True)
    best = torch.load(Path(on_scenes["OUTPUT_DIR"], "model_best.pth"))
    assert (best["AP"], best["iteration"]) == (30, 3)


@pytest.mark.parametrize(
    ("optimizer", "model"), [("sgd", "FSAF"), ("adamw", "FCOS"), ("muon_head", "FSAF")]
)
def test_a_resumed_run_ends_as_an_unbroken_one(on_scenes, tmp_path, optimizer, model):
    settings = on_scenes | {
        "SOLVER.OPTIMIZER": optimizer,
        "MODEL.META_ARCHITECTURE": model,
        "SOLVER.MAX_ITER": 9,
        "SOLVER.CHECKPOINT_PERIOD": 2,
    }
    unbroken = train(settings | {"OUTPUT_DIR": str(tmp_path / "unbroken")})
    with pytest.raises(InterruptedError):
        train(settings, hooks=[Crash()])
    resumed = train(settings | {"SEED": -1}, resume=True)
    assert resumed.start_iter == 4
    torch.testing.assert_close(
        resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0
    )


def test_a_folder_that_holds_a_run_is_not_overwritten(on_scenes):
    train(on_scenes)
    files = [file for file in Path(on_scenes["OUTPUT_DIR"]).iterdir() if file.is_file()]
    before = [file.read_bytes() for file in files]
    with pytest.raises(UserError, match="already holds a run"):
        train(on_scenes | {"SEED": 5})
    assert [file.read_bytes() for file in files] == before


def test_a_loss_that_turns_nan_stops_the_run_before_it_is_saved(on_scenes):
    class Poison(HookBase):
        def before_step(self):
            if self.trainer.iter == 3:
                self.trainer.model.fsaf_head.cls_logits.bias.data.fill_(math.nan)

    with pytest.raises(FloatingPointError, match=r"step 3, loss_af_cls .*\.png"):
        train(on_scenes | {"SOLVER.CHECKPOINT_PERIOD": 2}, hooks=[Poison()])
    assert [file.name for file in Path(on_scenes["OUTPUT_DIR"]).glob("*.pth")] == [
        "model_0000001.pth"
    ]


@pytest.mark.parametrize(
    ("settings", "schedule"),
    [
        ({}, (90000, (60000, 80000), 1000)),
        ({"SOLVER.MAX_ITER": 90}, (90, (60, 80), 18)),
        ({"SOLVER.MAX_ITER": 90, "SOLVER.STEPS": (30,), "SOLVER.WARMUP_ITERS": 5}, (90, (30,), 5)),
        ({"SOLVER.EPOCHS": 9}, (36, (24, 32), 7)),
        ({"SOLVER.MAX_ITER": 1}, (1, (), 0)),
    ],
)
def test_the_schedule_fits_the_length_of_the_run(on_scenes, settings, schedule):
    cfg = plan_training(load_config("fsaf_R_50_FPN_1x", as_list(on_scenes | settings)), 1)
    assert schedule == (cfg.SOLVER.MAX_ITER, cfg.SOLVER.STEPS, cfg.SOLVER.WARMUP_ITERS)
    assert plan_training(cfg, 1) == cfg


@pytest.mark.parametrize(
    "settings",
    [
        {"SOLVER.OPTIMIZER": "adamw"},
        {"SOLVER.OPTIMIZER": "muon"},
        {"SOLVER.BACKBONE_LR_FACTOR": 0.1},
        {"SOLVER.MAX_GRAD_NORM": 0.01},
        {"SOLVER.CLIP_GRADIENTS.ENABLED": True, "SOLVER.CLIP_GRADIENTS.CLIP_VALUE": 1e-4},
        {"SOLVER.NESTEROV": True},
        {"SOLVER.BIAS_LR_FACTOR": 2.0},
        {"SOLVER.WEIGHT_DECAY": 0.1},
        {"SOLVER.LR_SCHEDULER_NAME": "WarmupCosineLR"},
        {"INPUT.RANDOM_FLIP": "vertical"},
        {"INPUT.RANDOM_FLIP": "both"},
        {"INPUT.CROP.ENABLED": True},
        {"INPUT.MIN_SIZE_TRAIN": (64, 128), "INPUT.MIN_SIZE_TRAIN_SAMPLING": "range"},
        {"INPUT.COLOR_JITTER.BRIGHTNESS": 0.3},
        {"INPUT.COLOR_JITTER.CONTRAST": 0.3},
        {"INPUT.COLOR_JITTER.SATURATION": 0.3},
    ],
    ids=str,
)
def test_m6_each_trainer_key_changes_the_weights(on_scenes, tmp_path, settings):
    plain = on_scenes | {"DATASETS.TEST": (), "SOLVER.MAX_ITER": 3}
    weights = [
        train(plain | change | {"OUTPUT_DIR": str(tmp_path / str(n))}).model.state_dict()
        for n, change in enumerate([{}, settings])
    ]
    assert any(not torch.equal(value, weights[1][name]) for name, value in weights[0].items())


@pytest.mark.parametrize(
    "settings",
    [
        {"MODEL.RETINANET.NUM_CLASSES": 3},
        {"MODEL.ROI_HEADS.NUM_CLASSES": 3},
        {"INPUT.COLOR_JITTER.CONTRAST": 2.0},
        {"INPUT.CROP.SIZE": [300, 300]},
        {"MODEL.META_ARCHITECTURE": "RetinaNet"},
        {"MODEL.DEVICE": "cuda:99"},
        {"SOLVER.OPTIMIZER": "adam"},
        {"SOLVER.AMP.ENABLED": True},
        {"SOLVER.IMS_PER_BATCH": 0},
        {"DATASETS.TRAIN": ()},
    ],
    ids=str,
)
def test_m6_a_setting_that_cannot_be_honoured_is_refused_by_name(on_scenes, settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        fsaf.Trainer(tiny_config(on_scenes | settings))


@pytest.mark.slow
@pytest.mark.parametrize("off", ["MODEL.FSAF.ANCHOR_BASED", "MODEL.FSAF.ANCHOR_FREE"])
def test_m8_each_branch_alone_overfits_a_few_pictures(own_scenes, on_scenes, off):
    def keep_four(content):
        content["images"] = content["images"][:4]
        content["annotations"] = [a for a in content["annotations"] if a["image_id"] <= 4]

    few = (str(edit_json(own_scenes / "train.json", own_scenes / "train.json", keep_four)),)
    settings = {
        off: False,
        "DATASETS.TRAIN": few,
        "DATASETS.TEST": few,
        "INPUT.RANDOM_FLIP": "none",
        "MODEL.RESNETS.NORM": "BN",
        "MODEL.RETINANET.NORM": "GN",
        "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
        "MODEL.FPN.OUT_CHANNELS": 32,
        "SOLVER.OPTIMIZER": "adamw",
        "SOLVER.BASE_LR": 0.004,
        "SOLVER.IMS_PER_BATCH": 4,
        "SOLVER.MAX_ITER": 400,
    }
    scores = train(on_scenes | settings)._last_eval_results["bbox"]
    assert scores["AP50"] > 90
    assert scores["AP"] > 70
