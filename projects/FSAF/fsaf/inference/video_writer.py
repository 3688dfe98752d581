"""Writes drawn frames as H.264 in MP4, which browsers play, with the source's times and sound."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.video.reformatter import Colorspace

from ..console import logger
from ..files import atomic_write
from .live import Camera
from .video import Frame, Video

# Without B-frames each frame keeps its own duration. BT.709 is what players assume of HD video.
_H264 = {"preset": "veryfast", "crf": "20", "bf": "0", "colorspace": "bt709", "color_range": "tv"}


@contextmanager
def writing_video(file: Path, source: Video | Camera, first: np.ndarray) -> Iterator["VideoWriter"]:
    options = {"movflags": "faststart"}  # It plays before all of it is downloaded.
    with (
        atomic_write(file) as partial,
        av.open(Path(partial.name).absolute(), "w", "mp4", container_options=options) as container,
    ):
        yield (writer := VideoWriter(container, source, first, file))
        writer.flush()


class VideoWriter:
    def __init__(
        self, container: Any, source: Video | Camera, first: np.ndarray, file: Path
    ) -> None:
        self._container, self._source, self._file = container, source, file
        self._stream = container.add_stream("h264", source.rate, _H264)
        self._size, codec = first.shape[1::-1], self._stream.codec_context
        codec.width, codec.height = (side + side % 2 for side in self._size)  # as 4:2:0 needs
        codec.pix_fmt, codec.sample_aspect_ratio = "yuv420p", source.pixel_aspect
        self._stream.time_base = codec.time_base = source.time_base
        self._sound = container.add_stream("aac", 48_000) if source.sound_stream else None
        self._durations: dict[int, int] = {}  # by time, of the frames that the encoder holds
        self._last, self._sound_samples, self._sound_failed = -1, 0, False

    def write(self, drawing: Frame) -> None:
        bgr, unit = drawing.bgr, self._source.time_base
        if bgr.shape[1::-1] != self._size:  # A stream may change its size.
            bgr = cv2.resize(bgr, self._size)
        bgr = cv2.copyMakeBorder(bgr, 0, len(bgr) % 2, 0, bgr.shape[1] % 2, cv2.BORDER_REPLICATE)
        frame = av.VideoFrame.from_ndarray(np.asarray(bgr, np.uint8), format="bgr24")
        frame = frame.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU709)
        frame.pts = self._last = max(self._last + 1, round(drawing.time / unit))
        frame.time_base = unit
        self._durations[self._last] = max(1, round(drawing.duration / unit))
        self._encode(frame)
        self.write_sound(until=drawing.time + drawing.duration)

    def write_sound(self, until: Fraction | float) -> None:
        """The source's sound that has been read, up to this time."""
        waiting = self._source.sound
        while waiting:
            packet, start = waiting[0]
            if packet.pts is not None and packet.pts * packet.time_base - start >= until:
                return
            waiting.popleft()
            try:
                for frame in packet.decode():
                    self._encode_sound(frame, start)
            except (av.FFmpegError, ValueError):
                if not self._sound_failed:
                    logger.warning(f"{self._file} lacks some sound, which could not be decoded.")
                self._sound_failed = True

    def flush(self) -> None:
        self._encode(None)
        if self._sound:
            self._container.mux(self._sound.encode(None))

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts, 0)
            self._container.mux(packet)

    def _encode_sound(self, frame: Any, start: Fraction) -> None:
        """Times that are rounded, or run backwards, give way to the count of samples."""
        assert self._sound
        rate = frame.sample_rate
        stated = 0 if frame.pts is None else frame.pts * frame.time_base - start
        if stated * rate > self._sound_samples + rate / 50:
            self._sound_samples = round(stated * rate)
        frame.pts, frame.time_base = self._sound_samples, Fraction(1, rate)
        self._sound_samples += frame.samples
        self._container.mux(self._sound.encode(frame))
