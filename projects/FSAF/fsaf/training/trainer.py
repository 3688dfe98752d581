"""The trainer behind `train_net.py` and `fsaf train`."""

import logging
import time
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase, hooks
from detectron2.evaluation import verify_results
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventStorage
from detectron2.utils.logger import setup_logger
from fvcore.nn.precise_bn import get_bn_modules
from torch import nn

from ..checkpoint import FINAL, Checkpointer, resumable_checkpoint
from ..config import editable_copy
from ..console import WithProgress, logger
from ..data import build_test_loader, build_train_loader, registered_name, training_records
from ..data.augmentation import usual_pixels
from ..data.catalog import keeping_records
from ..errors import Interrupted
from ..evaluation import Evaluator
from ..files import write_text
from ..inference import as_detector
from ..modeling import FSAF
from ..report import write_report
from ..runtime import (
    explaining_lack_of_memory,
    network_dtype,
    reuse_freed_memory,
    should_compile,
)
from . import resuming
from .averaging import WeightAverage
from .hooks import LossRecorder, PreciseBN, ProgressBar, Writer
from .interruption import Interruption
from .level_hooks import LevelShares, LevelTracker
from .optimizer import build_lr_scheduler, build_optimizer
from .plan import plan_training
from .run_folder import evaluation_folder, evaluation_folders, refuse_to_overwrite, taking_over
from .schedule import describe_schedule
from .state import process_state, share_weights
from .step import Step, pass_size
from .validation import Validation


