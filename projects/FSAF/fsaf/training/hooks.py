"""Hooks that report on the steps."""

import math

import torch
from detectron2.engine import HookBase, hooks
from detectron2.utils import comm
from detectron2.utils.events import EventWriter
from torch import Tensor

from ..console import Progress
from ..errors import some_of
from ..modeling.batch import Inputs
from .state import process_state, restore_process_state

WRITE_PERIOD = 20  # of Detectron2's writers


class LossRecorder(HookBase):
    """Fetches losses from the device only when something is about to be written.

    It runs before the other hooks, so no checkpoint is saved after a loss that was not finite.
    """

    def __init__(self) -> None:
        self._pending: list[tuple[dict[str, Tensor], list[str]]] = []

    def add(self, losses: dict[str, Tensor], inputs: Inputs) -> None:
        self._pending.append((losses, [entry.get("file_name", "?") for entry in inputs]))

    def after_step(self) -> None:
        done = self.trainer.iter + 1
        if not self._pending or (done % WRITE_PERIOD and not self.trainer.may_save()):
            return
        names = list(self._pending[0][0])
        own = torch.stack([loss for losses, _ in self._pending for loss in losses.values()])
        rows = zip(own.view(-1, len(names)).tolist(), self._pending, strict=True)
        by_process = comm.all_gather([(values, files) for values, (_, files) in rows])
        first = done - len(self._pending)
        self._pending.clear()

        for step, reports in enumerate(zip(*by_process, strict=True), first):
            for values, files in reports:
                _check_finite(step, dict(zip(names, values, strict=True)), files)
            means = [
                sum(column) / len(reports) for column in zip(*(v for v, _ in reports), strict=True)
            ]
            self.trainer.storage.put_scalars(
                total_loss=sum(means), **dict(zip(names, means, strict=True))
            )
        # A last gradient can be infinite though its loss was not.
        if self.trainer.may_save() and not _has_finite_weights(self.trainer.model):
            files = [file for reports in by_process for file in reports[-1][1]]
            _check_finite(done - 1, {"the weights": math.nan}, files)


def _has_finite_weights(model: torch.nn.Module) -> bool:
    return bool(torch.nn.utils.get_total_norm(list(model.parameters())).isfinite())


def _check_finite(step: int, values: dict[str, float], files: list[str]) -> None:
    broken = [name for name, value in values.items() if not math.isfinite(value)]
    if broken:
        raise FloatingPointError(
            f"At step {step}, {' and '.join(broken)} stopped being finite, on "
            f"{some_of(files, 16)}. Earlier checkpoints are intact. Try a lower SOLVER.BASE_LR."
        )


class PreciseBN(hooks.PreciseBN):
    """Takes the same batches each time and changes nothing else, so that resuming is exact."""

    def update_stats(self) -> None:
        state = process_state(self.trainer.model)
        super().update_stats()
        restore_process_state(self.trainer.model, state)
        self._data_iter = None


class Writer(HookBase):
    """Detectron2's `PeriodicWriter`, which also writes before each checkpoint and validation.

    It opens the writers' files only when training starts.
    """

    def __init__(self) -> None:
        self._writers: list[EventWriter] = []
        self._written = -1

    def before_train(self) -> None:
        self._writers = self.trainer.build_writers()

    def after_step(self) -> None:
        if (self.trainer.iter + 1) % WRITE_PERIOD == 0 or self.trainer.may_save():
            self._write()

    def after_train(self) -> None:
        self._write()
        while self._writers:
            self._writers.pop().close()

    def _write(self) -> None:
        # Detectron2's printer divides by the number of steps since it last wrote.
        if self._written != self.trainer.storage.iter:
            self._written = self.trainer.storage.iter
            for writer in self._writers:
                writer.write()


class ProgressBar(HookBase):
    def __init__(self) -> None:
        self._progress: Progress | None = None

    def before_step(self) -> None:
        if not self._progress:
            self._progress = Progress("Training", self.trainer.max_iter, "step", self.trainer.iter)

    def after_step(self) -> None:
        assert self._progress
        losses = self.trainer.storage.histories().get("total_loss")
        if self.trainer.deadline:
            self._progress.set_total(self.trainer.deadline.expected_steps)
        self._progress.advance(f"loss {losses.median(WRITE_PERIOD):.3f}" if losses else "")

    def after_train(self) -> None:
        if self._progress:
            self._progress.close()
