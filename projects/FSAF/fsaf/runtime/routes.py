"""The ways to run a model's work, and the one check that a fast way must pass to be used."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import capture
from .capture import GraphCache
from .compilation import compile_for_any_size, should_compile
from .generators import own_generators
from .private import tree_map_only

# The relative error of a tensor. Compiled code rounds half precision at other places.
TOLERANCE, TOLERANCE_WHEN_ROUNDING_DIFFERS = 0.03, 0.3
NEGLIGIBLE = 0.01  # A tensor is measured against at least this share of the norm of its kind.
# Rounding can move an object between two levels of nearly equal cost, and its gradient with it.
# That happens on some images, and a fault on all. So compiled code may try these mirror images.
FURTHER_TRIES = ((-1,), (-2,))

Evidence = dict[str, dict[str, Tensor]]  # by kind, such as "loss", and then by name


class Route(NamedTuple):
    compiled: bool = False
    graphs: bool = False

    def __str__(self) -> str:
        parts = ["compiled code"] * self.compiled + ["CUDA graphs"] * self.graphs
        return " and ".join(parts) or "eager code"

    def next_best(self) -> "Route":
        """Compilation is dropped first, then the graphs."""
        return Route(False, self.compiled and self.graphs)


EAGER = Route()


def wanted_route(device: torch.device, compile_mode: str, graphs: bool, pixels: float = 0) -> Route:
    """The fastest that is worth trying, for a process with this many pixels left to work on."""
    compiled = should_compile(compile_mode, device, pixels)
    return Route(compiled, graphs and capture.can_capture(device))


class Work:
    """A function of padded tensors on one model. It must be possible to pickle it."""

    model: nn.Module
    device: torch.device
    dtype: torch.dtype  # in which the network runs

    def compute(self, *arguments: Any) -> Any:
        """The part that can be compiled."""
        raise NotImplementedError

    def run(self, compute: Callable[..., Any], *arguments: Any) -> Any:
        """The part that can be recorded."""
        return compute(*arguments)

    def evidence(self, call: Callable[[], Any]) -> Evidence:
        """Make the call, and return copies of all that it must get right."""
        raise NotImplementedError


class Disagreement(RuntimeError):
    pass


def on_route(work: Work, route: Route) -> Callable[..., Any]:
    compute = compile_for_any_size(work.compute) if route.compiled else work.compute

    def function(*arguments: Any) -> Any:
        return work.run(compute, *arguments)

    return GraphCache(function, work.device) if route.graphs else function


class Checked(NamedTuple):
    function: Callable[..., Any]
    errors: dict[str, float]  # the largest relative error in each kind of evidence


def checked(work: Work, route: Route, arguments: tuple[Any, ...]) -> Checked:
    """The work on this route, once it has given what eager code gives. The model stays as it is."""
    fast, eager = on_route(work, route), on_route(work, EAGER)
    rounds_otherwise = route.compiled and work.dtype != torch.float32
    tolerance = TOLERANCE_WHEN_ROUNDING_DIFFERS if rounds_otherwise else TOLERANCE

    def evidence(function: Callable[..., Any], mirror: tuple[int, ...]) -> Evidence:
        inputs = tree_map_only(Tensor, partial(_mirrored, axes=mirror), arguments)
        with keeping_buffers(work.model), own_generators(work.device, seed=0):
            return work.evidence(lambda: function(*inputs))

    if isinstance(fast, GraphCache):  # Prepared on other values, which a stale graph would repeat.
        evidence(fast, mirror=(-2, -1))
        with keeping_buffers(work.model):
            fast.record(sightings=1)
    for mirror in [(), *FURTHER_TRIES * route.compiled]:
        worst = _worst_errors(evidence(fast, mirror), evidence(eager, mirror))
        failed = [(kind, name, x) for kind, (name, x) in worst.items() if x > tolerance]
        if not failed:
            return Checked(fast, {kind: error for kind, (_, error) in worst.items()})
    kind, name, error = failed[0]
    raise Disagreement(f"the {kind} ({name}) and eager code's differ by {error:.0%}")


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Afterwards, running statistics and counts are as they were."""
    before = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        with torch.inference_mode():  # in which the model may have been made
            for buffer, value in before:
                buffer.data.copy_(value)


def _mirrored(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The batch in reverse order, with its pixels flipped along these axes; or as it is."""
    if not axes:
        return tensor
    return tensor.flip(0, *axes) if tensor.dim() == 4 else tensor.flip(0)


def _worst_errors(found: Evidence, expected: Evidence) -> dict[str, tuple[str, float]]:
    """For each kind, the tensor with the largest relative error."""
    worst = {}
    for kind, wanted in expected.items():
        norms = torch.stack([x.double().norm() for x in wanted.values()])
        if not norms.isfinite().all():  # Eager code fails here too, and the job will say why.
            continue
        errors = torch.stack(
            [(found[kind][name] - x).double().norm() for name, x in wanted.items()]
        )
        shares = errors / norms.clamp(min=NEGLIGIBLE * float(norms.norm()) + 1e-30)
        share, index = shares.nan_to_num(torch.inf, torch.inf).max(0)
        worst[kind] = list(wanted)[int(index)], float(share)
    return worst
