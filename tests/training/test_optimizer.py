import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fsaf.training.muon import Muon, orthogonalize
from fsaf.training.optimizer import build_optimizer
from helpers import tiny_config, tiny_model


@given(st.sampled_from([(4, 30), (30, 4), (16, 64)]), st.floats(1e-3, 1e3), st.integers(0, 999))
def test_orthogonalize_keeps_the_singular_vectors_and_evens_their_values(shape, scale, seed):
    matrix = scale * torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalize(torch.stack([matrix, 9 * matrix.flip(0)]))[0] @ right.T
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-3, rtol=0)
    assert 0.65 < values.diag().min() <= values.diag().max() < 1.25


def test_muon_moves_its_groups_evenly_and_leaves_the_rest_to_adamw():
    conv, bias = torch.nn.Parameter(torch.zeros(2, 25, 1, 1)), torch.nn.Parameter(torch.zeros(2))
    conv.grad, bias.grad = torch.zeros_like(conv), torch.tensor([3.0, -0.1])
    conv.grad[0, 0], conv.grad[1, 1] = 10, -1
    Muon([{"params": [conv], "muon": True}, {"params": [bias]}], lr=0.01).step()
    assert conv.flatten()[[0, 26]].tolist() == pytest.approx([-0.01, 0.01], rel=0.35)
    assert conv.count_nonzero() == 2
    assert bias.tolist() == pytest.approx([-0.01, 0.01])


def _convolutions(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(4, 6, 3, 3), (8, 2, 1, 1), (4, 6, 3, 3)]
    return [
        torch.randn(x, generator=generator).contiguous(memory_format=torch.channels_last)
        for x in shapes
    ]


def _step(optimizer, weights, seed):
    for weight, gradient in zip(weights, _convolutions(seed), strict=True):
        weight.grad = gradient
    optimizer.step()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_muon_on_stacked_convolutions_equals_pytorchs_on_each_matrix(precision):
    ours, theirs = _convolutions(0), [x.flatten(1).clone() for x in _convolutions(0)]
    options = {"lr": 0.1, "weight_decay": 0.2}
    optimizer = Muon([{"params": ours, "muon": True}], precision=precision, **options)
    reference = torch.optim.Muon(theirs, momentum=0.9, adjust_lr_fn="match_rms_adamw", **options)
    for seed in (1, 2, 3):
        _step(optimizer, ours, seed)
        for weight, gradient in zip(theirs, _convolutions(seed), strict=True):
            weight.grad = gradient.flatten(1)
        reference.step()
    torch.testing.assert_close([x.flatten(1) for x in ours], theirs, atol=1e-2, rtol=0)


def test_a_step_whose_gradients_overflowed_leaves_no_trace():
    plain, scaled = _convolutions(0), _convolutions(0)
    optimizers = [
        Muon([{"params": x[:2], "muon": True}, {"params": x[2:]}], fused=True)
        for x in (plain, scaled)
    ]
    for seed in (1, 2):
        _step(optimizers[0], plain, seed)
        optimizers[1].found_inf = torch.tensor(0.0)
        _step(optimizers[1], scaled, seed)
        optimizers[1].found_inf = torch.tensor(1.0)
        for weight in scaled:
            weight.grad = torch.full_like(weight, torch.inf)
        optimizers[1].step()
    torch.testing.assert_close(scaled, plain, atol=0, rtol=0)


@pytest.mark.parametrize(("optimizer", "in_backbone"), [("muon", True), ("muon_head", False)])
def test_each_parameter_gets_its_rate_and_its_rule(optimizer, in_backbone):
    cfg = tiny_config({"SOLVER.OPTIMIZER": optimizer, "SOLVER.BACKBONE_LR_FACTOR": 0.5})
    model = tiny_model()
    groups = build_optimizer(cfg, model).param_groups
    found = {p: (group["lr"], group["muon"]) for group in groups for p in group["params"]}
    assert set(found) == set(model.parameters())
    expected = {
        "backbone.bottom_up.res3.0.conv1.weight": (0.005, in_backbone),
        "backbone.fpn_output3.weight": (0.01, True),
        "head.cls_subnet.0.weight": (0.01, True),
        "head.cls_subnet.0.bias": (0.01, False),
        "head.cls_score.weight": (0.01, False),
        "fsaf_head.box_offsets.weight": (0.01, False),
    }
    assert {name: found[model.get_parameter(name)] for name in expected} == expected
