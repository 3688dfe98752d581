"""Stops a model from predicting with weights that did not fit, where Detectron2 only warns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..errors import UserError, some_of

# A checkpoint may hold these to no harm: a branch that is switched off, and constants.
_SPARE = (
    "fsaf_head.",
    "head.cls_score.",
    "head.bbox_pred.",
    "head.ctrness.",
    "anchor_generator.",
    "pixel_",
)


class WeightsGuard:
    """Remembers how the last `load_state_dict` went."""

    def __init__(self, model: nn.Module) -> None:
        self.unfilled: Sequence[str] = ()
        self.unused: Sequence[str] = ()
        model.register_load_state_dict_post_hook(self._record)

    def _record(self, model: nn.Module, report: Any) -> None:
        # Detectron2 drops entries of the wrong shape beforehand, so they arrive as missing.
        self.unfilled = tuple(report.missing_keys)
        self.unused = tuple(key for key in report.unexpected_keys if not key.startswith(_SPARE))

    def release_if_learning(self) -> None:
        """Training makes the weights the model's own. Losses without gradients do not."""
        if torch.is_grad_enabled():
            self.release()

    def release(self) -> None:
        self.unfilled = self.unused = ()

    def check(self) -> None:
        if self.unfilled:
            problem = f"lack, or have another shape for, {some_of(self.unfilled)}"
        elif self.unused:
            problem = f"belong to a larger network, with {some_of(self.unused)}"
        else:
            return
        raise UserError(
            f"The model refuses to predict: the weights that it was given {problem}. "
            "Point MODEL.WEIGHTS at a checkpoint that was trained with this config, or train first."
        )
