"""Puts a model's `find_candidates` on the fast path, once it has predicted enough to gain."""

from collections.abc import Callable
from typing import Any

import torch

from ..runtime import EAGER, Evidence, FastPath, Work, autocast_to, dtype_in_use, wanted_route
from .batch import Images
from .structures import Candidates

# A recording costs several eager calls, and the check a few more. A short job pays for neither.
CALLS_BEFORE_CHECK, SIGHTINGS_BEFORE_GRAPH = 8, 4


class _Prediction(Work):
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.model, self.device, self.dtype = model, model.device, dtype
        self.compute = model.find_candidates  # type: ignore[method-assign]

    def run(self, compute: Callable[..., Any], *arguments: Any) -> Any:
        with autocast_to(self.device, self.dtype):
            return compute(*arguments)

    def evidence(self, call: Callable[[], Candidates]) -> Evidence:
        """Figures that do not change when candidates of nearly equal scores swap places."""
        found = call()
        weights = found.scores[..., None] / found.scores.sum(1)[:, None, None].clamp(min=1e-30)
        sides = found.boxes[..., 2:] - found.boxes[..., :2]
        figures = {
            "scores": found.scores,
            "corners": (weights * found.boxes).sum(1),
            "sides": (weights * sides).sum(1),
            "classes": (weights * (found.classes[..., None] + 1)).sum(1),
        }
        return {name: {"of the candidates": value} for name, value in figures.items()}


class FastPrediction:
    def __init__(self, compiled: bool, graphs: bool) -> None:
        self._compiled, self._graphs = compiled, graphs
        self._calls = 0
        self.path: FastPath | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model has its weights elsewhere, so it starts with no graphs."""
        return type(self), (self._compiled, self._graphs)

    def __call__(self, model: Any, images: Images, per_level: int) -> Candidates:
        device, dtype = model.device, dtype_in_use(model.device, model.precision)
        wanted = wanted_route(device, "always" if self._compiled else "never", self._graphs)
        self._calls += 1
        early = self._calls <= CALLS_BEFORE_CHECK and not self._compiled
        if wanted == EAGER:
            return model.find_candidates(images, per_level, model.test_score_thresh)
        if early or torch.jit.is_tracing() or torch.compiler.is_compiling():
            return model.find_candidates(images, per_level)
        path = self.path
        if not path or (path.work.device, path.work.dtype) != (device, dtype):
            path = self.path = FastPath(_Prediction(model, dtype), wanted, "prediction")
        if path.watch.has_hooks():
            return model.find_candidates(images, per_level)
        # A graph's inputs must be writable in any mode, and compiled code serves only one mode.
        with torch.inference_mode(False), torch.no_grad():
            images = Images(*(x.clone() if x.is_inference() else x for x in images))
            (found,) = path([(images, per_level)])
            path.record(SIGHTINGS_BEFORE_GRAPH)
        return found
