"""Cameras and streams, which do not wait for the model."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import count

import av
import cv2

from ..errors import UserError, counted
from .video import MILLISECOND, USUAL_RATE, Frame

# A frame may wait this long, so that a hiccup or a burst from the network drops none.
LONGEST_WAIT, MOST_WAITING = 0.25, 16


class Camera:
    """A camera by its number, as a `Video`. OpenCV numbers cameras on every system."""

    is_live, length, sound_stream = True, 0, None
    time_base, pixel_aspect = MILLISECOND, Fraction(1)

    def __init__(self, number: int) -> None:
        self._number, self._capture = number, cv2.VideoCapture(number)
        if not self._capture.isOpened():
            raise UserError(
                f"Cannot open camera {number}. Check its number, and that no other program uses it."
            )
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.rate = Fraction(round(rate)) if 1 <= rate < 1000 else USUAL_RATE
        self.sound: deque[tuple[av.Packet, Fraction]] = deque()

    def __iter__(self) -> Iterator[Frame]:
        started = None
        for number in count():
            works, bgr = self._capture.read()
            if not works:
                raise UserError(f"Camera {self._number} stopped after {counted(number, 'frame')}.")
            now = time.monotonic()
            started = started or now
            yield Frame(bgr, number, Fraction(now - started), 1 / self.rate)

    def close(self) -> None:
        self._capture.release()


class FreshFrames:
    """Reads a live source in a thread, and drops the frames that have waited too long."""

    def __init__(self, frames: Iterable[Frame]) -> None:
        self._waiting: deque[tuple[float, Frame]] = deque(maxlen=MOST_WAITING)
        self._changed = threading.Condition()
        self._ended = False
        self._error: Exception | None = None
        self._reader = threading.Thread(target=self._read, args=[frames], daemon=True)
        self._reader.start()

    def __iter__(self) -> Iterator[Frame]:
        while frame := self._next():
            yield frame
        if self._error:
            raise self._error

    def stop(self) -> bool:
        """Whether the thread has let go of the source, which it cannot while that is silent."""
        self._ended = True
        self._reader.join(2)
        return not self._reader.is_alive()

    def _next(self) -> Frame | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._ended)
            while len(self._waiting) > 1 and time.monotonic() - self._waiting[0][0] > LONGEST_WAIT:
                self._waiting.popleft()
            return self._waiting.popleft()[1] if self._waiting else None

    def _read(self, frames: Iterable[Frame]) -> None:
        try:
            for frame in frames:
                with self._changed:
                    self._waiting.append((time.monotonic(), frame))
                    self._changed.notify()
                if self._ended:
                    break
        except Exception as error:
            self._error = error
        with self._changed:
            self._ended = True
            self._changed.notify()
