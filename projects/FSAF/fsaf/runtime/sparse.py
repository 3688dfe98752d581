"""3×3 convolutions at a few cells only, with the results that the whole convolution has there.

Which cells they are depends on the values, so this is for a CPU, where asking costs nothing.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, max_pool2d, pad

MOST_SHARE = 0.35  # of the cells, past which the whole convolution is as fast


def pays(cells: Tensor) -> bool:
    """For an (N, H, W) mask."""
    return int(cells.sum()) <= MOST_SHARE * cells.numel()


def widened(cells: Tensor, layers: int) -> Tensor:
    """The cells whose values reach these through that many convolutions."""
    return max_pool2d(cells.float(), 2 * layers + 1, stride=1, padding=layers) > 0


def convolve_at(x: Tensor, weight: Tensor, bias: Tensor | None, cells: Tensor) -> Tensor:
    """`conv2d` with stride 1 and padding 1 at these cells, and 0 at the others."""
    values = linear(_patches(x, _neighbours(cells)), _as_matrix(weight), bias)
    result = values.new_zeros((*cells.shape, len(weight)))
    result.flatten(0, 2).index_copy_(0, _numbers(cells), values)
    return result.permute(0, 3, 1, 2)


def with_sparse_backward(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The convolution's result `y`, whose backward pass now skips the cells with no gradient."""
    return _Shortcut.apply(y, x, weight, bias)


class _Shortcut(torch.autograd.Function):
    """It gives the convolution's inputs their gradients itself, or else passes on that of `y`."""

    @staticmethod
    def forward(context: Any, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.mark_dirty(y)  # so that a ReLU may go on in place
        context.save_for_backward(x, weight)
        return y

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        cells = slope.permute(0, 2, 3, 1).abs().amax(-1) != 0
        if not pays(cells) or torch.is_grad_enabled():  # The latter is for a second derivative.
            return slope, None, None, None
        (x, weight), (_, of_x, of_weight, of_bias) = context.saved_tensors, context.needs_input_grad
        rows = slope.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, _numbers(cells))
        neighbours, x_slope, weight_slope = _neighbours(cells), None, None
        if of_x:
            x_slope = _added_up(rows @ _as_matrix(weight).to(rows.dtype), neighbours, x)
        if of_weight:
            weight_slope = rows.T @ _patches(x, neighbours).to(rows.dtype)
            weight_slope = weight_slope.unflatten(1, (3, 3, -1)).permute(0, 3, 1, 2)
        return None, x_slope, weight_slope, rows.sum(0) if of_bias else None


def _numbers(cells: Tensor) -> Tensor:
    return cells.flatten().nonzero()[:, 0]


def _neighbours(cells: Tensor) -> Tensor:
    """The nine rows that each cell reads, in features that are padded and have a row per cell."""
    steps = torch.arange(3)
    corners = _numbers(pad(cells, (0, 2, 0, 2)))
    return (corners[:, None, None] + (cells.shape[2] + 2) * steps[:, None] + steps).flatten()


def _patches(x: Tensor, neighbours: Tensor) -> Tensor:
    """(cells, 9 × channels)."""
    rows = pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1)).flatten(0, 2)
    return rows.index_select(0, neighbours).view(len(neighbours) // 9, 9 * x.shape[1])


def _added_up(patches: Tensor, neighbours: Tensor, like: Tensor) -> Tensor:
    """The reverse of `_patches`. It adds in float32, as the whole convolution does."""
    count, channels, height, width = like.shape
    dtype = torch.promote_types(like.dtype, torch.float32)
    padded = torch.zeros((count, height + 2, width + 2, channels), dtype=dtype)
    padded.flatten(0, 2).index_add_(0, neighbours, patches.view(-1, channels).to(dtype))
    return padded[:, 1:-1, 1:-1].to(like.dtype).permute(0, 3, 1, 2)


def _as_matrix(weight: Tensor) -> Tensor:
    """(outputs, 9 × inputs), which is how a channels-last weight lies in memory."""
    return weight.permute(0, 2, 3, 1).flatten(1)
