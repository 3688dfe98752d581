from pathlib import Path

import pytest
import torch
from detectron2.engine import HookBase

import fsaf
from helpers import train

KEY = "fsaf_head.box_offsets.bias"
SETTINGS = {"SOLVER.MAX_ITER": 40, "TEST.EVAL_PERIOD": 36, "SOLVER.CHECKPOINT_PERIOD": 33}
AVERAGED = {"SOLVER.AVERAGE_WEIGHTS": True}


class Watch(HookBase):
    def __init__(self, crash_after=None):
        self.seen, self.crash_after = {}, crash_after

    def after_step(self):
        self.seen[self.trainer.iter + 1] = self.trainer.model.state_dict()[KEY].clone()
        if self.trainer.iter + 1 == self.crash_after:
            raise InterruptedError


def test_validation_and_checkpoints_take_the_average_and_training_does_not(on_scenes, monkeypatch):
    tested = []

    def test(_, cfg, model):
        tested.append(model.state_dict()[KEY].clone())
        return {"bbox": {"AP": 1 / len(tested)}}

    monkeypatch.setattr(fsaf.Trainer, "test", test)
    folder, plain, averaged = Path(on_scenes["OUTPUT_DIR"]), Watch(), Watch()
    trainer = train(on_scenes | SETTINGS | AVERAGED, hooks=[averaged])
    train(on_scenes | SETTINGS | {"OUTPUT_DIR": f"{folder}-plain"}, hooks=[plain])
    torch.testing.assert_close(averaged.seen, plain.seen, rtol=0, atol=0)

    expected = {24: plain.seen[27]}  # Up to step 27 the average is the weights themselves.
    for step in (28, 32, 36, 40):
        expected[step] = expected[step - 4].lerp(plain.seen[step], 36 / (step + 9))
    files = ("model_0000032.pth", "model_best.pth", "model_final.pth")
    stored = [torch.load(folder / name)["model"][KEY] for name in files]
    found = [*stored, *tested[:2], trainer.model.state_dict()[KEY]]
    torch.testing.assert_close(
        found, [expected[n] for n in (32, 36, 40, 36, 40, 40)], rtol=0, atol=1e-7
    )
    assert (expected[40] - plain.seen[40]).abs().max() > 1e-6


def test_a_resumed_run_ends_as_an_unbroken_one(on_scenes, tmp_path):
    settings = on_scenes | SETTINGS | AVERAGED | {"DATASETS.TEST": ()}
    settings |= {"SOLVER.LR_SCHEDULER_NAME": "WarmupFlatLinearLR", "INPUT.WINDOW": 64}
    unbroken = train(settings | {"OUTPUT_DIR": str(tmp_path / "unbroken")})
    rates = {step: rate for rate, step in unbroken.storage.history("lr").values()}
    peak = unbroken.cfg.SOLVER.BASE_LR
    assert [rates[n] / peak for n in (8, 24, 32, 36)] == pytest.approx([1, 1, 0.5, 0.25])
    with pytest.raises(InterruptedError):
        train(settings, hooks=[Watch(crash_after=35)])
    resumed = train(settings, resume=True)
    assert resumed.start_iter == 33
    torch.testing.assert_close(
        resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0
    )
