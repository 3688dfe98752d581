"""The config from which `fsaf train` starts."""

from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..checkpoint import local_weights, read_checkpoint, stored_config
from ..config import default_device, differences, load_config

DEFAULT_CONFIGS = {"cpu": "fsaf_plus_R_18_small", "cuda": "fsaf_plus_R_50_FPN_1x"}
IMAGES_IN_1X = 90_000 * 16
DEFAULT_EPOCHS = 24  # in place of the 1x schedule, which only COCO is large enough for
_OF_THE_RUN = ("WEIGHTS", "DEVICE", "NUM_CLASSES", "CLASS_NAMES", "TOPK_CANDIDATES_TEST")


def starting_config(chosen: str | Path | None, settings: dict[str, Any]) -> CfgNode:
    """The chosen one; else one that fits the detector in MODEL.WEIGHTS; else this machine's."""
    device = settings.get("MODEL.DEVICE", default_device())
    cfg = load_config(chosen or DEFAULT_CONFIGS["cuda" if device.startswith("cuda") else "cpu"])
    if not chosen and settings.get("MODEL.WEIGHTS"):
        cfg = _fitting(local_weights(settings["MODEL.WEIGHTS"]), cfg)
    if cfg.SOLVER.MAX_ITER * cfg.SOLVER.IMS_PER_BATCH == IMAGES_IN_1X:
        cfg.SOLVER.EPOCHS = cfg.SOLVER.EPOCHS or DEFAULT_EPOCHS
    return cfg


def _fitting(weights: Path, default: CfgNode) -> CfgNode:
    content = read_checkpoint(weights)
    if "format_version" not in content:
        is_retinanet = "head.cls_score.weight" in content["model"]
        return load_config("fsaf_R_50_FPN_1x") if is_retinanet else default
    own = stored_config(weights, content)
    if all(key.endswith(_OF_THE_RUN) for key in differences(own.MODEL, default.MODEL)):
        return default
    # Its network and recipe, without what belonged to its data.
    own.SOLVER.EPOCHS, own.SOLVER.MAX_ITER = -1 if own.INPUT.WINDOW else DEFAULT_EPOCHS, 0
    own.TEST.EVAL_PERIOD, own.SEED = -1, -1
    return own
