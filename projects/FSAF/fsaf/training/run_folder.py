"""The folder of a run: one trainer at a time, nothing overwritten, and a log that fits a resume."""

import errno
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..checkpoint import resumable_checkpoint
from ..config import apply_overrides, parse_config
from ..console import logger
from ..data import registered_name
from ..errors import UserError
from ..files import PARTIAL


def refuse_to_overwrite(folder: Path) -> None:
    traces = [*folder.glob("model_*.pth"), *folder.glob("metrics.json")]
    if any(file.stat().st_size for file in traces):
        raise UserError(
            f"{folder} already holds a run. Continue it with --resume, or choose another folder."
        )


def evaluation_folders(cfg: CfgNode) -> dict[str, Path]:
    return {entry: evaluation_folder(cfg, entry) for entry in cfg.DATASETS.TEST}


def evaluation_folder(cfg: CfgNode, entry: str) -> Path:
    several = len(cfg.DATASETS.TEST) > 1
    name = registered_name(entry, "val", cfg.MODEL.FSAF.CLASS_NAMES) if several else ""
    return Path(cfg.OUTPUT_DIR, "inference", name)


def config_to_resume(folder: Path, overrides: Sequence[Any]) -> CfgNode | None:
    """The run's own config, with the user's settings; None before its first checkpoint."""
    if not (found := resumable_checkpoint(folder)):
        return None
    file, content = found
    if "config" not in content:
        return None  # The trainer explains.
    cfg = parse_config(content["config"], file)
    apply_overrides(cfg, overrides)
    cfg.OUTPUT_DIR = str(folder)
    # The same command may be given again, but these have already had their effect.
    cfg.INPUT.SMALL_OBJECT_SIZE = cfg.SOLVER.REFERENCE_WORLD_SIZE = 0
    logger.info("A resumed run keeps its own config. Only settings on the command line change it.")
    return cfg


@contextmanager
def taking_over(folder: Path, start: int) -> Iterator[None]:
    """Lock the folder, and clear what a killed run left behind after `start` steps."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        try:
            # Unlike flock's, this lock ends with the process even if its workers linger.
            os.lockf(lock.fileno(), os.F_TLOCK, 0)
        except OSError as error:  # Some network file systems have no locks.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(f"A run is going on in {folder}. Stop it first.") from error
        for partial in folder.glob(f".*{PARTIAL}"):
            partial.unlink(missing_ok=True)
        _rewind_metrics(folder / "metrics.json", start)
        yield


def _rewind_metrics(file: Path, start: int) -> None:
    """Cut off a torn last line, and the steps that will be taken again."""
    if not file.exists():
        return
    size = 0
    for line in file.read_bytes().splitlines(keepends=True):
        try:
            row = json.loads(line)
        except ValueError:
            break
        # The last validation of a finished run is logged under the step after its last.
        if not line.endswith(b"\n") or row["iteration"] >= start + ("lr" not in row):
            break
        size += len(line)
    os.truncate(file, size)
