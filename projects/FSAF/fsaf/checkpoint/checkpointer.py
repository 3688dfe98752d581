"""Detectron2's checkpointer, made to write whole files and to refuse weights that do not fit."""

import io
import re
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from torch import nn

from ..config import parse_config, setting
from ..errors import UserError, some_of
from ..files import write_bytes, write_text
from .reading import FORMAT_VERSION, read_checkpoint
from .stored import LAST, numbered_checkpoints

# Weights load cleanly under other values of these keys, and then compute nonsense.
TORCHVISION_CONVENTIONS = {
    "INPUT.FORMAT": "RGB",
    "MODEL.PIXEL_MEAN": [123.675, 116.28, 103.53],
    "MODEL.PIXEL_STD": [58.395, 57.12, 57.375],
    "MODEL.RESNETS.STRIDE_IN_1X1": False,
}
CAFFE_CONVENTIONS = {"INPUT.FORMAT": "BGR"}
CONVENTIONS_BY_AUTHOR: dict[str, dict[str, Any]] = {
    "torchvision": TORCHVISION_CONVENTIONS,
    "Caffe2": CAFFE_CONVENTIONS,
    "Detectron2 Model Zoo": CAFFE_CONVENTIONS,
}


class Checkpointer(DetectionCheckpointer):
    def __init__(self, model: nn.Module, cfg: CfgNode, **checkpointables: Any) -> None:
        super().__init__(model, cfg.OUTPUT_DIR, **checkpointables)
        self.cfg = cfg
        self.unfilled: list[str] = []  # by the last load
        self._loading = ""

    def save(self, name: str, **extras: Any) -> None:
        """Write a checkpoint from which the run can resume."""
        if self.save_to_disk:
            states = {key: part.state_dict() for key, part in self.checkpointables.items()}
            self.save_weights(f"{name}.pth", **states, **extras)
            write_text(Path(self.save_dir, LAST), f"{name}.pth")

    def save_weights(self, file_name: str, **extras: Any) -> None:
        """Write all that prediction needs, and leave the place to resume from as it is."""
        content = {
            "format_version": FORMAT_VERSION,
            "model": self.model.state_dict(),
            "config": self.cfg.dump(),
            "class_names": list(self.cfg.MODEL.FSAF.CLASS_NAMES),
        }
        # In memory first: torch.save reports a full disk as a fault of its own.
        torch.save(content | extras, archive := io.BytesIO())
        write_bytes(Path(self.save_dir, file_name), archive.getbuffer())

    def prune(self, iteration: int, keep: int) -> None:
        """Of the numbered checkpoints up to `iteration`, delete all but the last `keep`, if any."""
        if self.save_to_disk and keep:
            numbered = numbered_checkpoints(Path(self.save_dir))
            for file in [file for number, file in numbered.items() if number <= iteration][:-keep]:
                file.unlink()

    def load(self, path: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self._loading, self.unfilled = path, []
        if path and "://" not in path and not Path(path).is_file():
            raise UserError(f"The weights {path} are not a file. Check MODEL.WEIGHTS.")
        return super().load(path, *args, **kwargs)

    def load_whole(self, path: str, with_state: bool = False) -> None:
        """Load weights that must fill the model: to evaluate, to predict or to resume."""
        if not path:
            raise UserError("MODEL.WEIGHTS is empty. Set it to a trained checkpoint.")
        self.load(path, checkpointables=None if with_state else [])
        if self.unfilled:
            raise UserError(
                f"{path} lacks, or has another shape for, {some_of(self.unfilled)}. Set "
                "MODEL.WEIGHTS to a checkpoint that was trained with this config."
            )

    def _load_file(self, filename: str) -> dict[str, Any]:
        content = read_checkpoint(filename)
        self._check_conventions(content)
        return content

    def _check_conventions(self, content: dict[str, Any]) -> None:
        expected = CONVENTIONS_BY_AUTHOR.get(content.get("__author__", ""), {})
        if "format_version" in content:
            trained_with = parse_config(content["config"], Path(self._loading))
            keys = [*TORCHVISION_CONVENTIONS, "MODEL.FSAF.OFFSET_NORMALIZER"]
            expected = {key: setting(trained_with, key) for key in keys}
        wrong = [f"{k} {value}" for k, value in expected.items() if setting(self.cfg, k) != value]
        if wrong:
            raise UserError(f"{self._loading} was trained with {', '.join(wrong)}. Set the same.")

    def _load_model(self, checkpoint: dict[str, Any]) -> Any:
        try:
            report = super()._load_model(checkpoint)
        except ValueError as error:
            raise UserError(
                f"{self._loading} does not hold weights for this model: {error}"
            ) from error
        self.unfilled = list(report.missing_keys)
        # A new head or pyramid is what fine-tuning expects. A half-loaded backbone is a mistake.
        misfits = [key for key in self.unfilled if key.startswith("backbone.bottom_up.")]
        misfits = [key for key in misfits if not key.endswith("num_batches_tracked")]
        misfits += [key for key in report.unexpected_keys if re.search(r"\bres\d\.", key)]
        if misfits:
            raise UserError(
                f"{self._loading} does not fit the backbone, at {some_of(misfits, 3)}. Make "
                "MODEL.WEIGHTS and MODEL.RESNETS describe the same network."
            )
        return report
