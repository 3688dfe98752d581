"""Reads a config's yaml file, and those that it builds on, alike in every locale."""

from pathlib import Path
from typing import IO, Any

from fvcore.common.config import CfgNode

from ..path_manager import PathManager


class _Reader(CfgNode):
    @classmethod
    def _open_cfg(cls, filename: str) -> IO[bytes]:  # fvcore's hook for subclasses
        return PathManager.open(filename, "rb")  # As text, it would be in the locale's encoding.


def read_yaml(file: str | Path) -> dict[str, Any]:
    """No code in it is run."""
    return _Reader.load_yaml_with_base(str(file), allow_unsafe=False)
