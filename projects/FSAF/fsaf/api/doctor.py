"""`fsaf doctor`: what this machine has, whether the fast path works on it, and how fast it is."""

import gc
import itertools
import math
import platform
import shutil
import statistics
import time
import traceback
from collections.abc import Callable
from typing import Any

import detectron2
import torch
import torchvision
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer, SimpleTrainer
from detectron2.modeling import build_model
from detectron2.modeling.backbone import BottleneckBlock
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

from .. import __version__
from ..config import as_overrides, load_config, variant
from ..console import logger, speaking
from ..errors import UserError
from ..modeling.batch import Inputs
from ..modeling.fast_prediction import CALLS_BEFORE_CHECK
from ..planning.requirements import check_device, check_for_training
from ..runtime import (
    FastPath,
    Route,
    network_dtype,
    own_generators,
    reuse_freed_memory,
    trial,
    wanted_route,
)
from ..runtime.memory import SHARED_MEMORY
from ..training.optimizer import build_optimizer
from ..training.step import Gradients, Step
from .options import Settings, with_options

CONFIG = "fsaf_R_50_FPN_1x"
SIZES = {"cuda": (800, 1333), "cpu": (256, 320)}
SECONDS = 110  # for all of it, unless the user asks for compiled code
SECONDS_PER_TIMING = 1
# Compiling takes minutes, and far less for a network of a few layers with the same losses.
SMALL_NETWORK = {
    "MODEL.BACKBONE.NAME": "build_tiny_resnet_fpn_backbone",
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 16,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.RETINANET.NUM_CONVS": 1,
}


@speaking()
def doctor(
    *, device: str | int | None = None, settings: Settings | None = None, started: float = 0
) -> None:
    """Print what a bug report needs. Raises `UserError` if training cannot work.

    Args:
        started: the `time.time()` from which its two minutes count; by default, now.
    """
    deadline = (started or time.time()) + SECONDS
    logger.info(_versions())
    cfg = load_config(CONFIG, as_overrides(with_options(settings, device)))
    check_device(cfg)
    check_for_training(cfg)
    where = torch.device(cfg.MODEL.DEVICE)
    try:
        with own_generators(where, seed=0):
            _examine(cfg, where, deadline)
    except UserError:
        raise
    except Exception as error:  # A broken installation raises nearly anything.
        logger.info(traceback.format_exc())
        raise UserError(f"Training cannot work here: {trial.in_one_line(error)}") from error
    logger.info("Training works here.")


def _examine(cfg: CfgNode, device: torch.device, deadline: float) -> None:
    keys = cfg.MODEL.FSAF
    dtype = network_dtype(device, keys.PRECISION, cfg.SOLVER.AMP.ENABLED)
    logger.info(_machine(device))
    scaled = ", with loss scaling" * (dtype == torch.float16)
    logger.info(f"Precision: {str(dtype).removeprefix('torch.')}{scaled}")
    if device.type == "cpu":
        reuse_freed_memory()

    batch = _batch(*SIZES[device.type], device)
    ours = _try_fsaf(cfg, batch, dtype)
    gc.collect()  # The GPU may have room for only one model.
    height, width = SIZES[device.type]
    logger.info(f"Beside Detectron2's RetinaNet in float32, untrained, at {height}×{width}:")
    try:
        theirs = _time_retinanet(cfg, batch)
    except Exception as error:  # which does not keep FSAF from training
        logger.info(f"  RetinaNet failed: {trial.in_one_line(error)}")
        theirs = math.nan, math.nan
    for work, our, their in zip(("A step of 2 images", "A prediction"), ours, theirs, strict=True):
        logger.info(f"  {work}: {our:.1f} ms against {their:.1f} ms, {their / our:.1f}×")
    if keys.COMPILE != "always":
        logger.info(f"Compiled code: {_verdict_on_compiler(cfg, batch, dtype, deadline)}")


def _try_fsaf(cfg: CfgNode, batch: Inputs, dtype: torch.dtype) -> tuple[float, float]:
    """Prints the verdicts of a run's own checks. Returns a step's and a prediction's time."""
    model, keys, device = _untrained(cfg), cfg.MODEL.FSAF, torch.device(cfg.MODEL.DEVICE)
    route = wanted_route(device, keys.COMPILE, keys.CUDA_GRAPHS)
    optimizer = build_optimizer(_standing_still(cfg), model)
    step = Step(model, [], optimizer, cfg.SOLVER.MAX_GRAD_NORM, dtype=dtype, route=route)
    if not math.isfinite(sum(step(batch).values())):
        raise UserError("Training cannot work here: the first step's loss is not finite.")
    step_time = _milliseconds(lambda: step(batch), device)

    model.eval()
    for _ in range(CALLS_BEFORE_CHECK * route.graphs):
        model(batch[:1])
    prediction_time = _milliseconds(lambda: model(batch[:1]), device)
    model.set_score_threshold(0)  # Untrained weights pass no other, and NMS must work too.
    model(batch[:1])

    paths = {"training": step.fast_path, "prediction": model.fast_prediction.path}
    for purpose, path in paths.items():
        logger.info(f"CUDA graphs for {purpose}: {_verdict_on_graphs(path, cfg)}")
    if route.compiled:
        for purpose, path in paths.items():
            logger.info(f"Compiled code for {purpose}: {_verdict(path, 'compiled')}")
    return step_time, prediction_time


