"""Settings that follow from the data: the classes, the cap on detections and the input's size."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.structures import BoxMode

from ..console import logger
from ..data.catalog import Record, records_of
from ..errors import UserError, some_of

# Detectron2's defaults, which therefore say nothing about the data.
DEFAULT_CLASS_COUNT, DEFAULT_CAP = 80, 100
LEAST_SCALE, MOST_SCALE = 0.625, 4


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
    """Let the model find, and the evaluator count, all the objects of the most crowded image."""
    cap = cfg.TEST.DETECTIONS_PER_IMAGE
    most = max(map(_most_objects, registered_names), default=0)
    if DEFAULT_CAP <= cap < most:  # A lower cap was chosen on purpose.
        cap = cfg.TEST.DETECTIONS_PER_IMAGE = 100 * math.ceil(1.5 * most / 100)
        keys = cfg.MODEL.RETINANET
        keys.TOPK_CANDIDATES_TEST = max(keys.TOPK_CANDIDATES_TEST, 10 * cap)
        logger.info(
            f"An image holds {most} objects, so TEST.DETECTIONS_PER_IMAGE rises to {cap}, for "
            "the model and the evaluator alike."
        )


def _most_objects(name: str) -> int:
    if name.startswith("coco_201"):  # Its benchmark fixes the cap.
        return 0
    known = MetadataCatalog.get(name).get("most_objects")
    return known or max((len(x.get("annotations", [])) for x in records_of(name)), default=0)


def scale_input(cfg: CfgNode, records: list[Record]) -> None:
    """Make the small objects measure INPUT.SMALL_OBJECT_SIZE, and the large ones fit a window."""
    keys, wanted = cfg.INPUT, cfg.INPUT.SMALL_OBJECT_SIZE
    keys.SMALL_OBJECT_SIZE = 0
    sample = records[:: len(records) // 5000 + 1]
    if not (wanted and keys.MIN_SIZE_TEST and (sizes := _sizes_in_test(keys, sample))):
        return
    # Growing must add detail, and must not make a step dearer.
    most = max(1, min(MOST_SCALE, 1 / sizes.scale, keys.WINDOW / sizes.large))
    # In eighths, so that a few more boxes seldom change it.
    factor = round(8 * min(max(wanted / sizes.small, LEAST_SCALE), most)) / 8
    if factor != 1:
        for key in ("MIN_SIZE_TEST", "MAX_SIZE_TRAIN", "MAX_SIZE_TEST"):
            keys[key] = round(keys[key] * factor)
        keys.MIN_SIZE_TRAIN = tuple(round(size * factor) for size in keys.MIN_SIZE_TRAIN)
        cfg.TEST.AUG.MIN_SIZES = tuple(round(size * factor) for size in cfg.TEST.AUG.MIN_SIZES)
        cfg.TEST.AUG.MAX_SIZE = round(cfg.TEST.AUG.MAX_SIZE * factor)
        logger.info(f"To suit the objects, the input's sizes are {factor:.0%} of the config's.")
    # A model places boxes badly that are much larger than any that it has seen whole.
    needed = 32 * round(sizes.large * factor / 32)
    if 0 < keys.WINDOW < needed and "INPUT.WINDOW" not in cfg.EXPLICIT_KEYS:
        keys.WINDOW = needed
        logger.info(f"To hold the large objects, INPUT.WINDOW grows to {needed}.")


class _Sizes(NamedTuple):
    """Taken by class, because AP counts a rare one as much as a common one."""

    small: float  # the root of the area that nine tenths of each class exceed
    large: float  # the longer side that nine tenths of each class stay under
    scale: float  # of the usual image


def _sizes_in_test(keys: CfgNode, records: list[Record]) -> _Sizes | None:
    scales, sides = [], defaultdict(list)
    for record in (record for record in records if "width" in record):
        shorter, longer = sorted([record["width"], record["height"]])
        scales.append(min(keys.MIN_SIZE_TEST / shorter, keys.MAX_SIZE_TEST / longer))
        for a in record.get("annotations", []):
            *_, width, height = BoxMode.convert(a["bbox"], a["bbox_mode"], BoxMode.XYWH_ABS)
            if not a.get("iscrowd") and min(width, height) > 0:
                sides[a["category_id"]].append([scales[-1] * width, scales[-1] * height])
    if not sides:
        return None
    small = min(np.percentile(np.sqrt(np.prod(own, 1)), 10) for own in sides.values())
    large = max(np.percentile(np.max(own, 1), 90) for own in sides.values())
    return _Sizes(float(small), float(large), float(np.median(scales)))
