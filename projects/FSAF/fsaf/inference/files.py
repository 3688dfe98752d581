"""Prediction from images and videos to predictions.json and drawings, as a stream."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, groupby, starmap
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from detectron2.structures import Instances

from ..console import Progress, logger
from ..data import read_image
from ..errors import Interrupted, UserError, some_of
from ..files import atomic_write
from .drawing import draw_detections
from .predictor import Predictor
from .sources import DRAWN, PREDICTIONS, drawn_files
from .threads import map_ahead, map_beside
from .video import Video, VideoWriter, is_video

LONGEST_JPEG = 65_500


class _Frame(NamedTuple):
    file: Path
    drawn: Path
    bgr: np.ndarray
    frame: int | None = None


def predict_files(
    predictor: Predictor,
    sources: Sequence[Path],
    output: Path,
    draw: bool = True,
    levels: bool = False,
) -> None:
    """Write predictions.json and drawn/. An unreadable file is named, and the rest are finished.

    Args:
        levels: add the level and the branch that produced each detection.
    """
    job = _Job(predictor, draw, levels)
    (output / DRAWN if draw else output).mkdir(parents=True, exist_ok=True)
    images, objects, interrupted = 0, 0, False
    with atomic_write(output / PREDICTIONS) as stream:
        stream.write(b"[")
        try:
            for entry in job.entries(sources, output / DRAWN):
                stream.write(((",\n" if images else "\n") + json.dumps(entry)).encode())
                images, objects = images + 1, objects + len(entry["detections"])
        except KeyboardInterrupt:
            interrupted = True
        stream.write(b"\n]\n")
    if interrupted:
        raise Interrupted(f"Interrupted. {output / PREDICTIONS} holds the first {images} results.")
    unit = "frame" if all(map(is_video, sources)) else "image"
    drawings = f"{output / DRAWN} and " if draw else ""
    logger.info(
        f"Found {objects} objects with a score above {predictor.threshold:.2f} in {images} "
        f"{unit}{'s' * (images != 1)}. See {drawings}{output / PREDICTIONS}."
    )
    if job.unreadable:
        raise UserError(f"Could not read {some_of(job.unreadable)}.")


class _Job:
    def __init__(self, predictor: Predictor, draw: bool, levels: bool) -> None:
        self._predictor, self._draw, self._levels = predictor, draw, levels
        self.unreadable: list[Path] = []

    def entries(self, sources: Sequence[Path], folder: Path) -> Iterator[dict[str, Any]]:
        pairs = zip(sources, drawn_files(sources, folder), strict=True)
        for videos, group in groupby(pairs, lambda pair: is_video(pair[0])):
            files = list(group)
            if videos:
                yield from chain.from_iterable(starmap(self._of_video, files))
            else:
                yield from self._of_images(files)

    def _of_images(self, files: list[tuple[Path, Path]]) -> Iterator[dict[str, Any]]:
        def read(pair: tuple[Path, Path]) -> _Frame | None:
            try:
                return _Frame(*pair, read_image(pair[0]))
            except UserError as error:
                self._pass_over(pair[0], error)
                return None

        # One that is tiled may fill much of the memory by itself.
        images = filter(None, (map if self._predictor.tile else map_ahead)(read, files))
        with closing(Progress("Predicting", len(files), "image")) as progress:
            for entry, _ in self._results(images):
                progress.advance()
                yield entry

    def _of_video(self, file: Path, drawn: Path) -> Iterator[dict[str, Any]]:
        def frames() -> Iterator[_Frame]:
            try:
                yield from (_Frame(file, drawn, bgr, n) for n, bgr in enumerate(video))
            except UserError as error:
                self._pass_over(file, error)

        video, writer = Video(file), None
        with ExitStack() as stack:
            progress = stack.enter_context(
                closing(Progress(file.name, video.stated_length, "frame"))
            )
            for entry, drawing in self._results(frames()):
                if drawing is not None:
                    writer = writer or stack.enter_context(
                        closing(VideoWriter(drawn, video.rate, drawing))
                    )
                    writer.write(drawing)
                progress.advance()
                yield entry

    def _pass_over(self, file: Path, error: UserError) -> None:
        logger.warning(error)
        self.unreadable.append(file)

    def _results(self, images: Iterator[_Frame]) -> Iterator[tuple[dict[str, Any], Any]]:
        found = map_beside(lambda each: self._predictor.stream(x.bgr for x in each), images)
        threaded = self._draw and not self._predictor.tile
        return (map_ahead if threaded else map)(self._describe_and_draw, found)

    def _describe_and_draw(self, pair: tuple[_Frame, Instances]) -> tuple[dict[str, Any], Any]:
        image, detections = pair
        entry = _describe(image, detections, self._predictor.class_names, self._levels)
        if not self._draw:
            return entry, None
        captions, still = [_caption(x) for x in entry["detections"]], image.frame is None
        drawing = draw_detections(image.bgr, detections, captions, enlarge=still)
        if still:
            if (scale := LONGEST_JPEG / max(drawing.shape)) < 1:
                size = [max(1, int(side * scale)) for side in drawing.shape[1::-1]]
                drawing = cv2.resize(drawing, size, interpolation=cv2.INTER_AREA)
            jpeg = cv2.imencode(".jpg", drawing, [cv2.IMWRITE_JPEG_QUALITY, 92])[1]
            image.drawn.unlink(missing_ok=True)  # It may be a hard link to an input.
            image.drawn.write_bytes(jpeg.tobytes())
        return entry, drawing


def _describe(
    image: _Frame, detections: Instances, names: Sequence[str], levels: bool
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
    frame = {} if image.frame is None else {"frame": image.frame}
    return {
        "file": str(image.file),
        **frame,
        "width": width,
        "height": height,
        "detections": found,
    }


def _caption(detection: dict[str, Any]) -> str:
    branch = "AF" if detection.get("branch") == "anchor-free" else "AB"
    source = f" {detection['level']} {branch}" if "level" in detection else ""
    return f"{detection['label']} {detection['score']:.2f}{source}"
