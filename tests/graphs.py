"""A stand-in for CUDA graphs, with which the CPU runs the code that records and replays them."""

import contextlib
from unittest.mock import MagicMock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fsaf.runtime import capture, trial

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Tape(TorchDispatchMode):
    """Behaves as a CUDA graph: recording has no effect, and a replay runs no Python.

    A replay repeats each operator on the very tensors that it first had. A value that passes
    through the host, which a real graph would freeze or refuse, fails the recording.
    """

    def __init__(self):
        super().__init__()
        self.calls, self.undo = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator not in (
            torch.ops.aten._local_scalar_dense.default,
            torch.ops.aten.lift_fresh.default,
        )
        if operator._schema.is_mutable:
            self.undo += [(x, x.clone()) for x in tree_leaves(args[0])]
        if operator is torch.ops.aten.native_batch_norm.default:  # Its schema does not say so.
            self.undo += [(x, x.clone()) for x in args[3:5] if x is not None]
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    @contextlib.contextmanager
    def record(self, *args, **kwargs):
        with self:
            yield
        for tensor, value in reversed(self.undo):
            tensor.data.copy_(value)

    @torch.inference_mode()
    def replay(self):
        for operator, args, kwargs, first in self.calls:
            again = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(first), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def imitate_graphs(patch, graph=Tape):
    """A child process would know nothing of the stand-in, so there is no trial in one."""
    for name in ("Stream", "stream", "current_stream", "device", "graph_pool_handle"):
        patch.setattr(torch.cuda, name, MagicMock())
    patch.setattr(torch.cuda, "mem_get_info", lambda: (2**30, 2**30))
    patch.setattr(torch.cuda, "max_memory_allocated", lambda: 0)
    patch.setattr(torch.cuda, "CUDAGraph", graph)
    patch.setattr(torch.cuda, "graph", graph.record)
    patch.setattr(capture, "can_capture", lambda device: True)
    patch.setattr(trial, "try_in_child", lambda *_: None)


class FailingTape(Tape):
    def record(self, *args, **kwargs):
        raise RuntimeError("operation not permitted when stream is capturing")


def broken_compiler(function):
    def compiled(*arguments):
        raise RuntimeError("Python.h: No such file or directory\n\nSet TORCH_LOGS to see more.")

    return compiled


class StaleTape(Tape):
    """Replays on the values that it was recorded with, as a graph with a stale address does."""

    @contextlib.contextmanager
    def record(self, *args, **kwargs):
        with super().record():
            yield
        used = (x for _, inputs, *_ in self.calls for x in tree_leaves(inputs))
        pixels = next(x for x in used if isinstance(x, torch.Tensor) and x.dtype == torch.uint8)
        self.stale = pixels, pixels.clone()

    def replay(self):
        self.stale[0].copy_(self.stale[1])
        super().replay()
