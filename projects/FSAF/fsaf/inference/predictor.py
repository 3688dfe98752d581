"""A trained model as a function of images."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from PIL import Image

from ..config import FRACTION
from ..console import WithProgress
from ..data import from_pillow, read_image
from ..data.catalog import Record
from ..data.mapper import Mapper
from ..errors import UserError, some_of
from .detector import as_detector, batches_for
from .drawing import draw_detections
from .loading import UNVALIDATED_THRESHOLD, load_model
from .threads import map_ahead, map_as_they_come
from .tiling import merge_views, views_of

AnyImage = str | Path | np.ndarray | Image.Image

USUAL_LIMIT = 100  # detections per image
# The limit on detections still applies below this score, or a threshold of 0 would give every cell.
WEAKEST_OBJECT = 0.1
# Images wait for others of their size until there are this many, or their originals' pixels.
MOST_WAITING, MOST_PIXELS_WAITING = 64, 2**25


class Predictor:
    """Detects objects with a run folder's best checkpoint, one checkpoint, or an ONNX export.

    Called with a path, a BGR array or a PIL image, it returns `Instances` on the CPU, with
    `pred_boxes` in the image's own pixels, `scores`, and `pred_classes` that index `class_names`.
    Called with a list, it batches them and returns a list.

    An FSAF checkpoint's also have `pred_levels` (3 for P3) and `pred_anchor_free` (the branch).

    Args:
        threshold: the confidence threshold, which a detection's score must exceed. The default,
            also called "display", is `display_threshold`, which had the best F1 on validation.
        settings: config keys to change, such as {"TEST.AUG.ENABLED": True, "MODEL.DEVICE": "cpu"}.
        tile: cut an image with a longer side than this into overlapping tiles of that side.
        classes: the names of the only classes to report.
        image_size: the longer side of the network's input, in place of the model's own.
    """

    def __init__(
        self,
        model: str | Path,
        threshold: float | Literal["display"] | None = None,
        settings: Mapping[str, Any] | None = None,
        tile: int | None = None,
        *,
        classes: str | Sequence[str] | None = None,
        image_size: int | None = None,
    ) -> None:
        loaded = load_model(model, settings or {}, image_size)
        self.model, self.cfg = loaded.model, (cfg := loaded.cfg)
        self.class_names: list[str] = list(cfg.MODEL.FSAF.CLASS_NAMES)
        stored, keys = loaded.display_threshold, cfg.MODEL.RETINANET
        self.display_threshold: float = UNVALIDATED_THRESHOLD if stored is None else stored
        default = threshold is None or threshold == "display"
        chosen: Any = self.display_threshold if default else threshold
        if isinstance(chosen, str) or not FRACTION[0](chosen):
            raise UserError(f'A threshold is "display" or between 0 and 1, not {threshold!r}.')
        if tile is not None and not (isinstance(tile, int) and tile > 0):
            raise UserError(f"A tile's side is a whole number of pixels, not {tile!r}.")
        self.threshold: float = chosen
        self.tile, self.shows_progress = tile, False
        self._classes = None if classes is None else _class_numbers(classes, self.class_names)
        # A weak piece in one tile may complete a strong one in the next.
        lowest = min(self.threshold, keys.SCORE_THRESH_TEST if tile else 1)
        if hasattr(self.model, "set_score_threshold"):
            self.model.set_score_threshold(lowest)
        else:  # a model of the user's, on Detectron2's `DenseDetector`
            self.model.test_score_thresh = lowest
        if not _limit_was_chosen(cfg) and hasattr(self.model, "keep_all_above"):
            self.model.keep_all_above(max(self.threshold, WEAKEST_OBJECT))

        self._detect = as_detector(cfg, self.model)
        self._mapper = Mapper(cfg, training=False)

    @overload
    def __call__(self, images: AnyImage) -> Instances: ...
    @overload
    def __call__(self, images: list[AnyImage]) -> list[Instances]: ...
    def __call__(self, images: AnyImage | list[AnyImage]) -> Instances | list[Instances]:
        if isinstance(images, list | tuple):
            return list(self.stream(images))
        if self.tile:
            return self._in_tiles(_as_array(images), self.tile)
        return next(self._run([self._prepare(images)]))

    def stream(self, images: Iterable[AnyImage]) -> Iterator[Instances]:
        """The results in order, each as soon as it can be had, from any number of images.

        A thread reads a few images ahead. Those that come while the model is busy share a batch.
        """
        if self.tile:
            return map(self, images)
        return self.in_batches(images) if isinstance(images, Sequence) else self._eagerly(images)

    def in_batches(self, images: Iterable[AnyImage]) -> Iterator[Instances]:
        """As `stream` without tiles, but it waits for full batches, which suits files."""
        waiting, pixels = [], 0
        for entry in map_ahead(self._prepare, images):
            waiting.append(entry)
            pixels += entry["height"] * entry["width"]
            if len(waiting) == MOST_WAITING or pixels > MOST_PIXELS_WAITING:
                yield from self._run(waiting)
                waiting, pixels = [], 0
        yield from self._run(waiting)

    def draw(self, image: AnyImage, instances: Instances) -> Image.Image:
        """A copy of the image with these boxes, their class names and their scores."""
        bgr = _as_array(image)
        if bgr.shape[:2] != tuple(instances.image_size):
            raise UserError(
                f"These detections are of an image whose height and width are "
                f"{instances.image_size}, not {bgr.shape[:2]}. Give the image that was predicted."
            )
        drawing = draw_detections(bgr.copy(), instances, self.class_names)
        return Image.frombytes("RGB", drawing.shape[1::-1], drawing.data, "raw", "BGR")

    def _eagerly(self, images: Iterable[AnyImage]) -> Iterator[Instances]:
        for entries in map_as_they_come(
            self._prepare,
            images,
            lambda image: not isinstance(image, str | Path),
            MOST_WAITING // 2,
        ):
            yield from self._run(entries)

    def _in_tiles(self, bgr: np.ndarray, tile: int) -> Instances:
        views = views_of(bgr.shape[0], bgr.shape[1], tile)
        results = self.in_batches(bgr[y0:y1, x0:x1] for x0, y0, x1, y1 in views)
        shown = WithProgress(views, "Tiles", "tile") if self.shows_progress else views
        found = [instances for _, instances in zip(shown, results, strict=True)]
        merged = merge_views(found, views, self.cfg.MODEL.RETINANET.NMS_THRESH_TEST)
        return merged[merged.scores > self.threshold]

    def _prepare(self, image: AnyImage) -> Record:
        return self._mapper.from_image(_as_array(image))

    def _run(self, inputs: list[Record]) -> Iterator[Instances]:
        """In order, and each after no more batches than it needs."""
        batches = iter(sorted(batches_for(self.model, inputs)))
        done: dict[int, dict[str, Instances]] = {}
        for index in range(len(inputs)):
            if index not in done:
                batch = next(batches)
                done.update(zip(batch, self._detect([inputs[n] for n in batch]), strict=True))
            found = done.pop(index)["instances"].to("cpu")
            if self._classes is not None:
                found = found[torch.isin(found.pred_classes, self._classes)]
            yield found


def _limit_was_chosen(cfg: CfgNode) -> bool:
    """Only a user lowers it. A higher one may also have been fitted to the training data."""
    lowered = cfg.TEST.DETECTIONS_PER_IMAGE < USUAL_LIMIT
    return lowered or "TEST.DETECTIONS_PER_IMAGE" in cfg.EXPLICIT_KEYS


def _class_numbers(chosen: str | Sequence[str], names: list[str]) -> torch.Tensor:
    """From a list of names, or from text with commas between them. A name may hold commas too."""
    if isinstance(chosen, str):
        parts, chosen = [part.strip() for part in chosen.split(",") if part.strip()], []
        known = {tuple(part.strip() for part in name.split(",")): name for name in names}
        while parts:
            end = next((n for n in range(len(parts), 1, -1) if tuple(parts[:n]) in known), 1)
            chosen, parts = [*chosen, known.get(tuple(parts[:end]), parts[0])], parts[end:]
    if (unknown := [name for name in chosen if name not in names]) or not chosen:
        raise UserError(
            f"The model has no class {some_of(map(repr, unknown or ['']))}. Its classes are "
            f"{some_of(names, 100)}."
        )
    return torch.tensor([names.index(name) for name in chosen])


def _as_array(image: AnyImage) -> np.ndarray:
    if isinstance(image, Image.Image):
        return from_pillow(image)
    bgr = read_image(image) if isinstance(image, str | Path) else image
    if isinstance(bgr, np.ndarray) and bgr.dtype == np.uint8 and bgr.shape[2:] == (3,) and bgr.size:
        return bgr
    got = f"{bgr.dtype} {bgr.shape}" if isinstance(bgr, np.ndarray) else type(bgr).__name__
    raise UserError(f"Give a path, a PIL image or a uint8 BGR array of shape (H, W, 3), not {got}.")
