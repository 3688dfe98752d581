"""What a process knows besides the weights and the optimizer, and sharing the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch import nn


def process_state(model: Any) -> dict[str, Any]:
    """Its running count of positives, and the generators that dropout or a user's rule draw on."""
    normalizer = getattr(_normalizer_owner(model), "loss_normalizer", None)
    device = next(model.parameters()).device
    return {
        "loss_normalizer": None if normalizer is None else float(normalizer),
        "cpu_generator": torch.get_rng_state(),
        "gpu_generator": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def restore_process_state(model: Any, state: dict[str, Any]) -> None:
    owner, normalizer = _normalizer_owner(model), state["loss_normalizer"]
    if isinstance(getattr(owner, "loss_normalizer", None), torch.Tensor):
        owner.loss_normalizer.fill_(normalizer)  # in place, where CUDA graphs read it
    elif normalizer is not None:
        owner.loss_normalizer = normalizer
    torch.set_rng_state(state["cpu_generator"])
    device = next(model.parameters()).device
    if device.type == "cuda" and state["gpu_generator"] is not None:
        torch.cuda.set_rng_state(state["gpu_generator"], device)


def _normalizer_owner(model: nn.Module) -> Any:
    """The anchor-based branch, or FCOS itself."""
    return getattr(model, "anchor_branch", None) or model


@contextmanager
def leaving_training_alone(model: nn.Module) -> Iterator[None]:
    """Puts the model in evaluation mode, and afterwards all back as it was."""
    state, modes = process_state(model), [(part, part.training) for part in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes:
            part.training = training
        restore_process_state(model, state)


def share_weights(model: nn.Module) -> None:
    """Give every process the first one's weights, with its BatchNorm statistics."""
    if comm.get_world_size() > 1:
        for tensor in model.state_dict().values():
            shared = tensor.contiguous()
            dist.broadcast(shared, src=0)
            tensor.copy_(shared)


@contextmanager
def with_weights(model: nn.Module, weights: dict[str, Any] | None) -> Iterator[None]:
    """For a while, in place. A process that has none takes them at the next `share_weights`."""
    own = {name: value.clone() for name, value in model.state_dict().items()}
    try:
        model.load_state_dict(weights or own)
        yield
    finally:
        model.load_state_dict(own)
