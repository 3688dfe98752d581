import math
from pathlib import Path

import pytest
import torch
from detectron2.engine import HookBase

import fsaf
from fsaf import UserError
from helpers import tiny_config, train


class Crash(HookBase):
    def before_step(self):
        if self.trainer.iter == 5:
            raise InterruptedError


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


def checkpoints(settings):
    return sorted(file.stem for file in Path(settings["OUTPUT_DIR"]).glob("*.pth"))


def test_weights_that_turn_nan_after_a_finite_loss_are_not_saved(on_scenes):
    with pytest.raises(FloatingPointError, match="At step 0, the weights stopped being finite"):
        train(on_scenes | {"SOLVER.CHECKPOINT_PERIOD": 1, "SOLVER.BASE_LR": 1e300})
    assert checkpoints(on_scenes) == []


def test_old_checkpoints_are_pruned_also_across_a_resume(on_scenes):
    settings = on_scenes | {"SOLVER.CHECKPOINT_PERIOD": 1, "SOLVER.KEEP_CHECKPOINTS": 2}
    with pytest.raises(InterruptedError):
        train(settings, hooks=[Crash()])
    assert checkpoints(settings) == ["model_0000003", "model_0000004"]
    train(settings | {"SOLVER.MAX_ITER": 7}, resume=True)
    assert checkpoints(settings) == ["model_0000004", "model_0000005", "model_best", "model_final"]


DAMAGE = {
    "cut in half": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "a hole": lambda data: data[:90_000] + b"?" * 4096 + data[94_096:],
}


@pytest.mark.parametrize("damage", [*DAMAGE, "gone"])
def test_the_last_good_checkpoint_is_named_and_resumes(on_scenes, caplog, damage):
    settings = on_scenes | {"SOLVER.CHECKPOINT_PERIOD": 2, "DATASETS.TEST": ()}
    unbroken, newest = train(settings), Path(settings["OUTPUT_DIR"], "model_final.pth")
    newest.write_bytes(DAMAGE[damage](newest.read_bytes())) if damage in DAMAGE else newest.unlink()
    resumed = train(settings, resume=True)
    assert "model_final.pth is damaged or gone. The last good one is" in caplog.text
    assert resumed.start_iter == 4
    torch.testing.assert_close(
        resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0
    )


def test_a_run_with_no_whole_checkpoint_does_not_start_over(on_scenes):
    train(on_scenes)
    Path(on_scenes["OUTPUT_DIR"], "model_final.pth").write_bytes(b"PK")
    with pytest.raises(UserError, match=r"no whole checkpoint.*model_best\.pth"):
        train(on_scenes, resume=True)


@pytest.mark.parametrize(
    "change", [{"SOLVER.IMS_PER_BATCH": 4}, {"SOLVER.OPTIMIZER": "adamw"}, {"SOLVER.MAX_ITER": 5}]
)
def test_a_change_that_the_saved_state_cannot_follow_is_refused(on_scenes, change):
    train(on_scenes | {"DATASETS.TEST": ()})
    with pytest.raises(UserError, match=f"Cannot resume.*{next(iter(change))}"):
        train(on_scenes | change, resume=True)


def test_random_layers_precise_batch_norm_and_a_users_hook_resume_exactly(on_scenes, tmp_path):
    class Counter(HookBase):
        steps = 0

        def after_step(self):
            self.steps += 1

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    class WithDropout(fsaf.Trainer):
        @classmethod
        def build_model(cls, cfg):
            model = super().build_model(cfg)
            model.head.cls_subnet.append(torch.nn.Dropout())
            return model

    settings = on_scenes | {
        "MODEL.RESNETS.NORM": "BN",
        "TEST.PRECISE_BN.ENABLED": True,
        "TEST.PRECISE_BN.NUM_ITER": 2,
        "TEST.EVAL_PERIOD": 2,
        "SOLVER.CHECKPOINT_PERIOD": 4,
    }
    unbroken = train(settings | {"OUTPUT_DIR": str(tmp_path / "unbroken")}, kind=WithDropout)
    with pytest.raises(InterruptedError):
        train(settings, hooks=[Counter(), Crash()], kind=WithDropout)
    resumed = train(settings, resume=True, hooks=[counter := Counter()], kind=WithDropout)
    assert counter.steps == 6
    torch.testing.assert_close(
        resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize(("before", "after"), [(2, 0), (0, 3)])
def test_momentum_and_the_ema_follow_their_parameters_when_others_thaw_or_freeze(
    on_scenes, before, after
):
    settings = on_scenes | {"SOLVER.AVERAGE_WEIGHTS": True, "DATASETS.TEST": ()}
    first = train(settings | {"MODEL.BACKBONE.FREEZE_AT": before})
    second = fsaf.Trainer(tiny_config(settings | {"MODEL.BACKBONE.FREEZE_AT": after}))
    second.resume_or_load(resume=True)
    ours, theirs = (
        {
            name: (x.optimizer.state[p]["momentum_buffer"], x.average.state_dict()["others"][name])
            for name, p in x.model.named_parameters()
            if p in x.optimizer.state
        }
        for x in (second, first)
    )
    assert len(ours) > 20
    torch.testing.assert_close(ours, {name: theirs[name] for name in ours}, rtol=0, atol=0)
