import pytest
import torch
from torch import nn

from fsaf.modeling.norms import CellNorm
from graphs import DEVICES
from helpers import tiny_model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_cell_is_normalised_by_itself_in_its_own_type_and_layout(device, dtype):
    torch.manual_seed(0)
    norm, x = CellNorm(16).to(device), (3 * torch.randn(2, 16, 5, 7, device=device) + 1).to(dtype)
    nn.init.constant_(norm.weight, 2), nn.init.constant_(norm.bias, 0.5)
    with torch.autocast(device, torch.bfloat16):
        found = norm(x.contiguous(memory_format=torch.channels_last))
    assert found.dtype == dtype and found.is_contiguous(memory_format=torch.channels_last)
    spread, mean = torch.std_mean(x.float(), 1, correction=0, keepdim=True)
    torch.testing.assert_close(found.float(), 2 * (x - mean) / spread + 0.5, rtol=0.01, atol=0.01)


def test_the_key_replaces_new_group_norms_and_leaves_pretrained_ones():
    keys = {"MODEL.RESNETS.NORM": "GN", "MODEL.FPN.NORM": "GN", "MODEL.FSAF.LAYER_NORM": True}
    wide = ("RESNETS.STEM_OUT_CHANNELS", "RESNETS.RES2_OUT_CHANNELS", "FPN.OUT_CHANNELS")
    model = tiny_model(keys | {f"MODEL.{key}": 32 for key in wide}, "fsaf_plus_R_50_FPN_1x")
    kinds = {
        (name.startswith("backbone.bottom_up."), type(layer) is CellNorm)
        for name, layer in model.named_modules()
        if isinstance(layer, nn.GroupNorm | CellNorm)
    }
    assert kinds == {(True, False), (False, True)}
