"""Ctrl-C and SIGTERM, held back until all processes stand between the same two steps."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm

from ..errors import Interrupted
from .private import host_group

SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Ctrl-C again after this long is the user insisting. Sooner, it is the same one passed on.
SECONDS_TO_INSIST = 2.0


class Interruption:
    """While `listening`, a signal raises `Interrupted` unless it is `deferred`."""

    def __init__(self) -> None:
        self.deferred = False
        self.agreed = 0  # the signal that any process had at the last `vote`
        self._received, self._received_at = 0, 0.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.deferred, self.agreed, self._received = False, 0, 0
        allowed = threading.current_thread() is threading.main_thread()
        earlier = {number: signal.signal(number, self._receive) for number in SIGNALS if allowed}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For work that can be dropped, such as a validation."""
        deferred, self.deferred = self.deferred, False
        try:
            if self._received:
                raise Interrupted(number=self._received)
            yield
        finally:
            self.deferred = deferred

    def vote(self) -> None:
        """It also finds out, by failing, that another process has died."""
        received = torch.tensor([self._received])
        if comm.get_world_size() > 1:  # on the host, so as not to wait for the GPU
            dist.all_reduce(received, dist.ReduceOp.MAX, host_group())
        self.agreed = int(received)

    def _receive(self, number: int, frame: Any) -> None:
        if not self._received:
            self._received, self._received_at = number, time.monotonic()
            if not self.deferred:
                raise Interrupted(number=number)
        elif number == signal.SIGINT and time.monotonic() - self._received_at > SECONDS_TO_INSIST:
            raise Interrupted(number=number)
