import json
import shutil
from pathlib import Path

import pytest
import torch
from detectron2.engine import hooks
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fsaf
from fsaf.data import loader
from fsaf.data.mapper import Mapper
from fsaf.training.validation import ValidationLoss
from helpers import edit_json, logged, tiny_config, train


def scoring(monkeypatch, *aps):
    """Validations give these APs in turn, or raise them."""
    remaining = list(aps)

    def test(*_):
        if isinstance(ap := remaining.pop(0), BaseException):
            raise ap
        return {"bbox": {"AP": ap}}

    monkeypatch.setattr(fsaf.Trainer, "test", test)
    return remaining


@pytest.mark.parametrize("model", ["FSAF", "FCOS"])
def test_validation_leaves_training_as_it_is(on_scenes, tmp_path, model):
    settings = on_scenes | {"MODEL.RESNETS.NORM": "BN", "MODEL.META_ARCHITECTURE": model}
    often = train(settings | {"TEST.EVAL_PERIOD": 2})
    never = train(settings | {"DATASETS.TEST": (), "OUTPUT_DIR": str(tmp_path / "other")})
    torch.testing.assert_close(often.model.state_dict(), never.model.state_dict(), rtol=0, atol=0)
    rows = [row for row in logged(settings["OUTPUT_DIR"]) if "bbox/AP" in row]
    assert [row["iteration"] for row in rows if row["validation/total_loss"] > 0] == [1, 3, 6]
    events = EventAccumulator(settings["OUTPUT_DIR"]).Reload()
    assert [x.step for x in events.Scalars("validation/total_loss")] == [1, 3, 6]


def test_the_validation_loss_is_the_models_loss_on_the_validation_images(on_scenes):
    trainer = train(on_scenes | {"MODEL.FSAF.ANCHOR_BASED": False})
    cfg, twin = trainer.cfg, build_model(trainer.cfg)
    twin.load_state_dict(trainer.model.state_dict())
    records = loader.test_records(cfg, cfg.DATASETS.TEST[0])
    inputs = [Mapper(cfg, training=False).with_objects(record) for record in records]
    with EventStorage(), torch.no_grad():
        expected = sum(sum(twin(inputs[n : n + 2]).values()) for n in (0, 2, 4)) / 3
    assert logged(cfg.OUTPUT_DIR)[-1]["validation/total_loss"] == pytest.approx(float(expected))


def test_a_validation_loss_that_is_not_finite_is_explained(on_scenes, monkeypatch, caplog):
    monkeypatch.setattr(ValidationLoss, "__call__", lambda *_: {"total_loss": float("nan")})
    train(on_scenes)
    assert "training has diverged. Lower SOLVER.BASE_LR" in caplog.text


def test_a_run_validates_on_its_way_by_default(on_scenes):
    trainer = fsaf.Trainer(train(on_scenes).cfg)
    assert not any(map(trainer.validation.is_due, range(7)))  # It is shorter than an epoch.
    cfg = tiny_config(on_scenes | {"SOLVER.MAX_ITER": 300, "OUTPUT_DIR": "unused"})
    assert 32 <= fsaf.Trainer(cfg).cfg.TEST.EVAL_PERIOD <= 100


def test_early_stopping_counts_across_a_resume_and_stays_stopped(on_scenes, monkeypatch):
    settings = on_scenes | {"TEST.EVAL_PERIOD": 2, "SOLVER.PATIENCE": 2, "SOLVER.MAX_ITER": 50}
    folder = Path(settings["OUTPUT_DIR"])
    left = scoring(monkeypatch, 10.0, 30.0, 30.0, KeyboardInterrupt(), 20.0, 20.0)
    with pytest.raises(KeyboardInterrupt):
        train(settings)
    assert (folder / "last_checkpoint").read_text() == "model_0000007.pth"
    for _ in range(2):
        assert train(settings, resume=True).iter == 8
    assert left == []
    assert torch.load(folder / "model_final.pth")["iteration"] == 7
    assert torch.load(folder / "model_best.pth")["AP"] == 30
    assert json.loads((folder / "results.json").read_text()) == {"bbox": {"AP": 20}}

    scoring(monkeypatch, 25.0)
    assert train(settings | {"SOLVER.PATIENCE": 3}, resume=True).iter == 10


