"""A running average of the weights, which validation and checkpoints take in their place."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.engine import HookBase
from torch import Tensor, nn

PERIOD = 4  # steps between updates, each of which reads and writes all the weights
SPAN = 1 / 9  # about this share of the steps so far counts


class WeightAverage(HookBase):
    """It and the model trade values in place, since CUDA graphs read weights by address."""

    def __init__(self, model: nn.Module, enabled: bool) -> None:
        self._weights: list[Tensor] = [x for x in model.parameters() if enabled and x.requires_grad]
        self._others: list[Tensor] = []  # the average; while it is in use, the trained weights
        self._in_use = False

    @torch.no_grad()
    def after_step(self) -> None:
        done = self.trainer.iter + 1
        share = PERIOD / (SPAN * done + 1)
        if share >= 1 or not self._others:
            self._others = [weight.clone() for weight in self._weights]
        elif done % PERIOD == 0:
            torch._foreach_lerp_(self._others, self._weights, share)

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
        return {"others": self._others, "in_use": self._in_use} if self._others else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._weights:  # Otherwise averaging is now off, and the run goes on from the average.
            pairs = zip(state["others"], self._weights, strict=True)
            self._others = [other.to(weight.device) for other, weight in pairs]
            self._in_use = state["in_use"]
