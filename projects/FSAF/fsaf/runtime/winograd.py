"""3×3 convolutions with a quarter of the multiplications (Lavin and Gray, 2016), for float32.

A 6×6 patch and the kernel are each mapped to 36 numbers, whose products map to 4×4 outputs. Every
step is a matrix product. A GPU's libraries do this by themselves; PyTorch's CPU kernels do not.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

# The points at which patch and kernel, as polynomials, are multiplied. The sixth is infinity.
_POINTS = torch.tensor([0, 1, -1, 2, -0.5], dtype=torch.float64)
LEAST_PATCHES = 64  # With fewer, mapping the kernels costs more than is saved.
PATCHES_PER_THREAD = 192  # at a time, so that the steps between stay in the cache


def _evaluation(terms: int) -> Tensor:
    """(6, terms): from a polynomial's coefficients to its values at the points."""
    return torch.cat([_POINTS[:, None] ** torch.arange(terms), torch.eye(terms)[-1:]])


def _in_two_dimensions(matrix: Tensor) -> Tensor:
    return torch.kron(matrix.contiguous(), matrix.contiguous()).float()


_PATCH = _in_two_dimensions(_evaluation(6).inverse().T)  # (36, 36)
_KERNEL = _in_two_dimensions(_evaluation(3))  # (36, 9)
_OUTPUT = _in_two_dimensions(_evaluation(4).T)  # (16, 36)


def pays(x: Tensor, weight: Tensor) -> bool:
    """Whether `convolve` is faster than PyTorch's kernel, whose weight gradient is its slowest."""
    if x.device.type != "cpu" or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return False
    learning = torch.is_grad_enabled() and weight.requires_grad
    # The products grow with inputs × outputs, and the mapping with inputs + outputs.
    outputs, inputs = weight.shape[:2]
    enough_channels = inputs * outputs >= (30 if learning else 55) * (inputs + outputs)
    return enough_channels and x.numel() >= 16 * LEAST_PATCHES * x.shape[1]


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`conv2d` with stride 1 and padding 1."""
    return _Convolution.apply(x, weight, bias)


class _Convolution(torch.autograd.Function):
    """It keeps only the input for the backward pass, as the plain convolution does."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        return _forward(x, _mapped(_KERNEL, _taps(weight)).transpose(1, 2), bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = context.saved_tensors, context.needs_input_grad
        return (
            # a convolution with the mirrored kernels, from the outputs to the inputs
            _forward(slope, _mapped(_KERNEL.flip(1), _taps(weight)), None) if wanted[0] else None,
            _weight_gradient(x, slope) if wanted[1] else None,
            slope.sum((0, 2, 3)) if wanted[2] else None,
        )


def _forward(x: Tensor, kernels: Tensor, bias: Tensor | None) -> Tensor:
    """`kernels` are mapped: (36, inputs, outputs)."""
    (count, _, height, width), outputs = x.shape, kernels.shape[2]
    shape, across = (count, outputs, height, width), -(-width // 4)
    result = torch.empty(shape, dtype=x.dtype, memory_format=torch.channels_last)
    for images, rows, patches in _mapped_patches(x):
        products = patches @ kernels
        if bias is not None:
            products[7] += bias  # The point (1, 1) counts once in every output.
        band = result[images, :, rows].permute(0, 2, 3, 1)
        blocks = _mapped(_OUTPUT, products.transpose(0, 1)).transpose(0, 1)
        pixels = blocks.view(len(band), -1, across, 4, 4, outputs).transpose(2, 3)
        band.copy_(pixels.reshape(len(band), -1, 4 * across, outputs)[:, : band.shape[1], :width])
    return result


def _weight_gradient(x: Tensor, slope: Tensor) -> Tensor:
    outputs, inputs = slope.shape[1], x.shape[1]
    total = x.new_zeros((36, outputs, inputs))
    for images, rows, patches in _mapped_patches(x):
        band = slope[images, :, rows].permute(0, 2, 3, 1)
        blocks = _patches(pad(band, (0, 0, 0, -band.shape[2] % 4, 0, -band.shape[1] % 4)), 4)
        total.baddbmm_(_mapped(_OUTPUT.T, blocks).transpose(1, 2), patches)
    return _mapped(_KERNEL.T, total.transpose(0, 1)).permute(1, 2, 0).unflatten(2, (3, 3))


def _mapped_patches(x: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """A band at a time: its images, its rows, and its (36, patches, channels) mapped patches."""
    count, _, height, width = x.shape
    down, across = -(-height // 4), -(-width // 4)
    fitting = max(1, PATCHES_PER_THREAD * torch.get_num_threads() // across)  # rows of patches
    together, step = max(1, fitting // down), 4 * math.ceil(down / math.ceil(down / fitting))
    for first in range(0, count, together):
        images = slice(first, first + together)
        for top in range(0, height, step):
            end = min(top + step, 4 * down)
            band = x[images, :, max(top - 1, 0) : end + 1].permute(0, 2, 3, 1)
            margins = (0, 0, 1, 1 + -width % 4, int(top == 0), max(0, end + 1 - height))
            yield images, slice(top, end), _mapped(_PATCH, _patches(pad(band, margins), 6))


def _mapped(matrix: Tensor, blocks: Tensor) -> Tensor:
    """An (A, B) matrix on (X, B, channels) blocks, as (A, X, channels). Each fits the cache."""
    return torch.bmm(matrix.expand(len(blocks), -1, -1), blocks).transpose(0, 1)


def _patches(pixels: Tensor, side: int) -> Tensor:
    """(N, H, W, C) to (patches, side², C), with a patch at every fourth row and column."""
    patches = pixels.unfold(1, side, 4).unfold(2, side, 4).movedim(3, -1)
    return patches.reshape(-1, side**2, pixels.shape[3])


def _taps(weight: Tensor) -> Tensor:
    """(outputs, 9, inputs), which is how a channels-last weight lies in memory."""
    return weight.flatten(2).transpose(1, 2)
