"""Convolutions at a few cells, against whole ones."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import conv2d

from fsaf.runtime import sparse, winograd
from helpers import assert_same_detections, gradients, lively, random_batch, tiny_model

SHAPES = [st.integers(1, most) for most in (3, 5, 5, 12, 12)]
DEEP = {"MODEL.RETINANET.NUM_CONVS": 3}


def layer_and_cells(n, inputs, outputs, height, width, share):
    torch.manual_seed(0)
    shapes = (n, inputs, height, width), (outputs, inputs, 3, 3), (outputs,)
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    return tensors, torch.rand(n, height, width) < share


@given(*SHAPES, st.sampled_from([0, 0.1, 1]))
def test_the_chosen_cells_have_the_whole_convolutions_values(n, ins, outs, height, width, share):
    tensors, cells = layer_and_cells(n, ins, outs, height, width, share)
    expected = conv2d(*tensors, padding=1) * cells[:, None]
    torch.testing.assert_close(sparse.convolve_at(*tensors, cells), expected)


@given(*SHAPES, st.sampled_from([0, 0.1, 1]), st.booleans())
def test_the_gradients_are_the_whole_convolutions(n, ins, outs, height, width, share, mapped):
    tensors, cells = layer_and_cells(n, ins, outs, height, width, share)
    slope = torch.randn(n, outs, height, width) * cells[:, None]
    expected = torch.autograd.grad(conv2d(*tensors, padding=1).relu(), tensors, slope)
    y = winograd.convolve(*tensors) if mapped else conv2d(*tensors, padding=1)
    found = torch.autograd.grad(sparse.with_sparse_backward(y, *tensors).relu_(), tensors, slope)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3 if mapped else 1e-9)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.03)])
def test_a_step_has_the_same_gradients_with_the_shortcut_as_without(precision, tolerance):
    model = lively(tiny_model(DEEP | {"MODEL.FSAF.PRECISION": precision}))
    losses = model(random_batch(0, (2, 0), ((200, 250), (220, 180))))
    total = {"all": sum(losses.values())}
    with patch.object(sparse, "_added_up", wraps=sparse._added_up) as added_up:
        found = torch.autograd.grad(total["all"], list(model.parameters()), retain_graph=True)
    with patch.object(sparse, "MOST_SHARE", -1):
        expected = gradients(model, total)
    assert added_up.called
    for ours, whole in zip(found, expected.values(), strict=True):
        assert (ours - whole).norm() <= tolerance * whole.norm()


@pytest.mark.parametrize("branch", ["", "ANCHOR_BASED", "ANCHOR_FREE"])
def test_skipping_the_boxes_of_unlikely_cells_changes_no_detection(branch):
    model = lively(tiny_model(DEEP | ({f"MODEL.FSAF.{branch}": False} if branch else {}))).eval()
    batch = random_batch(0, (0,), ((400, 450),))
    model.set_score_threshold(0)
    everything = model(batch)[0]["instances"]
    model.set_score_threshold(threshold := everything.scores[5:7].mean().item())
    with patch.object(sparse, "convolve_at", wraps=sparse.convolve_at) as convolve_at:
        found = model(batch)[0]["instances"]
    assert any(call.args[3].any() for call in convolve_at.mock_calls)
    assert_same_detections(found, everything[everything.scores > threshold], 0.01)


def test_a_hook_on_the_box_tower_sees_all_of_its_cells():
    model, seen = lively(tiny_model(DEEP)).eval(), []
    model.head.bbox_subnet.register_forward_hook(lambda _, __, output: seen.append(output))
    for threshold in (0, 0.999):
        model.set_score_threshold(threshold)
        model(random_batch(0))
    assert len(seen) == 10
    torch.testing.assert_close(seen[:5], seen[5:])
