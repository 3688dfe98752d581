"""The checkpoint format, and finding a checkpoint in a run folder.

A checkpoint is a dict of tensors and plain values: "format_version", "model" (the weights),
"config" (yaml text), "class_names" and "iteration". One that can resume a run also has "trainer".
"""

from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode

from ..config import parse_config
from ..errors import UserError

FORMAT_VERSION = 1
BEST = "model_best.pth"
LAST = "last_checkpoint"


def last_checkpoint(run: Path) -> Path | None:
    return run / (run / LAST).read_text().strip() if (run / LAST).is_file() else None


def find_checkpoint(model: str | Path) -> Path:
    """A checkpoint file itself; or a run folder's best checkpoint, else its last."""
    path = Path(model).expanduser()
    if path.is_file():
        return path
    if not path.is_dir():
        raise UserError(f"{model} does not exist. Give a run folder or a checkpoint file.")
    if (path / BEST).is_file():
        return path / BEST
    if last := last_checkpoint(path):
        return last
    raise UserError(f"{model} holds no checkpoint. Give the folder that `fsaf train` wrote.")


def read_checkpoint(file: str | Path) -> dict[str, Any]:
    """Read a .pth file without running any code from it."""
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise
    except Exception as error:  # A damaged archive or pickle can raise nearly anything.
        raise UserError(
            f"{file} is damaged, or is not a checkpoint of tensors and plain values. Use another."
        ) from error
    if not isinstance(content, dict):
        raise UserError(f"{file} holds a {type(content).__name__}, not a checkpoint.")
    if content.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise UserError(f"{file} was written by a newer version of fsaf. Upgrade to open it.")
    return content if "model" in content else {"model": content}


def stored_config(file: Path) -> CfgNode:
    """The config that a checkpoint was trained with, with the checkpoint as its weights."""
    content = read_checkpoint(file)
    if "format_version" not in content:
        raise UserError(
            f"{file} carries no config, so fsaf.Trainer did not write it. Use it with its own: "
            f"train_net.py --eval-only --config-file FILE MODEL.WEIGHTS {file}"
        )
    cfg = parse_config(content["config"], file)
    cfg.MODEL.WEIGHTS = str(file)
    return cfg
