"""Runs a model's work on the fastest route that has passed its check on this device."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from detectron2.utils import comm

from ..console import logger
from . import trial
from .capture import GraphCache
from .memory import is_lack_of_memory
from .routes import EAGER, Route, Work, checked, on_route
from .watch import ModelWatch


class FastPath:
    """Goes down from the wanted route until one works: compiled, then graphs, then eager code.

    Args:
        purpose: what the work is called in messages.
        together: whether all ranks call this in step, and so take the same route.

    Attributes:
        route: the one in use.
        dropped: why each faster one is not.
        agreement: how closely the route in use matched eager code, in words.
    """

    def __init__(self, work: Work, wanted: Route, purpose: str, together: bool = False) -> None:
        self.work, self.route = work, wanted
        self.dropped: dict[Route, str] = {}
        self.agreement = ""
        self.watch = ModelWatch(work.model)
        self._purpose, self._together = purpose, together
        self._function: Callable[..., Any] | None = None
        self._lock = threading.RLock()  # Graphs share their memory, so only one may run.

    @property
    def graphs(self) -> int:
        """How many are recorded."""
        return len(self._function) if isinstance(self._function, GraphCache) else 0

    def __call__(
        self, calls: Sequence[tuple[Any, ...]], undo: Callable[[], None] = lambda: None
    ) -> list[Any]:
        """Do the work for each of these arguments. After a failure, `undo` and start again."""
        with self._lock:
            if self._function is not None and self.route.graphs and self.watch.has_changed():
                self._function = on_route(self.work, self.route)
            while True:
                if self._function is None:
                    self._function = self._choose(calls[0])
                try:
                    return [self._function(*arguments) for arguments in calls]
                except Exception as error:
                    self._give_up(error)
                undo()

    def stay_eager(self, reason: str) -> None:
        if self.route != EAGER:
            self._drop(reason, EAGER)

    def record(self, sightings: int) -> None:
        """Record a graph for each shape that has come this many times without one."""
        with self._lock:
            if isinstance(self._function, GraphCache):
                try:
                    self._function.record(sightings)
                except Exception as error:
                    self._drop(trial.in_one_line(error), Route(self.route.compiled, False))

    def _choose(self, arguments: tuple[Any, ...]) -> Callable[..., Any]:
        self.watch.has_changed()
        while self.route != EAGER:
            logger.info(f"Checking {self.route} for {self._purpose} against eager code.")
            started = time.monotonic()
            torch.cuda.empty_cache()  # The child needs memory of its own.
            # All ranks go through each stage, so that none is left waiting.
            _, reason = self._agree(lambda: trial.try_in_child(self.work, self.route, arguments))
            if not reason:
                result, reason = self._agree(lambda: checked(self.work, self.route, arguments))
            if reason:
                self._drop(reason, self.route.next_best())
                continue
            self.agreement = ", ".join(f"{kind} {x:.2%}" for kind, x in result.errors.items())
            seconds = time.monotonic() - started
            logger.info(f"Passed in {seconds:.0f} s. The largest errors: {self.agreement}.")
            break
        # A new shape can fail later, on one rank. No route talks to the others: it goes on alone.
        self._together = False
        return on_route(self.work, EAGER) if self.route == EAGER else result.function

    def _agree(self, stage: Callable[[], Any]) -> tuple[Any, str]:
        """The stage's result, and the reason of the first rank on which it failed."""
        try:
            result, reason = stage(), ""
        except Exception as error:  # Compilers and drivers raise nearly anything.
            result, reason = None, trial.in_one_line(error)
        if self._together and comm.get_world_size() > 1:
            failures = [f"on rank {n}, {x}" for n, x in enumerate(comm.all_gather(reason)) if x]
            reason = next(iter(failures), "")
        return result, reason

    def _give_up(self, error: Exception) -> None:
        if self.route == EAGER or (is_lack_of_memory(error) and not self.route.graphs):
            raise error
        after = Route(self.route.compiled) if is_lack_of_memory(error) else self.route.next_best()
        self._drop(trial.in_one_line(error), after)

    def _drop(self, reason: str, after: Route) -> None:
        self.dropped[self.route] = reason
        logger.warning(f"Using {after} for {self._purpose}, not {self.route}: {reason}")
        self.route, self._function = after, None  # The next route has its own check to pass.
