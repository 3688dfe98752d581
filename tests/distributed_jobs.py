"""What the processes of training/test_distributed.py run."""

import torch
import torch.distributed as dist

from fsaf.runtime import wanted_route
from fsaf.training.step import Step
from helpers import lively, random_batch, tiny_model

STEPS = 3


def batch_of(rank):
    """Two passes. The first process has no objects, unless it is alone."""
    count = 4 * rank + (dist.is_initialized() and dist.get_world_size() == 1) * 3
    return random_batch(rank, (count, count)) + random_batch(rank + 10, (count, count))


def save_gradients(device, folder):
    model, rank = lively(tiny_model({"MODEL.DEVICE": device})), dist.get_rank()
    torch.backends.cudnn.allow_tf32 = False
    route = wanted_route(model.device, "never", graphs=True)
    step = Step(
        model, [], torch.optim.SGD(model.parameters(), lr=0), images_per_pass=2, route=route
    )
    for _ in range(STEPS):
        step(batch := batch_of(rank))
    assert not step.fast_path.dropped
    averaged = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.save((batch, averaged), folder / f"{rank}.pth")
