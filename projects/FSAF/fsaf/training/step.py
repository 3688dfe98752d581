"""One training step, in which the host never waits for the device."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch import Tensor

from ..modeling import FCOS, FSAF
from ..modeling.batch import Inputs
from ..runtime import GraphCache, compile_for_any_size


def pass_size(images: int, limit: int) -> int:
    """The most images, up to `limit` if there is one, that divide the batch evenly."""
    return max(size for size in range(1, (limit or images) + 1) if images % size == 0)


class Step:
    """Forward and backward as one CUDA graph; then average, clip and update.

    All gradients live in one buffer at a fixed address. Every graph can write there, and averaging
    over processes or clipping is a single operation, so no DistributedDataParallel is needed.

    A batch of more than `images_per_pass` goes through in equal passes whose gradients are
    averaged, just as those of several processes are.
    """

    def __init__(
        self,
        model: FSAF | FCOS,
        data_loader: Iterable[Inputs],
        optimizer: torch.optim.Optimizer,
        max_grad_norm: float = 0.0,
        images_per_pass: int = 0,
    ) -> None:
        self.model = model.train()
        self.data_loader = data_loader
        self.optimizer = optimizer
        self.max_grad_norm = max_grad_norm
        self.images_per_pass = images_per_pass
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

    def next_batch(self) -> Inputs:
        if self._batches is None:  # Not before now: resuming first tells the loader where to start.
            self._batches = iter(self.data_loader)
        return next(self._batches)

    def stop_loading(self) -> None:
        self._batches = None  # which ends the workers

    def __call__(self, inputs: Inputs) -> dict[str, Tensor]:
        """Learn from one batch, and return its losses, which stay on the device."""
        self._all_gradients.zero_()
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = gradient  # An optimizer or a hook may have dropped it.
        size = pass_size(len(inputs), self.images_per_pass)
        passes = [self._add_gradients(inputs[n : n + size]) for n in range(0, len(inputs), size)]
        if dist.is_initialized():
            dist.all_reduce(self._all_gradients)
        if (count := len(passes) * comm.get_world_size()) > 1:
            self._all_gradients.div_(count)
        if self.max_grad_norm:
            norm = torch.nn.utils.get_total_norm(self._gradients, foreach=True)
            self._all_gradients.mul_((self.max_grad_norm / (norm + 1e-6)).clamp(max=1))
        self.optimizer.step()
        if len(passes) == 1:
            return passes[0]
        return {name: torch.stack([x[name] for x in passes]).mean() for name in passes[0]}

    def _add_gradients(self, inputs: Inputs) -> dict[str, Tensor]:
        if not isinstance(self.model, FSAF):  # FCOS waits for the device: it cannot be captured.
            return self._forward_and_backward(inputs)
        batch = self.model.training_batch(inputs)
        return self._graphs(self.model, self._forward_and_backward, *batch)

    def _forward_and_backward(self, *batch: Any) -> dict[str, Tensor]:
        losses = self._compute_losses(*batch)
        torch.stack(list(losses.values())).sum().backward()  # adds to the buffer, in place
        return {name: loss.detach() for name, loss in losses.items()}
