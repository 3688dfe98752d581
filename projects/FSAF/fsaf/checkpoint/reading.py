"""Reads weights from a file without running any code from it."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import UserError

FORMAT_VERSION = 1

_ARRAY_MAKERS = (np.zeros(0).__reduce__()[0], np.float32(0).__reduce__()[0])
_NUMPY = {
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
    **{
        f"numpy.{core}.{name}": maker
        for core in ("core", "_core")  # before and since NumPy 2
        for name, maker in {
            "multiarray._reconstruct": _ARRAY_MAKERS[0],
            "multiarray.scalar": _ARRAY_MAKERS[1],
            "numeric._frombuffer": np.zeros(1).__reduce_ex__(5)[0],
        }.items()
    },
}
_NUMBER_TYPES = {type(np.dtype(code)) for code in "?bBhiIlLqefd"}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in (("collections", "OrderedDict"), ("_codecs", "encode")):
            return super().find_class(module, name)
        if (module, name) == ("numpy", "dtype"):
            return _number_type
        if f"{module}.{name}" not in _NUMPY:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return _NUMPY[f"{module}.{name}"]


def _number_type(*arguments: Any) -> np.dtype:
    """An array of objects would be read as pointers."""
    if type(dtype := np.dtype(*arguments)) not in _NUMBER_TYPES:
        raise pickle.UnpicklingError(f"it holds an array of {dtype}")
    return dtype


def read_checkpoint(file: str | Path) -> dict[str, Any]:
    """A dict whose "model" holds the weights, from any kind of file that Detectron2 reads."""
    suffix = Path(file).suffix
    try:
        content = _read_pickle(file) if suffix == ".pkl" else _read_torch(file)
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # A damaged archive or pickle can raise nearly anything.
        raise UserError(
            f"{file} is damaged, or is not a checkpoint of tensors and plain values. Use another."
        ) from error
    if not isinstance(content, dict):
        raise UserError(f"{file} holds a {type(content).__name__}, not a checkpoint.")
    if content.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise UserError(f"{file} was written by a newer version of fsaf. Upgrade to open it.")
    if "model" in content:
        return content
    if suffix == ".pkl":
        blobs = content.get("blobs", content)
        weights = {name: x for name, x in blobs.items() if not name.endswith("_momentum")}
        return {"model": weights, "__author__": "Caffe2", "matching_heuristics": True}
    if "model_state" in content:
        return {"model": content["model_state"], "__author__": "pycls", "matching_heuristics": True}
    return {"model": content}


def _read_pickle(file: str | Path) -> Any:
    with Path(file).open("rb") as stream:
        return _ArraysOnly(stream, encoding="latin1").load()


def _read_torch(file: str | Path) -> Any:
    # Detectron2's own trainer can leave NumPy's numbers in a checkpoint.
    allowed: list[Any] = [(value, name) for name, value in _NUMPY.items()]
    with torch.serialization.safe_globals([*allowed, *_NUMBER_TYPES]):
        return torch.load(file, map_location="cpu", weights_only=True)
