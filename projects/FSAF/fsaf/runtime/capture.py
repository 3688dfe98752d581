"""Replays a function of tensors as CUDA graphs, one for each shape of its arguments.

At two images per step a GPU spends most of its time waiting for Python to launch kernels.
A graph launches them all at once.
"""

import gc
import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..console import logger
from .private import tree_leaves, tree_map_only

# Each graph keeps its inputs and its list of kernels. Shapes past this many run without one.
MAX_GRAPHS = 256
ROUNDS_PER_DOUBLING = 4

_RECORDING = threading.Lock()  # A process can record only one graph at a time.


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def shape_of(arguments: Any) -> Hashable:
    return tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in tree_leaves(arguments))


def is_recording_round(step: int) -> bool:
    """Whether all ranks record their new shapes before this step, as they do ever more rarely.

    A recording holds up every rank. If each recorded a shape when it met it, they would take turns.
    """
    before, now = (math.floor(ROUNDS_PER_DOUBLING * math.log2(max(n, 1))) for n in (step - 1, step))
    return now > before


class GraphCache:
    """Calls a function that never waits for the device, and replays the shapes that it recorded.

    Other shapes run plainly, which also lets cuDNN and the compiler prepare. Recording runs
    nothing, so each call takes effect exactly once. A graph reads weights by address: it sees
    changes in place, but not new tensors.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self._function, self._device = function, device
        self._graphs: dict[Hashable, _Graph] = {}
        self._sightings: Counter[Hashable] = Counter()
        self._waiting: dict[Hashable, Any] = {}  # arguments that have no graph yet, without values
        self._full = False
        self._thread = threading.local()
        with torch.cuda.device(device):
            self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def __len__(self) -> int:
        return len(self._graphs)

    def __call__(self, *arguments: Any) -> Any:
        key = shape_of(arguments)
        with torch.cuda.device(self._device):
            if key not in self._graphs:
                return self._run_plainly(key, arguments)
            graph = self._graphs[key]
            for fixed, tensor in zip(graph.inputs, _tensors(arguments), strict=True):
                fixed.copy_(tensor)
            graph.graph.replay()
            # Copies, because the next replay writes to the same memory.
            return tree_map_only(Tensor, Tensor.clone, graph.outputs)

    def record(self, sightings: int) -> None:
        """Record each shape that has run plainly this many times."""
        # cuDNN and cuBLAS make a handle for each thread, and cannot while recording.
        if not getattr(self._thread, "has_run", False):
            return
        # The commonest come first, in case that not all of them fit.
        for key in [key for key, count in self._sightings.most_common() if count >= sightings]:
            with _RECORDING, torch.cuda.device(self._device):
                if limit := self._limit_reached():
                    logger.info(f"New input sizes now run without CUDA graphs: {limit}.")
                    self._full, self._waiting, self._sightings = True, {}, Counter()
                    return
                self._graphs[key] = self._record(self._waiting.pop(key))
                del self._sightings[key]

    def _limit_reached(self) -> str:
        if len(self._graphs) == MAX_GRAPHS:
            return f"{MAX_GRAPHS} sizes have one already"
        # Graphs keep their memory, and a new shape's plain run then needs as much again.
        torch.cuda.empty_cache()
        has_room = torch.cuda.mem_get_info()[0] > 2 * torch.cuda.max_memory_allocated()
        return "" if has_room else "less than twice the peak memory is free"

    def _run_plainly(self, key: Hashable, arguments: tuple[Any, ...]) -> Any:
        """On the stream that will record, since libraries set up some of their state per stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                result = self._function(*arguments)
        finally:  # Kernels that were launched before an error still write to the gradients.
            torch.cuda.current_stream().wait_stream(self._stream)
        self._thread.has_run = True
        if not self._full:
            self._sightings[key] += 1
            self._waiting[key] = _zeros_like(arguments, torch.device("meta"))
        return result

    def _record(self, arguments: tuple[Any, ...]) -> _Graph:
        graph, fixed = torch.cuda.CUDAGraph(), _zeros_like(arguments, self._device)
        # Other threads, such as the loader's and NCCL's, may go on using the GPU meanwhile.
        with (
            _without_garbage_collection(),
            torch.cuda.stream(torch.cuda.current_stream()),  # restored even if this fails
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            outputs = self._function(*fixed)
        return _Graph(graph, _tensors(fixed), outputs)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Destroying the graphs of a discarded model would break a recording."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _zeros_like(tree: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda x: torch.zeros_like(x, device=device), tree)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
