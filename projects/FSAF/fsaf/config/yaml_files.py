"""Reads a config's yaml file, and those that it builds on, alike in every locale."""

from pathlib import Path
from typing import IO, Any

from detectron2.utils.file_io import PathManager
from fvcore.common.config import CfgNode
from iopath.common.file_io import g_pathmgr


class _Reader(CfgNode):
    @classmethod
    def _open_cfg(cls, filename: str) -> IO[bytes]:  # fvcore's hook for subclasses
        return PathManager.open(filename, "rb")  # As text, it would be in the locale's encoding.


def read_yaml(file: str | Path) -> dict[str, Any]:
    """No code in it is run."""
    return _Reader.load_yaml_with_base(str(file), allow_unsafe=False)


# iopath 0.1.9's telemetry does nothing but print a traceback, at the first file that it opens.
PathManager.set_logging(False)
g_pathmgr.set_logging(False)
