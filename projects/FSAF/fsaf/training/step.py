"""One training step, in which the host never waits for the device."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from detectron2.layers import NaiveSyncBatchNorm
from detectron2.utils import comm
from torch import Tensor, nn

from ..modeling.batch import Inputs
from ..planning.schedule import micro_batch
from ..runtime import EAGER, Evidence, FastPath, Route, Work, autocast_to, is_recording_round

Losses = dict[str, Tensor]
SIGHTINGS_BEFORE_GRAPH = 2
SCALE_IN_CHECK = 128.0  # for float16: low enough not to overflow, as a run's first steps may


class Gradients(Work):
    """Forward and backward. All gradients add up in one buffer at a fixed address.

    Every graph can write there, and averaging over processes or clipping is a single operation,
    so no DistributedDataParallel is needed.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.model, self.dtype = model, dtype
        self.parameters = {name: x for name, x in model.named_parameters() if x.requires_grad}
        self.device = next(iter(self.parameters.values())).device
        self.compute = getattr(model, "compute_losses", model)  # type: ignore[method-assign]
        # Each starts on a 16-byte boundary, which the fused kernels need for their wide loads.
        sizes = [-(-parameter.numel() // 4) * 4 for parameter in self.parameters.values()]
        self.buffer = torch.zeros(sum(sizes), device=self.device)
        self.views = [
            part.as_strided(parameter.shape, parameter.stride())  # fused optimizers assume this
            for part, parameter in zip(
                self.buffer.split(sizes), self.parameters.values(), strict=True
            )
        ]
        self.loss_scale = torch.ones((), device=self.device)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.dtype)

    def zero(self) -> None:
        self.buffer.zero_()
        for parameter, view in zip(self.parameters.values(), self.views, strict=True):
            parameter.grad = view  # An optimizer or a hook may have dropped it.

    def run(self, compute: Callable[..., Losses], *arguments: Any) -> Losses:
        with autocast_to(self.device, self.dtype):
            losses = compute(*arguments)
        losses = losses if isinstance(losses, dict) else {"loss": losses}
        (torch.stack(list(losses.values())).sum() * self.loss_scale).backward()
        return {name: loss.detach().float() for name, loss in losses.items()}

    def evidence(self, call: Callable[[], Losses]) -> Evidence:
        scale = self.loss_scale.clone()
        self.zero()
        self.loss_scale.fill_(SCALE_IN_CHECK)
        try:
            losses = call()
            gradients = zip(self.parameters, self.views, strict=True)
            return {"loss": losses, "gradient": {name: x.clone() for name, x in gradients}}
        finally:
            self.zero()
            self.loss_scale.copy_(scale)


class Step:
    """Gradients, on the fast path if the model offers a step on padded tensors; then the update.

    A batch of more than `images_per_pass` goes through in equal micro-batches whose gradients are
    averaged, just as those of several processes are.

    Args:
        dtype: of the autocast around the model. With float16, the loss is scaled.
        route: the fastest one to try.
    """

    def __init__(
        self,
        model: nn.Module,
        data_loader: Iterable[Inputs],
        optimizer: torch.optim.Optimizer,
        max_grad_norm: float = 0.0,
        images_per_pass: int = 0,
        dtype: torch.dtype = torch.float32,
        route: Route = EAGER,
    ) -> None:
        self.model = model.train()
        self.data_loader = data_loader
        self.optimizer = optimizer
        self.max_grad_norm = max_grad_norm
        self.images_per_pass = images_per_pass
        self.gradients = Gradients(model, dtype)
        self.fast_path = FastPath(self.gradients, route, "training", together=True)
        device = self.gradients.device
        self.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
        self._one = torch.ones((), device=device)
        self._batches: Iterator[Inputs] | None = None
        self._steps = 0

    def next_batch(self) -> Inputs:
        if self._batches is None:  # Not before now: resuming first tells the loader where to start.
            self._batches = iter(self.data_loader)
        return next(self._batches)

    def stop_loading(self) -> None:
        self._batches = None  # which ends the workers

    def __call__(self, inputs: Inputs) -> Losses:
        """Learn from one batch, and return its losses, which stay on the device."""
        self.gradients.zero()
        if is_recording_round(self._steps):
            self.fast_path.record(SIGHTINGS_BEFORE_GRAPH)
        self._steps += 1
        if self.scaler.is_enabled():
            self.gradients.loss_scale.copy_(self.scaler.scale(self._one))
        size = micro_batch(len(inputs), self.images_per_pass)
        passes = self._add_up([inputs[n : n + size] for n in range(0, len(inputs), size)])
        self._update(len(passes))
        if len(passes) == 1:
            return passes[0]
        return {name: torch.stack([x[name] for x in passes]).mean() for name in passes[0]}

    def _add_up(self, batches: list[Inputs]) -> list[Losses]:
        model: Any = self.model
        if getattr(model, "steps_on_tensors", False):
            hooked = self.fast_path.watch.has_hooks(on_gradients=True)
            if self._steps == 1:
                self._rule_out_fast_path(hooked)
            if not hooked:  # Only the model's `forward` runs all hooks.
                calls = [model.training_batch(batch) for batch in batches]
                return self.fast_path(calls, undo=self.gradients.zero)
        return [self.gradients.run(model, batch) for batch in batches]

    def _rule_out_fast_path(self, hooked: bool) -> None:
        """On all ranks together, so that none waits for a check that another leaves out."""
        if any(comm.all_gather(hooked)):
            self.fast_path.stay_eager("the model has hooks, which only eager code runs")
        elif _talks_to_other_ranks(self.model):
            self.fast_path.stay_eager("SyncBN needs every rank to run the same passes")

    def _update(self, passes: int) -> None:
        total = self.gradients.buffer
        if dist.is_initialized():
            dist.all_reduce(total)
        if (count := passes * comm.get_world_size()) > 1:
            total.div_(count)
        if self.scaler.is_enabled():
            self.scaler.unscale_(self.optimizer)
            _start_momentum_at_zero(self.optimizer)
        if self.max_grad_norm:
            norm = torch.nn.utils.get_total_norm(self.gradients.views, foreach=True)
            total.mul_((self.max_grad_norm / (norm + 1e-6)).clamp(max=1))
        self.scaler.step(self.optimizer)  # A fused optimizer skips an overflow on the device.
        self.scaler.update()


def _talks_to_other_ranks(model: nn.Module) -> bool:
    kinds = (nn.SyncBatchNorm, NaiveSyncBatchNorm)
    return comm.get_world_size() > 1 and any(isinstance(x, kinds) for x in model.modules())


def _start_momentum_at_zero(optimizer: torch.optim.Optimizer) -> None:
    """Fused SGD leaves its momentum uninitialised when its first step is skipped."""
    if isinstance(optimizer, torch.optim.SGD) and not optimizer.state:
        for group in optimizer.param_groups:
            for parameter in group["params"] if group["momentum"] else []:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
