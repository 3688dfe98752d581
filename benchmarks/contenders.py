"""What speed.py times: each model, set up as its users would run it, on the same inputs."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from detectron2.engine import AMPTrainer, DefaultTrainer, SimpleTrainer
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

import fsaf
from fsaf.acceleration import reuse_freed_memory
from fsaf.config import load_config
from fsaf.engine.step import Step

RETINANET, RETINANET_AMP = "RetinaNet", "RetinaNet, AMP and channels-last"
FSAF, FSAF_COMPILED = "FSAF", "FSAF, compiled"
# Pairs above the score threshold, so that NMS has work. An untrained head would give it none.
CANDIDATES = {"head.cls_score": 2000, "fsaf_head.cls_logits": 500}


@dataclass(frozen=True)
class Workload:
    device: str
    height: int
    width: int
    pictures: int
    boxes: int
    weights: str

    def batch(self) -> list[dict[str, Any]]:
        torch.manual_seed(0)
        extent = torch.tensor([self.width, self.height])
        batch = []
        for _ in range(self.pictures):
            sides = 16 * (extent / 20) ** torch.rand(self.boxes, 2)
            corner = (extent - sides) * torch.rand(self.boxes, 2)
            instances = Instances(
                (self.height, self.width),
                gt_boxes=Boxes(torch.cat([corner, corner + sides], dim=1)),
                gt_classes=torch.randint(80, (self.boxes,)),
            )
            image = torch.randint(256, (3, self.height, self.width), dtype=torch.uint8)
            batch.append({"image": image, "instances": instances})
        return batch


def contenders(device: str) -> list[str]:
    """Detectron2's mixed precision is for GPUs only, and only there does FSAF compile by itself."""
    return (
        [RETINANET, RETINANET_AMP, FSAF, FSAF_COMPILED] if device == "cuda" else [RETINANET, FSAF]
    )


def _build(contender: str, workload: Workload) -> tuple[CfgNode, Any]:
    cfg = load_config("fsaf_R_50_FPN_1x", ["MODEL.DEVICE", workload.device])
    cfg.SOLVER.BASE_LR = 1e-6  # The weights stay as they are, and so does the work.
    cfg.MODEL.FSAF.COMPILE = "always" if contender == FSAF_COMPILED else "never"
    torch.manual_seed(0)
    model = build_model(cfg)
    DetectionCheckpointer(model).load(workload.weights)
    model.weights_guard.release_if_learning()  # An untrained head will do for timing.
    if contender in (RETINANET, RETINANET_AMP):
        weights = {k: v for k, v in model.state_dict().items() if not k.startswith("fsaf_head.")}
        cfg.MODEL.META_ARCHITECTURE = "RetinaNet"
        model = build_model(cfg)
        model.load_state_dict(weights)
    if contender == RETINANET_AMP:
        model.to(memory_format=torch.channels_last)
    return cfg, model


def training_step(contender: str, workload: Workload) -> Callable[[], Any]:
    """From a batch on the host to updated weights."""
    cfg, model = _build(contender, workload)
    batch = workload.batch()
    if contender in (RETINANET, RETINANET_AMP):
        kind = AMPTrainer if contender == RETINANET_AMP else SimpleTrainer
        trainer = kind(model, itertools.repeat(batch), DefaultTrainer.build_optimizer(cfg, model))

        def run_step() -> None:
            with EventStorage():
                trainer.run_step()

        return run_step

    # As fsaf.Trainer and its loader do.
    if workload.device == "cpu":
        reuse_freed_memory()
    else:
        batch = [entry | {"image": entry["image"].pin_memory()} for entry in batch]
    step = Step(model, [], fsaf.Trainer.build_optimizer(cfg, model), cfg.SOLVER.MAX_GRAD_NORM)
    if contender == FSAF_COMPILED:
        step.compile()
    return lambda: step(batch)


def prediction(contender: str, workload: Workload) -> Callable[[], Any]:
    """The model's call on one picture on the host, with decoding and NMS."""
    _, model = _build(contender, workload)
    picture = [{"image": workload.batch()[0]["image"]}]
    _raise_scores(model.eval(), picture)

    @torch.no_grad()
    @torch.autocast(workload.device, enabled=contender == RETINANET_AMP)
    def predict() -> Instances:
        return model(picture)[0]["instances"]

    assert len(predict()) == 100, "NMS should have had to choose"
    return predict


@torch.no_grad()
def _raise_scores(model: Any, picture: list[dict[str, Any]]) -> None:
    pyramid = model.backbone(model.preprocess_image(picture).tensor)
    towers = [model.head.cls_subnet(pyramid[name]) for name in model.head_in_features]
    threshold = -math.log(1 / model.test_score_thresh - 1)
    for name, conv in model.named_modules():
        if name in CANDIDATES:
            logits = torch.cat([conv(x).flatten() for x in towers])
            gain = (
                1 / logits.std()
            )  # spread out as a trained head's are, or half precision would tie
            lowest = logits.topk(CANDIDATES[name]).values[-1]
            conv.weight.mul_(gain)
            conv.bias.sub_(lowest).mul_(gain).add_(threshold)
