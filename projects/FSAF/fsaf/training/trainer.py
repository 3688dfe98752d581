"""The trainer behind `train_net.py` and `fsaf train`."""

import logging
import re
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase, hooks
from detectron2.evaluation import verify_results
from detectron2.utils import comm
from detectron2.utils.events import CommonMetricPrinter, EventStorage, EventWriter, JSONWriter
from detectron2.utils.logger import setup_logger
from fvcore.nn.precise_bn import get_bn_modules
from torch import nn

from ..checkpoint import FINAL, Checkpointer, open_checkpoint, resumable_checkpoint
from ..console import WithProgress, logger, logging_to
from ..data import build_test_loader, build_train_loader, source_of
from ..data.augmentation import usual_pixels
from ..data.holdout import HOLDOUT, write_hold_out
from ..data.loader import TrainingBatches
from ..errors import Interrupted, counted
from ..evaluation import Evaluator
from ..files import write_text
from ..inference import as_detector
from ..outputs import Outputs, recording_for
from ..planning import Plan, Purpose, describe_schedule, prepare_program
from ..planning.schedule import micro_batch, validation_in_steps
from ..report import write_report
from ..runtime import (
    explaining_lack_of_memory,
    network_dtype,
    own_generators,
    reuse_freed_memory,
    wanted_route,
)
from ..runtime.interruption import Interruption
from . import resuming, run_folder
from .averaging import WeightAverage
from .deadline import Deadline
from .hooks import LossRecorder, PreciseBN, ProgressBar, Writer
from .level_hooks import LevelShares, LevelTracker
from .optimizer import build_lr_scheduler, build_optimizer
from .state import process_state, restore_process_state, share_weights
from .step import Step
from .validation import Validation


