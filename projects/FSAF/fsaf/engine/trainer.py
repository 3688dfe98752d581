"""The trainer behind `train_net.py` and `fsaf train`."""

import logging
import re
import time
import weakref
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.logger import setup_logger
from torch import nn

from ..acceleration import network_dtype, reuse_freed_memory, should_compile
from ..checkpoint import Checkpointer
from ..console import WithProgress, logger
from ..data import build_test_loader, build_train_loader, registered_name
from ..data.loader import TrainingBatches
from ..errors import UserError, some_of
from ..evaluation import Evaluator
from ..files import write_text
from ..inference import with_test_augmentation
from ..modeling import FSAF
from .hooks import LossRecorder, ProgressBar, ResultsKeeper
from .level_hooks import LevelShares, LevelTracker
from .optimizer import build_optimizer
from .plan import plan_training
from .step import Step


class Trainer(DefaultTrainer):
    """Detectron2's `DefaultTrainer` on the fast path. Its `build_*` methods can be overridden.

    It takes the classes from the data, so `trainer.cfg` may differ from the config given.
    """

    def __init__(self, cfg: CfgNode) -> None:
        # Not DefaultTrainer's, which would wrap the model for, and start, a step of its own.
        TrainerBase.__init__(self)
        for name in ("detectron2", "fsaf"):
            if not logging.getLogger(name).isEnabledFor(logging.INFO):
                setup_logger(name=name, distributed_rank=comm.get_rank())
        processes = comm.get_world_size()
        self.cfg = cfg = plan_training(self.auto_scale_workers(cfg, processes), processes)
        if cfg.SEED < 0:
            cfg.SEED = int(comm.shared_random_seed())
        seed_all_rng(cfg.SEED + comm.get_rank())
        torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
        if cfg.MODEL.DEVICE == "cpu":
            reuse_freed_memory()

        model = self.build_model(cfg)
        optimizer = self.build_optimizer(cfg, model)
        self._trainer = Step(
            model, self.build_train_loader(cfg), optimizer, cfg.SOLVER.MAX_GRAD_NORM
        )
        self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        self.checkpointer = Checkpointer(model, cfg, trainer=weakref.proxy(self))
        self.max_iter = cfg.SOLVER.MAX_ITER
        self._may_continue = False
        self._losses = LossRecorder([cfg.SOLVER.CHECKPOINT_PERIOD, cfg.TEST.EVAL_PERIOD])
        self.register_hooks([self._losses, *self.build_hooks()])

    def build_hooks(self) -> list[HookBase | None]:
        head, main = getattr(self.model, "fsaf_head", None), comm.is_main_process()
        return [
            LevelShares(head) if head else None,  # before the writers
            *super().build_hooks(),
            ProgressBar() if main else None,
            LevelTracker(self.cfg, self.model) if head and main else None,
            ResultsKeeper() if main else None,
        ]

    def resume_or_load(self, resume: bool = True) -> None:
        self._may_continue = resume
        if resume and self.checkpointer.has_checkpoint():
            file = self.checkpointer.get_checkpoint_file()
            self.checkpointer.load_whole(file, with_state=True)
            self.start_iter = self.iter + 1
            logger.info(f"Resuming from {file}, after step {self.start_iter}.")
            return
        if resume:
            logger.info(f"{self.cfg.OUTPUT_DIR} holds no checkpoint yet, so this starts at step 0.")
        self.checkpointer.load(self.cfg.MODEL.WEIGHTS, checkpointables=[])
        parts = (".".join(key.split(".")[:2]) for key in self.checkpointer.unfilled)
        fresh = dict.fromkeys(
            re.sub(r"backbone\.(fpn_|top_block).*", "the pyramid", p) for p in parts
        )
        if fresh:
            logger.info(f"Loaded {self.cfg.MODEL.WEIGHTS}. Starting fresh: {some_of(fresh, 8)}.")

    def train(self) -> Any:
        cfg, device = self.cfg, self.model.device
        if not self._may_continue:
            refuse_to_overwrite(Path(cfg.OUTPUT_DIR))
        self._trainer.share_weights()
        if comm.is_main_process():
            write_text(Path(cfg.OUTPUT_DIR, "config.yaml"), cfg.dump())

        pictures = (self.max_iter - self.start_iter) * cfg.SOLVER.IMS_PER_BATCH
        side = min(max(cfg.INPUT.MIN_SIZE_TRAIN), cfg.INPUT.MAX_SIZE_TRAIN)
        pixels = pictures / comm.get_world_size() * side**2 * 4 / 3
        compiled = isinstance(self.model, FSAF) and should_compile(
            cfg.MODEL.FSAF.COMPILE, device, pixels
        )
        if compiled:
            self._trainer.compile()
        dtype = str(network_dtype(device, cfg.MODEL.FSAF.PRECISION)).removeprefix("torch.")
        logger.info(
            f"Training for {self.max_iter} steps of {cfg.SOLVER.IMS_PER_BATCH} pictures at rate "
            f"{cfg.SOLVER.BASE_LR:g}, on {device.type} in {dtype}"
            + (", after some minutes of compiling." if compiled else ".")
        )
        return super().train()

    def run_step(self) -> None:
        start = time.perf_counter()
        inputs = self._trainer.next_batch()
        self.storage.put_scalar("data_time", time.perf_counter() - start)
        self._losses.add(self._trainer(inputs), inputs)

    def state_dict(self) -> dict[str, Any]:
        """All but the weights that an exact resume needs."""
        normalizer = getattr(self._normalizer_owner(), "loss_normalizer", None)
        return TrainerBase.state_dict(self) | {
            "_trainer": {"iteration": self.iter, "optimizer": self.optimizer.state_dict()},
            "seed": self.cfg.SEED,
            "class_names": list(self.cfg.MODEL.FSAF.CLASS_NAMES),
            "loss_normalizer": None if normalizer is None else float(normalizer),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._check_resumable(state)
        TrainerBase.load_state_dict(self, state)
        # Momentum comes from the checkpoint; rates and the other settings from the config.
        momentum = state["_trainer"]["optimizer"]["state"]
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": momentum})
        groups = self.optimizer.param_groups
        self.scheduler.base_lrs = [group["initial_lr"] for group in groups]
        for group, rate in zip(groups, self.scheduler.get_lr(), strict=True):
            group["lr"] = rate

        if (normalizer := state["loss_normalizer"]) is not None:
            owner = self._normalizer_owner()
            on_device = torch.tensor(normalizer, device=self.model.device)
            owner.loss_normalizer = normalizer if owner is self.model else on_device
        self.cfg.SEED = state["seed"]
        batches = getattr(self.data_loader, "batch_sampler", None)
        if isinstance(batches, TrainingBatches):
            batches.seed, batches.start = state["seed"], self.iter + 1

    def _normalizer_owner(self) -> Any:
        """What keeps the running count of positives: the anchor-based branch, or FCOS itself."""
        return getattr(self.model, "anchor_branch", None) or self.model

    def _check_resumable(self, state: dict[str, Any]) -> None:
        if "seed" not in state:
            problem = "another trainer wrote it"
        elif state["class_names"] != list(self.cfg.MODEL.FSAF.CLASS_NAMES):
            problem = f"it has other classes than the data: {some_of(state['class_names'])}"
        elif state["iteration"] >= self.max_iter:
            problem = f"it has done {state['iteration'] + 1} steps, more than SOLVER.MAX_ITER"
        else:
            return
        raise UserError(
            f"Cannot resume the run in {self.cfg.OUTPUT_DIR}: {problem}. To start from its "
            "weights, set MODEL.WEIGHTS to its checkpoint and train into a new folder."
        )

    @classmethod
    def test(cls, cfg: CfgNode, model: nn.Module, evaluators: Any = None) -> Any:
        return super().test(cfg, with_test_augmentation(cfg, model), evaluators)

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        return build_optimizer(cfg, model)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Any:
        return build_train_loader(cfg)

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> Any:
        loader = build_test_loader(cfg, dataset_name)
        return WithProgress(loader, "Evaluating") if comm.is_main_process() else loader

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> Evaluator:
        name = registered_name(dataset_name, "val", cfg.MODEL.FSAF.CLASS_NAMES)
        folder = Path(cfg.OUTPUT_DIR, "inference", name if len(cfg.DATASETS.TEST) > 1 else "")
        return Evaluator(name, folder, cfg.TEST.DETECTIONS_PER_IMAGE)


def refuse_to_overwrite(folder: Path) -> None:
    traces = [*folder.glob("model_*.pth"), *folder.glob("metrics.json")]
    if any(file.stat().st_size for file in traces):
        raise UserError(
            f"{folder} already holds a run. Continue it with --resume, or choose another folder."
        )
