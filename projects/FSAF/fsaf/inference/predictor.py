"""A trained model as a function of pictures."""

from pathlib import Path
from typing import overload

import numpy as np
from detectron2.modeling import build_model
from detectron2.structures import Instances

from ..checkpoint import Checkpointer, find_checkpoint, stored_config
from ..data import read_picture
from ..data.mapper import Mapper
from ..errors import UserError
from ..modeling import FSAF

Source = str | Path | np.ndarray


class Predictor:
    """Detects objects with a run folder's best checkpoint, or with one checkpoint file.

    Called with a path or a BGR array, it returns `Instances` on the CPU, with `pred_boxes` in the
    picture's own pixels, `scores`, and `pred_classes` that index `class_names`. Called with a
    list, it returns a list.

    Args:
        threshold: the score that a detection must exceed; by default the config's, which is 0.05.
        device: by default the GPU if there is one.
    """

    def __init__(
        self, model: str | Path, threshold: float | None = None, device: str | None = None
    ) -> None:
        self.cfg = cfg = stored_config(find_checkpoint(model))
        cfg.MODEL.DEVICE = device or cfg.MODEL.DEVICE
        if threshold is not None:
            cfg.MODEL.RETINANET.SCORE_THRESH_TEST = threshold
        self.class_names: list[str] = list(cfg.MODEL.FSAF.CLASS_NAMES)
        self.model: FSAF = build_model(cfg).eval()
        Checkpointer(self.model, cfg).load_whole(cfg.MODEL.WEIGHTS)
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
        return self.model([self._mapper.from_picture(bgr)])[0]["instances"].to("cpu")
