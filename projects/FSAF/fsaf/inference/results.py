"""From images and frames to all that `fsaf predict` writes about each. This writes nothing."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from detectron2.structures import Instances

from ..console import logger
from ..data.images import read_header, read_image
from ..errors import UserError
from .drawing import draw_detections
from .predictor import MOST_PIXELS_WAITING, Predictor
from .sources import Source, name_of
from .threads import map_ahead, map_beside
from .video import Frame

LONGEST_JPEG = 65_500
OPENED_BY_EVERY_TOOL = (".jpg", ".jpeg", ".png", ".bmp")


class Result(NamedTuple):
    source: Source
    entry: dict[str, Any]  # of predictions.json
    drawing: bytes | Frame | None  # An image's is a JPEG.
    copy: tuple[str, bytes] | None  # the suffix and content of the image, for a dataset


class _Input(NamedTuple):
    source: Source
    bgr: np.ndarray
    frame: Frame | None = None


class Results:
    """Predicts in order, holding few images at once. Unreadable sources are named and passed over.

    Args:
        levels: add the level and the branch that produced each detection.
        copies: add each image as a file that labelling tools open.
    """

    def __init__(self, predictor: Predictor, draw: bool, levels: bool, copies: bool) -> None:
        self._predictor, self._draw, self._levels, self._copies = predictor, draw, levels, copies
        self.unreadable: list[str] = []

    def of_images(self, files: Sequence[Path]) -> Iterator[Result]:
        sized = zip(files, map_ahead(_is_large, files), strict=True)
        for alone, group in groupby(sized, lambda pair: pair[1] or bool(self._predictor.tile)):
            members = (file for file, _ in group)
            if alone:
                yield from map(self._alone, filter(None, map(self._read, members)))
            else:
                yield from self._in_batches(filter(None, map_ahead(self._read, members)))

    def of_frames(self, source: Source, frames: Iterable[Frame], live: bool) -> Iterator[Result]:
        def inputs() -> Iterator[_Input]:
            try:
                yield from (_Input(source, frame.bgr, frame) for frame in frames)
            except UserError as error:
                self.pass_over(source, error)

        if live or self._predictor.tile:
            return map(self._alone, inputs())
        return self._in_batches(inputs())

    def pass_over(self, source: Source, error: UserError) -> None:
        logger.warning(error)
        self.unreadable.append(name_of(source))

    def _read(self, file: Path) -> _Input | None:
        try:
            return _Input(file, read_image(file))
        except UserError as error:
            self.pass_over(file, error)
            return None

    def _alone(self, image: _Input) -> Result:
        return self._finish((image, self._predictor(image.bgr)))

    def _in_batches(self, images: Iterator[_Input]) -> Iterator[Result]:
        found = map_beside(lambda each: self._predictor.in_batches(x.bgr for x in each), images)
        return (map_ahead if self._draw or self._copies else map)(self._finish, found)

    def _finish(self, pair: tuple[_Input, Instances]) -> Result:
        image, detections = pair
        names, still = self._predictor.class_names, image.frame is None
        copy = _copy(image) if self._copies else None  # before it is drawn on
        drawing: bytes | Frame | None = None
        if self._draw:
            drawn = draw_detections(image.bgr, detections, names, self._levels, enlarge=still)
            drawing = image.frame._replace(bgr=drawn) if image.frame else _as_jpeg(drawn, 92)
        return Result(image.source, _entry(image, detections, names, self._levels), drawing, copy)


def _is_large(file: Path) -> bool:
    """Whether it fills so much memory that nothing should be read beside it."""
    try:
        if file.stat().st_size > MOST_PIXELS_WAITING:
            return True
        with file.open("rb") as stream:
            header = read_header(stream)
    except (UserError, OSError):  # Reading it will say why.
        return False
    return header.width * header.height > MOST_PIXELS_WAITING


def _copy(image: _Input) -> tuple[str, bytes]:
    if image.frame or not isinstance(image.source, Path):
        return ".jpg", _as_jpeg(image.bgr, 95)
    if (suffix := image.source.suffix.lower()) in OPENED_BY_EVERY_TOOL:
        return suffix, image.source.read_bytes()
    return ".png", cv2.imencode(".png", image.bgr)[1].tobytes()


def _as_jpeg(bgr: np.ndarray, quality: int) -> bytes:
    if (scale := LONGEST_JPEG / max(bgr.shape)) < 1:
        size = [max(1, int(side * scale)) for side in bgr.shape[1::-1]]
        bgr = cv2.resize(bgr, size, interpolation=cv2.INTER_AREA)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def _entry(
    image: _Input, detections: Instances, names: Sequence[str], levels: bool
) -> dict[str, Any]:
    height, width = detections.image_size
    boxes, scores = detections.pred_boxes.tensor.tolist(), detections.scores.tolist()
    found = [
        {"box": [round(x, 2) for x in box], "score": round(score, 5), "label": names[number]}
        for box, score, number in zip(boxes, scores, detections.pred_classes.tolist(), strict=True)
    ]
    if levels:
        numbers, anchor_free = detections.pred_levels.tolist(), detections.pred_anchor_free.tolist()
        for detection, level, free in zip(found, numbers, anchor_free, strict=True):
            detection.update(level=f"P{level}", branch="anchor-free" if free else "anchor-based")
    entry: dict[str, Any] = {"file": name_of(image.source)}
    if image.frame:
        entry |= {"frame": image.frame.number, "time": round(float(image.frame.time), 3)}
    return entry | {"width": width, "height": height, "detections": found}
