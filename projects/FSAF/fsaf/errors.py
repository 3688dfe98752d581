"""Errors that mean "the input is wrong", as opposed to "the program is wrong"."""

import importlib.util
import signal
from collections.abc import Iterable
from typing import Any

EXTRAS = {"onnx": ["onnx", "onnxruntime", "onnxscript"]}  # as in setup.cfg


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


def require(module: str, extra: str) -> Any:
    """A library that only some users need, and that one of the package's extras installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs {error.name}, which is not installed. Install it with `pip install "
            f"{' '.join(EXTRAS[extra])}`, which is the extra `{extra}` of this package."
        ) from None


def some_of(names: Iterable[object], limit: int = 5) -> str:
    """The first few names and a count of the rest, for a message."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def counted(number: int | str, noun: str) -> str:
    """Such as "1 step" or "3 boxes", for a message."""
    ending = "es" if noun.endswith(("s", "x")) else "s"
    return f"{number} {noun}{ending * (str(number) != '1')}"
