import copy

import pytest
import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import nn

from fsaf.acceleration import network_dtype, speed_up_layers
from fsaf.acceleration.layers import AlignedConv2d, FoldedConv2d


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
    assert type(fast) is FoldedConv2d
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
    assert type(fast) is AlignedConv2d
    x = torch.randn(2, 8, 6, 6)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(fast(x), plain(x), rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    ("capability", "dtype"), [((7, 5), torch.float32), ((9, 0), torch.bfloat16)]
)
def test_auto_takes_bfloat16_only_where_it_is_native(capability, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert network_dtype(torch.device("cuda"), "auto") == dtype
    assert network_dtype(torch.device("cuda"), "float32") == torch.float32
