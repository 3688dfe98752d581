"""Faster layers. Their parameters, their names and their gradients stay the same."""

from dataclasses import dataclass

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import Tensor, nn
from torch.nn.functional import group_norm, pad

from . import capture, private, sparse, winograd

FLOATS_PER_REGISTER = 16  # with AVX-512


class FastConv2d(Conv2d):
    """Applies a frozen BatchNorm to the weights, and so saves two passes over the activations.

    In half precision it pads its outputs to the multiple of 8 that fast kernels need. It does both
    at each call: a stored copy would go stale, unnoticed, when weights change in place.
    """

    is_plain_3x3: bool
    may_use_winograd: bool
    has_sparse_gradient = False  # see `expect_sparse_gradients`
    fixed_weight: Tensor | None  # see `fix_weights`
    fixed_bias: Tensor | None

    def forward(self, x: Tensor, cells: Tensor | None = None) -> Tensor:
        """With an (N, H, W) mask of `cells`, the other cells' outputs may be anything."""
        if self.fixed_weight is None or self.training or torch.jit.is_tracing():
            weight, bias = self.prepared(torch.is_autocast_enabled(x.device.type))
        else:
            weight, bias = self.fixed_weight, self.fixed_bias
        x = self._convolve(x, weight, bias, cells)
        if weight.shape[0] > self.out_channels:
            x = x[:, : self.out_channels]
        if self.norm is not None and not isinstance(self.norm, FrozenBatchNorm2d):
            x = self.norm(x)
        return x if self.activation is None else self.activation(x)

    def _convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, cells: Tensor | None
    ) -> Tensor:
        if not (self.is_plain_3x3 and runs_eagerly_on_cpu(x)):
            return private.convolve(self, self._wide_enough(x), weight, bias)
        if cells is not None and sparse.pays(cells):
            return sparse.convolve_at(x, weight, bias, cells)
        if self.may_use_winograd and winograd.pays(x, weight):
            y = winograd.convolve(x, weight, bias)
        else:
            y = private.convolve(self, x, weight, bias)
        if self.has_sparse_gradient and y.requires_grad:
            return sparse.with_sparse_backward(y, x, weight, bias)
        return y

    def _wide_enough(self, x: Tensor) -> Tensor:
        """In bfloat16, oneDNN gives a strided convolution of one column a random weight gradient.

        A second column of zeros is what the padding holds there anyway.
        """
        padded = self.padding_mode == "zeros" and self.padding[1] == self.kernel_size[1] // 2 > 0
        at_risk = x.is_cpu and torch.is_grad_enabled() and self.stride[1] > 1 and padded
        return pad(x, (0, 1)) if at_risk and self.kernel_size[1] % 2 and x.shape[3] == 1 else x

    def prepared(self, half_precision: bool) -> tuple[Tensor, Tensor | None]:
        weight, bias, norm = self.weight, self.bias, self.norm
        if isinstance(norm, FrozenBatchNorm2d):
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            mean = norm.running_mean if bias is None else norm.running_mean - bias
            weight, bias = (
                weight * scale.view(-1, 1, 1, 1),
                norm.bias.addcmul(mean, scale, value=-1),
            )
        if half_precision and self.groups == 1 and (extra := -self.out_channels % 8):
            weight = pad(weight, (0, 0, 0, 0, 0, 0, 0, extra))
            bias = None if bias is None else pad(bias, (0, extra))
        return weight, bias


