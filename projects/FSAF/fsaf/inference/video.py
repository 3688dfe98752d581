"""Reads and writes video files, with OpenCV."""

import os
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from ..errors import UserError

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv")
USUAL_RATE = 25.0  # frames a second, for a file that states none

# FFmpeg's complaints name no file, and ours do. OpenCV reads this once, at its first video.
os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")


def is_video(file: Path) -> bool:
    return file.suffix.lower() in VIDEO_SUFFIXES


class Video:
    """Its frames, upright and in BGR. A file that ends early raises an error after the last."""

    def __init__(self, file: Path) -> None:
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
        self._file = file
        # Absolute, or FFmpeg would take a name with a colon for an address.
        self._capture = cv2.VideoCapture(os.fsencode(file.absolute()), cv2.CAP_FFMPEG)  # type: ignore[call-overload]
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.rate = rate if 0 < rate < 1000 else USUAL_RATE
        self.stated_length = max(0, int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)))

    def __iter__(self) -> Iterator[np.ndarray]:
        count, seconds = 0, 0.0
        while (read := self._capture.read())[0]:
            count, seconds = count + 1, self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            yield read[1]
        self._capture.release()
        if not count:
            raise UserError(f"{self._file} is not a video, or is damaged. Replace or remove it.")
        # The stated length is often the duration times a rate that varies, or includes the sound.
        if max(count, seconds * self.rate) + 2 < 0.9 * self.stated_length:
            raise UserError(
                f"{self._file} is damaged: it ends after {count} of {self.stated_length} frames."
            )


class VideoWriter:
    def __init__(self, file: Path, rate: float, first_frame: np.ndarray) -> None:
        self._size = tuple(side + side % 2 for side in first_frame.shape[1::-1])  # as MPEG-4 needs
        codec, name = cv2.VideoWriter.fourcc(*"mp4v"), os.fsencode(file.absolute())
        self._writer = cv2.VideoWriter(name, codec, round(rate, 2), self._size)  # type: ignore[call-overload]
        if not self._writer.isOpened():
            raise UserError(f"Cannot write the video {file}. Check the folder, or use --no-draw.")

    def write(self, frame: np.ndarray) -> None:
        self._writer.write(cv2.resize(frame, self._size))

    def close(self) -> None:
        self._writer.release()
