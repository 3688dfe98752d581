"""Settings that follow from the data: the classes, the cap on detections and the input's size."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.structures import BoxMode

from ..console import logger
from ..data.catalog import Record, records_of
from ..errors import UserError, some_of

# Detectron2's defaults, which therefore say nothing about the data.
DEFAULT_CLASS_COUNT, DEFAULT_CAP = 80, 100
LEAST_SCALE = 0.625


def set_classes(cfg: CfgNode, names: Sequence[str]) -> None:
    count = cfg.MODEL.RETINANET.NUM_CLASSES
    names = list(names) or [str(number) for number in range(count)]
    for section in ("RETINANET", "ROI_HEADS"):  # People set the second from habit.
        stated = cfg.MODEL[section].NUM_CLASSES
        if stated not in (len(names), DEFAULT_CLASS_COUNT, len(cfg.MODEL.FSAF.CLASS_NAMES) or None):
            raise UserError(
                f"MODEL.{section}.NUM_CLASSES is {stated}, but there are {len(names)} classes "
                f"({some_of(names)}). Leave the key out, or set it to {len(names)}."
            )
    cfg.MODEL.RETINANET.NUM_CLASSES, cfg.MODEL.FSAF.CLASS_NAMES = len(names), names


def raise_cap(cfg: CfgNode, registered_names: Sequence[str]) -> None:
    """Let the model find, and the evaluator count, all the objects of the most crowded picture."""
    cap = cfg.TEST.DETECTIONS_PER_IMAGE
    most = max(map(_most_objects, registered_names), default=0)
    if DEFAULT_CAP <= cap < most:  # A lower cap was chosen on purpose.
        cap = cfg.TEST.DETECTIONS_PER_IMAGE = 100 * math.ceil(1.5 * most / 100)
        keys = cfg.MODEL.RETINANET
        keys.TOPK_CANDIDATES_TEST = max(keys.TOPK_CANDIDATES_TEST, 10 * cap)
        logger.info(
            f"A picture holds {most} objects, so TEST.DETECTIONS_PER_IMAGE rises to {cap}, for "
            "the model and the evaluator alike."
        )


def _most_objects(name: str) -> int:
    if name.startswith("coco_201"):  # Its benchmark fixes the cap.
        return 0
    known = MetadataCatalog.get(name).get("most_objects")
    return known or max((len(x.get("annotations", [])) for x in records_of(name)), default=0)


def shrink_input(cfg: CfgNode, records: list[Record]) -> None:
    """Save time on data whose objects are all large, down to INPUT.SMALL_OBJECT_SIZE."""
    keys, wanted = cfg.INPUT, cfg.INPUT.SMALL_OBJECT_SIZE
    if not (wanted and keys.MIN_SIZE_TEST):
        return
    keys.SMALL_OBJECT_SIZE = 0
    sizes = defaultdict(list)
    for record in records[:: len(records) // 5000 + 1]:
        shorter, longer = sorted([record.get("width", math.inf), record.get("height", math.inf)])
        scale = min(keys.MIN_SIZE_TEST / shorter, keys.MAX_SIZE_TEST / longer)
        for a in record.get("annotations", []):
            *_, width, height = BoxMode.convert(a["bbox"], a["bbox_mode"], BoxMode.XYWH_ABS)
            sizes[a["category_id"]].append(scale * math.sqrt(abs(width * height)))
    small = min((float(np.percentile(own, 10)) for own in sizes.values()), default=0)
    # In eighths, so that a few more boxes seldom change it.
    factor = max(LEAST_SCALE, math.ceil(8 * wanted / max(small, wanted)) / 8)
    if factor < 1:
        keys.MIN_SIZE_TEST = round(keys.MIN_SIZE_TEST * factor)
        for key in ("MAX_SIZE_TRAIN", "MAX_SIZE_TEST"):  # A batch is padded to multiples of 32.
            keys[key] = 32 * max(1, int(keys[key] * factor / 32))
        keys.MIN_SIZE_TRAIN = tuple(round(size * factor) for size in keys.MIN_SIZE_TRAIN)
        cfg.TEST.AUG.MIN_SIZES = tuple(round(size * factor) for size in cfg.TEST.AUG.MIN_SIZES)
        logger.info(f"The objects are large, so the input's sizes shrink to {factor:.0%}.")
