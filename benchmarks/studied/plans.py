"""The studies' rows, and the recipes that put them all on one network, input and schedule."""

import hashlib
import runpy
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import fsaf


class Row(NamedTuple):
    """A model to train. A peer takes its data, input and schedule from the config."""

    folder: str
    config: str
    settings: tuple[Any, ...] = ()  # KEY VALUE ..., over the recipe's
    peer: str = ""
    rules: Path | None = None  # a file to run first, which registers its selection rule


def _shipped(config: str) -> Row:
    return Row(config, config)


class Study(NamedTuple):
    rows: list[str]
    differences: list[tuple[str, str]]  # the first row's AP less the second's
    page: str = "studies.md"


def _towards_fcos() -> dict[str, Row]:
    """From the anchor-free branch, each row with one more of FCOS's differences."""
    changes = {
        "GroupNorm": ("MODEL.RETINANET.NORM", "GN"),
        "FCOS's positive region": (),
        "no ignore region": ("MODEL.FSAF.IGNORE_SCALE", 0),
        "GIoU loss": ("MODEL.FSAF.BOX_LOSS", "giou"),
        "FCOS's level rule": ("MODEL.FSAF.SELECTION", "by_reach"),
    }
    parts, settings = Path(__file__).with_name("fcos_parts.py"), accumulate(changes.values())
    return {
        f"With {name}": Row(f"towards_fcos_{n}", ANCHOR_FREE, own, rules=parts if n else None)
        for n, (name, own) in enumerate(zip(changes, settings, strict=True))
    }


