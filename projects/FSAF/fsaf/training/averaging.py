"""An exponential moving average (EMA) of the weights, for validation and checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.engine import HookBase
from torch import Tensor, nn

from ..runtime.private import lerp_all

PERIOD = 4  # steps between updates, each of which reads and writes all the weights
SPAN = 1 / 9  # about this share of the steps so far counts


class WeightAverage(HookBase):
    """It and the model trade values in place, since CUDA graphs read weights by address."""

    def __init__(self, model: nn.Module, enabled: bool) -> None:
        named = {name: x for name, x in model.named_parameters() if enabled and x.requires_grad}
        self._names, self._weights = list(named), list[Tensor](named.values())
        self._others: list[Tensor] = []  # the average; while it is in use, the trained weights
        self._in_use = False

    @torch.no_grad()
    def after_step(self) -> None:
        done = self.trainer.iter + 1
        share = PERIOD / (SPAN * done + 1)
        if share >= 1 or not self._others:
            self._others = [weight.clone() for weight in self._weights]
        elif done % PERIOD == 0:
            lerp_all(self._others, self._weights, share)

    def after_train(self) -> None:
        self._use(True)  # for the program that goes on with the model

    def before_train(self) -> None:
        self._use(False)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        before = self._in_use
        self._use(True)
        try:
            yield
        finally:
            self._use(before)

    @torch.no_grad()
    def _use(self, wanted: bool) -> None:
        if self._others and wanted != self._in_use:
            for weight, other in zip(self._weights, self._others, strict=True):
                held = weight.clone()
                weight.copy_(other)
                other.copy_(held)
            self._in_use = wanted

    def state_dict(self) -> dict[str, Any]:
        others = dict(zip(self._names, self._others, strict=False))
        return {"others": others, "in_use": self._in_use} if others else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A weight that was frozen until now is its own average.
        pairs = zip(self._names, self._weights, strict=True)
        self._others = [
            state["others"].get(n, x).detach().to(x.device, copy=True) for n, x in pairs
        ]
        self._in_use = state["in_use"] and bool(self._others)
