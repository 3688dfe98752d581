"""A trained model as a function of pictures."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from detectron2.structures import Instances

from ..acceleration import fix_weights, network_dtype, reuse_freed_memory
from ..checkpoint import Checkpointer, find_checkpoint, read_checkpoint, stored_config
from ..config import FRACTION, apply_overrides, as_overrides, editable_copy
from ..data import read_picture
from ..data.catalog import Record
from ..data.mapper import Mapper
from ..errors import UserError
from ..modeling import SELECTION_REGISTRY
from .detector import as_detector
from .threads import map_ahead
from .tiling import merge_views, views_of

Source = str | Path | np.ndarray

UNVALIDATED_THRESHOLD = 0.4
# Pictures wait for others of their size until there are this many, or their originals' pixels.
MOST_WAITING, MOST_PIXELS_WAITING = 64, 2**25


def trained_model(cfg: CfgNode) -> Any:
    """The model of MODEL.WEIGHTS, made ready to predict with them and with no others."""
    cfg = editable_copy(cfg)
    if cfg.MODEL.FSAF.SELECTION not in SELECTION_REGISTRY:  # Only training needs the rule.
        cfg.MODEL.FSAF.SELECTION = "online"
    model = build_model(cfg).eval()
    Checkpointer(model, cfg).load_whole(cfg.MODEL.WEIGHTS)
    fix_weights(model, network_dtype(model.device, cfg.MODEL.FSAF.PRECISION))
    if model.device.type == "cpu":
        reuse_freed_memory()
    return model


class Predictor:
    """Detects objects with a run folder's best checkpoint, or with one checkpoint file.

    Called with a path or a BGR array, it returns `Instances` on the CPU, with `pred_boxes` in the
    picture's own pixels, `scores`, and `pred_classes` that index `class_names`. Called with a
    list, it batches them and returns a list.

    FSAF's also have `pred_levels` (3 for P3) and `pred_anchor_free` (the branch).

    Args:
        threshold: the score that a detection must exceed. By default it is evaluation's, 0.05;
            "display" takes `display_threshold`, which had the best F1 on validation.
        settings: config keys to change, such as {"TEST.AUG.ENABLED": True, "MODEL.DEVICE": "cpu"}.
        tile: cut a picture with a longer side than this into overlapping tiles of that side.
    """

    def __init__(
        self,
        model: str | Path,
        threshold: float | Literal["display"] | None = None,
        settings: Mapping[str, Any] | None = None,
        tile: int | None = None,
    ) -> None:
        content = read_checkpoint(file := find_checkpoint(model))
        self.cfg = cfg = stored_config(file, content)
        apply_overrides(cfg, as_overrides(settings or {}))
        self.class_names: list[str] = list(cfg.MODEL.FSAF.CLASS_NAMES)
        stored, keys = content.get("display_threshold"), cfg.MODEL.RETINANET
        self.display_threshold: float = UNVALIDATED_THRESHOLD if stored is None else stored
        if threshold is None:
            threshold = keys.SCORE_THRESH_TEST
        self.threshold = self.display_threshold if threshold == "display" else threshold
        if isinstance(self.threshold, str) or not FRACTION[0](self.threshold):
            raise UserError(f'A threshold is "display" or between 0 and 1, not {threshold!r}.')
        if tile is not None and not (isinstance(tile, int) and tile > 0):
            raise UserError(f"A tile's side is a whole number of pixels, not {tile!r}.")
        self.tile = tile
        # A weak piece in one tile may complete a strong one in the next.
        keys.SCORE_THRESH_TEST = min(self.threshold, keys.SCORE_THRESH_TEST if tile else 1)

        self.model = trained_model(cfg)
        self._detect = as_detector(cfg, self.model)
        self._mapper = Mapper(cfg, training=False)

    @overload
    def __call__(self, pictures: Source) -> Instances: ...
    @overload
    def __call__(self, pictures: list[Source]) -> list[Instances]: ...
    def __call__(self, pictures: Source | list[Source]) -> Instances | list[Instances]:
        if isinstance(pictures, list | tuple):
            return list(self.stream(pictures))
        if self.tile:
            return self._in_tiles(_as_array(pictures), self.tile)
        return self._run([self._prepare(pictures)])[0]

    def stream(self, pictures: Iterable[Source]) -> Iterator[Instances]:
        """The results in order, from any number of pictures, of which it reads a few ahead."""
        return map(self, pictures) if self.tile else self._batched(pictures)

    def _batched(self, pictures: Iterable[Source]) -> Iterator[Instances]:
        waiting, pixels = [], 0
        for entry in map_ahead(self._prepare, pictures):
            waiting.append(entry)
            pixels += entry["height"] * entry["width"]
            if len(waiting) == MOST_WAITING or pixels > MOST_PIXELS_WAITING:
                yield from self._run(waiting)
                waiting, pixels = [], 0
        yield from self._run(waiting)

    def _in_tiles(self, bgr: np.ndarray, tile: int) -> Instances:
        views = views_of(bgr.shape[0], bgr.shape[1], tile)
        found = list(self._batched(bgr[y0:y1, x0:x1] for x0, y0, x1, y1 in views))
        merged = merge_views(found, views, self.cfg.MODEL.RETINANET.NMS_THRESH_TEST)
        return merged[merged.scores > self.threshold]

    def _prepare(self, picture: Source) -> Record:
        return self._mapper.from_picture(_as_array(picture))

    def _run(self, inputs: list[Record]) -> list[Instances]:
        return [output["instances"].to("cpu") for output in self._detect(inputs)]


def _as_array(picture: Source) -> np.ndarray:
    bgr = read_picture(picture) if isinstance(picture, str | Path) else picture
    if isinstance(bgr, np.ndarray) and bgr.dtype == np.uint8 and bgr.shape[2:] == (3,) and bgr.size:
        return bgr
    got = f"{bgr.dtype} {bgr.shape}" if isinstance(bgr, np.ndarray) else type(bgr).__name__
    raise UserError(f"Give a path or a uint8 BGR array of shape (H, W, 3), not {got}.")