class Trainer(DefaultTrainer):
    """Detectron2's `DefaultTrainer` on the fast path. Its `build_*` methods can be overridden.

    It fits the classes and the schedule to the data, so `trainer.cfg` may differ from the config
    given. Ctrl-C or SIGTERM during `train` saves a checkpoint and raises `KeyboardInterrupt`.
    """

    iter: int
    max_iter: int

    @keeping_records()
    def __init__(self, cfg: CfgNode) -> None:
        # Not DefaultTrainer's, which would wrap the model for, and start, a step of its own.
        TrainerBase.__init__(self)
        for name in ("detectron2", "fsaf"):
            if not logging.getLogger(name).isEnabledFor(logging.INFO):
                setup_logger(name=name, distributed_rank=comm.get_rank())
        processes = comm.get_world_size()
        scaled = editable_copy(self.auto_scale_workers(cfg, processes))
        if cfg.TEST.EVAL_PERIOD < 0:  # That is no number to scale.
            scaled.TEST.EVAL_PERIOD = -1
        self.cfg = cfg = plan_training(scaled, processes)
        self._schedule = describe_schedule(cfg, len(training_records(cfg)), processes)
        if cfg.SEED < 0:
            cfg.SEED = int(comm.shared_random_seed())
        seed_all_rng(cfg.SEED + comm.get_rank())
        torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
        if cfg.MODEL.DEVICE == "cpu":
            reuse_freed_memory()

        model, solver = self.build_model(cfg), cfg.SOLVER
        optimizer, loader = self.build_optimizer(cfg, model), self.build_train_loader(cfg)
        self._trainer = Step(model, loader, optimizer, solver.MAX_GRAD_NORM, solver.IMS_PER_PASS)
        self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        self.checkpointer = Checkpointer(model, cfg, trainer=weakref.proxy(self))
        self.max_iter = solver.MAX_ITER
        self.interruption = Interruption()
        self.validation = Validation(cfg)
        self.process_states = [process_state(model)]  # of all processes, when a save is near
        self._may_continue, self._saved_steps = False, 0
        self._losses = LossRecorder()
        self.average = WeightAverage(model, solver.AVERAGE_WEIGHTS)
        self.register_hooks([self._losses, self.average, *self.build_hooks()])

    def build_hooks(self) -> list[HookBase | None]:
        """The writers come last, as in Detectron2. Checkpoints are saved after all the hooks."""
        cfg, main = self.cfg, comm.is_main_process()
        head = getattr(self.model, "fsaf_head", None)
        precise_bn = None
        if cfg.TEST.PRECISE_BN.ENABLED and get_bn_modules(self.model):
            loader, batches = self.build_train_loader(cfg), cfg.TEST.PRECISE_BN.NUM_ITER
            precise_bn = PreciseBN(cfg.TEST.EVAL_PERIOD, self.model, loader, batches)
        return [
            hooks.IterationTimer(),
            hooks.LRScheduler(),
            precise_bn,
            LevelShares(head) if head else None,
            LevelTracker(cfg, self.model) if head and main else None,
            ProgressBar() if main else None,
            self.validation,
            Writer(self.build_writers()) if main else None,
        ]

    def resume_or_load(self, resume: bool = True) -> None:
        self._may_continue = resume
        found = resumable_checkpoint(Path(self.cfg.OUTPUT_DIR), explain=True) if resume else None
        if found:
            resuming.check(self.cfg, *found)
            self.checkpointer.load_whole(str(found[0]), with_state=True)
            self.start_iter = self._saved_steps = self.iter + 1
            logger.info(f"Resuming from {found[0]}, after step {self.start_iter}.")
        elif resume:
            logger.info(f"{self.cfg.OUTPUT_DIR} holds no checkpoint yet, so this starts at step 0.")
        resuming.check_agreement(self.cfg, self.start_iter)
        if not found:
            self.checkpointer.load_to_fine_tune(self.cfg.MODEL.WEIGHTS)

    def train(self) -> Any:
        """Returns the last validation's results."""
        cfg, folder, main = self.cfg, Path(self.cfg.OUTPUT_DIR), comm.is_main_process()
        if not self._may_continue:
            refuse_to_overwrite(folder)
        with ExitStack() as stack:
            if main:
                stack.enter_context(taking_over(folder, self.start_iter))
                write_text(folder / "config.yaml", cfg.dump())
            stack.enter_context(self.interruption.listening())
            stack.callback(self._trainer.stop_loading)
            try:
                share_weights(self.model)
                self._compile_if_it_pays()
                self._take_steps()
            except Interrupted as stop:
                kept = f"It has saved {self._saved_steps} steps, and goes on with --resume."
                raise Interrupted(f"The run in {folder} stopped. {kept}", stop.number) from None
            if main:
                write_report(folder, evaluation_folders(cfg))
        results = getattr(self, "_last_eval_results", None)
        if main and cfg.TEST.EXPECTED_RESULTS:
            verify_results(cfg, results)
        return results

    def _compile_if_it_pays(self) -> None:
        cfg, device = self.cfg, self.model.device
        images = (self.max_iter - self.start_iter) * cfg.SOLVER.IMS_PER_BATCH
        pixels = images / comm.get_world_size() * usual_pixels(cfg.INPUT, training=True)
        compiled = isinstance(self.model, FSAF) and should_compile(
            cfg.MODEL.FSAF.COMPILE, device, pixels
        )
        if compiled:
            self._trainer.compile()
        dtype = str(network_dtype(device, cfg.MODEL.FSAF.PRECISION)).removeprefix("torch.")
        logger.info(
            f"{self._schedule}\nRunning on {device.type} in {dtype}"
            + (", after some minutes of compiling." if compiled else ".")
        )

    def _take_steps(self) -> None:
        """Detectron2's loop, except that a hook may lower `max_iter`."""
        self.iter = self.start_iter
        with EventStorage(self.start_iter) as self.storage:
            self.before_train()
            try:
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
                    self._save_after(self.max_iter)  # now with the threshold of its own validation
            finally:
                self.after_train()

    def run_step(self) -> None:
        start = time.perf_counter()
        inputs = self._trainer.next_batch()
        data_time = time.perf_counter() - start
        size = pass_size(len(inputs), self.cfg.SOLVER.IMS_PER_PASS)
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
        threshold = self.validation.display_threshold
        with self.average.in_use():
            self.checkpointer.save(Path(name).stem, iteration=done - 1, display_threshold=threshold)
        self.checkpointer.prune(done - 1, self.cfg.SOLVER.KEEP_CHECKPOINTS)
        self._saved_steps = done

    def state_dict(self) -> dict[str, Any]:
        """All but the weights that an exact resume needs."""
        return TrainerBase.state_dict(self) | resuming.state_of(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        TrainerBase.load_state_dict(self, state)
        resuming.restore(self, state)

    @classmethod
    def test(cls, cfg: CfgNode, model: nn.Module, evaluators: Any = None) -> Any:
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
        name = registered_name(dataset_name, "val", cfg.MODEL.FSAF.CLASS_NAMES)
        return Evaluator(name, evaluation_folder(cfg, dataset_name), cfg.TEST.DETECTIONS_PER_IMAGE)
