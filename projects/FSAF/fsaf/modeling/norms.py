"""The normalisation layers of the pyramid and the towers. The paper has none."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm


def tower_norm(norm: Any) -> Any:
    """MODEL.RETINANET.NORM, in a form that `RetinaNetHead` takes."""
    return group_norm if norm == "GN" else norm


def group_norm(channels: int) -> nn.GroupNorm:
    """32 groups, or fewer to keep 8 channels in each. Detectron2 0.6 also tries it on 1 channel."""
    return nn.GroupNorm(math.gcd(32, channels, max(1, channels // 8)), channels)


class CellNorm(nn.LayerNorm):
    """LayerNorm over each cell's channels.

    Unlike GroupNorm, it treats a crop as it does the whole image, and it stays channels-last on a
    GPU, where GroupNorm has its input and its output transposed.
    """

    def forward(self, x: Tensor) -> Tensor:
        # CUDA's autocast would cast to float32 and back. The kernel sums in float32 either way.
        weight, bias = (p.to(x.dtype) if x.is_cuda else p for p in (self.weight, self.bias))
        with torch.autocast(x.device.type, enabled=False):
            rows = layer_norm(x.permute(0, 2, 3, 1), self.normalized_shape, weight, bias, self.eps)
        return rows.permute(0, 3, 1, 2)


def use_cell_norms(module: nn.Module, least_channels: int, kept: Collection[nn.Module]) -> None:
    """Put one in the place of each GroupNorm that is so wide, except within the `kept` modules."""
    for name, child in module.named_children():
        if isinstance(child, nn.GroupNorm) and child.num_channels >= least_channels:
            setattr(module, name, CellNorm(child.num_channels))
        elif isinstance(child, nn.ReLU):
            child.inplace = False  # The norm returns a view, which autograd would have to copy.
        elif child not in kept:
            use_cell_norms(child, least_channels, kept)