RETINANET, ANCHOR_FREE = "retinanet_R_50_FPN_1x", "fsaf_anchor_free_R_50_FPN_1x"
PLUS, ONLINE, BOTH = "fsaf_plus_R_50_FPN_1x", "Anchor-free, online", "Both branches"
_CONSTANT_RATE = (
    *("SOLVER.LR_SCHEDULER_NAME", "WarmupMultiStepLR", "SOLVER.GAMMA", 1),
    *("SOLVER.AVERAGE_WEIGHTS", False, "SOLVER.KEEP_CHECKPOINTS", 0),
)
ROWS = {
    "RetinaNet": _shipped(RETINANET),
    "Anchor-free, heuristic": _shipped("fsaf_anchor_free_heuristic_R_50_FPN_1x"),
    ONLINE: _shipped(ANCHOR_FREE),
    BOTH: _shipped("fsaf_R_50_FPN_1x"),
    "FSAF+, heuristic": Row("plus_heuristic", PLUS, ("MODEL.FSAF.SELECTION", "heuristic")),
    "FSAF+": _shipped(PLUS),
    "Detectron2's RetinaNet": Row("detectron2_retinanet", RETINANET, peer="detectron2"),
    "MMDetection's FSAF": Row("mmdetection_fsaf", RETINANET, peer="mmdetection"),
    "MMDetection's GFL": Row("mmdetection_gfl", RETINANET, peer="mmdetection"),
    **_towards_fcos(),
    "FCOS without centre-ness": _shipped("fcos_no_centerness_R_50_FPN_1x"),
    "FCOS": _shipped("fcos_R_50_FPN_1x"),
    "Anchor-free with centre-ness": _shipped("fsaf_anchor_free_centerness_R_50_FPN_1x"),
    "At a constant learning rate": Row("constant_rate", ANCHOR_FREE, _CONSTANT_RATE),
}
_CLAIMS = [(ONLINE, "Anchor-free, heuristic"), (ONLINE, "RetinaNet"), (BOTH, "RetinaNet")]
_LADDER = [ONLINE, *_towards_fcos(), "FCOS without centre-ness", "FCOS"]
STUDIES = {
    "ablation": Study(list(ROWS)[:6], [*_CLAIMS, (BOTH, ONLINE), ("FSAF+", "FSAF+, heuristic")]),
    "scenes": Study(list(ROWS)[:4], [*_CLAIMS, (BOTH, ONLINE)]),
    "fcos": Study(
        [*_LADDER, "Anchor-free with centre-ness"],
        [*((b, a) for a, b in pairwise(_LADDER)), ("Anchor-free with centre-ness", ONLINE)],
    ),
    "levels": Study(["At a constant learning rate"], []),
    "peers": Study(["RetinaNet", "Detectron2's RetinaNet", ONLINE, "MMDetection's FSAF"], []),
    "plus": Study(["MMDetection's FSAF", "MMDetection's GFL", "FSAF+"], [], "accuracy.md"),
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


_WITH_MUON = {
    "MODEL.RETINANET.NUM_CONVS": 2,
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.OPTIMIZER": "muon_head",
    "SOLVER.WEIGHT_DECAY": 0.05,
    "SOLVER.LR_SCHEDULER_NAME": "WarmupFlatLinearLR",
    "SOLVER.WARMUP_ITERS": 60,
    "SOLVER.AVERAGE_WEIGHTS": True,
    "SOLVER.IMS_PER_BATCH": 4,
    "SOLVER.IMS_PER_PASS": 0,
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
    "small": {  # for a small dataset, on a CPU core
        **_WITH_MUON,
        "MODEL.WEIGHTS": "hf://timm/convnext_atto.d2_in1k",
        "MODEL.FPN.OUT_CHANNELS": 64,
        "MODEL.FPN.NORM": "GN",
        # A crop's P7 has only corner cells. On whole images, the others then see false objects.
        "MODEL.RETINANET.IN_FEATURES": ["p3", "p4", "p5", "p6"],
        "MODEL.ANCHOR_GENERATOR.SIZES": [
            [side * 2 ** (n / 3) for n in range(3)] for side in (32, 64, 128, 256)
        ],
        "DATALOADER.SAMPLER_TRAIN": "ObjectSampler",
        "DATALOADER.ASPECT_RATIO_GROUPING": False,
        "INPUT.MIN_SIZE_TRAIN": [312, 360, 416, 472, 544],
        "INPUT.MAX_SIZE_TRAIN": 792,
        "INPUT.WINDOW": 256,
        "INPUT.MIN_SIZE_TEST": 416,
        "INPUT.MAX_SIZE_TEST": 608,
        "SOLVER.BASE_LR": 0.004,
        "SOLVER.BACKBONE_LR_FACTOR": 0.03,
        "SOLVER.MAX_ITER": 2000,
        "SOLVER.CHECKPOINT_PERIOD": 200,
    },
    "tiny": {  # for generated scenes, from scratch
        **_WITH_MUON,
        "MODEL.WEIGHTS": "",
        "MODEL.BACKBONE.NAME": "build_tiny_resnet_fpn_backbone",
        "MODEL.BACKBONE.FREEZE_AT": 0,
        "MODEL.RESNETS.NORM": "BN",
        "MODEL.RESNETS.STEM_OUT_CHANNELS": 16,
        "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
        "MODEL.FPN.OUT_CHANNELS": 32,
        "INPUT.MIN_SIZE_TRAIN": 256,
        "INPUT.MIN_SIZE_TEST": 256,
        "SOLVER.OPTIMIZER": "muon",
        "SOLVER.BASE_LR": 0.008,
        "SOLVER.AVERAGE_WEIGHTS": False,  # BatchNorm's statistics would not fit the average.
        "SOLVER.MAX_ITER": 1200,
        "SOLVER.CHECKPOINT_PERIOD": 120,
    },
}


# FSAF+ keeps its own augmentation and optimizer, within a recipe's network, epochs and pixels.
FOR_PLUS: dict[str, dict[str, Any]] = {
    "paper": {},
    "small": {"INPUT.SMALL_OBJECT_SIZE": 0},
    "tiny": {"INPUT.SMALL_OBJECT_SIZE": 0, "INPUT.WINDOW": 0},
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
