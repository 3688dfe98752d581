"""What the processes of training/test_distributed.py run."""

import logging
import time
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist

from fsaf.runtime import wanted_route
from fsaf.runtime.interruption import Interruption
from fsaf.training.step import Step
from graphs import FailingTape, StaleTape, Tape, broken_compiler, imitate_graphs
from helpers import lively, random_batch, tiny_model, train

STEPS = 3
# The second process's compiler and graphs, and MODEL.FSAF.COMPILE and CUDA_GRAPHS.
FAULTS = {
    "eager": (None, Tape, "never", False),
    "compiler": (broken_compiler, Tape, "always", True),
    "capture": (None, FailingTape, "never", True),
    "replay": (None, StaleTape, "never", True),
}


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


def train_with_faults(settings, folder):
    """One run for each fault, which only the second process has."""
    rank, results = dist.get_rank(), {}
    for name, (compiler, graph, mode, graphs) in FAULTS.items():
        logging.getLogger("fsaf").addHandler(log := BufferingHandler(1000))
        with pytest.MonkeyPatch.context() as patch:
            imitate_graphs(patch, graph if rank else Tape)
            patch.setattr(torch, "compile", compiler if rank else lambda function: function)
            keys = {"MODEL.FSAF.COMPILE": mode, "MODEL.FSAF.CUDA_GRAPHS": graphs}
            trainer = train(settings | keys | {"OUTPUT_DIR": str(folder / name)})
        warnings = [x.getMessage() for x in log.buffer if x.levelno >= logging.WARNING]
        results[name] = str(trainer._trainer.fast_path.route), warnings, trainer.model.state_dict()
    torch.save(results, folder / f"{rank}.pth")


def fail_as_nccl_does():
    """On one process. The other is ended as a trainer is before its first step."""
    with Interruption().listening():
        dist.barrier()
        if dist.get_rank():
            raise dist.DistBackendError("NCCL error: unhandled system error. Cuda failure 802")
        time.sleep(60)