def _versions() -> str:
    versions = {
        "FSAF": __version__,
        "Python": platform.python_version(),
        "PyTorch": torch.__version__,
        "torchvision": torchvision.__version__,
        "Detectron2": detectron2.__version__,
        "CUDA": torch.version.cuda,
    }
    if torch.cuda.is_available():
        versions["cuDNN"] = torch.backends.cudnn.version()
        if torch.distributed.is_nccl_available():
            versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    listed = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    lines = [f"Versions: {listed}", f"System: {platform.platform()}"]
    if shutil.which("nvidia-smi") and not torch.cuda.is_available():
        cause = "cannot use it" if torch.version.cuda else "is a build for the CPU"
        lines.append(f"NVIDIA's driver is installed, but this PyTorch {cause}.")
    return "\n".join(lines)


def _machine(device: torch.device) -> str:
    parts = [trial.device_name(device)]
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        parts += [f"{gpu.total_memory / 1e9:.0f} GB", f"compute capability {gpu.major}.{gpu.minor}"]
        parts.append(f"one of {torch.cuda.device_count()}")
    parts.append(f"threads: {torch.get_num_threads()}")
    if SHARED_MEMORY.is_dir():
        parts.append(
            f"free in {SHARED_MEMORY}: {shutil.disk_usage(SHARED_MEMORY).free / 1e9:.2f} GB"
        )
    return f"Device: {', '.join(parts)}"


def _verdict(path: FastPath, part: str) -> str:
    """On the routes that have this part: "compiled" or "graphs"."""
    if getattr(path.route, part):
        return f"passed. The largest errors: {path.agreement}."
    reasons = [reason for route, reason in path.dropped.items() if getattr(route, part)]
    return f"failed, so runs go without: {reasons[-1]}"


def _verdict_on_graphs(path: FastPath, cfg: CfgNode) -> str:
    if not cfg.MODEL.FSAF.CUDA_GRAPHS:
        return "turned off by MODEL.FSAF.CUDA_GRAPHS."
    if not wanted_route(torch.device(cfg.MODEL.DEVICE), "never", graphs=True).graphs:
        return "not used on a CPU."
    if path.route.graphs and not path.graphs:
        return "not used, since too little memory is free."
    return _verdict(path, "graphs")


def _verdict_on_compiler(cfg: CfgNode, batch: Inputs, dtype: torch.dtype, deadline: float) -> str:
    """Only a child process can be stopped in time, so this is the check's trial alone."""
    device, keys = torch.device(cfg.MODEL.DEVICE), cfg.MODEL.FSAF
    in_full = "`--set MODEL.FSAF.COMPILE always` checks it in full, which takes minutes."
    if keys.COMPILE == "never":
        return "turned off by MODEL.FSAF.COMPILE."
    if not wanted_route(device, keys.COMPILE, graphs=False, pixels=math.inf).compiled:
        where = "on a CPU" if device.type == "cpu" else "without Triton and gcc"
        return f"not used {where}. {in_full}"
    model = _untrained(variant(cfg, SMALL_NETWORK))
    work, arguments = Gradients(model, dtype), model.training_batch(batch)
    gc.collect()
    torch.cuda.empty_cache()
    try:
        if trial.run_trial(work, Route(compiled=True), arguments, max(deadline - time.time(), 0)):
            return "passed, on a small network. A long run checks its own."
        return f"not decided: the GPU has no room for a second process. {in_full}"
    except trial.UnfinishedTrial as error:
        return f"not decided: {error}. {in_full}"
    except trial.FailedTrial as error:
        return f"failed, so runs go without: {error}"


def _time_retinanet(cfg: CfgNode, batch: Inputs) -> tuple[float, float]:
    cfg = _standing_still(variant(cfg, {"MODEL.META_ARCHITECTURE": "RetinaNet"}))
    peer = _untrained(cfg)
    trainer = SimpleTrainer(
        peer, itertools.repeat(batch), DefaultTrainer.build_optimizer(cfg, peer)
    )
    with EventStorage():
        step_time = _milliseconds(trainer.run_step, peer.device)
    peer.eval()
    with torch.no_grad():
        return step_time, _milliseconds(lambda: peer(batch[:1]), peer.device)


def _standing_still(cfg: CfgNode) -> CfgNode:
    """Noise could make training diverge, which would say nothing about the machine."""
    return variant(cfg, {"SOLVER.BASE_LR": 0.0})


def _untrained(cfg: CfgNode) -> Any:
    model = build_model(cfg)
    for block in model.modules():
        if isinstance(block, BottleneckBlock):  # At random, activations would outgrow float16.
            block.conv3.weight.data.mul_(0.1)
    return model


def _batch(height: int, width: int, device: torch.device) -> Inputs:
    """Two images of noise, with boxes of sizes for several levels."""
    batch, extent = [], torch.tensor([width, height])
    for _ in range(2):
        image = torch.randint(256, (3, height, width), dtype=torch.uint8)
        sides = extent * torch.logspace(-1.2, -0.1, 7)[:, None]
        corners = (extent - sides) * torch.rand(7, 2)
        boxes, classes = Boxes(torch.cat([corners, corners + sides], 1)), torch.zeros(7).long()
        instances = Instances((height, width), gt_boxes=boxes, gt_classes=classes)
        image = image.pin_memory() if device.type == "cuda" else image  # as the loader's are
        batch.append({"image": image, "instances": instances})
    return batch


def _milliseconds(call: Callable[[], Any], device: torch.device) -> float:
    """The median, after one turn to warm up. A GPU runs behind the host, so its turns are long."""
    calls, samples = 10 if device.type == "cuda" else 1, list[float]()
    while len(samples) < 3 or sum(samples[1:]) < SECONDS_PER_TIMING:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        samples.append(time.perf_counter() - start)
    return 1000 * statistics.median(samples[1:]) / calls
