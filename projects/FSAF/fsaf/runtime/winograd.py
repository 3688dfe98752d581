"""3×3 convolutions with a quarter of the multiplications (Lavin and Gray, 2016), for CPUs.

A 6×6 patch and the kernel are each mapped to 36 numbers, whose products map to 4×4 outputs. Every
step is a matrix product. A GPU's libraries do this by themselves; PyTorch's CPU kernels do not.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import private

# The points at which patch and kernel, as polynomials, are multiplied. The sixth is infinity.
# Of the sets that we tried, this one loses the least to rounding.
_POINTS = torch.tensor([0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5)], dtype=torch.float64)
BYTES_PER_THREAD = 768  # for each channel of the patches in work, so that they stay in the cache
LEAST_PATCHES = 36  # With fewer, mapping the kernels costs more than is saved.
# The products grow with inputs × outputs, and the mapping with inputs + outputs. These are the
# least ratios of the two that pay, in prediction and in training.
LEAST_RATIOS = {torch.float32: (55, 30), torch.bfloat16: (55, 45)}


def _evaluation(terms: int) -> Tensor:
    """(6, terms): from a polynomial's coefficients to its values at the points."""
    return torch.cat([_POINTS[:, None] ** torch.arange(terms), torch.eye(terms)[-1:]])


def _in_two_dimensions(matrix: Tensor) -> Tensor:
    return torch.kron(matrix.contiguous(), matrix.contiguous()).float()


# Each polynomial of the patch's map is scaled to lead with 1. The kernel's map takes the factors.
_INTERPOLATION = _evaluation(6).inverse().T
_FACTORS = torch.cat([_INTERPOLATION[:5, 4], _INTERPOLATION[5, 5:]])[:, None]
_PATCH = _in_two_dimensions(_INTERPOLATION / _FACTORS)  # (36, 36)
_KERNEL = _in_two_dimensions(_evaluation(3) * _FACTORS)  # (36, 9)
_OUTPUT = _in_two_dimensions(_evaluation(4).T)  # (16, 36)


def pays(x: Tensor, weight: Tensor) -> bool:
    """Whether `convolve` is faster than PyTorch's kernel, whose weight gradient is its slowest."""
    if x.dtype not in LEAST_RATIOS or x.dtype != _type_in_use(x):
        return False
    if x.dtype == torch.bfloat16 and not private.multiplies_bfloat16_in_vectors():
        return False
    (outputs, inputs, *_), learning = weight.shape, torch.is_grad_enabled()
    least_ratio = LEAST_RATIOS[x.dtype][learning and weight.requires_grad]
    # An image's detections should not depend on how many others share its batch.
    cells = x.shape[2] * x.shape[3] * (len(x) if learning else 1)
    return inputs * outputs >= least_ratio * (inputs + outputs) and cells >= 16 * LEAST_PATCHES


def _type_in_use(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`conv2d` with stride 1 and padding 1, in the type of `x`."""
    return _Convolution.apply(x, weight, bias)


class _Convolution(torch.autograd.Function):
    """It keeps only the input for the backward pass, as the plain convolution does."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.set_materialize_grads(False)
        context.save_for_backward(x, weight)
        return _forward(x, _mapped(_KERNEL, _taps(weight, x.dtype)).mT, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, slope: Tensor | None) -> tuple[Tensor | None, ...]:
        if slope is None:  # `sparse` has dealt with it.
            return None, None, None
        (x, weight), wanted = context.saved_tensors, context.needs_input_grad
        # The input's gradient is a convolution with the mirrored kernels, from outputs to inputs.
        mirrored = _mapped(_KERNEL.flip(1), _taps(weight, x.dtype)) if wanted[0] else None
        return (
            None if mirrored is None else _forward(slope, mirrored, None),
            _weight_gradient(x, slope) if wanted[1] else None,
            slope.sum((0, 2, 3)) if wanted[2] else None,
        )


def _forward(x: Tensor, kernels: Tensor, bias: Tensor | None) -> Tensor:
    """`kernels` are mapped: (36, inputs, outputs)."""
    (count, _, height, width), outputs = x.shape, kernels.shape[2]
    shape, across = (count, outputs, height, width), -(-width // 4)
    result = torch.empty(shape, dtype=x.dtype, memory_format=torch.channels_last)
    for images, rows, patches in _mapped_patches(x):
        band = result[images, :, rows].permute(0, 2, 3, 1)
        blocks = _mapped(_OUTPUT, patches @ kernels).view(4, 4, len(band), -1, across, outputs)
        pixels = blocks.permute(2, 3, 0, 4, 1, 5)
        pixels = pixels.reshape(len(band), -1, 4 * across, outputs)[:, : band.shape[1], :width]
        if bias is None:
            band.copy_(pixels)
        else:
            torch.add(pixels, bias.to(x.dtype), out=band)
    return result


def _weight_gradient(x: Tensor, slope: Tensor) -> Tensor:
    total = torch.zeros(())
    for images, rows, patches in _mapped_patches(x):
        band = slope[images, :, rows].permute(0, 2, 3, 1)
        blocks = _patches(pad(band, (0, 0, 0, -band.shape[2] % 4, 0, -band.shape[1] % 4)), 4)
        products = _mapped(_OUTPUT.T, blocks).transpose(1, 2) @ patches
        total = total + _mapped(_KERNEL.T, products).float()
    return total.permute(1, 2, 0).unflatten(2, (3, 3))


def _mapped_patches(x: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """A band at a time: its images, its rows, and its (36, patches, channels) mapped patches."""
    count, _, height, width = x.shape
    down, across = -(-height // 4), -(-width // 4)
    fitting = max(1, BYTES_PER_THREAD * torch.get_num_threads() // x.itemsize // across)  # rows
    together, step = max(1, fitting // down), 4 * math.ceil(down / math.ceil(down / fitting))
    for first in range(0, count, together):
        images = slice(first, first + together)
        for top in range(0, height, step):
            end = min(top + step, 4 * down)
            band = x[images, :, max(top - 1, 0) : end + 1].permute(0, 2, 3, 1)
            margins = (0, 0, 1, 1 + -width % 4, int(top == 0), max(0, end + 1 - height))
            yield images, slice(top, end), _mapped(_PATCH, _patches(pad(band, margins), 6))


def _mapped(matrix: Tensor, blocks: Tensor) -> Tensor:
    """An (A, B) matrix on (B, X, channels) blocks, which gives (A, X, channels)."""
    return (matrix.to(blocks.dtype) @ blocks.flatten(1)).unflatten(1, blocks.shape[1:])


def _patches(pixels: Tensor, side: int) -> Tensor:
    """(N, H, W, C) to (side², patches, C), with a patch at every fourth row and column."""
    patches = pixels.unfold(1, side, 4).unfold(2, side, 4).permute(4, 5, 0, 1, 2, 3)
    return patches.reshape(side**2, -1, pixels.shape[3])


def _taps(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """(9, outputs, inputs)."""
    return weight.flatten(2).permute(2, 0, 1).to(dtype, memory_format=torch.contiguous_format)
