"""A trained model as a function of pictures."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, overload

import numpy as np
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from detectron2.structures import Instances

from ..checkpoint import Checkpointer, find_checkpoint, stored_config
from ..config import apply_overrides, editable_copy
from ..data import read_picture
from ..data.mapper import Mapper
from ..errors import UserError
from ..modeling import SELECTION_REGISTRY
from .augmented import with_test_augmentation

LESS_MEMORY = "Lower INPUT.MIN_SIZE_TEST and INPUT.MAX_SIZE_TEST, or set MODEL.DEVICE to cpu."
Source = str | Path | np.ndarray


def for_inference(cfg: CfgNode) -> CfgNode:
    """Inference selects no levels, so it can do without a rule that only training registered."""
    cfg = editable_copy(cfg)
    if cfg.MODEL.FSAF.SELECTION not in SELECTION_REGISTRY:
        cfg.MODEL.FSAF.SELECTION = "online"
    return cfg


class Predictor:
    """Detects objects with a run folder's best checkpoint, or with one checkpoint file.

    Called with a path or a BGR array, it returns `Instances` on the CPU, with `pred_boxes` in the
    picture's own pixels, `scores`, and `pred_classes` that index `class_names`. Called with a
    list, it returns a list.

    FSAF's also have `pred_levels` (3 for P3) and `pred_anchor_free` (the branch).

    Args:
        threshold: the score that a detection must exceed; by default the config's, which is 0.05.
        settings: config keys to change, such as {"TEST.AUG.ENABLED": True, "MODEL.DEVICE": "cpu"}.
    """

    def __init__(
        self,
        model: str | Path,
        threshold: float | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.cfg = cfg = stored_config(find_checkpoint(model))
        apply_overrides(cfg, [item for pair in (settings or {}).items() for item in pair])
        if threshold is not None:
            cfg.MODEL.RETINANET.SCORE_THRESH_TEST = threshold
        self.class_names: list[str] = list(cfg.MODEL.FSAF.CLASS_NAMES)
        self.model = build_model(for_inference(cfg)).eval()
        Checkpointer(self.model, cfg).load_whole(cfg.MODEL.WEIGHTS)
        self._detect = with_test_augmentation(cfg, self.model)
        self._mapper = Mapper(cfg, training=False)

    @overload
    def __call__(self, pictures: Source) -> Instances: ...
    @overload
    def __call__(self, pictures: list[Source]) -> list[Instances]: ...
    def __call__(self, pictures: Source | list[Source]) -> Instances | list[Instances]:
        if isinstance(pictures, list | tuple):
            return [self(picture) for picture in pictures]
        bgr = read_picture(pictures) if isinstance(pictures, str | Path) else pictures
        if not (
            isinstance(bgr, np.ndarray)
            and bgr.dtype == np.uint8
            and bgr.shape[2:] == (3,)
            and bgr.size
        ):
            got = f"{bgr.dtype} {bgr.shape}" if isinstance(bgr, np.ndarray) else type(bgr).__name__
            raise UserError(f"Give a path or a uint8 BGR array of shape (H, W, 3), not {got}.")
        return self._detect([self._mapper.from_picture(bgr)])[0]["instances"].to("cpu")
