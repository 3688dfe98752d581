"""The trainer's own hooks."""

import math
from pathlib import Path

import torch
from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import Tensor

from ..checkpoint import BEST, read_checkpoint
from ..console import Progress, logger
from ..errors import some_of
from ..evaluation import headline_ap, summary, write_results
from ..modeling.batch import Inputs

WRITE_PERIOD = 20  # of Detectron2's writers


class LossRecorder(HookBase):
    """Fetches losses from the device only when something is about to be written.

    It runs before the other hooks, so no checkpoint is saved after a loss that was not finite.
    """

    def __init__(self, periods: list[int]) -> None:
        self._periods = [period for period in (*periods, WRITE_PERIOD) if period > 0]
        self._pending: list[tuple[dict[str, Tensor], list[str]]] = []

    def add(self, losses: dict[str, Tensor], inputs: Inputs) -> None:
        self._pending.append((losses, [entry.get("file_name", "?") for entry in inputs]))

    def after_step(self) -> None:
        done = self.trainer.iter + 1
        due = done == self.trainer.max_iter or any(done % period == 0 for period in self._periods)
        if not (due and self._pending):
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


def _check_finite(step: int, losses: dict[str, float], files: list[str]) -> None:
    broken = [name for name, value in losses.items() if not math.isfinite(value)]
    if broken:
        raise FloatingPointError(
            f"At step {step}, {' and '.join(broken)} stopped being finite, on {some_of(files)}. "
            "Earlier checkpoints are intact. Try a lower SOLVER.BASE_LR."
        )


class ResultsKeeper(HookBase):
    """After each evaluation: reports it, writes results.json, and keeps the best weights."""

    def before_train(self) -> None:
        self._folder = Path(self.trainer.cfg.OUTPUT_DIR)
        self._seen = None
        best = self._folder / BEST
        self._best_ap = read_checkpoint(best)["AP"] if best.exists() else -math.inf

    def after_step(self) -> None:
        results = getattr(self.trainer, "_last_eval_results", None)
        if not results or results is self._seen:
            return
        self._seen = results
        done = min(self.trainer.iter + 1, self.trainer.max_iter)
        logger.info(f"Validation after step {done}: {summary(results)}")
        write_results(results, self._folder)
        ap = headline_ap(results)
        if ap >= self._best_ap:
            self._best_ap = ap
            self.trainer.checkpointer.save_weights(BEST, iteration=done - 1, AP=ap)

    def after_train(self) -> None:
        self.after_step()


class ProgressBar(HookBase):
    def before_train(self) -> None:
        self._progress = Progress(
            "Training", self.trainer.max_iter, "step", self.trainer.start_iter
        )

    def after_step(self) -> None:
        losses = self.trainer.storage.histories().get("total_loss")
        self._progress.advance(f"loss {losses.median(WRITE_PERIOD):.3f}" if losses else "")
        if self.trainer.iter + 1 == self.trainer.max_iter:
            self._progress.close()

    def after_train(self) -> None:
        self._progress.close()
