"""A training step by itself, the whole trainer, and its loader."""

import itertools
import shutil
from collections.abc import Callable
from typing import Any

import torch
from detectron2.engine import AMPTrainer, DefaultTrainer, HookBase, SimpleTrainer
from detectron2.utils.events import EventStorage
from torch.utils.flop_counter import FlopCounterMode

import fsaf
from fsaf.runtime import network_dtype, reuse_freed_memory, wanted_route
from fsaf.runtime.capture import GraphCache
from fsaf.training.step import Step

from . import models
from .common import Workload


def step(contender: str, workload: Workload) -> list[float]:
    """From a batch on the host to updated weights."""
    cfg, batch = models.config(contender, workload), models.inputs(workload)
    model = models.untrained(cfg)
    if models.is_peer(contender) or "SimpleTrainer" in contender:
        kind = AMPTrainer if cfg.SOLVER.AMP.ENABLED else SimpleTrainer
        trainer = kind(model, itertools.repeat(batch), DefaultTrainer.build_optimizer(cfg, model))
        with EventStorage():
            return workload.repeat(trainer.run_step)

    if workload.device == "cpu":  # as fsaf.Trainer and its loader do
        reuse_freed_memory()
    else:
        batch = [entry | {"image": entry["image"].pin_memory()} for entry in batch]
    keys, optimizer = cfg.MODEL.FSAF, fsaf.Trainer.build_optimizer(cfg, model)
    dtype = network_dtype(model.device, keys.PRECISION)
    route = wanted_route(model.device, keys.COMPILE, keys.CUDA_GRAPHS)
    ours = Step(model, [], optimizer, cfg.SOLVER.MAX_GRAD_NORM, dtype=dtype, route=route)
    times = workload.repeat(lambda: ours(batch))
    models.require_fast_path(ours.fast_path)
    return times


@torch.no_grad()
def selection(contender: str, workload: Workload) -> list[float]:
    model = models.untrained(models.config(contender, workload))
    objects, predictions, _ = model.inspect_selection(models.inputs(workload))

    def select(boxes: torch.Tensor) -> torch.Tensor:
        return model.fsaf_head.select_levels(predictions, objects._replace(boxes=boxes)).levels

    if workload.device != "cuda":
        return workload.repeat(lambda: select(objects.boxes))
    graphs = GraphCache(select, model.device)
    graphs(objects.boxes)
    graphs.record(sightings=1)
    return workload.repeat(lambda: graphs(objects.boxes))


def step_at_peak(contender: str, workload: Workload) -> list[float]:
    """The step's arithmetic, with plain convolutions, at the rate of a large matrix product."""
    model = models.untrained(models.config("FSAF, float32", workload))
    with FlopCounterMode(display=False) as counter:
        torch.autograd.backward(list(model(models.inputs(workload)).values()))
    side, dtype = 8192 if workload.device == "cuda" else 2048, network_dtype(model.device, "auto")
    matrix = torch.randn(side, side, device=model.device, dtype=dtype)
    products = counter.get_total_flops() / (2 * side**3)
    return [products * sample for sample in workload.repeat(lambda: matrix @ matrix)]


class _Clock(HookBase):
    def __init__(self, now: Callable[[], float], block: int) -> None:
        self._now, self._block = now, block
        self.times: list[float] = []

    def after_step(self) -> None:
        if (self.trainer.iter + 1) % self._block == 0:
            self.times.append(self._now())


def trainer(contender: str, workload: Workload) -> list[float]:
    """What train_net.py runs, with its loader, hooks and writers. The first quarter warms up."""
    block, files = (100, 512) if workload.device == "cuda" else (1, 28)
    cfg = models.as_if_trained(contender, workload)
    cfg.DATASETS.TRAIN, cfg.SOLVER.MAX_ITER = models.registered(workload.files(files)), 8 * block
    cfg.SOLVER.STEPS, cfg.SOLVER.WARMUP_ITERS = (), 1
    shutil.rmtree(cfg.OUTPUT_DIR, ignore_errors=True)
    running = (DefaultTrainer if models.is_peer(contender) else fsaf.Trainer)(cfg)
    models.in_best_layout(running.model, cfg)
    running.resume_or_load(resume=False)
    # Looks at the levels and the last save take a share of a real run, not of one this short.
    brief = ("LevelTracker", "PeriodicCheckpointer")
    running._hooks = [hook for hook in running._hooks if type(hook).__name__ not in brief]
    running.register_hooks([clock := _Clock(workload.now, block)])
    running.train()
    models.require_fast_path(getattr(running._trainer, "fast_path", None))
    return [1000 * (b - a) / block for a, b in itertools.pairwise(clock.times[1:])]


def loader(contender: str, workload: Workload) -> list[float]:
    """Per image, through one worker."""
    cfg = models.config(contender, workload)
    cfg.DATASETS.TRAIN = models.registered(workload.files(4 if workload.photo else 28))
    cfg.DATALOADER.NUM_WORKERS, count = 1, 5 if workload.photo else 50
    kind: Any = DefaultTrainer if models.is_peer(contender) else fsaf.Trainer
    batches = iter(kind.build_train_loader(cfg))
    return workload.repeat(
        lambda: sum(map(len, itertools.islice(batches, count))), count * workload.images
    )
