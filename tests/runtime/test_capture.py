"""Captured runs equal eager ones: on a GPU, and on the CPU against a stand-in for CUDA graphs."""

import gc
import threading
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from detectron2.modeling import build_model

from fsaf.config import load_config, shipped_configs
from fsaf.modeling.fast_prediction import CALLS_BEFORE_CHECK, SIGHTINGS_BEFORE_GRAPH
from fsaf.runtime import Route, capture
from fsaf.runtime.watch import ModelWatch
from fsaf.training.optimizer import build_optimizer
from fsaf.training.step import Step
from helpers import assert_same_detections, lively, random_batch, tiny_config, tiny_model

SIZES = [((120, 150), (140, 100)), ((96, 200), (90, 180))]
GRAPHS = Route(graphs=True)


def sgd_step(model, route, **options):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, fused=True)
    return Step(model, [], optimizer, 10, route=route, **options)


@pytest.mark.parametrize("name", ["fsaf_R_50_FPN_1x", "fsaf_plus_R_50_FPN_1x"])
def test_captured_training_equals_eager(device, name):
    settings = {"MODEL.DEVICE": device, "MODEL.RESNETS.NORM": "BN"}
    models = [lively(tiny_model(settings, name)) for _ in range(2)]
    plain, fast = sgd_step(models[0], Route()), sgd_step(models[1], GRAPHS)
    batches = [random_batch(seed, (5, seed % 5), SIZES[seed % 2]) for seed in range(8)]
    expected = [plain(batch) for batch in batches]
    torch.testing.assert_close([fast(batch) for batch in batches], expected, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=1e-3, atol=1e-5)
    assert torch.equal(*(model.fsaf_head.tally for model in models))
    assert (fast.fast_path.route, fast.fast_path.graphs) == (GRAPHS, 2)


def test_the_hooks_of_our_own_vit_do_not_cost_it_its_graphs(device):
    vit = {"MODEL.BACKBONE.NAME": "build_timm_backbone", "MODEL.TIMM.NAME": "test_vit"}
    model = tiny_model(vit | {"MODEL.DEVICE": device}, "fsaf_plus_R_50_FPN_1x")
    step = sgd_step(model, GRAPHS)
    step(random_batch(0))
    assert (step.fast_path.dropped, step.fast_path.graphs) == ({}, 1)


@pytest.mark.parametrize("name", [x for x in shipped_configs() if "/" not in x and "Base" not in x])
def test_no_shipped_recipe_counts_as_hooked(name):
    with torch.device("meta"):
        model = build_model(load_config(name, ["MODEL.DEVICE", "meta"]))
    assert not ModelWatch(model).has_hooks(on_gradients=True)


def warmed_up(device):
    """A model that has predicted enough to replay, and one that never will."""
    fast, plain = (
        lively(tiny_model({"MODEL.DEVICE": device, "MODEL.FSAF.CUDA_GRAPHS": on})).eval()
        for on in (True, False)
    )
    for _ in range(CALLS_BEFORE_CHECK + 1):
        assert fast.fast_prediction.path is None  # A short job pays for no graph and no check.
        fast(one_image(0)), plain(one_image(0))
    assert (fast.fast_prediction.path.graphs, plain.fast_prediction.path) == (1, None)
    return fast, plain


def one_image(seed):
    return random_batch(seed, sizes=((120 - seed, 150 - seed),) * 2)[:1]  # of one padded size


def test_captured_prediction_follows_the_image_the_weights_and_the_settings(device):
    models = warmed_up(device)

    def check(change):
        for model in models:
            change(model)
        for seed in range(1, SIGHTINGS_BEFORE_GRAPH + 3):
            assert_same_detections(*(m(one_image(seed))[0]["instances"] for m in models), 1e-2)
        assert models[0].fast_prediction.path.route == GRAPHS
        assert models[0].fast_prediction.path.graphs

    def new_bias(model):
        layer = model.fsaf_head.cls_logits
        layer.bias = torch.nn.Parameter(layer.bias.detach() + 2)

    with torch.inference_mode():
        check(lambda model: None)
    check(lambda model: lively(model, seed=1))  # in place
    check(new_bias)
    check(lambda model: model.head.cls_subnet.append(torch.nn.Tanh()))
    check(lambda model: setattr(model, "test_topk_candidates", 2))


def test_hooks_run_although_the_shape_has_a_graph(device):
    model, seen = warmed_up(device)[0], []
    with model.backbone.register_forward_hook(lambda _, __, x: seen.append(float(x["p3"].sum()))):
        model(one_image(1)), model(one_image(2))
    model(one_image(3))
    assert len(set(seen)) == len(seen) == 2

    step, calls = sgd_step(model, GRAPHS), []
    step(batch := random_batch(0))
    for module in (model, model.head):
        with module.register_forward_hook(lambda *_: calls.append("forward")):
            step(batch)
    with model.fsaf_head.cls_logits.bias.register_hook(lambda _: calls.append("gradient")):
        step(batch)
    assert calls == ["forward", "forward", "gradient"]
    assert step.fast_path.graphs == 1


def test_a_thread_that_has_run_nothing_does_not_record(device):
    cache = capture.GraphCache(torch.sum, torch.device(device))
    cache(torch.ones(2, device=device))
    other = threading.Thread(target=cache.record, args=(1,))
    other.start(), other.join()
    assert len(cache) == 0
    cache.record(1)
    assert len(cache) == 1


def test_no_garbage_is_collected_during_a_recording(device):
    collecting = []
    cache = capture.GraphCache(
        lambda x: collecting.append(gc.isenabled()) or -x, torch.device(device)
    )
    cache(torch.ones(2, device=device))
    cache.record(1)
    assert [*collecting, gc.isenabled()] == [True, False, True]


@pytest.mark.parametrize(
    ("peak", "graphs", "reason"), [(0, 4, "4 sizes have one"), (7, 0, "twice the peak memory")]
)
def test_recording_ends_at_a_limit_and_says_so_once(
    device, monkeypatch, caplog, peak, graphs, reason
):
    monkeypatch.setattr(capture, "MAX_GRAPHS", 4)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (9 * 2**30, 16 * 2**30))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: peak * 2**30)
    cache = capture.GraphCache(torch.sum, torch.device(device))
    for size in [*range(1, 8)] * 2:
        assert cache(torch.ones(size, device=device)) == size
        cache.record(1)
    assert (len(cache), caplog.text.count(reason)) == (graphs, 1)


@pytest.mark.parametrize("optimizer", ["sgd", "muon_head"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_step_never_waits_for_the_device(device, dtype, optimizer):
    settings = {"MODEL.DEVICE": device, "MODEL.FSAF.PRECISION": "auto"}
    cfg = tiny_config(settings | {"SOLVER.OPTIMIZER": optimizer, "SOLVER.BASE_LR": 1e-4})
    model, batch = tiny_model(settings), random_batch(0, sizes=((64, 64),) * 2)
    step = Step(model, [], build_optimizer(cfg, model), 10, dtype=dtype, route=GRAPHS)
    for entry in batch if device == "cuda" else []:
        entry["image"] = entry["image"].pin_memory()
    step(batch)
    with never_waiting(device):
        losses = step(batch)
    assert all(loss.isfinite() for loss in losses.values())
    assert step.fast_path.graphs == 1


@contextmanager
def never_waiting(device):
    """A CPU cannot tell, but it can tell `GradScaler`'s one way of asking for a value."""
    if device == "cpu":
        with patch.object(torch.Tensor, "item", side_effect=AssertionError):
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
