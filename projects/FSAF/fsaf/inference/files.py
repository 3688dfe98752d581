"""Prediction from picture files to predictions.json and drawn pictures."""

import json
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from detectron2.structures import Instances

from ..console import WithProgress, logger
from ..data import PICTURE_SUFFIXES, read_picture
from ..errors import UserError, some_of
from ..files import atomic_write
from .drawing import draw_detections
from .predictor import Predictor


def find_pictures(sources: Sequence[str | Path]) -> list[Path]:
    """Each file as it is, and the pictures in and below each folder."""
    pictures = []
    for source in map(Path, sources):
        if not source.exists():
            raise UserError(f"{source} does not exist. Give pictures, or folders of them.")
        below = [file for file in source.rglob("[!.]*") if file.suffix.lower() in PICTURE_SUFFIXES]
        if source.is_dir() and not below:
            raise UserError(f"{source} holds no pictures ({', '.join(PICTURE_SUFFIXES)}).")
        pictures += sorted(below) or [source]
    return pictures


def predict_files(
    predictor: Predictor, pictures: Sequence[Path], output: Path, sources: bool = False
) -> None:
    """Write predictions.json and drawn/. An unreadable picture is named once the rest are done.

    Args:
        sources: add the level and the branch that produced each detection.
    """
    unreadable, total = [], 0
    (output / "drawn").mkdir(parents=True, exist_ok=True)
    jobs = list(zip(pictures, _drawn_files(pictures, output / "drawn"), strict=True))
    with atomic_write(output / "predictions.json") as stream:
        stream.write(b"[")
        separator = "\n"
        for file, drawn in WithProgress(jobs, "Predicting"):
            try:
                bgr = read_picture(file)
            except UserError as error:
                logger.warning(error)
                unreadable.append(file)
                continue
            detections = predictor(bgr)
            total += len(detections)
            entry = _describe(file, detections, predictor.class_names, sources)
            captions = [_caption(detection) for detection in entry["detections"]]
            draw_detections(bgr, detections, captions).save(drawn, quality=92)
            stream.write((separator + json.dumps(entry)).encode())
            separator = ",\n"
        stream.write(b"\n]\n")
    done = len(pictures) - len(unreadable)
    logger.info(
        f"Found {total} objects in {done} picture{'' if done == 1 else 's'}. "
        f"See {jobs[0][1] if len(jobs) == done == 1 else output / 'drawn'} "
        f"and {output / 'predictions.json'}."
    )
    if unreadable:
        raise UserError(f"Could not read {some_of(unreadable)}.")


def _drawn_files(pictures: Sequence[Path], folder: Path) -> Iterator[Path]:
    """A file for each picture that is neither another's nor one of the inputs."""
    taken = {str(picture.resolve()).casefold() for picture in pictures}
    counters: dict[str, Iterator[int]] = {}
    for picture in pictures:
        for number in counters.setdefault(picture.stem, count(1)):
            file = folder / f"{picture.stem}{f'-{number}' if number > 1 else ''}.jpg"
            if (key := str(file.resolve()).casefold()) not in taken:
                taken.add(key)
                yield file
                break


def _describe(
    file: Path, detections: Instances, names: Sequence[str], sources: bool
) -> dict[str, Any]:
    height, width = detections.image_size
    boxes, scores = detections.pred_boxes.tensor.tolist(), detections.scores.tolist()
    found = [
        {"box": [round(x, 2) for x in box], "score": round(score, 5), "label": names[number]}
        for box, score, number in zip(boxes, scores, detections.pred_classes.tolist(), strict=True)
    ]
    if sources:
        levels, anchor_free = detections.pred_levels.tolist(), detections.pred_anchor_free.tolist()
        for detection, level, free in zip(found, levels, anchor_free, strict=True):
            detection.update(level=f"P{level}", branch="anchor-free" if free else "anchor-based")
    return {"file": str(file), "width": width, "height": height, "detections": found}


def _caption(detection: dict[str, Any]) -> str:
    branch = "AF" if detection.get("branch") == "anchor-free" else "AB"
    source = f" {detection['level']} {branch}" if "level" in detection else ""
    return f"{detection['label']} {detection['score']:.2f}{source}"
