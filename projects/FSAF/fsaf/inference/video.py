"""Reads video files and streams, with FFmpeg through PyAV."""

import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple

import av
import numpy as np

from ..errors import UserError, counted

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"),
    *(".ts", ".mts", ".m2ts", ".flv", ".3gp", ".ogv"),
)
USUAL_RATE = Fraction(25)  # frames a second, for a source that states none
MILLISECOND = Fraction(1, 1000)
SECONDS_TO_ANSWER = 10
_UNTIMED_FORMATS = ("mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc")  # FFmpeg invents their times.
_SEGMENTED_FORMATS = ("hls", "dash")  # They deliver several seconds at once.


class Frame(NamedTuple):
    bgr: np.ndarray  # upright
    number: int  # from 0
    time: Fraction  # in seconds
    duration: Fraction


class Video:
    """The frames of a file or URL. A damaged one raises an error after its last frame.

    Args:
        name: what messages call it.
        with_sound: collect the sound's packets in `sound`, from which the caller takes them.
    """

    def __init__(self, source: Path | str, name: str, with_sound: bool = False) -> None:
        self._source, self._name = source, name
        self._container = _open(source, name)
        self._stream = stream = self._container.streams.best("video")
        if stream is None or stream.codec_context is None:
            self.close()
            raise UserError(f"{name} holds no video that FFmpeg can decode. Replace or remove it.")
        self.is_live = isinstance(source, str) and not self._container.duration
        # Threads that each take a frame would add a delay.
        stream.codec_context.thread_type = "SLICE" if self.is_live else "AUTO"
        self._untimed = self.is_live and self._container.format.name in _UNTIMED_FORMATS
        rate = stream.guessed_rate or stream.average_rate
        self.rate: Fraction = rate if rate and rate < 1000 else USUAL_RATE
        self.time_base: Fraction = MILLISECOND if self._untimed else stream.time_base
        self._start = Fraction(self._container.start_time or 0, av.time_base)
        seconds = (self._container.duration or 0) / av.time_base
        self.length: int = stream.frames or round(seconds * self.rate)  # an estimate, or 0
        self.pixel_aspect: Fraction = stream.codec_context.sample_aspect_ratio or Fraction(1)
        self.sound_stream = self._container.streams.best("audio") if with_sound else None
        self.sound: deque[tuple[av.Packet, Fraction]] = deque()  # each with its clock's start
        self._broken = False

    def __iter__(self) -> Iterator[Frame]:
        started, aspect, last = time.monotonic(), self.pixel_aspect, None
        paced = self.is_live and self._container.format.name in _SEGMENTED_FORMATS
        for number, decoded in zip(count(), self._decoded()):
            elapsed = Fraction(time.monotonic() - started)
            if self._untimed:
                at = elapsed
            elif (stated := decoded.best_effort_timestamp) is not None:
                at = max(Fraction(0), stated * self.time_base - self._start)
                if last and at < last.time - 1:  # Joined recordings start their clocks again.
                    self._start = stated * self.time_base - (at := last.time + last.duration)
            else:
                at = last.time + last.duration if last else Fraction(0)
            if paced:
                time.sleep(min(1, max(0, float(at - elapsed))))
            duration = 0 if self._untimed else decoded.duration * self.time_base
            turns = round(decoded.rotation / 90)
            self.pixel_aspect = 1 / aspect if turns % 2 else aspect
            bgr = np.ascontiguousarray(np.rot90(decoded.to_ndarray(format="bgr24"), turns))
            yield (last := Frame(bgr, number, at, Fraction(duration or 1 / self.rate)))
        if last is None:
            raise UserError(f"{self._name} is not a video, or is damaged. Replace or remove it.")
        # Counts of frames and durations prove nothing: rates vary, and sound may run on.
        cut = isinstance(self._source, Path) and _is_cut_short(self._source)
        if cut or (self._broken and not self.is_live):
            how = "it ends early" if cut else "a part cannot be decoded"
            frames = counted(last.number + 1, "frame")
            raise UserError(f"{self._name} is damaged: {how}. It gave {frames}.")

    def _decoded(self) -> Iterator[Any]:
        streams, begun = [x for x in (self._stream, self.sound_stream) if x], False
        try:
            for packet in self._container.demux(streams):
                if packet.stream.type == "audio":
                    self.sound.append((packet, self._start))
                    continue
                try:
                    frames = packet.decode()
                except av.FFmpegError:
                    self._broken |= begun  # A recording may begin between two key frames.
                    continue
                begun = begun or bool(frames)
                yield from frames
        except (av.ExitError, TimeoutError):
            raise UserError(f"{self._name} sent nothing for {SECONDS_TO_ANSWER} seconds.") from None
        except av.FFmpegError:
            self._broken = True
            with suppress(av.FFmpegError):
                yield from self._stream.decode(None)  # those that the decoder still holds

    def close(self) -> None:
        self._container.close()


def _open(source: Path | str, name: str) -> Any:
    try:
        if isinstance(source, Path):  # A playlist in disguise must not reach the network.
            options = {"protocol_whitelist": "file"}
            return av.open(source.absolute(), options=options)
        # FFmpeg would study five seconds of a stream first. Over UDP, RTSP loses packets.
        options = {"analyzeduration": "200000", "fpsprobesize": "2", "rtsp_flags": "prefer_tcp"}
        return av.open(source, options=options, timeout=SECONDS_TO_ANSWER)
    except av.FFmpegError as error:
        if isinstance(source, Path) and not isinstance(error, PermissionError):
            raise UserError(
                f"{name} is not a video, or is damaged. Replace or remove it."
            ) from None
        cause = "it does not answer" if isinstance(error, av.ExitError) else error.strerror
        raise UserError(f"Cannot open {name}: {cause}.") from None


def _is_cut_short(file: Path) -> bool:
    with file.open("rb") as stream:
        return _stated_bytes(stream) > stream.seek(0, os.SEEK_END)


def _stated_bytes(stream: IO[bytes]) -> int:
    """Where an AVI, Matroska or MP4 file says that its frames end, or 0 if it does not say."""
    head = stream.read(256)
    if head.startswith(b"RIFF"):
        return 0 if head[4:8] == b"\xff" * 4 else int.from_bytes(head[4:8], "little")
    if head.startswith(b"\x1a\x45\xdf\xa3") and (at := head.find(b"\x18\x53\x80\x67") + 4) > 3:
        length = 9 - head[at].bit_length()  # The first bit that is set tells the size's length.
        unknown = 2 ** (7 * length) - 1
        size = int.from_bytes(head[at : at + length], "big") & unknown
        return 0 if size == unknown else at + length + size
    place, end = 0, 0
    while head[4:8] == b"ftyp" and stream.seek(place) >= 0 and len(box := stream.read(16)) == 16:
        size = int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4], "big")
        if not 8 <= size < 2**48:
            break
        place += size
        end = place if box[4:8] == b"mdat" else end
    return end
