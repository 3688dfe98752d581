"""What the user sees: a quiet log, progress, and mistakes without a traceback."""

import errno
import logging
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from .errors import Interrupted, UserError

logger = logging.getLogger("fsaf")
SECONDS_BETWEEN_LINES = 30
MISTAKES = (UserError, FloatingPointError, OSError)
_log_files: list["_LogFile"] = []  # one while `speaking`


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A file's name need not be UTF-8, and a terminal may take only ASCII.
        encoding = sys.stdout.encoding or "utf-8"
        text = record.getMessage().encode(encoding, "backslashreplace").decode(encoding)
        tqdm.write(text, file=sys.stdout)
        sys.stdout.flush()


class _LogFile(logging.Handler):
    """Keeps the first lines in memory: a job opens its file only once nothing can refuse it."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("[%(asctime)s %(name)s] %(message)s"))
        self.waiting: deque[str] = deque(maxlen=1000)
        self.stream: TextIO | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self.waiting.append(f"{self.format(record)}\n")
        with suppress(OSError):  # On a full disk, the job's own message says so.
            while self.stream and self.waiting:
                self.stream.write(self.waiting.popleft())
                self.stream.flush()


@contextmanager
def speaking(aloud: bool = True) -> Iterator[None]:
    """Our messages go to the terminal, and the libraries' only to the log. Then all is restored."""
    if _log_files:
        yield
        return
    names = ("fsaf", "detectron2", "fvcore", "iopath", "libav", "py.warnings")
    before = {
        log: (log.handlers, log.propagate, log.level) for log in map(logging.getLogger, names)
    }
    hooks, to_file = (warnings.showwarning, threading.excepthook), _LogFile()
    other = logging.getLogger("py.warnings")
    warnings.showwarning = lambda *x, **_: other.warning(warnings.formatwarning(*x[:4]))
    # On a full disk, TensorBoard's thread would print a traceback.
    threading.excepthook = lambda x: other.error(f"{x.thread} failed.", exc_info=x.exc_value)
    for log in before:
        log.handlers, log.propagate = [to_file], False
        log.setLevel(logging.INFO)
    if aloud:
        logger.addHandler(_AboveProgressBar())
    _log_files.append(to_file)
    try:
        yield
    finally:
        _log_files.pop()
        warnings.showwarning, threading.excepthook = hooks
        for log, (log.handlers, log.propagate, level) in before.items():
            log.setLevel(level)


@contextmanager
def logging_to(file: Path) -> Iterator[None]:
    """Append all that is logged, and was since `speaking` began, to this file."""
    with speaking():
        file.parent.mkdir(parents=True, exist_ok=True)
        stream = _log_files[0].stream = file.open("a", encoding="utf-8", errors="backslashreplace")
        try:
            yield
        finally:
            _log_files[0].stream = None
            with suppress(OSError):
                stream.close()


class Progress:
    """A bar on a terminal, and a plain line now and then elsewhere."""

    def __init__(self, label: str, total: int, unit: str, done: int = 0) -> None:
        self._label, self._total, self._done, self._first = label, total, done, done
        self._unit = unit
        self._started = self._last_line = time.monotonic()
        self._bar = tqdm(
            desc=label, total=total, initial=done, unit=unit, leave=False, disable=None
        )

    def set_total(self, total: int) -> None:
        self._total = self._bar.total = total

    def advance(self, note: str = "") -> None:
        self._done += 1
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update()
        now = time.monotonic()
        if self._done == self._first + 1:
            self._started = now  # The first step may compile, which says nothing of the pace.
        elif self._bar.disable and now - self._last_line > SECONDS_BETWEEN_LINES:
            self._last_line = now
            pace = (now - self._started) / (self._done - self._first - 1)
            left = tqdm.format_interval(pace * (self._total - self._done))
            state = f"{self._done}/{self._total}, {1 / pace:.3g} {self._unit}/s, {left} left"
            if self._done > self._total:  # A live source has no end.
                state = f"{self._done}, {1 / pace:.3g} {self._unit}/s"
            logger.info(f"{self._label} {state}  {note}".rstrip())

    def close(self) -> None:
        self._bar.close()


class WithProgress[T](Iterable[T]):
    """A sized collection that shows how far a loop over it has come."""

    def __init__(self, items: Iterable[T], label: str, unit: str = "image") -> None:
        self._items, self._label, self._unit = items, label, unit

    def __len__(self) -> int:
        return len(self._items)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[T]:
        progress = Progress(self._label, len(self), self._unit)
        try:
            for item in self._items:
                yield item
                progress.advance()
        finally:
            progress.close()


def explain(mistake: BaseException) -> str:
    if isinstance(mistake, OSError) and mistake.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"There is no room to write {mistake.filename or 'the output'}: {mistake.strerror}. "
            "What was written before is whole. Free some space; a run then goes on with --resume."
        )
    # A loader's worker puts its whole traceback in front of the message.
    return str(mistake).rpartition("UserError: ")[2].strip()


@contextmanager
def reporting_mistakes() -> Iterator[None]:
    """Turn what the user can mend into a short message and a non-zero exit."""
    try:
        yield
    except MISTAKES as error:
        sys.exit(f"error: {explain(error)}")
    except ModuleNotFoundError as error:
        if error.name != "detectron2":
            raise
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as error:
        stop = error if isinstance(error, Interrupted) else Interrupted()
        print(f"\n{stop}", file=sys.stderr)
        sys.exit(128 + stop.number)
