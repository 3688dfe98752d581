"""Detectron2's `PathManager`, which opens paths and addresses alike, with its telemetry off."""

from detectron2.utils.file_io import PathManager
from iopath.common.file_io import g_pathmgr

__all__ = ["PathManager"]

# iopath 0.1.9's telemetry does nothing but print a traceback, at the first file that it opens.
PathManager.set_logging(False)
g_pathmgr.set_logging(False)  # fvcore's
