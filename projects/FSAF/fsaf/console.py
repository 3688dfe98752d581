"""What the user sees: a quiet log, progress, and mistakes without a traceback."""

import errno
import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from .errors import Interrupted, UserError

T = TypeVar("T")

logger = logging.getLogger("fsaf")
SECONDS_BETWEEN_LINES = 30
MISTAKES = (UserError, FloatingPointError, OSError)


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A file's name need not be UTF-8, and a terminal may take only ASCII.
        encoding = sys.stdout.encoding or "utf-8"
        text = record.getMessage().encode(encoding, "backslashreplace").decode(encoding)
        tqdm.write(text, file=sys.stdout)
        sys.stdout.flush()


def start_logging(file: Path | None = None, speak: bool = True) -> None:
    """Our messages go to the terminal, and to `file` along with all that the libraries say."""
    to_file: logging.Handler = logging.NullHandler()
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        to_file = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
        to_file.setFormatter(logging.Formatter("[%(asctime)s %(name)s] %(message)s"))
    logging.captureWarnings(True)
    # On a full disk, each line of the log and TensorBoard's thread would print a traceback.
    logging.raiseExceptions = False
    threading.excepthook = lambda failure: logging.getLogger("py.warnings").error(
        f"{failure.thread} failed.", exc_info=failure.exc_value
    )
    for name in ("fsaf", "detectron2", "fvcore", "iopath", "libav", "py.warnings"):
        log = logging.getLogger(name)
        for handler in log.handlers:
            with suppress(OSError):
                handler.close()
        log.handlers, log.propagate = [to_file], False
        log.setLevel(logging.INFO)
    if speak:
        logger.addHandler(_AboveProgressBar())


class Progress:
    """A bar on a terminal, and a plain line now and then elsewhere."""

    def __init__(self, label: str, total: int, unit: str, done: int = 0) -> None:
        self._label, self._total, self._done, self._first = label, total, done, done
        self._unit = unit
        self._started = self._last_line = time.monotonic()
        self._bar = tqdm(
            desc=label, total=total, initial=done, unit=unit, leave=False, disable=None
        )

    def advance(self, note: str = "") -> None:
        self._done += 1
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update()
        now = time.monotonic()
        if self._bar.disable and now - self._last_line > SECONDS_BETWEEN_LINES:
            self._last_line = now
            pace = (now - self._started) / (self._done - self._first)
            left = tqdm.format_interval(pace * (self._total - self._done))
            state = f"{self._done}/{self._total}, {1 / pace:.3g} {self._unit}/s, {left} left"
            if self._done > self._total:  # A live source has no end.
                state = f"{self._done}, {1 / pace:.3g} {self._unit}/s"
            logger.info(f"{self._label} {state}  {note}".rstrip())

    def close(self) -> None:
        self._bar.close()


class WithProgress(Iterable[T]):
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
