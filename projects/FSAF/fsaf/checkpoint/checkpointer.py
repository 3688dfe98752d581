"""Detectron2's checkpointer, made to write whole files and to refuse weights that do not fit."""

import re
from pathlib import Path
from typing import Any

from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from torch import nn

from ..console import logger
from ..errors import UserError, some_of
from ..files import write_text
from .conventions import check_conventions
from .fine_tuning import carry_over
from .reading import read_checkpoint
from .stored import LAST, local_weights, numbered_checkpoints, write_checkpoint


class Checkpointer(DetectionCheckpointer):
    def __init__(self, model: nn.Module, cfg: CfgNode, **checkpointables: Any) -> None:
        super().__init__(model, cfg.OUTPUT_DIR, **checkpointables)
        self.cfg = cfg
        self.unfilled: list[str] = []  # by the last load
        self._loading, self._fine_tuning = "", False

    def save(self, name: str, **extras: Any) -> None:
        """Write a checkpoint from which the run can resume."""
        if self.save_to_disk:
            states = {key: part.state_dict() for key, part in self.checkpointables.items()}
            self.save_weights(f"{name}.pth", **states, **extras)
            write_text(Path(self.save_dir, LAST), f"{name}.pth")

    def save_weights(self, file_name: str, **extras: Any) -> None:
        """Write all that prediction needs, and leave the place to resume from as it is."""
        write_checkpoint(Path(self.save_dir, file_name), self.model, self.cfg, **extras)

    def prune(self, iteration: int, keep: int) -> None:
        """Of the numbered checkpoints up to `iteration`, delete all but the last `keep`, if any."""
        if self.save_to_disk and keep:
            numbered = numbered_checkpoints(Path(self.save_dir))
            for file in [file for number, file in numbered.items() if number <= iteration][:-keep]:
                file.unlink()

    def load(self, path: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self._loading, self.unfilled = path, []
        return super().load(path and str(local_weights(path)), *args, **kwargs)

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

    def load_to_fine_tune(self, path: str) -> None:
        """Load what fits, and say what starts fresh."""
        self._fine_tuning = True
        try:
            self.load(path, checkpointables=[])
        finally:
            self._fine_tuning = False
        parts = (".".join(key.split(".")[:2]) for key in self.unfilled)
        fresh = dict.fromkeys(
            re.sub(r"backbone\.(fpn_|top_).*|bottom_up_path.*", "the pyramid", x) for x in parts
        )
        if path:
            logger.info(f"Loaded {path}." + f" Starting fresh: {some_of(fresh, 8)}." * bool(fresh))

    def _load_file(self, filename: str) -> dict[str, Any]:
        content = read_checkpoint(filename)
        check_conventions(self.cfg, content, self._loading)
        if self._fine_tuning:
            names = list(self.cfg.MODEL.FSAF.CLASS_NAMES)
            content["model"] = carry_over(content, self.model.state_dict(), names)
        return content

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
