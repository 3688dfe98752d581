"""One training step, in which the host never waits for the device."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch import Tensor

from ..acceleration import GraphCache, compile_for_any_size
from ..modeling import FCOS, FSAF
from ..modeling.batch import Inputs


class Step:
    """Forward and backward as one CUDA graph; then average, clip and update.

    All gradients live in one buffer at a fixed address. Every graph can write there, and averaging
    over processes or clipping is a single operation, so no DistributedDataParallel is needed.
    """

    def __init__(
        self,
        model: FSAF | FCOS,
        data_loader: Iterable[Inputs],
        optimizer: torch.optim.Optimizer,
        max_grad_norm: float = 0.0,
    ) -> None:
        self.model = model.train()
        self.data_loader = data_loader
        self.optimizer = optimizer
        self.max_grad_norm = max_grad_norm
        self._compute_losses: Callable[..., dict[str, Tensor]] = (
            model.compute_losses if isinstance(model, FSAF) else model
        )
        self._graphs = GraphCache()
        self._batches: Iterator[Inputs] | None = None

        self._parameters = [
            parameter for parameter in model.parameters() if parameter.requires_grad
        ]
        # Each starts on a 16-byte boundary, which the fused kernels need for their wide loads.
        sizes = [-(-parameter.numel() // 4) * 4 for parameter in self._parameters]
        self._all_gradients = torch.zeros(sum(sizes), device=model.device)
        self._gradients = [
            part.as_strided(parameter.shape, parameter.stride())  # fused optimizers assume this
            for part, parameter in zip(
                self._all_gradients.split(sizes), self._parameters, strict=True
            )
        ]

    def compile(self, **options: Any) -> None:
        self._compute_losses = compile_for_any_size(self.model.compute_losses, **options)

    def share_weights(self) -> None:
        """Give every process the first one's weights."""
        if comm.get_world_size() > 1:
            for tensor in self.model.state_dict().values():
                shared = tensor.contiguous()
                dist.broadcast(shared, src=0)
                tensor.copy_(shared)

    def next_batch(self) -> Inputs:
        if self._batches is None:  # Not before now: resuming first tells the loader where to start.
            self._batches = iter(self.data_loader)
        return next(self._batches)

    def __call__(self, inputs: Inputs) -> dict[str, Tensor]:
        """Learn from one batch, and return its losses, which stay on the device."""
        if isinstance(self.model, FSAF):
            batch = self.model.training_batch(inputs)
            losses = self._graphs(self.model, self._forward_and_backward, *batch)
        else:  # Detectron2's FCOS waits for the device, so it cannot be captured.
            losses = self._forward_and_backward(inputs)
        if comm.get_world_size() > 1:
            dist.all_reduce(self._all_gradients.div_(comm.get_world_size()))
        if self.max_grad_norm:
            norm = torch.nn.utils.get_total_norm(self._gradients, foreach=True)
            self._all_gradients.mul_((self.max_grad_norm / (norm + 1e-6)).clamp(max=1))
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = gradient
        self.optimizer.step()
        return losses

    def _forward_and_backward(self, *batch: Any) -> dict[str, Tensor]:
        losses = self._compute_losses(*batch)
        total = torch.stack(list(losses.values())).sum()
        gradients = torch.autograd.grad(total, self._parameters, materialize_grads=True)
        torch._foreach_copy_(self._gradients, list(gradients))
        return {name: loss.detach() for name, loss in losses.items()}
