"""Errors that mean "the input is wrong", as opposed to "the program is wrong"."""

import importlib.util
import signal
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake that the user can mend. The message names the cause and the cure."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended the job. The message says what was kept."""

    def __init__(self, message: str = "Interrupted.", number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.number = number


def require_detectron2() -> None:
    if importlib.util.find_spec("detectron2") is None:
        raise ModuleNotFoundError(
            "FSAF needs Detectron2, which is not on PyPI. Install it with `conda install -c "
            "conda-forge detectron2`, or start commands with ./run in a checkout of FSAF.",
            name="detectron2",
        )


def some_of(names: Iterable[object], limit: int = 5) -> str:
    """The first few names and a count of the rest, for a message."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest
