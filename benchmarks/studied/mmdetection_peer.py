"""MMDetection under its own runner, pipeline and loss: python THIS_FILE fsaf|gfl FOLDER.

FOLDER holds the planned config, the backbone and the data lists, and gets detections.pth.
"""

import json
import re
import runpy
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import mmdet
import torch
import yaml
from mmdet.registry import MODELS
from mmdet.utils import register_all_modules
from mmengine import Config
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner

MUON = Path(__file__).parents[2] / "projects/FSAF/fsaf/training/muon.py"  # It needs only PyTorch.


def build_model(detector: str, ours: Any, folder: Path) -> Any:
    stock = Path(mmdet.__file__).parent / f".mim/configs/{detector}/{detector}_r50_fpn_1x_coco.py"
    model, width = Config.fromfile(stock).model, ours.FPN.OUT_CHANNELS
    model.backbone.update(depth=ours.RESNETS.DEPTH, frozen_stages=ours.BACKBONE.FREEZE_AT - 1)
    model.backbone.init_cfg.checkpoint = str(folder / "backbone.pth")
    stages = [ours.RESNETS.RES2_OUT_CHANNELS * 2**n for n in range(4)]
    norm = {"type": "GN", "num_groups": 32} if ours.FPN.NORM == "GN" else None
    model.neck.update(in_channels=stages, out_channels=width, norm_cfg=norm)
    model.bbox_head.update(in_channels=width, feat_channels=width)
    model.bbox_head.update(
        num_classes=ours.RETINANET.NUM_CLASSES, stacked_convs=ours.RETINANET.NUM_CONVS
    )
    return MODELS.build(model)


def build_optimizer(solver: Any, model: Any) -> OptimWrapper:
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        backbone, is_norm = name.startswith("backbone."), ".gn." in name or ".bn" in name
        hidden = parameter.dim() == 4 and not (backbone or re.search(r"\.(retina|gfl)_", name))
        rate = solver.BASE_LR * (solver.BACKBONE_LR_FACTOR if backbone else 1)
        groups[rate, solver.WEIGHT_DECAY * (not is_norm), hidden].append(parameter)
    listed = [
        {"params": x, "lr": r, "weight_decay": d, "muon": m} for (r, d, m), x in groups.items()
    ]
    if solver.OPTIMIZER == "sgd":
        optimizer = torch.optim.SGD(listed, momentum=solver.MOMENTUM)
    else:
        optimizer = runpy.run_path(str(MUON))["Muon"](listed)
    return OptimWrapper(optimizer, clip_grad={"max_norm": solver.MAX_GRAD_NORM})


def schedule(solver: Any) -> list[dict[str, Any]]:
    warm_up = {"type": "LinearLR", "start_factor": solver.WARMUP_FACTOR, "end": solver.WARMUP_ITERS}
    decay = {"type": "MultiStepLR", "milestones": solver.STEPS}
    if solver.LR_SCHEDULER_NAME == "WarmupCosineLR":
        decay = {"type": "CosineAnnealingLR", "begin": solver.WARMUP_ITERS, "end": solver.MAX_ITER}
    return [part | {"by_epoch": False} for part in (warm_up, decay)]


def loader(ours: Any, file: Path, training: bool) -> dict[str, Any]:
    keys = ours.INPUT
    scale = (keys.MAX_SIZE_TEST, keys.MIN_SIZE_TEST)
    scale = (keys.MAX_SIZE_TRAIN, *keys.MIN_SIZE_TRAIN) if training else scale
    crop = {"type": "RandomCrop", "crop_type": keys.CROP.TYPE, "crop_size": keys.CROP.SIZE}
    steps = [
        {"type": "LoadImageFromFile"},
        {"type": "LoadAnnotations"},
        *[crop | {"allow_negative_crop": True}] * (training and keys.CROP.ENABLED),
        {"type": "Resize", "scale": scale, "keep_ratio": True, "backend": "pillow"},
        *[{"type": "RandomFlip", "prob": 0.5}] * training,
        {"type": "PackDetInputs"},
    ]
    return {
        "dataset": {"type": "BaseDetDataset", "ann_file": str(file), "pipeline": steps},
        "sampler": {
            "type": "InfiniteSampler" if training else "DefaultSampler",
            "shuffle": training,
        },
        "batch_sampler": {"type": "AspectRatioBatchSampler"} if training else None,
        "batch_size": ours.SOLVER.IMS_PER_BATCH if training else 1,
        "num_workers": ours.DATALOADER.NUM_WORKERS,
    }


def main(detector: str, folder: Path) -> None:
    register_all_modules()
    ours = Config(yaml.safe_load((folder / "config.yaml").read_text()))
    torch.manual_seed(ours.SEED)
    model = build_model(detector, ours.MODEL, folder)
    Runner(
        model,
        str(folder),
        train_dataloader=loader(ours, folder / "train.json", training=True),
        train_cfg={"by_epoch": False, "max_iters": ours.SOLVER.MAX_ITER},
        optim_wrapper=build_optimizer(ours.SOLVER, model),
        param_scheduler=schedule(ours.SOLVER),
        default_hooks={"checkpoint": None, "logger": {"type": "LoggerHook", "interval": 20}},
        log_processor={"by_epoch": False},
        randomness={"seed": ours.SEED},
        default_scope="mmdet",
    ).train()

    found = {}
    for batch in Runner.build_dataloader(loader(ours, folder / "val.json", training=False)):
        with torch.no_grad():
            (sample,) = model.eval().test_step(batch)
        fields = sample.pred_instances.cpu()
        found[sample.img_id] = (fields.bboxes, fields.scores, fields.labels)
    log = max(folder.glob("*/vis_data/scalars.json")).read_text().splitlines()
    seconds = statistics.median(json.loads(line)["time"] for line in log)
    (folder / "metrics.json").write_text(json.dumps({"iteration": 0, "time": seconds}) + "\n")
    torch.save(found, folder / "detections.pth")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
