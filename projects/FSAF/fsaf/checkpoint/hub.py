"""ImageNet backbones such as `hf://timm/resnet50.tv_in1k`, for Detectron2's own loader."""

import re
from pathlib import Path
from typing import IO, Any

import torch
from detectron2.utils.file_io import PathManager
from iopath.common.file_io import PathHandler, get_cache_dir
from torch import Tensor

from ..errors import UserError
from ..files import atomic_write

PREFIX = "hf://"


def rename_resnet_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """From torchvision's and timm's names to Detectron2's, without the classifier."""
    renamed = {}
    for name, value in weights.items():
        if name.startswith("fc.") or name.endswith("num_batches_tracked"):
            continue
        name, in_stage = re.subn(r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}", name)
        name = re.sub(r"\bbn(\d)", r"conv\1.norm", name)
        name = name.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
        renamed[name if in_stage else f"stem.{name}"] = value
    return renamed


class HubHandler(PathHandler):
    """Resolves a repository to a local checkpoint, which is downloaded and converted once."""

    def _get_supported_prefixes(self) -> list[str]:
        return [PREFIX]

    def _get_local_path(self, path: str, force: bool = False, **kwargs: Any) -> str:
        repository = path.removeprefix(PREFIX)
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository):
            raise UserError(f"{path} names no repository. Write it as hf://timm/resnet50.tv_in1k.")
        converted = Path(get_cache_dir(), "fsaf", f"{repository}.pth")
        if force or not converted.exists():
            weights = _download(repository)
            if "layer1.0.conv1.weight" not in weights:
                raise UserError(
                    f"{path} is not a ResNet in timm's layout. Try timm/resnet50.tv_in1k."
                )
            # The flag makes Detectron2 find the ResNet wherever the model keeps it.
            checkpoint = {
                "model": rename_resnet_weights(weights),
                "__author__": "torchvision",
                "matching_heuristics": True,
            }
            with atomic_write(converted) as file:
                torch.save(checkpoint, file)
        return str(converted)

    def _open(self, path: str, mode: str = "r", buffering: int = -1, **kwargs: Any) -> IO[Any]:
        return Path(self._get_local_path(path)).open(mode, buffering)


def _download(repository: str) -> dict[str, Tensor]:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    try:
        return load_file(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # The client's error types differ between its versions.
        raise UserError(
            f"Could not download {PREFIX}{repository} ({str(error).splitlines()[0]}). Check the "
            "name and the network, or set MODEL.WEIGHTS to a local checkpoint."
        ) from error


PathManager.register_handler(HubHandler())
PathManager.set_logging(False)  # iopath 0.1.9's telemetry does nothing but print a traceback.
