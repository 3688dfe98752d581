"""Validation as training goes on: AP and loss, the best weights, and stopping early."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from detectron2.utils.events import EventStorage

from ..checkpoint import BEST, read_checkpoint
from ..console import logger
from ..data import test_records
from ..data.mapper import Mapper
from ..errors import UserError
from ..evaluation import ANALYSIS_FILE, Results, headline, summary, write_results
from ..files import write_bytes
from ..modeling.batch import Inputs
from ..report import BEST_ANALYSIS_FILE
from .state import leaving_training_alone, share_weights
from .step import pass_size


class ValidationLoss:
    """The training losses on a fixed tenth of the validation images: 8 at least, 64 at most."""

    def __init__(self, cfg: CfgNode) -> None:
        records = [r for entry in cfg.DATASETS.TEST[:1] for r in test_records(cfg, entry)]
        if not any(record.get("annotations") for record in records):
            records = []
        count = min(len(records), np.clip(len(records) // 10, 8, 64))
        sample = [records[int(n)] for n in np.linspace(0, len(records) - 1, count)]
        sample.sort(key=lambda record: record.get("width", 1) / record.get("height", 1))
        processes = comm.get_world_size()
        size = pass_size(cfg.SOLVER.IMS_PER_BATCH // processes, cfg.SOLVER.IMS_PER_PASS)
        passes = [sample[n : n + size] for n in range(0, len(sample), size)]
        self._own_passes = passes[comm.get_rank() :: processes]
        self._mapper = Mapper(cfg, training=False)
        self._inputs: list[Inputs] = []

    def __call__(self, model: Any) -> dict[str, float]:
        self._inputs = self._inputs or [
            [self._mapper.with_objects(record) for record in part] for part in self._own_passes
        ]
        own = []
        with leaving_training_alone(model), EventStorage():
            model.training = True  # It alone: it then returns losses, and its layers learn nothing.
            for inputs in self._inputs:
                own.append({name: float(loss) for name, loss in model(inputs).items()})
        every = [losses for part in comm.all_gather(own) for losses in part]
        means = {name: sum(x[name] for x in every) / len(every) for name in (every or [{}])[0]}
        return means | {"total_loss": sum(means.values())} if means else {}


class Validation(HookBase):
    """In place of Detectron2's `EvalHook`.

    Attributes:
        history: the AP at each validation, by the steps done.
        display_threshold: the last validation's best threshold.
    """

    def __init__(self, cfg: CfgNode) -> None:
        self._cfg, self._folder = cfg, Path(cfg.OUTPUT_DIR)
        self._loss = ValidationLoss(cfg)
        self._validated_after = -1
        self.history: dict[int, float] = {}
        self.display_threshold: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history, "display_threshold": self.display_threshold}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history, self.display_threshold = state["history"], state["display_threshold"]

    def is_due(self, done: int) -> bool:
        period = self._cfg.TEST.EVAL_PERIOD
        return period > 0 and done % period == 0 and 0 < done < self.trainer.max_iter

    def before_train(self) -> None:
        self._best_ap = -math.inf
        if comm.is_main_process() and (self._folder / BEST).exists():
            try:
                self._best_ap = read_checkpoint(self._folder / BEST).get("AP", -math.inf)
            except UserError:
                logger.warning(f"{BEST} is damaged, so the next validation replaces it.")
        done = self.trainer.start_iter
        if self.is_due(done) and done not in self.history:  # An interruption cut it short.
            self.trainer.storage.iter = done - 1
            self._validate(done)
        self._stop_without_progress(done)

    def after_step(self) -> None:
        done = self.trainer.iter + 1
        if not self.is_due(done) or self.trainer.interruption.agreed:
            return
        try:
            with self.trainer.interruption.at_once():
                self._validate(done)
        except BaseException:
            self.trainer.save()
            raise
        self._stop_without_progress(done)

    def finish(self) -> None:
        """Validate the final weights, unless that was just done."""
        if self._validated_after != self.trainer.max_iter:
            self._validate(self.trainer.max_iter)

    def _validate(self, done: int) -> None:
        model = self.trainer.model
        with self.trainer.average.in_use():
            share_weights(model)
            losses = self._loss(model)
            with leaving_training_alone(model):
                results = self.trainer._last_eval_results = self.trainer.test(self._cfg, model)
            if results:
                self._record(done, results, losses)
        ap, self.display_threshold = comm.all_gather((headline(results), _threshold(results)))[0]
        self._validated_after = done
        if not math.isnan(ap):
            self.history[done] = ap

    def _record(self, done: int, results: Results, losses: dict[str, float]) -> None:
        scalars = flatten_results_dict(results | {"validation": losses})
        self.trainer.storage.put_scalars(**scalars, smoothing_hint=False)
        loss = f"  loss {losses['total_loss']:.3f}" if losses else ""
        logger.info(f"Validation after step {done}: {summary(results)}{loss}")
        write_results(results, self._folder)
        if (ap := headline(results)) >= self._best_ap:
            self._best_ap = ap
            for file in (self._folder / "inference").rglob(ANALYSIS_FILE):
                write_bytes(file.with_name(BEST_ANALYSIS_FILE), file.read_bytes())
            self.trainer.checkpointer.save_weights(
                BEST, iteration=done - 1, AP=ap, display_threshold=_threshold(results)
            )

    def _stop_without_progress(self, done: int) -> None:
        patience, aps = self._cfg.SOLVER.PATIENCE, list(self.history.values())
        if patience and len(aps) > patience and max(aps[-patience:]) <= max(aps[:-patience]):
            if done < self.trainer.max_iter:
                logger.info(
                    f"Stopping early after step {done}: the last {patience} of the validations "
                    "brought no better AP. To go on, --resume with a higher SOLVER.PATIENCE."
                )
            self.trainer.max_iter = done


def _threshold(results: Results) -> float | None:
    """None where nothing was found, so that no threshold is better than another."""
    return headline(results, "F1_threshold") if headline(results, "F1") > 0 else None
