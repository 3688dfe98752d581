"""float16 with loss scaling, and whose choice of precision counts."""

import pytest
import torch
from detectron2.engine import HookBase

from fsaf.runtime import Route, precision
from fsaf.training.optimizer import build_optimizer
from fsaf.training.step import Step
from helpers import lively, random_batch, tiny_config, tiny_model, train

SMALL = ((64, 64),) * 2


def step_in(dtype, device, optimizer):
    settings = {"MODEL.DEVICE": device, "MODEL.FSAF.PRECISION": dtype, "SOLVER.BASE_LR": 1e-3}
    cfg = tiny_config(settings | {"SOLVER.OPTIMIZER": optimizer})
    model = lively(tiny_model(settings))
    dtype, route = getattr(torch, dtype), Route(graphs=True)
    return Step(model, [], build_optimizer(cfg, model), 10, dtype=dtype, route=route)


def weights(step):
    return torch.cat([x.detach().flatten() for x in step.model.parameters()])


@pytest.mark.parametrize("optimizer", ["sgd", "muon_head"])
def test_an_overflow_skips_the_step_and_the_next_moves_as_in_float32(device, optimizer):
    half, full = (step_in(dtype, device, optimizer) for dtype in ("float16", "float32"))
    batch, start = random_batch(0, sizes=SMALL), weights(half)
    half.scaler.load_state_dict(half.scaler.state_dict() | {"scale": 2.0**40})
    assert sum(half(batch).values()).isfinite()
    assert torch.equal(weights(half), start)
    assert half.scaler.get_scale() == 2.0**39

    half.scaler.update(256.0)
    half(batch), full(batch)
    moved, expected = weights(half) - start, weights(full) - start
    assert (moved - expected).norm() < (0.15 if optimizer == "sgd" else 0.4) * expected.norm()
    assert (half.scaler.get_scale(), half.fast_path.graphs) == (256, 1)


class Crash(HookBase):
    def before_step(self):
        if self.trainer.iter == 5:
            raise InterruptedError


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_trainer_on_graphs_resumes_and_ends_as_an_unbroken_eager_one(
    device, dtype, on_scenes, tmp_path
):
    settings = on_scenes | {"MODEL.DEVICE": device, "MODEL.FSAF.PRECISION": dtype}
    settings |= {"SOLVER.MAX_ITER": 8, "SOLVER.CHECKPOINT_PERIOD": 4, "SOLVER.BASE_LR": 1e-3}
    settings |= {"INPUT.MIN_SIZE_TRAIN": (64,), "INPUT.MIN_SIZE_TEST": 64}
    settings["DATALOADER.NUM_WORKERS"] = int(device == "cuda")
    apart = {"MODEL.FSAF.CUDA_GRAPHS": False, "OUTPUT_DIR": str(tmp_path / "eager")}
    eager = train(settings | apart)
    with pytest.raises(InterruptedError):
        train(settings, hooks=[Crash()])
    resumed = train(settings, resume=True)

    ours, theirs = resumed._trainer, eager._trainer
    assert (resumed.start_iter, ours.fast_path.dropped, theirs.fast_path.graphs) == (4, {}, 0)
    assert ours.fast_path.graphs
    assert ours.scaler.state_dict() == theirs.scaler.state_dict()
    assert ours.scaler.is_enabled() == (dtype == "float16")
    tolerance = 1e-4 * (device == "cuda")  # A GPU sums in any order.
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=tolerance)


def types_seen(model):
    seen = []
    model.fsaf_head.cls_logits.register_forward_hook(lambda _, __, x: seen.append(x.dtype))
    return seen


def test_amp_enabled_asks_for_half_precision_where_auto_would_not(on_scenes, monkeypatch):
    monkeypatch.setattr(precision, "_fastest_dtype", lambda _: torch.float32)
    assert precision.network_dtype(torch.device("cuda"), "auto", amp=True) == torch.float16

    class Watch(HookBase):
        def before_train(self):
            self.seen = types_seen(self.trainer.model)

    settings = {"MODEL.FSAF.PRECISION": "auto", "SOLVER.AMP.ENABLED": True, "SOLVER.MAX_ITER": 1}
    train(on_scenes | settings | {"DATASETS.TEST": ()}, hooks=[watch := Watch()])
    assert torch.bfloat16 in watch.seen


@pytest.mark.parametrize(
    ("key", "callers", "learning", "expected"),
    [
        ("auto", torch.bfloat16, True, torch.bfloat16),
        ("auto", torch.float16, True, torch.float16),
        ("auto", None, True, torch.float32),  # Nobody scales this loss.
        ("auto", None, False, torch.float16),
        ("float32", torch.bfloat16, True, torch.float32),
    ],
)
def test_on_a_t4_a_callers_autocast_decides_unless_the_key_does(
    monkeypatch, key, callers, learning, expected
):
    monkeypatch.setattr(precision, "_fastest_dtype", lambda _: torch.float16)
    model = tiny_model({"MODEL.FSAF.PRECISION": key}).train(learning)
    seen = types_seen(model)
    with torch.autocast("cpu", callers, enabled=callers is not None):
        model(random_batch(0, sizes=SMALL))
    assert set(seen) == {expected}
