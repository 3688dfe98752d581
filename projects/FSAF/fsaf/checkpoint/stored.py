"""The checkpoints of a run folder.

A checkpoint is a dict of tensors and plain values: "format_version", "model" (the weights),
"config" (yaml text), "class_names", "iteration" and "display_threshold". One that can resume a
run also has "trainer".
"""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager

from ..config import parse_config
from ..console import logger
from ..errors import UserError, some_of
from ..files import write_bytes
from .reading import FORMAT_VERSION, read_checkpoint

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


def resumable_checkpoint(run: Path, explain: bool = False) -> tuple[Path, dict[str, Any]] | None:
    """The file that `last_checkpoint` names, with its content; failing that, the latest whole one.

    Args:
        explain: say which files were passed over.
    """
    pointer = (run / LAST).read_text("utf-8-sig", "replace") if (run / LAST).exists() else ""
    named = pointer.replace("\0", "").strip()  # A power cut can leave zeros.
    if named and (content := _if_whole(run / named)):
        return run / named, content
    files = [*numbered_checkpoints(run).values(), *run.glob(FINAL)]
    steps = {file: x.get("iteration", -1) for file in files if (x := _if_whole(file))}
    lost = sorted({file.name for file in files if file not in steps} | {named} - {""})
    if lost and not steps:
        raise UserError(
            f"{run} has no whole checkpoint: {some_of(lost)} is damaged or gone. Put it back, or "
            f"train into a new folder{f' from MODEL.WEIGHTS {run / BEST}' * (run / BEST).exists()}."
        )
    if not steps:
        return None
    latest = max(steps, key=steps.__getitem__)
    if lost and explain:
        logger.warning(f"{some_of(lost)} is damaged or gone. The last good one is {latest}.")
    return latest, read_checkpoint(latest)


def _if_whole(file: Path) -> dict[str, Any] | None:
    try:
        with zipfile.ZipFile(file) as archive:  # torch.load ignores the checksums.
            if archive.testzip():
                return None
    except (zipfile.BadZipFile, EOFError, FileNotFoundError):
        return None
    return read_checkpoint(file)


def find_checkpoint(model: str | Path) -> Path:
    """A checkpoint file itself; or a run folder's best checkpoint, else its last."""
    path = Path(model).expanduser()
    if path.is_file():
        return path
    if not path.is_dir():
        raise UserError(f"{model} does not exist. Give a run folder or a checkpoint file.")
    if (path / BEST).is_file():
        return path / BEST
    if last := resumable_checkpoint(path, explain=True):
        return last[0]
    raise UserError(f"{model} holds no checkpoint. Give the folder that `fsaf train` wrote.")


def local_weights(weights: str) -> Path:
    """The file behind MODEL.WEIGHTS, which may also be an address or a run folder."""
    if "://" in weights:
        return Path(PathManager.get_local_path(weights))
    if not Path(weights).expanduser().exists():
        raise UserError(f"The weights {weights} are not a file. Check MODEL.WEIGHTS.")
    return find_checkpoint(weights)


def stored_config(file: Path, content: dict[str, Any] | None = None) -> CfgNode:
    """The config that a checkpoint was trained with, with the checkpoint as its weights."""
    content = content or read_checkpoint(file)
    if "format_version" not in content:
        raise UserError(
            f"{file} carries no config, so fsaf.Trainer did not write it. Use it with its own: "
            f"train_net.py --eval-only --config-file FILE MODEL.WEIGHTS {file}"
        )
    cfg = parse_config(content["config"], file)
    cfg.MODEL.WEIGHTS = str(file)
    return cfg
