"""Builds the optimizer, in PyTorch's fused form, and the course of its rate."""

from collections import defaultdict
from typing import Any

import torch
from detectron2 import solver as detectron2_solver
from detectron2.config import CfgNode
from detectron2.modeling.meta_arch.retinanet import RetinaNetHead
from detectron2.solver.build import get_default_optimizer_params, maybe_add_gradient_clipping
from fvcore.common import param_scheduler
from torch import nn

from ..modeling import FSAFHead
from ..modeling.backbones import pretrained_depths
from ..planning.schedule import FLAT_LINEAR, FLAT_SHARE
from .muon import Muon

OPTIMIZERS = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW, "muon": Muon, "muon_head": Muon}
NEW = -1  # in place of a depth, for a parameter that is not pretrained


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    solver = cfg.SOLVER
    depths = pretrained_depths(model.get_submodule("backbone"))
    hidden = {p for p in model.parameters() if p.dim() == 4} - _output_parameters(model)
    for_muon = {"muon": hidden, "muon_head": hidden - set(depths)}.get(solver.OPTIMIZER, set())

    groups = []
    for group in get_default_optimizer_params(
        model,
        base_lr=solver.BASE_LR,
        weight_decay_norm=solver.WEIGHT_DECAY_NORM,
        bias_lr_factor=solver.BIAS_LR_FACTOR,
        weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
    ):
        members = defaultdict(list)
        for parameter in group["params"]:
            members[depths.get(parameter, NEW), parameter in for_muon].append(parameter)
        for depth, muon in sorted(members):  # A stored run's groups are known by their order.
            factor = 1 if depth == NEW else solver.BACKBONE_LR_FACTOR * solver.LAYER_LR_DECAY**depth
            own = {"params": members[depth, muon], "lr": group["lr"] * factor, "muon": muon}
            groups.append(group | own)

    options: dict[str, Any] = {"betas": (solver.MOMENTUM, 0.999)}
    if solver.OPTIMIZER == "sgd":
        options = {"momentum": solver.MOMENTUM, "nesterov": solver.NESTEROV}
    elif OPTIMIZERS[solver.OPTIMIZER] is Muon:
        options["precision"] = cfg.MODEL.FSAF.PRECISION
    return maybe_add_gradient_clipping(cfg, OPTIMIZERS[solver.OPTIMIZER])(
        groups, lr=solver.BASE_LR, weight_decay=solver.WEIGHT_DECAY, fused=True, **options
    )


def _output_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Those of the layers that give scores and boxes, which Muon does not suit."""
    layers: list[nn.Module] = [x for x in model.modules() if isinstance(x, FSAFHead)]
    for head in (x for x in model.modules() if isinstance(x, RetinaNetHead)):
        layers += [x for x in head.children() if isinstance(x, nn.Conv2d)]  # beside the towers
    return {parameter for layer in layers for parameter in layer.parameters()}


def build_lr_scheduler(cfg: CfgNode, optimizer: torch.optim.Optimizer) -> Any:
    solver = cfg.SOLVER
    if solver.LR_SCHEDULER_NAME != FLAT_LINEAR:
        return detectron2_solver.build_lr_scheduler(cfg, optimizer)
    course = param_scheduler.CompositeParamScheduler(
        [param_scheduler.ConstantParamScheduler(1), param_scheduler.LinearParamScheduler(1, 0)],
        lengths=[FLAT_SHARE, 1 - FLAT_SHARE],
        interval_scaling=["rescaled", "rescaled"],
    )
    warm_up = min(solver.WARMUP_ITERS / solver.MAX_ITER, 0.999)  # The course ends before 1.
    warmed = detectron2_solver.WarmupParamScheduler(
        course, solver.WARMUP_FACTOR, warm_up, solver.WARMUP_METHOD
    )
    return detectron2_solver.LRMultiplier(optimizer, warmed, solver.MAX_ITER)
