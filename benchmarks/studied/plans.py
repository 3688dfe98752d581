"""The studies' rows, and the recipes that put them all on one network, input and schedule."""

import hashlib
import runpy
from pathlib import Path
from typing import Any, NamedTuple

import fsaf


class Row(NamedTuple):
    """A model to train. A peer takes its data, input and schedule from the config."""

    folder: str
    config: str
    settings: tuple[Any, ...] = ()  # KEY VALUE ..., over the recipe's
    peer: str = ""
    rules: Path | None = None  # the file that registers its selection rule


def _shipped(config: str) -> Row:
    return Row(config, config)


RETINANET, ANCHOR_FREE = "retinanet_R_50_FPN_1x", "fsaf_anchor_free_R_50_FPN_1x"
PLUS = "fsaf_plus_R_50_FPN_1x"
ROWS = {
    "RetinaNet": _shipped(RETINANET),
    "Anchor-free, heuristic": _shipped("fsaf_anchor_free_heuristic_R_50_FPN_1x"),
    "Anchor-free, online": _shipped(ANCHOR_FREE),
    "Both branches, heuristic": _shipped("fsaf_heuristic_R_50_FPN_1x"),
    "Both branches, online": _shipped("fsaf_R_50_FPN_1x"),
    "Detectron2's RetinaNet": Row("detectron2_retinanet", RETINANET, peer="detectron2"),
    "MMDetection's FSAF": Row("mmdetection_fsaf", RETINANET, peer="mmdetection"),
    "MMDetection's GFL": Row("mmdetection_gfl", RETINANET, peer="mmdetection"),
    "FCOS without centre-ness": _shipped("fcos_no_centerness_R_50_FPN_1x"),
    "FCOS": _shipped("fcos_R_50_FPN_1x"),
    "Anchor-free with centre-ness": _shipped("fsaf_anchor_free_centerness_R_50_FPN_1x"),
    "FSAF+": _shipped(PLUS),
}
STUDIES = {
    "ablation": list(ROWS)[:7],
    "centerness": [
        "FCOS without centre-ness",
        "FCOS",
        "Anchor-free, online",
        "Anchor-free with centre-ness",
    ],
    "levels": ["Anchor-free, online", "Both branches, online"],
    "plus": ["MMDetection's FSAF", "MMDetection's GFL", "FSAF+"],
}


def rows_for_rules(file: Path) -> dict[str, Row]:
    """An anchor-free row for each selection rule that a Python file registers."""
    if not file.is_file():
        raise fsaf.UserError(f"{file} is no file. Give one like examples/selection_rule.py.")
    known = dict(fsaf.SELECTION_REGISTRY)
    runpy.run_path(str(file))
    names = [name for name, _ in fsaf.SELECTION_REGISTRY if name not in known]
    if not names:
        raise fsaf.UserError(f"{file} registers no rule. See examples/selection_rule.py.")
    version = hashlib.sha256(file.read_bytes()).hexdigest()[:8]  # An edited rule trains anew.
    return {
        f"Anchor-free, {name}": Row(
            f"{name}-{version}", ANCHOR_FREE, ("MODEL.FSAF.SELECTION", name), rules=file.absolute()
        )
        for name in names
    }


RECIPES: dict[str, dict[str, Any]] = {
    "paper": {},  # for COCO
    "resnet50": {  # for a small dataset, on a GPU
        "INPUT.MIN_SIZE_TRAIN": 640,
        "INPUT.MAX_SIZE_TRAIN": 640,
        "INPUT.MIN_SIZE_TEST": 640,
        "INPUT.MAX_SIZE_TEST": 640,
        "SOLVER.IMS_PER_BATCH": 8,
        "SOLVER.IMS_PER_PASS": 0,
        "SOLVER.BASE_LR": 0.01,
        "SOLVER.EPOCHS": 24,
    },
    "slim": {  # for a small dataset, on a CPU core
        "MODEL.WEIGHTS": "hf://timm/resnet18.tv_in1k",
        "MODEL.BACKBONE.FREEZE_AT": 5,
        "MODEL.RESNETS.DEPTH": 18,
        "MODEL.RESNETS.RES2_OUT_CHANNELS": 64,
        "MODEL.FPN.OUT_CHANNELS": 64,
        "MODEL.FPN.NORM": "GN",
        "MODEL.RETINANET.NUM_CONVS": 2,
        "DATALOADER.NUM_WORKERS": 0,
        "INPUT.CROP.ENABLED": True,
        "INPUT.CROP.SIZE": [0.5, 0.5],
        "INPUT.MIN_SIZE_TRAIN": 256,
        "INPUT.MAX_SIZE_TRAIN": 320,
        "INPUT.MIN_SIZE_TEST": 352,
        "INPUT.MAX_SIZE_TEST": 512,
        "SOLVER.OPTIMIZER": "muon_head",
        "SOLVER.BASE_LR": 0.004,
        "SOLVER.BACKBONE_LR_FACTOR": 0.02,
        "SOLVER.WEIGHT_DECAY": 0.05,
        "SOLVER.LR_SCHEDULER_NAME": "WarmupCosineLR",
        "SOLVER.WARMUP_ITERS": 40,
        "SOLVER.IMS_PER_BATCH": 4,
        "SOLVER.IMS_PER_PASS": 0,
        "SOLVER.EPOCHS": 4,
        "SOLVER.CHECKPOINT_PERIOD": 100,
    },
}


# FSAF+ keeps its own augmentation and optimizer, within a recipe's network, epochs and pixels.
FOR_PLUS: dict[str, dict[str, Any]] = {
    "paper": {},
    "resnet50": {
        "INPUT.MIN_SIZE_TRAIN": [360, 416, 480, 544, 624],
        "INPUT.MAX_SIZE_TRAIN": 832,
        "INPUT.WINDOW": 544,  # the area of 480×640
        "SOLVER.BASE_LR": 0.002,
    },
    "slim": {
        "INPUT.CROP.ENABLED": False,
        "INPUT.MIN_SIZE_TRAIN": [264, 304, 352, 400, 456],
        "INPUT.MAX_SIZE_TRAIN": 672,
        "INPUT.WINDOW": 256,
        "SOLVER.LR_SCHEDULER_NAME": "WarmupFlatLinearLR",
    },
}
