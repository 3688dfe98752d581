"""This project's keys, and their defaults."""

import torch
from detectron2.config import CfgNode, get_cfg

from .origin import changed_from_detectron2s, mark, start_tracking

# The keys of SOLVER that are tuned together, each with the value that means "not stated".
SCHEDULE_KEYS = {"IMS_PER_BATCH": 0, "BASE_LR": 0.0, "MAX_ITER": 0, "STEPS": (), "WARMUP_ITERS": 0}
# The keys of FSAF_TRAINER: each one's own key, and the value that means "not stated".
FOR_OUR_TRAINER = {
    "SAMPLER_TRAIN": ("DATALOADER.SAMPLER_TRAIN", ""),
    "LR_SCHEDULER_NAME": ("SOLVER.LR_SCHEDULER_NAME", ""),
    "WEIGHT_DECAY": ("SOLVER.WEIGHT_DECAY", -1.0),
}


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def add_keys(cfg: CfgNode) -> None:
    """Add this project's keys, with the paper's values. docs/configs.md explains each."""
    if "FSAF" in cfg.MODEL:
        return
    assigned = changed_from_detectron2s(cfg)
    if cfg.MODEL.DEVICE == "cuda":
        cfg.MODEL.DEVICE = default_device()

    fsaf = cfg.MODEL.FSAF = CfgNode()
    fsaf.ANCHOR_BASED = True
    fsaf.ANCHOR_FREE = True
    fsaf.SELECTION = "online"
    fsaf.EFFECTIVE_SCALE = 0.2  # ε_e
    fsaf.IGNORE_SCALE = 0.5  # ε_i
    fsaf.OFFSET_NORMALIZER = 4.0  # S
    fsaf.LOSS_WEIGHT = 0.5  # λ
    fsaf.CLS_LOSS = "focal"
    fsaf.BOX_LOSS = "iou"
    fsaf.BOX_LOSS_WEIGHT = 1.0
    fsaf.BOX_BINS = 0
    fsaf.BOX_VOTING = False
    fsaf.BOX_BIAS = 0.1
    fsaf.CENTERNESS = False
    fsaf.BOTTOM_UP_PATH = False
    fsaf.LAYER_NORM = False
    fsaf.CELL_CENTER = 0.5  # in strides; these three are otherwise in MMDetection
    fsaf.RELU_BEFORE_P7 = True
    fsaf.CLIP_BEFORE_NMS = False
    fsaf.PRECISION = "auto"
    fsaf.COMPILE = "auto"
    fsaf.CUDA_GRAPHS = True
    fsaf.CLASS_NAMES = []  # filled in from the training data

    cfg.MODEL.TIMM = CfgNode({"NAME": ""})  # for build_timm_backbone

    # Only fsaf.Trainer honours these.
    cfg.SOLVER.OPTIMIZER = "sgd"
    cfg.SOLVER.BACKBONE_LR_FACTOR = 1.0
    cfg.SOLVER.LAYER_LR_DECAY = 1.0
    cfg.SOLVER.MAX_GRAD_NORM = 0.0
    cfg.SOLVER.AVERAGE_WEIGHTS = False
    cfg.SOLVER.EPOCHS = 0
    cfg.SOLVER.IMS_PER_PASS = 0
    cfg.SOLVER.PATIENCE = 0
    cfg.SOLVER.KEEP_CHECKPOINTS = 3
    cfg.SOLVER.REFERENCE = CfgNode(SCHEDULE_KEYS)
    cfg.SOLVER.FINE_TUNING_LR_FACTOR = 0.1
    cfg.FSAF_TRAINER = CfgNode({name: none for name, (_, none) in FOR_OUR_TRAINER.items()})
    cfg.EXPLICIT_KEYS = []  # those that the user set
    cfg.INPUT.COLOR_JITTER = CfgNode({"BRIGHTNESS": 0.0, "CONTRAST": 0.0, "SATURATION": 0.0})
    cfg.INPUT.WINDOW = 0
    cfg.INPUT.STRETCH = 0.0
    cfg.INPUT.MOSAIC = 0.0
    cfg.INPUT.MIXUP = 0.0
    cfg.INPUT.TILE = -1  # follows the window
    cfg.INPUT.ENLARGE = True
    cfg.INPUT.SMALL_OBJECT_SIZE = 0

    start_tracking(cfg)
    mark(cfg, assigned, as_users=True)


def default_config() -> CfgNode:
    cfg = get_cfg()
    add_keys(cfg)
    return cfg