class Trainer(DefaultTrainer):
    """Detectron2's `DefaultTrainer` on the fast path. Its `build_*` methods can be overridden.

    It fits the keys that you did not set to the data, and `trainer.cfg` is the frozen result.
    Ctrl-C or SIGTERM during `train` saves a checkpoint and raises `KeyboardInterrupt`.

    Args:
        cfg: a config; or the plan that a command has made from one.
        deadline: the `time.time()` by which `train` must have returned.
    """

    iter: int
    max_iter: int

    def __init__(self, cfg: CfgNode | Plan, deadline: float | None = None) -> None:
        # Not DefaultTrainer's, which would wrap the model for, and start, a step of its own.
        TrainerBase.__init__(self)
        for name in ("detectron2", "fsaf"):
            if not logging.getLogger(name).isEnabledFor(logging.INFO):
                setup_logger(name=name, distributed_rank=comm.get_rank())
        self._given = "" if isinstance(cfg, Plan) else cfg.dump()
        plan = cfg if isinstance(cfg, Plan) else prepare_program(cfg, comm.get_world_size())
        if (machine := comm.all_gather(plan.machine)[0]) != plan.machine:  # for one seed in all
            plan = replace(plan, machine=machine)
        device = torch.device(plan.cfg.MODEL.DEVICE)
        if device.type == "cpu":
            reuse_freed_memory()
        with plan.data.in_use(), own_generators(device, plan.cfg.SEED + comm.get_rank()):
            self.plan, loader = self._with_loader(plan)
            self.cfg = self.plan.cfg
            self._build(loader, device, deadline)
        plan.data.train.clear()  # The loader keeps the records in a far smaller form.

    def _with_loader(self, plan: Plan) -> tuple[Plan, Any]:
        try:
            return plan, self.build_train_loader(plan.cfg)
        except ValueError as error:
            if "Unknown training sampler" not in str(error):
                raise
        plan = replace(plan, machine=replace(plan.machine, detectron2s_loader=True))
        return plan, self.build_train_loader(plan.cfg)

    def _build(self, loader: Any, device: torch.device, deadline: float | None) -> None:
        cfg, solver = self.cfg, self.cfg.SOLVER
        model = self.build_model(cfg)
        optimizer = self.build_optimizer(cfg, model)
        dtype = network_dtype(device, cfg.MODEL.FSAF.PRECISION, solver.AMP.ENABLED)
        self._trainer = Step(
            model, loader, optimizer, solver.MAX_GRAD_NORM, solver.IMS_PER_PASS, dtype
        )
        self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        self.max_iter = solver.MAX_ITER
        self.interruption = Interruption()
        self.average = WeightAverage(model, solver.AVERAGE_WEIGHTS)
        self.validation = Validation(cfg)
        self.deadline = None
        if deadline is not None:
            self.deadline = Deadline(deadline, validation_in_steps(cfg, self.plan.summary))

        proxy = weakref.proxy(self)
        self.validation.trainer = proxy  # even if a subclass's hooks leave it out
        self.checkpointer = Checkpointer(model, cfg, trainer=proxy)
        self.checkpointer.saving = lambda: proxy._saving()
        resolved, history = self.plan.resolved, self.plan.history.to_plain()
        self._facts = {"asked": resolved.asked, "given": resolved.given, "history": history}
        self._outputs: Outputs | None = None  # in the main process, during `train`
        self._may_continue, self._saved_steps, self._is_final = False, 0, False
        self._losses = LossRecorder()
        self.register_hooks([self._losses, self.average, self.deadline, *self.build_hooks()])
        self.process_states = [process_state(model)]  # of all processes, when a save is near

    def build_hooks(self) -> list[HookBase | None]:
        """The writers come last, as in Detectron2. Checkpoints are saved after all the hooks."""
        cfg, main = self.cfg, comm.is_main_process()
        head = getattr(self.model, "fsaf_head", None)
        precise_bn = None
        if cfg.TEST.PRECISE_BN.ENABLED and get_bn_modules(self.model):
            loader, batches = self.build_train_loader(cfg), cfg.TEST.PRECISE_BN.NUM_ITER
            precise_bn = PreciseBN(cfg.TEST.EVAL_PERIOD, self.model, loader, batches)
        tracks = head and main and hasattr(self.model, "inspect_selection")
        return [
            hooks.IterationTimer(),
            hooks.LRScheduler(),
            precise_bn,
            LevelShares(head) if head else None,
            LevelTracker(cfg, self.model) if tracks else None,
            ProgressBar() if main else None,
            self.validation,
            Writer() if main else None,
        ]

    def build_writers(self) -> list[EventWriter]:
        if not re.search(r"[\ud800-\udfff]", self.cfg.OUTPUT_DIR):
            return super().build_writers()
        logger.warning("TensorBoard gets no log, since the output's name is not UTF-8.")
        metrics = Path(self.cfg.OUTPUT_DIR, "metrics.json")
        return [CommonMetricPrinter(self.max_iter), JSONWriter(str(metrics))]

    def resume_or_load(self, resume: bool = True) -> None:
        self._may_continue, cfg, plan = resume, self.cfg, self.plan
        last = plan.checkpoint if plan.purpose is Purpose.RESUME else None
        if resume and (last := last or resumable_checkpoint(Path(cfg.OUTPUT_DIR))):
            resuming.check(cfg, last)
            self.checkpointer.load_whole(last)
            self.load_state_dict(resuming.in_todays_format(self, last))
            self.start_iter = self._saved_steps = self.iter + 1
        elif resume:
            logger.info(f"{cfg.OUTPUT_DIR} holds no checkpoint yet, so this starts at step 0.")
        resuming.check_agreement(cfg, self.start_iter)
        if not self.start_iter and cfg.MODEL.WEIGHTS:
            start = plan.checkpoint if plan.purpose is Purpose.TRAIN else None
            start = start or open_checkpoint(cfg.MODEL.WEIGHTS)
            self.checkpointer.load_to_fine_tune(start)
            self.validation.scores_the_start = self.checkpointer.knows_some_classes

    def train(self) -> Any:
        """Returns the last validation's results."""
        cfg, folder, main = self.cfg, Path(self.cfg.OUTPUT_DIR), comm.is_main_process()
        if not self._may_continue:
            run_folder.refuse_to_overwrite(folder)
        with ExitStack() as stack:
            stack.enter_context(self.plan.data.in_use())
            stack.enter_context(self._in_folder(folder))
            stack.enter_context(self._as_this_run())
            stack.enter_context(self.interruption.listening())
            stack.callback(self._trainer.stop_loading)
            try:
                share_weights(self.model)
                self._announce()
                self._take_steps()
            except Interrupted as stop:
                saved = counted(self._saved_steps, "step")
                kept = f"It has saved {saved}, and goes on with --resume."
                raise Interrupted(f"The run in {folder} stopped. {kept}", stop.number) from None
            if main:
                write_report(folder, run_folder.evaluation_folders(cfg), best=self.validation.best)
                self.validation.summarize()
        results = getattr(self, "_last_eval_results", None)
        if main and cfg.TEST.EXPECTED_RESULTS:
            verify_results(cfg, results)
        return results

    @contextmanager
    def _in_folder(self, folder: Path) -> Iterator[None]:
        """Nothing is written before this, so a run that is refused changes nothing."""
        cfg, held_out = self.cfg, self.plan.held_out
        ranks = range(0 if self._given else comm.get_world_size())  # A program has its own log.
        logs = [Path(run_folder.LOG + f".rank{rank}" * bool(rank)) for rank in ranks]
        with ExitStack() as stack:
            if comm.is_main_process():
                names = [*run_folder.run_files(cfg, bool(held_out)), *logs]
                # A program's own COCOEvaluator may write the detections too, as it always does.
                shared = run_folder.DETECTIONS if self._given else ""
                names += [x for x in run_folder.evaluation_files(cfg) if x.name != shared]
                dumps = [cfg.dump(), self._given]
                taking_over = run_folder.taking_over(folder, names, self.start_iter, dumps)
                self._outputs = outputs = stack.enter_context(taking_over)
                outputs.shared_name = shared
                write_text(folder / run_folder.CONFIG, cfg.dump())
                if held_out:
                    write_hold_out(held_out, folder / HOLDOUT)
                for log in logs[1:]:
                    outputs.record(folder / log)
                if logs:
                    stack.enter_context(outputs.growing(folder / logs[0]))
            comm.synchronize()
            if logs:
                stack.enter_context(logging_to(folder / logs[comm.get_rank()]))
            yield

    @contextmanager
    def _as_this_run(self) -> Iterator[None]:
        """With the run's own random numbers and cuDNN setting. The caller's come back after."""
        benchmark, rank = torch.backends.cudnn.benchmark, comm.get_rank()
        with own_generators(self._trainer.gradients.device, self.cfg.SEED + rank):
            restore_process_state(self.model, self.process_states[rank % len(self.process_states)])
            torch.backends.cudnn.benchmark = self.cfg.CUDNN_BENCHMARK
            try:
                yield
            finally:
                torch.backends.cudnn.benchmark = benchmark
                self.process_states = resuming.all_process_states(self)

    def _announce(self) -> None:
        cfg, step, processes = self.cfg, self._trainer, comm.get_world_size()
        images = (self.max_iter - self.start_iter) * cfg.SOLVER.IMS_PER_BATCH / processes
        pixels, keys = images * usual_pixels(cfg.INPUT, training=True), cfg.MODEL.FSAF
        device, dtype = step.gradients.device, str(step.gradients.dtype).removeprefix("torch.")
        if self.deadline and not self.deadline.allows_compiling():
            pixels = 0
        if getattr(self.model, "steps_on_tensors", False):
            step.fast_path.route = wanted_route(device, keys.COMPILE, keys.CUDA_GRAPHS, pixels)
        compiled = ", after some minutes of compiling" * step.fast_path.route.compiled
        lines = [] if self.start_iter else self.plan.resolved.describe()
        lines.append(describe_schedule(cfg, self.plan.summary.train_images, processes))
        logger.info("\n".join([*lines, f"Running on {device.type} in {dtype}{compiled}."]))

    def _take_steps(self) -> None:
        """Detectron2's loop, except that a hook may end it with `stop_after`."""
        self.iter = self.start_iter
        with EventStorage(self.start_iter) as self.storage:
            try:
                self.before_train()
                while self.iter < self.max_iter:
                    self.before_step()
                    self.run_step()
                    # Not before: the first step may compile for minutes, and has nothing to lose.
                    self.interruption.deferred = True
                    self.interruption.vote()
                    self.after_step()
                    self.iter += 1
                with self.interruption.at_once():
                    self.storage.iter = self.iter
                    self.validation.finish()
                    self._is_final = True
                    self._save_after(self.max_iter)  # now with the threshold of its own validation
            finally:
                self._is_final = False
                self.after_train()

    def stop_after(self, steps: int) -> None:
        """End the run, with its last validation and checkpoint, once it has taken this many."""
        self.max_iter = min(self.max_iter, steps)

    def run_step(self) -> None:
        start = time.perf_counter()
        inputs = self._trainer.next_batch()
        data_time = time.perf_counter() - start
        size = micro_batch(len(inputs), self.cfg.SOLVER.IMS_PER_PASS)
        cure = f"Lower SOLVER.IMS_PER_PASS from {size} to {size // 2}: the batch stays the same."
        side = "WINDOW" if self.cfg.INPUT.WINDOW else "MIN_SIZE_TRAIN"
        with explaining_lack_of_memory(cure if size > 1 else f"Lower INPUT.{side}."):
            self._losses.add(self._trainer(inputs), inputs)
        # Only now: a first step that fails then leaves no log, and the folder can be used again.
        self.storage.put_scalar("data_time", data_time)

    def after_step(self) -> None:
        if self.validation.is_due(self.iter + 1):  # If it fails, `save` cannot ask the others.
            self._gather_states()
        super().after_step()
        if self._must_save():
            self._gather_states()
            self.save()
        if self.interruption.agreed:
            raise Interrupted(number=self.interruption.agreed)

    def _gather_states(self) -> None:
        self.process_states = comm.all_gather(process_state(self.model))

    def _must_save(self) -> bool:
        done, period = self.iter + 1, self.cfg.SOLVER.CHECKPOINT_PERIOD
        return done % period == 0 or done == self.max_iter or bool(self.interruption.agreed)

    def may_save(self) -> bool:
        """Whether this step can end in a checkpoint, which a validation may also bring about."""
        return self._must_save() or self.validation.is_due(self.iter + 1)

    def save(self) -> None:
        """Write a checkpoint of the step that has just ended, and prune the older ones."""
        self._save_after(self.iter + 1)

    def _save_after(self, done: int) -> None:
        name = FINAL if done == self.max_iter else f"model_{done - 1:07d}.pth"
        self.checkpointer.save(Path(name).stem, iteration=done - 1)
        if self._outputs and (keep := self.cfg.SOLVER.KEEP_CHECKPOINTS):
            usual = 0 if self._is_final else run_folder.USUAL_CHECKPOINTS_KEPT
            run_folder.prune(self._outputs, done - 1, keep if keep > 0 else usual)
        self._saved_steps = done

    @contextmanager
    def _saving(self) -> Iterator[dict[str, Any]]:
        """Whichever hook saves, the file holds the EMA weights and all that prediction needs."""
        with self.average.in_use(), recording_for(Path(self.cfg.OUTPUT_DIR), "train"):
            yield self._facts | {"display_threshold": self.validation.display_threshold}

    def state_dict(self) -> dict[str, Any]:
        """All but the weights that an exact resume needs. A finished run may keep less."""
        small = self._is_final and self.cfg.SOLVER.KEEP_CHECKPOINTS < 0
        iteration = min(self.iter, self.max_iter - 1)  # After the last step, `iter` is past it.
        state = TrainerBase.state_dict(self)
        if small:  # The learning rate has fallen to 0, so the EMA is nearly the weights.
            state["hooks"].pop("WeightAverage", None)
        return state | {
            "iteration": iteration,
            "_trainer": {"iteration": iteration, **resuming.optimizer_state(self, small)},
            "grad_scaler": self._trainer.scaler.state_dict(),
            "processes": resuming.all_process_states(self),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        TrainerBase.load_state_dict(self, state)
        resuming.restore_optimizer(self, state["_trainer"], state["iteration"] + 1)
        if state.get("grad_scaler"):
            self._trainer.scaler.load_state_dict(state["grad_scaler"])
        self.process_states = state["processes"]
        batches = getattr(self.data_loader, "batch_sampler", None)
        if isinstance(batches, TrainingBatches):
            batches.start = state["iteration"] + 1

    @classmethod
    def test(cls, cfg: CfgNode, model: nn.Module, evaluators: Any = None) -> Any:
        with recording_for(Path(cfg.OUTPUT_DIR), "train", run_folder.DETECTIONS):
            return super().test(cfg, as_detector(cfg, model), evaluators)

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        return build_optimizer(cfg, model)

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: torch.optim.Optimizer) -> Any:
        return build_lr_scheduler(cfg, optimizer)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Any:
        return build_train_loader(cfg)

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> Any:
        loader = build_test_loader(cfg, dataset_name)
        return WithProgress(loader, "Evaluating", "batch") if comm.is_main_process() else loader

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> Evaluator:
        name, limit = source_of(cfg, dataset_name, "val").name, cfg.TEST.DETECTIONS_PER_IMAGE
        first = cfg.DATASETS.TEST[0] if dataset_name in cfg.DATASETS.TEST[1:] else None
        # Only the first dataset validates. The others take the confidence threshold that it chose.
        threshold = run_folder.threshold_chosen_on(cfg, first) if first else None
        return Evaluator(name, run_folder.evaluation_folder(cfg, dataset_name), limit, threshold)
