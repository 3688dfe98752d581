import json
import math
from pathlib import Path

import pytest
import torch

import fsaf
from fsaf import UserError
from fsaf.config import load_config
from fsaf.training.step import Step
from helpers import (
    edit_json,
    gradients,
    lively,
    random_batch,
    tiny_config,
    tiny_model,
    train,
)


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


@pytest.mark.parametrize(("limit", "passes"), [(0, 1), (3, 2), (2, 3), (5, 2), (1, 6)])
def test_passes_give_the_mean_of_their_gradients_and_losses(limit, passes):
    model, twin = lively(tiny_model()), lively(tiny_model())
    batch, size = [entry for seed in range(3) for entry in random_batch(seed)], 6 // passes
    losses = [twin(batch[n : n + size]) for n in range(0, 6, size)]
    mean = {name: sum(part[name] for part in losses) / passes for name in losses[0]}
    step = Step(model, [], torch.optim.SGD(model.parameters(), lr=0), images_per_pass=limit)
    torch.testing.assert_close(step(batch), mean)
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(found, gradients(twin, mean), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("batch", "cure"), [(4, "SOLVER.IMS_PER_PASS from 2 to 1"), (1, "INPUT.MIN_SIZE_TRAIN")]
)
def test_running_out_of_gpu_memory_names_the_setting(on_scenes, monkeypatch, batch, cure):
    def exhausted(*_):
        raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB")

    monkeypatch.setattr("fsaf.modeling.FSAF.compute_losses", exhausted)
    with pytest.raises(UserError, match=f"ran out of memory. Lower {cure}"):
        train(on_scenes | {"SOLVER.IMS_PER_BATCH": batch})
    monkeypatch.undo()
    assert train(on_scenes | {"SOLVER.IMS_PER_PASS": 1}).iter == 6  # in the same folder


def test_a_run_leaves_its_files(on_scenes):
    trainer = train(on_scenes | {"TEST.EVAL_PERIOD": 4})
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
            2,
            ["disc", "block", "wedge", "rod"],
        )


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
def test_each_trainer_key_changes_the_weights(on_scenes, tmp_path, settings):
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
        {"SOLVER.AMP.ENABLED": True, "MODEL.FSAF.PRECISION": "float32"},
        {"MODEL.RETINANET.NUM_CLASSES": 80},
        {"MODEL.BACKBONE.NAME": "build_resnet_fnp"},
        {"SOLVER.IMS_PER_BATCH": 0},
        {"DATASETS.TRAIN": ()},
        {"SOLVER.IMS_PER_PASS": -1},
        {"SOLVER.KEEP_CHECKPOINTS": -2},
        {"SOLVER.PATIENCE": 2, "DATASETS.TEST": ()},
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(on_scenes, settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        fsaf.Trainer(tiny_config(on_scenes | settings))


@pytest.mark.slow
@pytest.mark.parametrize("off", ["MODEL.FSAF.ANCHOR_BASED", "MODEL.FSAF.ANCHOR_FREE"])
def test_each_branch_alone_overfits_a_few_images(own_scenes, on_scenes, off):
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
