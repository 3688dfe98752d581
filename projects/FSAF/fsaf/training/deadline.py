"""Ends a run in time, with its learning rate fully decayed."""

import time

from detectron2.engine import HookBase
from detectron2.utils import comm

from ..console import logger
from .resuming import set_schedule_position

SECONDS_TO_REPORT = 8.0  # to save, draw the report and exit, with room to spare
SECONDS_THAT_REPAY_COMPILING = 30 * 60
SAFETY = 1.5  # on the estimate of the last validation's time


class Deadline(HookBase):
    """Moves along the schedule by the clock wherever the clock is ahead of the steps.

    Args:
        end: the `time.time()` by which the command must be over.
        validation_in_steps: about how many steps' time a validation takes.
    """

    def __init__(self, end: float, validation_in_steps: float) -> None:
        self._end, self._validation_in_steps = end, validation_in_steps
        self._seconds_per_step, self._last_began = 0.0, 0.0

    def before_train(self) -> None:
        self._planned, self._position = self.trainer.max_iter, float(self.trainer.start_iter)
        self.expected_steps = self._planned  # how many the run will have taken at its end

    def allows_compiling(self) -> bool:
        return comm.all_gather(self._end - time.time() > SECONDS_THAT_REPAY_COMPILING)[0]

    def allows_validation(self) -> bool:
        """One on the way is dropped if it would take much of the time that is left."""
        return comm.all_gather(self._seconds_left() > 3 * self._validation_seconds())[0]

    def before_step(self) -> None:
        trainer, now = self.trainer, time.time()
        done = trainer.iter - trainer.start_iter
        if done:  # The first steps are slow, so they soon count for little.
            took = now - self._last_began
            share = 1 if done <= 2 else 0.1
            self._seconds_per_step += share * (
                min(took, 3 * self._seconds_per_step or took) - self._seconds_per_step
            )
        self._last_began = now
        # The first two steps show only how long it takes to warm up.
        steps_left = self._seconds_left() / self._seconds_per_step if done >= 2 else self._planned
        steps_left = comm.all_gather(steps_left if now < self._end - SECONDS_TO_REPORT else 0)[0]
        if steps_left < 2 and trainer.iter + 1 < trainer.max_iter:
            logger.info(f"The time is up, so the run ends after step {trainer.iter + 1}.")
            trainer.stop_after(trainer.iter + 1)
            self._position = self._planned - 1
        self.expected_steps = min(trainer.max_iter, trainer.iter + max(1, int(steps_left)))
        set_schedule_position(trainer, min(self._position, self._planned - 1))
        self._position += max(1, (self._planned - self._position) / max(steps_left, 1))

    def after_step(self) -> None:
        # The scheduler's own step, which comes next, must stay within its course.
        self.trainer.scheduler.last_epoch = min(
            self.trainer.scheduler.last_epoch, self._planned - 1
        )

    def _validation_seconds(self) -> float:
        measured = self.trainer.validation.seconds
        return SAFETY * (measured or self._validation_in_steps * self._seconds_per_step)

    def _seconds_left(self) -> float:
        return self._end - time.time() - self._validation_seconds() - SECONDS_TO_REPORT
