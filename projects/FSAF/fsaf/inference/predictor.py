"""A trained model as a function of images."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
from detectron2.structures import Instances

from ..config import FRACTION
from ..data import read_image
from ..data.catalog import Record
from ..data.mapper import Mapper
from ..errors import UserError
from .detector import as_detector
from .loading import load_model
from .threads import map_ahead
from .tiling import merge_views, views_of

Source = str | Path | np.ndarray

UNVALIDATED_THRESHOLD = 0.4
# Images wait for others of their size until there are this many, or their originals' pixels.
MOST_WAITING, MOST_PIXELS_WAITING = 64, 2**25


class Predictor:
    """Detects objects with a run folder's best checkpoint, or with one checkpoint file.

    Called with a path or a BGR array, it returns `Instances` on the CPU, with `pred_boxes` in the
    image's own pixels, `scores`, and `pred_classes` that index `class_names`. Called with a
    list, it batches them and returns a list.

    FSAF's also have `pred_levels` (3 for P3) and `pred_anchor_free` (the branch).

    Args:
        threshold: the score that a detection must exceed. By default it is evaluation's, 0.05;
            "display" takes `display_threshold`, which had the best F1 on validation.
        settings: config keys to change, such as {"TEST.AUG.ENABLED": True, "MODEL.DEVICE": "cpu"}.
        tile: cut an image with a longer side than this into overlapping tiles of that side.
    """

    def __init__(
        self,
        model: str | Path,
        threshold: float | Literal["display"] | None = None,
        settings: Mapping[str, Any] | None = None,
        tile: int | None = None,
    ) -> None:
        loaded = load_model(model, settings or {})
        self.model, self.cfg = loaded.model, (cfg := loaded.cfg)
        self.class_names: list[str] = list(cfg.MODEL.FSAF.CLASS_NAMES)
        stored, keys = loaded.display_threshold, cfg.MODEL.RETINANET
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
        self.model.set_score_threshold(min(self.threshold, keys.SCORE_THRESH_TEST if tile else 1))

        self._detect = as_detector(cfg, self.model)
        self._mapper = Mapper(cfg, training=False)

    @overload
    def __call__(self, images: Source) -> Instances: ...
    @overload
    def __call__(self, images: list[Source]) -> list[Instances]: ...
    def __call__(self, images: Source | list[Source]) -> Instances | list[Instances]:
        if isinstance(images, list | tuple):
            return list(self.stream(images))
        if self.tile:
            return self._in_tiles(_as_array(images), self.tile)
        return self._run([self._prepare(images)])[0]

    def stream(self, images: Iterable[Source]) -> Iterator[Instances]:
        """The results in order, from any number of images, of which it reads a few ahead."""
        return map(self, images) if self.tile else self._batched(images)

    def _batched(self, images: Iterable[Source]) -> Iterator[Instances]:
        waiting, pixels = [], 0
        for entry in map_ahead(self._prepare, images):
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

    def _prepare(self, image: Source) -> Record:
        return self._mapper.from_image(_as_array(image))

    def _run(self, inputs: list[Record]) -> list[Instances]:
        return [output["instances"].to("cpu") for output in self._detect(inputs)]


def _as_array(image: Source) -> np.ndarray:
    bgr = read_image(image) if isinstance(image, str | Path) else image
    if isinstance(bgr, np.ndarray) and bgr.dtype == np.uint8 and bgr.shape[2:] == (3,) and bgr.size:
        return bgr
    got = f"{bgr.dtype} {bgr.shape}" if isinstance(bgr, np.ndarray) else type(bgr).__name__
    raise UserError(f"Give a path or a uint8 BGR array of shape (H, W, 3), not {got}.")
