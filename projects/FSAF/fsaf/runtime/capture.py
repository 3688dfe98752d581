"""Replays a function of tensors as CUDA graphs, one for each shape of its arguments.

At two images per step a GPU spends most of its time waiting for Python to launch kernels.
A graph launches them all at once.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .compilation import compile_for_any_size

# Each graph keeps its inputs and its list of kernels. Shapes past this many run without one.
MAX_GRAPHS = 256


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any


class GraphCache:
    """Calls a function that reads `model` and never waits for the device.

    A shape's first call runs plainly, which lets cuDNN and the compiler prepare and costs a lone
    call nothing. Its second is recorded. So each call takes effect exactly once. Off the GPU,
    every call runs plainly.

    Args:
        compiled: whether the function goes through `compile_for_any_size` first.
    """

    def __init__(self, compiled: bool = False) -> None:
        self._compiled = compiled
        self._lock = threading.Lock()  # Graphs share their memory, so only one may run.
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen_once: set[Hashable] = set()
        self._full = False
        self._slots: list[tuple[dict[str, Any], str]] = []
        self._addresses: list[int] = []
        self._stream: torch.cuda.Stream | None = None
        self._pool: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model has its weights elsewhere, so it starts with no graphs."""
        return type(self), (self._compiled,)

    def __call__(
        self,
        model: nn.Module,
        function: Callable[..., Any],
        *arguments: Any,
        variant: Hashable = None,
    ) -> Any:
        """`function(*arguments)`. `variant` is whatever else changes the kernels it runs."""
        if self._compiled:  # PyTorch keeps the compiled code.
            function = compile_for_any_size(function)
        leaves = [*tree_leaves(arguments), variant]
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not _capturable(tensors[0]):
            return function(*arguments)
        key = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        with self._lock, torch.cuda.device(tensors[0].device):
            self._forget_if_moved(model)
            if key in self._seen_once:
                self._seen_once.remove(key)
                self._full = self._full or len(self._graphs) == MAX_GRAPHS or not _has_room()
                if not self._full:
                    self._graphs[key] = self._record(function, arguments)
            if key not in self._graphs:
                result = self._run_plainly(function, arguments)
                if not self._full:
                    self._seen_once.add(key)
                return result
            graph = self._graphs[key]
            for fixed, tensor in zip(graph.inputs, tensors, strict=True):
                fixed.copy_(tensor)
            graph.graph.replay()
            # Copies, because the next replay writes to the same memory.
            return tree_map_only(Tensor, Tensor.clone, graph.outputs)

    def _forget_if_moved(self, model: nn.Module) -> None:
        """A graph reads weights by address: it sees changes in place, but not new tensors."""
        if self._slots and self._addresses == [owner[k].data_ptr() for owner, k in self._slots]:
            return
        # Walking the modules at each call would cost as much as a small prediction.
        owners: list[dict[str, Any]] = [
            owner for module in model.modules() for owner in (module._parameters, module._buffers)
        ]
        self._slots = [(owner, k) for owner in owners for k in owner if owner[k] is not None]
        self._addresses = [owner[k].data_ptr() for owner, k in self._slots]
        self._graphs, self._seen_once, self._full = {}, set(), False
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def _run_plainly(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """On the stream that will record, since libraries set up some of their state per stream."""
        assert self._stream is not None
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = function(*arguments)
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def _record(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> _Graph:
        graph, inferring = torch.cuda.CUDAGraph(), torch.is_inference_mode_enabled()
        learning = torch.is_grad_enabled()
        # Tensors made in inference mode could not be filled again outside it: neither the inputs,
        # nor the generator's state that PyTorch makes at its first recording.
        with torch.inference_mode(False):
            fixed = tree_map_only(Tensor, Tensor.clone, arguments)
            # Other threads, such as the loader's and NCCL's, may go on using the GPU meanwhile.
            with (
                torch.cuda.graph(
                    graph, self._pool, self._stream, capture_error_mode="thread_local"
                ),
                torch.inference_mode(inferring),
                torch.set_grad_enabled(learning),
            ):
                outputs = function(*fixed)
        return _Graph(graph, [x for x in tree_leaves(fixed) if isinstance(x, Tensor)], outputs)


def _has_room() -> bool:
    """Graphs keep their memory, and a new shape's plain run then needs as much again."""
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0] > 2 * torch.cuda.max_memory_allocated()


def _capturable(tensor: Tensor) -> bool:
    return tensor.is_cuda and not torch.jit.is_tracing() and not torch.compiler.is_compiling()
