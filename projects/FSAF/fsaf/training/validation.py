"""Validation as training goes on: AP and loss, the best weights, and stopping early."""

import hashlib
import json
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from detectron2.utils.events import EventStorage

from ..checkpoint import BEST, FINAL, read_checkpoint
from ..config import flatten
from ..console import logger
from ..data import test_records
from ..data.mapper import Mapper
from ..errors import UserError
from ..evaluation import ANALYSIS_FILE, Results, headline, summary, write_results
from ..files import write_bytes
from ..modeling.batch import Inputs
from ..planning.schedule import micro_batch
from ..report import BEST_ANALYSIS_FILE, REPORT_FILE
from .run_folder import METRICS, evaluation_folders
from .state import leaving_training_alone, share_weights, with_weights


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
        size = micro_batch(cfg.SOLVER.IMS_PER_BATCH // processes, cfg.SOLVER.IMS_PER_PASS)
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
        display_threshold: the last validation's best confidence threshold.
        best: the steps done and the AP of model_best.pth, in the main process.
        scores_the_start: whether the starting weights are a detector that the run has to beat.
        seconds: how long the last validation took.
    """

    def __init__(self, cfg: CfgNode) -> None:
        self._cfg, self._folder = cfg, Path(cfg.OUTPUT_DIR)
        self._loss = ValidationLoss(cfg)
        self._yardstick = _yardstick(cfg)
        self._validated_after = -1
        self.history: dict[int, float] = {}
        self.display_threshold: float | None = None
        self.best: tuple[int, float] | None = None
        self.scores_the_start, self.seconds = False, 0.0

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": self.history,
            "display_threshold": self.display_threshold,
            "yardstick": self._yardstick,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        comparable = state.get("yardstick", self._yardstick) == self._yardstick
        self.history = dict(state["history"]) if comparable else {}
        self.display_threshold = state["display_threshold"]

    def is_due(self, done: int) -> bool:
        period = self._cfg.TEST.EVAL_PERIOD
        return period > 0 and done % period == 0 and 0 < done < self.trainer.max_iter

    def before_train(self) -> None:
        done = self.trainer.start_iter
        if self._cfg.DATASETS.TEST:
            self.trainer.checkpointer.reserved.add(BEST)
            self._take_up_the_best()
            if self.scores_the_start and not done:
                self._validate(0)
        if self.is_due(done) and done not in self.history:  # An interruption cut it short.
            self.trainer.storage.iter = done - 1
            self._validate(done)
        self._stop_without_progress(done)

    def after_step(self) -> None:
        done, deadline = self.trainer.iter + 1, self.trainer.deadline
        if not self.is_due(done) or self.trainer.interruption.agreed:
            return
        if deadline and not deadline.allows_validation():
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

    def summarize(self) -> None:
        logger.info("")
        if self.best:
            steps, ap = self.best
            when = f"after step {steps}" if steps else "of the starting weights, which nothing beat"
            logger.info(f"Best AP {ap:.1f}, {when}: {self._folder / BEST}")
        logger.info(f"Last weights: {self._folder / FINAL}\nReport: {self._folder / REPORT_FILE}")

    def _take_up_the_best(self) -> None:
        """An AP on other labels, or under other test settings, says nothing: it is taken again."""
        best: dict[str, Any] = {}
        if comm.is_main_process() and (self._folder / BEST).exists():
            try:
                best = read_checkpoint(self._folder / BEST)
            except UserError:
                logger.warning(f"{BEST} is damaged, so the next validation replaces it.")
        steps = best.get("iteration", -1) + 1
        if best.get("yardstick") == self._yardstick:
            self.best = steps, best["AP"]
        if not comm.all_gather(bool(best) and not self.best)[0]:
            return
        with self.trainer.average.in_use(), with_weights(self.trainer.model, best.get("model")):
            results, _ = self._score()
            if results:
                logger.info(f"{BEST} on today's validation data: {summary(results)}")
                self._keep_if_best(steps, results)

    def _validate(self, done: int) -> None:
        with self.trainer.average.in_use():
            results, losses = self._score()
            self.trainer._last_eval_results = results
            if results:
                self._record(done, results, losses)
                self._keep_if_best(done, results)
        ap, self.display_threshold = comm.all_gather((headline(results), _threshold(results)))[0]
        self._validated_after = done
        if not math.isnan(ap):
            self.history[done] = ap

    def _score(self) -> tuple[Results, dict[str, float]]:
        model, began = self.trainer.model, time.monotonic()
        if guard := getattr(model, "weights_guard", None):  # The run has said what starts fresh.
            guard.release()
        share_weights(model)
        losses = self._loss(model)
        with leaving_training_alone(model):
            results = self.trainer.test(self._cfg, model)
        self.seconds = time.monotonic() - began
        return results, losses

    def _record(self, done: int, results: Results, losses: dict[str, float]) -> None:
        scalars = flatten_results_dict(results | {"validation": losses})
        if done:
            self.trainer.storage.put_scalars(**scalars, smoothing_hint=False)
        else:  # Detectron2's writers know no time before the first step.
            with (self._folder / METRICS).open("a") as metrics:
                metrics.write(json.dumps(scalars | {"iteration": -1}, default=float) + "\n")
        loss = f"  loss {losses['total_loss']:.3f}" if losses else ""
        when = f"after step {done}" if done else "of the starting weights"
        logger.info(f"Validation {when}: {summary(results)}{loss}")
        if not math.isfinite(losses.get("total_loss", 0)):
            logger.warning(
                "The validation loss is not finite, so training has diverged. Lower "
                "SOLVER.BASE_LR, or start from pretrained MODEL.WEIGHTS."
            )
        write_results(results, self._folder)

    def _keep_if_best(self, done: int, results: Results) -> None:
        steps, best = self.best or (-1, -math.inf)
        ap = headline(results)
        if ap > best or (ap == best and steps != 0):  # The starting weights must be beaten.
            self.best = done, ap
            for folder in evaluation_folders(self._cfg).values():
                if (folder / ANALYSIS_FILE).exists():
                    write_bytes(folder / BEST_ANALYSIS_FILE, (folder / ANALYSIS_FILE).read_bytes())
            facts = {"AP": ap, "display_threshold": _threshold(results)}
            self.trainer.checkpointer.save_weights(
                BEST, iteration=done - 1, yardstick=self._yardstick, **facts
            )

    def _stop_without_progress(self, done: int) -> None:
        patience, aps = self._cfg.SOLVER.PATIENCE, list(self.history.values())
        if patience and len(aps) > patience and max(aps[-patience:]) <= max(aps[:-patience]):
            if done < self.trainer.max_iter:
                logger.info(
                    f"Stopping early after step {done}: the last {patience} of the validations "
                    "brought no better AP. To go on, --resume with a higher SOLVER.PATIENCE."
                )
            self.trainer.stop_after(done)


def _yardstick(cfg: CfgNode) -> str:
    """A digest of what an AP depends on besides the weights: the labels and the test settings."""
    of_test = ("TEST.AUG", "TEST.DETECTIONS", "INPUT.TILE", "INPUT.WINDOW", "INPUT.ENLARGE")
    facts: list[Any] = [
        x for x in flatten(cfg) if x[0].startswith(of_test) or x[0].endswith("_TEST")
    ]
    facts.sort()
    for record in (x for entry in cfg.DATASETS.TEST[:1] for x in test_records(cfg, entry)):
        keys = ("category_id", "bbox", "iscrowd", "difficult")
        labels = [[a.get(key) for key in keys] for a in record.get("annotations", [])]
        facts.append((Path(record["file_name"]).name, labels))
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:32]


def _threshold(results: Results) -> float | None:
    """None where nothing was found, so that no threshold is better than another."""
    return headline(results, "F1_threshold") if headline(results, "F1") > 0 else None
