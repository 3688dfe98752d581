"""How the box convolution's outputs stand for a cell's left, top, right and bottom offsets.

Each way also has a term of its own in the box loss, from the offsets that a cell should have.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .losses import IOU_FLOOR

OFFSET_FLOOR, SPREAD_FLOOR = 1e-4, 0.01


class DirectOffsets:
    """The paper's: one output for each side."""

    def initial_outputs(self, offset: float) -> Tensor:
        return torch.full((4,), offset)

    def decode(self, outputs: Tensor) -> Tensor:
        return outputs.clamp(min=OFFSET_FLOOR)

    def loss(self, outputs: Tensor, wanted: Tensor, iou: Tensor) -> Tensor:
        """(N, R) zeros whose gradient raises each offset that is too short and stuck under a floor.

        Under the offset's floor or the IoU's the box loss is flat, and a cell would stay there.
        """
        stuck = (outputs < OFFSET_FLOOR) | (iou[..., None] < IOU_FLOOR)
        too_short = wanted > self.decode(outputs)
        return torch.where(stuck & too_short, outputs.detach() - outputs, 0).sum(-1)


@dataclass(frozen=True)
class BinnedOffsets:
    """Each side is the mean of a distribution over the offsets 0 to bins - 1 (Li et al., 2020)."""

    bins: int
    loss_weight: float = 0.25

    def initial_outputs(self, offset: float) -> Tensor:
        """A geometric distribution, whose mean would be `offset` if the bins went on."""
        return (torch.arange(self.bins) * math.log(offset / (1 + offset))).repeat(4)

    def decode(self, outputs: Tensor) -> Tensor:
        return self._means(self._shares(outputs))

    def spreads(self, outputs: Tensor) -> Tensor:
        """Each offset's standard deviation."""
        shares = self._shares(outputs)
        errors = self._offsets(outputs) - self._means(shares)[..., None]
        return (shares * errors.square()).sum(-1).sqrt().clamp(min=SPREAD_FLOOR)

    def loss(self, outputs: Tensor, wanted: Tensor, iou: Tensor) -> Tensor:
        """(N, R): cross-entropy with each wanted offset, shared between its two nearest bins."""
        distances = wanted.clamp(0, self.bins - 1)[..., None] - self._offsets(outputs)
        log_shares = outputs.unflatten(-1, (4, self.bins)).log_softmax(-1)
        wanted_shares = (1 - distances.abs()).clamp(min=0)
        return -self.loss_weight * (wanted_shares * log_shares).sum(-1).mean(-1)

    def _shares(self, outputs: Tensor) -> Tensor:
        return outputs.unflatten(-1, (4, self.bins)).softmax(-1)

    def _means(self, shares: Tensor) -> Tensor:
        # No matrix product, which a caller's autocast would round.
        return (shares * self._offsets(shares)).sum(-1).clamp(min=OFFSET_FLOOR)

    def _offsets(self, like: Tensor) -> Tensor:
        return torch.arange(self.bins, dtype=like.dtype, device=like.device)
