"""Builds the optimizer, in PyTorch's fused form, and the course of its rate."""

from itertools import product
from typing import Any

import torch
from detectron2 import solver as detectron2_solver
from detectron2.config import CfgNode
from detectron2.solver.build import get_default_optimizer_params, maybe_add_gradient_clipping
from fvcore.common import param_scheduler
from torch import nn

from .muon import Muon

OPTIMIZERS = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW, "muon": Muon, "muon_head": Muon}
OUTPUT_LAYERS = ("fsaf_head.", "head.cls_score.", "head.bbox_pred.", "head.ctrness.")
FLAT_LINEAR, FLAT_SHARE = "WarmupFlatLinearLR", 0.6
LR_SCHEDULERS = ("WarmupMultiStepLR", "WarmupCosineLR", FLAT_LINEAR)


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    solver = cfg.SOLVER
    named = list(model.named_parameters())
    backbone = {p for name, p in named if name.startswith("backbone.bottom_up.")}
    hidden = {p for name, p in named if p.dim() == 4 and not name.startswith(OUTPUT_LAYERS)}
    for_muon = {"muon": hidden, "muon_head": hidden - backbone}.get(solver.OPTIMIZER, set())

    groups = []
    detectron2_groups = get_default_optimizer_params(
        model,
        base_lr=solver.BASE_LR,
        weight_decay_norm=solver.WEIGHT_DECAY_NORM,
        bias_lr_factor=solver.BIAS_LR_FACTOR,
        weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
    )
    for group, in_backbone, muon in product(detectron2_groups, (False, True), (False, True)):
        members = [
            p for p in group["params"] if (p in backbone, p in for_muon) == (in_backbone, muon)
        ]
        rate = group["lr"] * (solver.BACKBONE_LR_FACTOR if in_backbone else 1)
        if members:
            groups.append(group | {"params": members, "lr": rate, "muon": muon})

    options: dict[str, Any] = {"betas": (solver.MOMENTUM, 0.999)}
    if solver.OPTIMIZER == "sgd":
        options = {"momentum": solver.MOMENTUM, "nesterov": solver.NESTEROV}
    return maybe_add_gradient_clipping(cfg, OPTIMIZERS[solver.OPTIMIZER])(
        groups, lr=solver.BASE_LR, weight_decay=solver.WEIGHT_DECAY, fused=True, **options
    )


def build_lr_scheduler(cfg: CfgNode, optimizer: torch.optim.Optimizer) -> Any:
    solver = cfg.SOLVER
    if solver.LR_SCHEDULER_NAME != FLAT_LINEAR:
        return detectron2_solver.build_lr_scheduler(cfg, optimizer)
    course = param_scheduler.CompositeParamScheduler(
        [param_scheduler.ConstantParamScheduler(1), param_scheduler.LinearParamScheduler(1, 0)],
        lengths=[FLAT_SHARE, 1 - FLAT_SHARE],
        interval_scaling=["rescaled", "rescaled"],
    )
    warmed = detectron2_solver.WarmupParamScheduler(
        course, solver.WARMUP_FACTOR, solver.WARMUP_ITERS / solver.MAX_ITER, solver.WARMUP_METHOD
    )
    return detectron2_solver.LRMultiplier(optimizer, warmed, solver.MAX_ITER)
