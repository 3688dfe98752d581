"""The options that several jobs share."""

from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from ..errors import UserError

Settings = Mapping[str, Any]


def output_folder(chosen: str | Path | None, name: str) -> Path:
    """The folder that the user chose, or a new one under runs/."""
    if chosen:
        return Path(chosen).expanduser()
    candidates = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(folder for folder in candidates if not folder.exists())


def with_options(
    settings: Settings | None,
    device: str | int | None = None,
    batch: int | None = None,
    epochs: int | None = None,
    output: str | Path | None = None,
) -> dict[str, Any]:
    """The settings, with those for which the options are short."""
    if device is not None:
        device = f"cuda:{device}" if str(device).isdecimal() else str(device)
    _check_counts(batch=batch, epochs=epochs)
    options = {
        "MODEL.DEVICE": device,
        "SOLVER.IMS_PER_BATCH": batch,
        "SOLVER.EPOCHS": epochs,
        "OUTPUT_DIR": output and str(output),
    }
    merged = dict(settings or {})
    for key, value in options.items():
        if value is not None and str(merged.setdefault(key, value)) != str(value):
            raise UserError(
                f"{key} is set to {merged[key]}, and by an option to {value}. Give one."
            )
    return merged


def _check_counts(**options: int | None) -> None:
    for name, value in options.items():
        if value is not None and not (isinstance(value, int) and value > 0):
            raise UserError(f"{name} must be a whole number from 1 up, not {value!r}.")
