"""A way back up the pyramid, after PANet (Liu et al., 2018). The paper has none."""

from collections.abc import Sequence
from itertools import pairwise

from detectron2.layers import Conv2d, ShapeSpec
from torch import Tensor, nn

from .norms import group_norm

LEVELS = 3  # the finest, on which nearly all objects train


class BottomUpPath(nn.Module):
    """Adds to a level what the finer one below it has found, which places its boxes better."""

    def __init__(self, shapes: Sequence[ShapeSpec]) -> None:
        super().__init__()
        steps = list(pairwise(shapes[:LEVELS]))
        self.shrink = nn.ModuleList(_conv(a.channels, b.stride // a.stride) for a, b in steps)
        self.merge = nn.ModuleList(_conv(b.channels, 1) for _, b in steps)

    def forward(self, pyramid: list[Tensor]) -> list[Tensor]:
        levels = list(pyramid)
        for finer, (shrink, merge) in enumerate(zip(self.shrink, self.merge, strict=True)):
            own = levels[finer + 1]
            levels[finer + 1] = own + merge(own + shrink(levels[finer]))
        return levels


def _conv(channels: int, stride: int) -> Conv2d:
    norm, relu = group_norm(channels), nn.ReLU(inplace=True)
    return Conv2d(channels, channels, 3, stride, 1, bias=False, norm=norm, activation=relu)
