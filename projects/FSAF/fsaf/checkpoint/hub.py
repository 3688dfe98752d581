"""Pretrained backbones such as `hf://timm/resnet50.tv_in1k`, for Detectron2's own loader."""

import re
from pathlib import Path
from typing import IO, Any

import torch
from iopath.common.file_io import PathHandler, get_cache_dir

from ..errors import UserError
from ..files import atomic_write
from ..path_manager import PathManager
from .reading import read_checkpoint

PREFIX = "hf://"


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
            checkpoint = read_checkpoint(_download(repository))
            if checkpoint.get("__author__") not in ("torchvision", "timm"):
                raise UserError(f"{path} is not one of timm's networks. Try timm/resnet50.tv_in1k.")
            with atomic_write(converted) as file:
                torch.save(checkpoint, file)
        return str(converted)

    def _open(self, path: str, mode: str = "r", buffering: int = -1, **kwargs: Any) -> IO[Any]:
        return Path(self._get_local_path(path)).open(mode, buffering)


def _download(repository: str) -> str:
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(repository, "config.json")  # It lands beside the weights.
        return hf_hub_download(repository, "model.safetensors")
    except Exception as error:  # The client's error types differ between its versions.
        raise UserError(
            f"Could not download {PREFIX}{repository} ({str(error).splitlines()[0]}). Check the "
            "name and the network, or set MODEL.WEIGHTS to a torchvision or timm file."
        ) from error


PathManager.register_handler(HubHandler())
