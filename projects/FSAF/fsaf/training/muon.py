"""Muon (Jordan et al., 2024) for convolutions, with AdamW for all other parameters.

PyTorch's own Muon takes only matrices, and works in bfloat16, which many CPUs only emulate.
"""

from typing import Any

import torch
from torch import Tensor


class Muon(torch.optim.AdamW):
    """AdamW, except that a group with `muon=True` steps along its orthogonalised momentum.

    That moves a layer as far in its weak directions as in its strong ones, so a new layer learns
    in far fewer steps. The step has AdamW's usual size, so one rate and weight decay serve both.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"] if group.get("muon") else []:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group)
                    parameter.grad = None  # so that AdamW passes over it
        super().step()

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, beta = self.state[parameter], group["betas"][0]
        if not state:  # AdamW looks for a step in every state that it loads.
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(parameter))
        ahead = gradient.lerp(state["momentum"].lerp_(gradient, 1 - beta), beta)  # Nesterov
        direction = orthogonalize(ahead.flatten(1))
        size = 0.2 * max(direction.shape) ** 0.5  # for a root mean square of 0.2
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.sub_(direction.reshape(parameter.shape), alpha=group["lr"] * size)


def orthogonalize(matrix: Tensor) -> Tensor:
    """The matrix with its singular values brought near 1, by five Newton-Schulz steps."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