class FastGroupNorm(nn.GroupNorm):
    """Stays in half precision, where CUDA's autocast would cast to float32 and back.

    The kernel sums in float32 either way.
    """

    def forward(self, x: Tensor) -> Tensor:
        return self.in_own_type(x) if x.is_cuda and self.affine else super().forward(x)

    def in_own_type(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
            return group_norm(x, self.num_groups, weight, bias, self.eps)


class FastGELU(nn.GELU):
    """PyTorch takes oneDNN's faster kernel for a channels-last tensor only once it is permuted."""

    def forward(self, x: Tensor) -> Tensor:
        if runs_eagerly_on_cpu(x) and x.dtype == torch.float32 and x.dim() == 4:
            return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return super().forward(x)


@dataclass(frozen=True)
class Subsample:
    """A pre-hook that takes over a 1×1 convolution's stride."""

    stride: tuple[int, ...]

    def __call__(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return inputs[0][..., :: self.stride[0], :: self.stride[1]], *inputs[1:]


def _avoid_narrow_strides(layer: nn.Conv2d) -> None:
    """On a CPU, PyTorch 2.10 corrupts memory in the backward pass of a strided channels-last 1×1
    convolution that has fewer inputs than a vector register holds."""
    narrow = layer.in_channels // layer.groups < FLOATS_PER_REGISTER
    if narrow and layer.kernel_size == (1, 1) and layer.padding == (0, 0) and max(layer.stride) > 1:
        layer.register_forward_pre_hook(Subsample(layer.stride))
        layer.stride = (1, 1)


def runs_eagerly_on_cpu(x: Tensor) -> bool:
    """Only then may the work depend on the values: nothing records it, and the tensor is real."""
    recorded = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return x.is_cpu and not (recorded or capture.can_capture(x.device)) and type(x) is Tensor


def expect_sparse_gradients(layers: nn.Sequential) -> None:
    """Few cells of these layers' outputs get a gradient, so it pays to look for those."""
    for layer in layers:
        if isinstance(layer, FastConv2d):
            layer.has_sparse_gradient = True


def reads_only_neighbours(layers: nn.Sequential) -> bool:
    """Whether they are 3×3 convolutions and ReLUs, which `run_at` can take."""
    return all(
        (x.is_plain_3x3 and x.norm is None) if type(x) is FastConv2d else type(x) is nn.ReLU
        for x in layers
    )


def run_at(layers: nn.Sequential, x: Tensor, cells: Tensor) -> Tensor:
    """The layers' outputs, as far as a further 3×3 convolution at the (N, H, W) `cells` reads."""
    reach = sum(isinstance(layer, FastConv2d) for layer in layers)
    for layer in layers:
        if isinstance(layer, FastConv2d):
            x, reach = layer(x, sparse.widened(cells, reach)), reach - 1
        else:
            x = layer(x)
    return x


def speed_up_layers(model: nn.Module, precision: str = "auto") -> None:
    """Give each convolution its fast form, in place, and lay the weights out channels-last."""
    # It rounds a few times more coarsely, and has been timed only on x86, where MKL is.
    allowed = precision == "auto" and torch.backends.mkl.is_available()
    for module in model.modules():
        if type(module) is nn.GroupNorm:
            module.__class__ = FastGroupNorm
        if isinstance(module, nn.Conv2d):
            _avoid_narrow_strides(module)
        if type(module) not in (Conv2d, nn.Conv2d):
            continue
        if type(module) is nn.Conv2d:
            module.norm = module.activation = None  # type: ignore[assignment]
        module.__class__ = FastConv2d
        assert isinstance(module, FastConv2d)
        shape = (module.kernel_size, module.stride, module.padding, module.dilation)
        plain = module.groups == 1 and module.padding_mode == "zeros"
        module.is_plain_3x3 = plain and shape == ((3, 3), (1, 1), (1, 1), (1, 1))
        module.may_use_winograd = allowed
        for name in ("fixed_weight", "fixed_bias"):
            module.register_buffer(name, None, persistent=False)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


@torch.no_grad()
def fix_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Fold, pad and cast the weights once, for a model that will only predict with these."""
    for layer in model.modules():
        if isinstance(layer, FastConv2d):
            weight, bias = layer.prepared(half_precision=dtype != torch.float32)
            layer.fixed_weight = weight.detach().to(dtype, memory_format=torch.channels_last)
            layer.fixed_bias = None if bias is None else bias.detach().to(dtype)
