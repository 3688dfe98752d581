"""The step is one computation that never asks the device for a value, and compiles to itself."""

from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map

from fsaf.modeling.anchor_matching import compare_anchors
from fsaf.runtime import Route, trial
from fsaf.runtime.compilation import should_compile
from fsaf.training.step import Step
from graphs import DEVICES
from helpers import assert_same_detections, gradients, lively, random_batch, tiny_model

MODELS = {
    "paper": ({}, "fsaf_R_50_FPN_1x"),
    "heuristic, centre-ness, half precision": (
        {
            "MODEL.FSAF.SELECTION": "heuristic",
            "MODEL.FSAF.PRECISION": "bfloat16",
            "MODEL.FSAF.CENTERNESS": True,
        },
        "fsaf_R_50_FPN_1x",
    ),
    "plus": ({}, "fsaf_plus_R_50_FPN_1x"),
    "plus, LayerNorm, voting": (
        {"MODEL.FSAF.LAYER_NORM": True, "MODEL.FSAF.BOX_VOTING": True},
        "fsaf_plus_R_50_FPN_1x",
    ),
}
# Large, because the compiler's CPU code comes in two forms, for sums below and above 4096 terms.
SIZES = [((540, 530), (500, 520)), ((570, 640), (550, 600)), ((630, 540), (610, 530))]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


@pytest.mark.parametrize("model", MODELS)
def test_losses_and_candidates_trace_whole(model):
    settings, name = MODELS[model]
    plain, traced = (lively(tiny_model(settings, name)) for _ in range(2))
    images, objects = plain.training_batch(random_batch(0))
    losses = torch.compile(traced.compute_losses, fullgraph=True, backend="eager")(images, objects)
    torch.testing.assert_close(losses, plain.compute_losses(images, objects))
    with torch.no_grad():
        found = torch.compile(traced.eval().find_candidates, fullgraph=True, backend="eager")(
            images, 50
        )
        torch.testing.assert_close(found, plain.eval().find_candidates(images, 50))


@pytest.mark.parametrize("model", MODELS)
def test_the_step_runs_on_tensors_that_hold_no_values(model):
    model = tiny_model(*MODELS[model])
    batch = model.training_batch(random_batch(0))
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        images, objects = tree_map(mode.from_tensor, batch)
        losses = model.compute_losses(images, objects)
        for name, gradient in gradients(model, losses).items():
            assert gradient.shape == model.get_parameter(name).shape
        assert model.eval().find_candidates(images, 5).boxes.shape[::2] == (2, 4)
        with pytest.raises(Exception, match="_local_scalar_dense"):  # as any wait would have
            losses["loss_af_cls"].item()


def test_anchor_matching_itself_reads_no_value():
    """Fake tensors stop at the operator's door, so its body is tried on the meta device."""
    boxes, classes = torch.empty(2, 5, 4, device="meta"), torch.empty(2, 5, device="meta").long()
    results = compare_anchors([torch.empty(3, 4, 9, 4, device="meta")], boxes, classes)
    assert [x.shape for x in results] == [(2, 108)] * 3


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_one_compilation_serves_all_sizes_and_trains_as_eager_code_does(device):
    steps = []
    for route in (Route(), Route(compiled=True, graphs=device == "cuda")):
        model = lively(tiny_model({"MODEL.DEVICE": device}))
        steps.append(
            Step(model, [], torch.optim.SGD(model.parameters(), lr=1e-3), 10.0, route=route)
        )
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for seed, (sizes, count) in enumerate([*zip(SIZES, (5, 20, 70), strict=True)] * 3):
        expected, losses = (step(random_batch(seed, (count, 3), sizes)) for step in steps)
        torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(*(step.model.state_dict() for step in steps), rtol=1e-3, atol=1e-5)
    assert torch.equal(*(step.model.fsaf_head.tally for step in steps))
    assert steps[1].fast_path.route == route
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == before + 1


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_prediction_equals_eager(device):
    settings = {"MODEL.DEVICE": device, "MODEL.RETINANET.TOPK_CANDIDATES_TEST": 8}
    settings["MODEL.FPN.OUT_CHANNELS"] = 32  # A CPU has another convolution for tiny inputs.
    plain, compiled = (
        lively(tiny_model(settings | {"MODEL.FSAF.COMPILE": mode})).eval()
        for mode in ("never", "always")
    )
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for seed, sizes in enumerate(SIZES * 2):
        batch = random_batch(seed, sizes=sizes)[:1]
        assert_same_detections(compiled(batch)[0]["instances"], plain(batch)[0]["instances"], 1e-2)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == before + 1


@pytest.mark.slow
def test_neither_one_box_nor_inference_mode_makes_the_compiler_start_over(monkeypatch):
    monkeypatch.setattr(trial, "try_in_child", lambda *_: None)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    model = lively(tiny_model({"MODEL.FSAF.COMPILE": "always"}))
    step = Step(model, [], torch.optim.SGD(model.parameters(), lr=0), route=Route(compiled=True))
    before, sizes = torch._dynamo.utils.counters["stats"]["unique_graphs"], ((280, 300),) * 2
    for count in (5, 1):
        step(random_batch(0, (count, 0), sizes))
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            model.eval()(random_batch(0, sizes=sizes))
    assert (step.fast_path.dropped, model.fast_prediction.path.dropped) == ({}, {})
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == before + 2


def test_only_a_long_run_on_a_gpu_compiles_by_itself(monkeypatch):
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    monkeypatch.setattr("shutil.which", lambda name: name)
    cpu, gpu = torch.device("cpu"), torch.device("cuda")
    coco_on_one_of_eight, small_dataset = 90_000 * 2 * 800 * 1066, 24 * 500 * 800 * 1066
    assert should_compile("auto", gpu, coco_on_one_of_eight)
    assert not should_compile("auto", gpu, small_dataset)
    assert not should_compile("auto", cpu, coco_on_one_of_eight)
    assert not should_compile("never", gpu, coco_on_one_of_eight)
    assert should_compile("always", cpu, 1)
