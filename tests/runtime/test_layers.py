import copy
from unittest.mock import patch

import pytest
import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fsaf.runtime import fix_weights, network_dtype, speed_up_layers, winograd
from fsaf.runtime.layers import FastConv2d, FastGELU
from graphs import DEVICES
from helpers import assert_same_detections, gradients, lively, random_batch, tiny_model


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("groups", [1, 2])
def test_folding_keeps_outputs_gradients_and_names(bias, groups):
    torch.manual_seed(0)
    plain = Conv2d(
        4, 6, 3, 2, bias=bias, groups=groups, norm=FrozenBatchNorm2d(6), activation=torch.tanh
    )
    for buffer in plain.buffers():
        buffer.uniform_(0.5, 2)
    fast = copy.deepcopy(plain)
    speed_up_layers(fast)
    assert type(fast) is FastConv2d
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    x = torch.randn(2, 4, 9, 9, requires_grad=True)
    results = [
        (y := conv(x), torch.autograd.grad(y.sum(), [x, *conv.parameters()]))
        for conv in (fast, plain)
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_padding_channels_keeps_the_output():
    torch.manual_seed(0)
    plain = nn.Conv2d(8, 5, 3)
    fast = copy.deepcopy(plain)
    speed_up_layers(fast)
    assert type(fast) is FastConv2d
    x = torch.randn(2, 8, 6, 6)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(fast(x), plain(x), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_group_norm_stays_in_half_precision_and_close_to_float32(device, dtype):
    torch.manual_seed(0)
    plain = nn.GroupNorm(4, 16).to(device)
    for parameter in plain.parameters():
        nn.init.uniform_(parameter, 0.5, 2)
    fast = copy.deepcopy(plain)
    speed_up_layers(fast)
    x = (torch.randn(2, 16, 9, 7, device=device) + 1).to(dtype, memory_format=torch.channels_last)
    slope = torch.randn(x.shape, device=device)
    with torch.autocast(device, dtype):  # A CPU is sent down the GPU's branch.
        ours = (fast if device == "cuda" else fast.in_own_type)(x.requires_grad_())
    assert ours.dtype == dtype
    found, expected = (
        [y, *torch.autograd.grad((y * slope).sum(), [x, *layer.parameters()])]
        for y, layer in ((ours, fast), (plain(x.float()), plain))
    )
    for value, exact in zip(found, expected, strict=True):
        assert (value - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("kind", [nn.Conv2d, Conv2d])
@pytest.mark.parametrize("inputs", [4, 8, 12, 16])
def test_narrow_strided_convolutions_survive_and_equal_plain_ones(kind, inputs):
    torch.manual_seed(0)
    plain = kind(inputs, 32, 1, stride=2)
    fast = copy.deepcopy(plain)
    speed_up_layers(fast)
    for size in [(33, 47), (64, 80)] * 3:  # Corrupted memory takes a few calls to show.
        x = torch.randn(2, inputs, *size, dtype=torch.float64, requires_grad=True)
        ours = fast(x.float().contiguous(memory_format=torch.channels_last))
        exact, slope = plain.double()(x), torch.randn(ours.shape)
        found, expected = (
            [y, *torch.autograd.grad((y * slope).sum(), [x, *layer.parameters()])]
            for y, layer in ((ours, fast), (exact, plain))
        )
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3, check_dtype=False)


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [
        ((6, 1), torch.float32),
        ((7, 0), torch.float16),
        ((7, 5), torch.float16),
        ((9, 0), torch.bfloat16),
    ],
)
def test_auto_takes_the_half_precision_that_a_gpu_has(capability, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert network_dtype(torch.device("cuda"), "auto") == dtype
    assert network_dtype(torch.device("cuda"), "float32") == torch.float32


@given(*[st.integers(1, most) for most in (3, 5, 5, 30, 30, 40)], st.booleans())
def test_winograds_convolution_and_its_gradients(n, inputs, outputs, height, width, band, bias):
    torch.manual_seed(0)
    shapes = [(n, inputs, height, width), (outputs, inputs, 3, 3), *[(outputs,)] * bias]
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    doubles = [tensor.detach().double().requires_grad_() for tensor in tensors]
    slope = torch.randn(n, outputs, height, width)
    with patch.object(winograd, "BYTES_PER_THREAD", 4 * band):
        ours = winograd.convolve(*tensors, *[None] * (not bias))
        found = [ours, *torch.autograd.grad(ours, tensors, slope)]
    exact = nn.functional.conv2d(*doubles, padding=1)
    for value, expected in zip(
        found, [exact, *torch.autograd.grad(exact, doubles, slope)], strict=True
    ):
        torch.testing.assert_close(
            value.double(), expected, rtol=0, atol=2e-5 * (1 + expected.abs().max().item())
        )


def test_auto_without_bfloat16_takes_winograd_and_computes_what_float32_does(monkeypatch):
    monkeypatch.setattr("fsaf.runtime.precision._fastest_dtype", lambda _: torch.float32)
    monkeypatch.setattr("torch.backends.mkl.is_available", lambda: True)
    results, batch = [], random_batch(0, sizes=((200, 250), (220, 180)))
    for precision in ("float32", "auto"):
        model = lively(
            tiny_model({"MODEL.FPN.OUT_CHANNELS": 64, "MODEL.FSAF.PRECISION": precision})
        )
        with patch.object(winograd, "convolve", wraps=winograd.convolve) as convolve:
            losses = model(batch)
        assert convolve.called == (precision == "auto")
        results.append(losses | {k: v.norm() for k, v in gradients(model, losses).items()})
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_fixed_weights_give_the_same_detections_and_are_not_saved(precision):
    model, batch = lively(tiny_model({"MODEL.FSAF.PRECISION": precision})).eval(), random_batch(0)
    expected, names = model(batch)[0]["instances"], list(model.state_dict())
    fix_weights(model, getattr(torch, precision))
    assert_same_detections(model(batch)[0]["instances"], expected)
    assert list(model.state_dict()) == names


@pytest.mark.parametrize("height", [1, 4])
def test_a_strided_convolution_of_one_column_has_the_right_gradient_in_bfloat16(height):
    torch.manual_seed(0)
    exact = nn.Conv2d(32, 32, 3, 2, 1).double()
    speed_up_layers(fast := copy.deepcopy(exact).float())
    x = torch.randn(2, 32, height, 1)
    with torch.autocast("cpu", torch.bfloat16):
        fast(x).square().sum().backward()
    exact(x.double()).square().sum().backward()
    assert (fast.weight.grad - exact.weight.grad).norm() < 0.02 * exact.weight.grad.norm()


def test_winograd_in_bfloat16_errs_by_under_two_percent():
    torch.manual_seed(0)
    x, weight = torch.randn(1, 32, 20, 23).relu().bfloat16(), torch.randn(32, 32, 3, 3)
    tensors, slope = [x.requires_grad_(), weight.requires_grad_()], torch.randn(1, 32, 20, 23)
    found, expected = (
        [y, *torch.autograd.grad(y, tensors, slope.to(y.dtype))]
        for y in (
            winograd.convolve(x, weight, None),
            nn.functional.conv2d(x.float(), weight, None, 1, 1),
        )
    )
    for value, exact in zip(found, expected, strict=True):
        assert (value - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("amx", [False, True])
def test_winograd_leaves_bfloat16_to_a_cpus_matrix_units(amx, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    x, weight = torch.empty(1, 256, 40, 40).bfloat16(), torch.empty(256, 256, 3, 3)
    assert winograd.pays(x, weight) != amx


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_gelu_keeps_the_layout_and_is_x_times_the_normal_distribution(layout):
    x = torch.linspace(-4, 4, 120).view(2, 3, 4, 5).contiguous(memory_format=layout)
    y = FastGELU()(x.requires_grad_())
    normal = torch.distributions.Normal(0, 1)
    assert y.stride() == x.stride()
    torch.testing.assert_close(y, x * normal.cdf(x))
    (slope,) = torch.autograd.grad(y.sum(), x)
    torch.testing.assert_close(slope, normal.cdf(x) + x * normal.log_prob(x).exp())
