"""The studies' rows, and the recipes that put them all on one network, input and schedule."""

from typing import Any

# Each row's shipped config. A peer trains on the data, input and schedule of RetinaNet's.
PEERS = {"Detectron2's RetinaNet": "detectron2_retinanet", "MMDetection's FSAF": "mmdetection_fsaf"}
CONFIGS = {
    "RetinaNet": "retinanet_R_50_FPN_1x",
    "Anchor-free, heuristic": "fsaf_anchor_free_heuristic_R_50_FPN_1x",
    "Anchor-free, online": "fsaf_anchor_free_R_50_FPN_1x",
    "Both branches, heuristic": "fsaf_heuristic_R_50_FPN_1x",
    "Both branches, online": "fsaf_R_50_FPN_1x",
    "Anchor-free with centre-ness": "fsaf_anchor_free_centerness_R_50_FPN_1x",
    "FCOS": "fcos_R_50_FPN_1x",
    "FCOS without centre-ness": "fcos_no_centerness_R_50_FPN_1x",
}
STUDIES = {
    "ablation": [*list(CONFIGS)[:5], *PEERS],
    "centerness": [
        "FCOS without centre-ness",
        "FCOS",
        "Anchor-free, online",
        "Anchor-free with centre-ness",
    ],
    "levels": ["Anchor-free, online", "Both branches, online"],
}

RECIPES: dict[str, dict[str, Any]] = {
    "paper": {},  # for COCO
    "resnet50": {  # for a small data set, on a GPU
        "INPUT.MIN_SIZE_TRAIN": 640,
        "INPUT.MAX_SIZE_TRAIN": 640,
        "INPUT.MIN_SIZE_TEST": 640,
        "INPUT.MAX_SIZE_TEST": 640,
        "SOLVER.IMS_PER_BATCH": 8,
        "SOLVER.IMS_PER_PASS": 0,
        "SOLVER.BASE_LR": 0.01,
        "SOLVER.EPOCHS": 24,
    },
    "slim": {  # for a small data set, on a CPU core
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