def test_detectron2s_best_checkpointer_sees_each_validation(on_scenes, monkeypatch):
    scoring(monkeypatch, 10.0, 30.0, 20.0)
    trainer = fsaf.Trainer(train_config := tiny_config(on_scenes | {"TEST.EVAL_PERIOD": 2}))
    trainer.register_hooks(
        [hooks.BestCheckpointer(2, trainer.checkpointer, "bbox/AP", "max", "top")]
    )
    trainer.train()
    assert torch.load(Path(train_config.OUTPUT_DIR, "top.pth"))["iteration"] == 3


def test_detectron2s_best_checkpointer_leaves_the_runs_own_best_alone(on_scenes, monkeypatch):
    scoring(monkeypatch, 10.0, 30.0, 20.0)
    trainer = fsaf.Trainer(tiny_config(on_scenes | {"TEST.EVAL_PERIOD": 2}))
    trainer.register_hooks([hooks.BestCheckpointer(2, trainer.checkpointer, "bbox/AP", "min")])
    trainer.train()
    best = torch.load(Path(on_scenes["OUTPUT_DIR"], "model_best.pth"))
    assert (best["AP"], best["iteration"]) == (30, 3)


@pytest.mark.parametrize(("aps", "kept"), [((30.0, 30.0), -1), ((30.0, 31.0), 5)])
def test_a_fine_tunes_starting_weights_are_the_best_until_beaten(
    on_scenes, tmp_path, monkeypatch, aps, kept
):
    start = train(on_scenes | {"DATASETS.TEST": ()}).model.state_dict()
    scoring(monkeypatch, *aps)
    folder = tmp_path / "tuned"
    train(on_scenes | {"MODEL.WEIGHTS": on_scenes["OUTPUT_DIR"], "OUTPUT_DIR": str(folder)})
    best = torch.load(folder / "model_best.pth")
    assert (best["AP"], best["iteration"]) == (aps[1], kept)
    assert all(torch.equal(best["model"][key], start[key]) for key in start) == (kept < 0)
    assert [row["bbox/AP"] for row in logged(folder) if "bbox/AP" in row] == list(aps)


@pytest.mark.parametrize(("old_best", "kept"), [(10.0, (20, 7)), (25.0, (25, 5))])
def test_when_the_labels_change_the_old_best_is_scored_again(
    on_scenes, own_scenes, tmp_path, monkeypatch, old_best, kept
):
    labels = own_scenes / "val.json"
    settings = on_scenes | {"DATASETS.TEST": (str(labels),), "TEST.EVAL_PERIOD": 0}
    scoring(monkeypatch, 90.0)
    train(settings)
    untouched = shutil.copytree(settings["OUTPUT_DIR"], tmp_path / "untouched")
    scoring(monkeypatch, 20.0)
    longer = settings | {"SOLVER.MAX_ITER": 8}
    expected = train(longer | {"OUTPUT_DIR": str(untouched)}, resume=True).model.state_dict()

    edit_json(labels, labels, lambda content: content["annotations"].pop())
    scoring(monkeypatch, old_best, 20.0)
    torch.testing.assert_close(
        train(longer, resume=True).model.state_dict(), expected, rtol=0, atol=0
    )
    best = torch.load(Path(settings["OUTPUT_DIR"], "model_best.pth"))
    assert (best["AP"], best["iteration"]) == kept


def test_a_second_test_set_is_counted_at_the_first_ones_threshold(on_scenes, run):
    cfg = fsaf.Predictor(run).cfg.clone()
    cfg.defrost()
    cfg.OUTPUT_DIR = on_scenes["OUTPUT_DIR"]
    cfg.DATASETS.TEST = on_scenes["DATASETS.TEST"] + on_scenes["DATASETS.TRAIN"]
    first, second = fsaf.Trainer.test(cfg, fsaf.Predictor(run, 0.05).model).values()
    assert first["bbox"]["F1_threshold"] == second["bbox"]["F1_threshold"]
    assert first["bbox"]["F1"] != second["bbox"]["F1"]


def test_validating_on_training_images_is_named(on_scenes, caplog):
    fsaf.Trainer(tiny_config(on_scenes))
    assert "flatters" not in caplog.text
    fsaf.Trainer(tiny_config(on_scenes | {"DATASETS.TEST": on_scenes["DATASETS.TRAIN"]}))
    assert "64 of the 64 validation images" in caplog.text
