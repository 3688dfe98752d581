"""FSAF and Detectron2's RetinaNet, as configs whose checkpoints hold the same weights."""

import logging
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data.datasets import register_coco_instances
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances

import fsaf.modeling  # noqa: F401  (registers the META_ARCH)
from fsaf.checkpoint import Checkpointer
from fsaf.checkpoint.stored import write_checkpoint
from fsaf.config import as_overrides, load_config
from fsaf.data.mapper import Mapper
from fsaf.runtime import FastPath

from .common import Workload, raise_scores


def is_peer(contender: str) -> bool:
    return contender.startswith("RetinaNet")


def require_fast_path(path: FastPath | None) -> None:
    """A timing under the wrong name would be worse than none."""
    if path and path.dropped:
        raise RuntimeError(f"The fast path failed its check: {list(path.dropped.values())}")


def config(contender: str, workload: Workload) -> CfgNode:
    logging.disable(logging.WARNING)
    settings = {
        "MODEL.DEVICE": workload.device,
        "MODEL.WEIGHTS": workload.backbone,
        "MODEL.META_ARCHITECTURE": "RetinaNet" if is_peer(contender) else "FSAF",
        "MODEL.RETINANET.NUM_CLASSES": workload.classes,
        "MODEL.FSAF.ANCHOR_BASED": "anchor-free" not in contender,
        "MODEL.FSAF.COMPILE": "always" if "compiled" in contender else "never",
        "MODEL.FSAF.PRECISION": "float32" if "float32" in contender else "auto",
        "SOLVER.AMP.ENABLED": "AMP" in contender,
        "SOLVER.BASE_LR": 1e-6,  # The weights stay as they are, and so does the work.
        "SOLVER.IMS_PER_BATCH": workload.images,
        "SOLVER.IMS_PER_PASS": 0,
        "DATASETS.TEST": (),
        "OUTPUT_DIR": str(Path(workload.folder, "output")),
        "SEED": 0,
    }
    for part in ("TRAIN", "TEST"):
        settings[f"INPUT.MIN_SIZE_{part}"] = min(workload.height, workload.width)
        settings[f"INPUT.MAX_SIZE_{part}"] = max(workload.height, workload.width)
    return load_config("fsaf_R_50_FPN_1x", as_overrides(settings))


def untrained(cfg: CfgNode) -> Any:
    torch.manual_seed(0)
    model = build_model(cfg)
    Checkpointer(model, cfg).load(cfg.MODEL.WEIGHTS)
    return in_best_layout(model, cfg)


def in_best_layout(model: Any, cfg: CfgNode) -> Any:
    return model.to(memory_format=torch.channels_last) if cfg.SOLVER.AMP.ENABLED else model


def as_if_trained(contender: str, workload: Workload) -> CfgNode:
    """With weights under which 2,000 anchor pairs and 500 cell pairs pass the threshold."""
    file = Path(workload.folder, f"{workload.classes} {workload.height} {workload.width}.pth")
    if not file.exists():
        cfg = config("FSAF, float32", workload)
        cfg.MODEL.FSAF.CLASS_NAMES = [str(k) for k in range(workload.classes)]
        model = untrained(cfg).eval()
        model.weights_guard.release_if_learning()
        image = Mapper(cfg, False).from_image(workload.image())
        for layer, passing in ((model.head.cls_score, 2000), (model.fsaf_head.cls_logits, 500)):
            raise_scores(layer, lambda: model([image]), passing)
        assert len(model([image])[0]["instances"]) > 10, "NMS should have had to choose"
        write_checkpoint(file, model, cfg)
    cfg = config(contender, workload)
    cfg.MODEL.WEIGHTS = str(file)
    return cfg


def plus_size(size: str, workload: Workload) -> Path:
    """A checkpoint of `--size fast` or `accurate`, under which about 500 boxes reach NMS."""
    names = [str(k) for k in range(workload.classes)]
    settings = {"MODEL.RETINANET.NUM_CLASSES": len(names), "MODEL.FSAF.CLASS_NAMES": names}
    cfg = load_config(f"fsaf_plus_{size}", as_overrides(settings | {"MODEL.WEIGHTS": ""}))
    torch.manual_seed(0)
    model, image = build_model(cfg).eval(), Mapper(cfg, False).from_image(workload.array())
    model.weights_guard.release_if_learning()
    raise_scores(model.fsaf_head.cls_logits, lambda: model([image]), 500)
    model.fsaf_head.cls_logits.bias.data += 1  # Box voting takes as much from such vague boxes.
    write_checkpoint(file := Path(workload.folder, f"{size}.pth"), model, cfg)
    return file


def inputs(workload: Workload) -> list[dict[str, Any]]:
    size = (workload.height, workload.width)
    return [
        {"image": image, "instances": Instances(size, gt_boxes=Boxes(boxes), gt_classes=classes)}
        for image, boxes, classes in workload.batch()
    ]


def registered(folder: Path) -> tuple[str]:
    register_coco_instances("files", {}, str(folder / "data.json"), str(folder))
    return ("files",)


def prepare(contender: str, workload: Workload) -> list[float]:
    as_if_trained(contender, workload)
    return []
