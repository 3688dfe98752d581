"""The checkpoints of a run folder: writing, finding and opening them."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode

from ..console import logger
from ..errors import UserError, some_of
from ..files import write_bytes
from ..path_manager import PathManager
from .conventions import guess_conventions
from .reading import FORMAT_VERSION, read_checkpoint
from .value import Checkpoint

BEST = "model_best.pth"
FINAL = "model_final.pth"
LAST = "last_checkpoint"


def write_checkpoint(file: Path, model: torch.nn.Module, cfg: CfgNode, **extras: Any) -> None:
    content = {
        "format_version": FORMAT_VERSION,
        "model": model.state_dict(),
        "config": cfg.dump(),
        "class_names": list(cfg.MODEL.FSAF.CLASS_NAMES),
    }
    # In memory first: torch.save reports a full disk as a fault of its own.
    torch.save(content | extras, archive := io.BytesIO())
    write_bytes(file, archive.getbuffer())


def numbered_checkpoints(run: Path) -> dict[int, Path]:
    """By iteration, oldest first."""
    files = {file.stem.removeprefix("model_"): file for file in run.glob("model_*.pth")}
    return dict(sorted((int(key), file) for key, file in files.items() if key.isdecimal()))


def resumable_checkpoint(run: Path) -> Checkpoint | None:
    """The one that `last_checkpoint` names; failing that, the latest whole one."""
    pointer = (run / LAST).read_text("utf-8-sig", "replace") if (run / LAST).is_file() else ""
    named = pointer.replace("\0", "").strip()  # A power cut can leave zeros.
    if named and is_whole(run / named):
        return _opened(run / named)
    files = [*numbered_checkpoints(run).values(), *run.glob(FINAL)]
    whole = [file for file in files if is_whole(file)]
    lost = sorted({file.name for file in files if file not in whole} | {named} - {""})
    if lost and not whole:
        raise UserError(
            f"{run} has no whole checkpoint: {some_of(lost)} is damaged or gone. Put it back, or "
            f"train into a new folder{f' from MODEL.WEIGHTS {run / BEST}' * (run / BEST).exists()}."
        )
    if not whole:
        return None
    # A run that went on after its end has numbered checkpoints that are later than the final one.
    latest = max(map(_opened, whole[-2:]), key=lambda x: x.content.get("iteration", -1))
    if lost:
        logger.warning(f"{some_of(lost)} is damaged or gone. The last good one is {latest.file}.")
    return latest


def is_whole(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:  # torch.load ignores the checksums.
            return not archive.testzip()
    except (zipfile.BadZipFile, EOFError, FileNotFoundError, IsADirectoryError):
        return False


def find_checkpoint(model: str | Path) -> Checkpoint:
    """A checkpoint file itself; or a run folder's best checkpoint, else its last."""
    path = Path(model).expanduser()
    if path.is_file():
        return _opened(path)
    if not path.is_dir():
        raise UserError(f"{model} does not exist. Give a run folder or a checkpoint file.")
    if (path / BEST).is_file():
        return _opened(path / BEST)
    if last := resumable_checkpoint(path):
        return last
    raise UserError(f"{model} holds no checkpoint. Give the folder that `fsaf train` wrote.")


def open_checkpoint(weights: str) -> Checkpoint:
    """What MODEL.WEIGHTS names: a file, an address or a run folder."""
    if not weights:
        raise UserError("MODEL.WEIGHTS is empty. Set it to a trained checkpoint.")
    if "://" in weights:
        return _opened(Path(PathManager.get_local_path(weights)), weights)
    if not Path(weights).expanduser().exists():
        raise UserError(f"The weights {weights} are not a file. Check MODEL.WEIGHTS.")
    return find_checkpoint(weights)


def _opened(file: Path, source: str = "") -> Checkpoint:
    content = read_checkpoint(file)
    return Checkpoint(source or str(file), file, content, guess_conventions(file, content))
