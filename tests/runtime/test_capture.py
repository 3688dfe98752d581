"""Captured runs equal eager ones: on a GPU, and on the CPU against a stand-in for CUDA graphs."""

import contextlib
from unittest.mock import MagicMock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fsaf.runtime import capture
from fsaf.training.step import Step
from helpers import assert_same_detections, lively, random_batch, tiny_model

SIZES = [((120, 150), (140, 100)), ((96, 200), (90, 180))]


class Tape(TorchDispatchMode):
    """Behaves as a CUDA graph: recording has no effect, and a replay runs no Python.

    A replay repeats each operator on the very tensors that it first had. A value that passes
    through the host, which a real graph would freeze or refuse, fails the recording.
    """

    def __init__(self):
        super().__init__()
        self.calls, self.undo = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator not in (
            torch.ops.aten._local_scalar_dense.default,
            torch.ops.aten.lift_fresh.default,
        )
        if operator._schema.is_mutable:
            self.undo += [(x, x.clone()) for x in tree_leaves(args[0])]
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    @contextlib.contextmanager
    def record(self, *args, **kwargs):
        with self:
            yield
        for tensor, value in reversed(self.undo):
            tensor.data.copy_(value)

    @torch.inference_mode()
    def replay(self):
        for operator, args, kwargs, first in self.calls:
            again = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(first), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        for name in ("Stream", "stream", "current_stream", "device", "graph_pool_handle"):
            monkeypatch.setattr(torch.cuda, name, MagicMock())
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**30, 2**30))
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Tape)
        monkeypatch.setattr(torch.cuda, "graph", Tape.record)
        monkeypatch.setattr(capture, "_capturable", lambda tensor: True)
    return request.param


def without_graphs(function, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(capture, "_capturable", lambda tensor: False)
        return function(*arguments)


def recorded(cache):
    return len(cache._graphs)


@pytest.mark.parametrize("name", ["fsaf_R_50_FPN_1x", "fsaf_plus_R_50_FPN_1x"])
def test_captured_training_equals_eager(device, name):
    models = [lively(tiny_model({"MODEL.DEVICE": device}, name)) for _ in range(2)]
    plain, fast = (
        Step(m, [], torch.optim.SGD(m.parameters(), 1e-3, 0.9, fused=True), 10) for m in models
    )
    batches = [random_batch(seed, (5, seed % 5), SIZES[seed % 2]) for seed in range(8)]
    expected = [without_graphs(plain, batch) for batch in batches]
    torch.testing.assert_close([fast(batch) for batch in batches], expected, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=1e-3, atol=1e-5)
    assert torch.equal(*(model.fsaf_head.tally for model in models))
    assert recorded(fast._graphs) == 2


def test_captured_prediction_follows_the_image_the_weights_and_the_settings(device):
    model = lively(tiny_model({"MODEL.DEVICE": device})).eval()

    def check(seed):
        batch = random_batch(seed, sizes=((120 - seed, 150 - seed),) * 2)[:1]  # one padded size
        expected = without_graphs(model, batch)[0]["instances"]
        assert_same_detections(model(batch)[0]["instances"], expected, 1e-2)

    check(0)
    assert recorded(model.prediction_graphs) == 0  # A lone prediction pays for no graph.
    with torch.inference_mode():
        check(1)
    check(2)
    assert recorded(model.prediction_graphs) == 1
    lively(model, seed=1)  # in place
    check(3)
    bias = model.fsaf_head.cls_logits.bias
    model.fsaf_head.cls_logits.bias = torch.nn.Parameter(bias.detach() + 2)  # a new tensor
    for seed in (4, 5, 6):
        check(seed)
    model.test_topk_candidates = 2
    check(7)
    model.test_topk_candidates, model.precision = 1000, "bfloat16"
    check(8)


def test_ever_new_sizes_do_not_grow_the_cache(device, monkeypatch):
    monkeypatch.setattr(capture, "MAX_GRAPHS", 2)
    cache, model = capture.GraphCache(), torch.nn.Linear(1, 1).to(device)
    for size in [1, 2, 3, 4] * 3:
        assert cache(model, torch.sum, torch.ones(size, device=device)) == size
    assert (recorded(cache), cache._seen_once) == (2, set())


def test_a_step_that_fills_the_device_runs_without_graphs(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (9 * 2**30, 16 * 2**30))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 7 * 2**30)
    cache, model = capture.GraphCache(), torch.nn.Linear(1, 1).to(device)
    assert [cache(model, torch.sum, torch.ones(2, device=device)) for _ in range(3)] == [2] * 3
    assert recorded(cache) == 0


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu():
    model = tiny_model({"MODEL.DEVICE": "cuda", "MODEL.FSAF.PRECISION": "auto"})
    step = Step(model, [], torch.optim.SGD(model.parameters(), 1e-3, 0.9, fused=True), 10)
    batch = random_batch(0)
    for entry in batch:
        entry["image"] = entry["image"].pin_memory()
    step(batch), step(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(loss.isfinite() for loss in losses.values())
