"""Reads weights from a file without running any code from it."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from ..errors import UserError
from .resnet import from_torchvision
from .timm_weights import card_beside, from_timm

EXPORT_SUFFIX = ".onnx"
FORMAT_VERSION = 2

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


class _Inert:
    """Stands in for any object that another trainer keeps beside its weights."""

    def __init__(self, *arguments: Any) -> None: ...
    def __setstate__(self, state: Any) -> None: ...


def read_file(file: str | Path) -> dict[str, Any]:
    if Path(file).suffix.lower() == EXPORT_SUFFIX:
        raise UserError(
            f"{file} is an ONNX export, which only `fsaf predict`, `fsaf eval` and fsaf.Predictor "
            "take. Give the run folder or the checkpoint that it was made from."
        )
    readers: dict[str, Any] = {".pkl": _read_pickle, ".safetensors": load_file}
    try:
        content = readers.get(Path(file).suffix, _read_torch)(file)
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # A damaged archive or pickle can raise nearly anything.
        raise _no_checkpoint(file) from error
    if not isinstance(content, dict):
        raise _no_checkpoint(file)
    return content


def read_checkpoint(file: str | Path) -> dict[str, Any]:
    """A dict whose "model" holds the weights under Detectron2's names."""
    content = read_file(file)
    if content.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise UserError(f"{file} was written by a newer version of fsaf. Upgrade to open it.")
    is_pickle = Path(file).suffix == ".pkl"
    key = next((k for k in ("model", "state_dict", "model_state", "blobs") if k in content), None)
    weights = content[key] if key else content
    if not isinstance(weights, dict) or not any(
        isinstance(value, torch.Tensor | np.ndarray) for value in weights.values()
    ):
        raise _no_checkpoint(file)
    if any(name.removeprefix("module.").startswith("bbox_head.") for name in weights):
        raise UserError(f"{file} is MMDetection's. First run: fsaf convert {file} FILE.pth")
    card = None if key == "model" or is_pickle else card_beside(Path(file))
    if card and not card.is_plain_resnet:
        return from_timm(weights, card, Path(file))
    if "layer1.0.conv1.weight" in weights or "module.layer1.0.conv1.weight" in weights:
        return from_torchvision(weights, card)
    if key == "model":
        return content
    if is_pickle or key == "model_state":
        kept = {name: x for name, x in weights.items() if not name.endswith("_momentum")}
        author = "Caffe2" if is_pickle else "pycls"
        return {"model": kept, "__author__": author, "matching_heuristics": True}
    return {"model": weights}


def _no_checkpoint(file: str | Path) -> UserError:
    return UserError(
        f"{file} is damaged, or is not a checkpoint of tensors and plain values. Use another."
    )


def _read_pickle(file: str | Path) -> Any:
    with Path(file).open("rb") as stream:
        return _ArraysOnly(stream, encoding="latin1").load()


def _read_torch(file: str | Path) -> Any:
    # Detectron2's own trainer can leave NumPy's numbers in a checkpoint.
    allowed: list[Any] = [(value, name) for name, value in _NUMPY.items()]
    with torch.serialization.safe_globals([*allowed, *_NUMBER_TYPES]):
        archive = zipfile.is_zipfile(file)  # Before version 1.6, PyTorch wrote bare pickles.
        others = torch.serialization.get_unsafe_globals_in_checkpoint(file) if archive else []
        with torch.serialization.safe_globals([(_Inert, name) for name in others]):
            content = torch.load(file, map_location="cpu", weights_only=True)
    if others and "format_version" in content:  # A resumed run would need them.
        raise pickle.UnpicklingError(f"it names {others}")
    return content
