"""Muon (Jordan et al., 2024) for convolutions, with AdamW for all other parameters.

PyTorch's own Muon takes only matrices, one at a time, and always works in bfloat16, which many
CPUs only emulate.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..runtime import network_dtype
from ..runtime.private import copy_all, subtract_all


class Muon(torch.optim.AdamW):
    """AdamW, except that a group with `muon=True` steps along its orthogonalised momentum.

    That moves a layer as far in its weak directions as in its strong ones, so a new layer learns
    in far fewer steps. The step has AdamW's usual size, so one rate and weight decay serve both.

    Like PyTorch's fused optimizers, it changes nothing when `GradScaler` has set `found_inf`, and
    never asks the device whether it has.
    """

    def __init__(self, *args: Any, precision: str = "float32", **kwargs: Any) -> None:
        """Takes AdamW's arguments, and MODEL.FSAF.PRECISION for the orthogonalisation."""
        super().__init__(*args, **kwargs)
        self.precision = precision

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group.get("muon") and (ready := [p for p in group["params"] if p.grad is not None]):
                self._update(ready, group)
                for parameter in ready:
                    parameter.grad = None  # so that AdamW passes over it
        super().step()

    def _update(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for parameter in parameters:
            if not self.state[parameter]:  # AdamW looks for a step in every state that it loads.
                momentum = torch.zeros_like(parameter)
                self.state[parameter].update(step=torch.zeros(()), momentum=momentum)
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        for alike in by_shape.values():
            self._update_alike(alike, group)

    def _update_alike(self, parameters: list[Any], group: dict[str, Any]) -> None:
        """For parameters of one shape, stacked so that each operation is a single launch."""
        beta, rate = group["betas"][0], group["lr"]
        momenta = [_as_stored(self.state[p]["momentum"]) for p in parameters]
        weights = [_as_stored(p) for p in parameters]
        gradients = torch.stack([_as_stored(p.grad) for p in parameters])
        if (scale := getattr(self, "grad_scale", None)) is not None:
            gradients /= scale
        before = torch.stack(momenta)
        after = before.lerp(gradients, 1 - beta)
        ahead = gradients.lerp_(after, beta).flatten(2)  # Nesterov
        direction = orthogonalize(ahead, network_dtype(ahead.device, self.precision))
        size = 0.2 * max(ahead.shape[1:]) ** 0.5  # for a root mean square of 0.2
        change = torch.stack(weights).mul_(group["weight_decay"])
        change.add_(direction.reshape(change.shape), alpha=size)
        if (found_inf := getattr(self, "found_inf", None)) is not None:
            skip = found_inf.bool()
            after, change = torch.where(skip, before, after), torch.where(skip, 0, change)
        copy_all(momenta, after.unbind())
        subtract_all(weights, change.unbind(), rate)


def _as_stored(weight: Tensor) -> Tensor:
    """A view in which channels-last weights are contiguous. The columns' order does not matter."""
    return weight.movedim(1, -1)


def orthogonalize(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """(B, rows, columns), with singular values brought near 1 by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, dtype).mT
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
