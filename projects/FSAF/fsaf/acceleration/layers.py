"""Faster forms of two kinds of convolution. Their parameters, names and gradients stay the same."""

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import Tensor, nn
from torch.nn.functional import pad


class FoldedConv2d(Conv2d):
    """Applies its frozen BatchNorm to the weights, and so saves two passes over the activations.

    It folds at each call: a stored copy would go stale, unnoticed, when weights change in place.
    """

    def forward(self, x: Tensor) -> Tensor:
        norm = self.norm
        if not isinstance(norm, FrozenBatchNorm2d):
            return super().forward(x)
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        mean = norm.running_mean if self.bias is None else norm.running_mean - self.bias
        weight = self.weight * scale.view(-1, 1, 1, 1)
        x = self._conv_forward(x, weight, norm.bias.addcmul(mean, scale, value=-1))
        return x if self.activation is None else self.activation(x)


class AlignedConv2d(nn.Conv2d):
    """In half precision, pads its output channels to the multiple of 8 that fast kernels need."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(x.device.type):
            return super().forward(x)
        extra = -self.out_channels % 8
        weight = pad(self.weight, (0, 0, 0, 0, 0, 0, 0, extra))
        bias = None if self.bias is None else pad(self.bias, (0, extra))
        return self._conv_forward(x, weight, bias)[:, : self.out_channels]


def speed_up_layers(model: nn.Module) -> None:
    """Give each convolution its fast form, in place, and lay the weights out channels-last."""
    for module in model.modules():
        if type(module) is Conv2d and isinstance(module.norm, FrozenBatchNorm2d):
            module.__class__ = FoldedConv2d
        elif type(module) is nn.Conv2d and module.out_channels % 8 and module.groups == 1:
            module.__class__ = AlignedConv2d
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
