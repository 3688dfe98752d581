"""Detectron2's checkpointer, made to write whole files and to refuse weights that do not fit."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from torch import nn

from ..console import logger
from ..errors import UserError, some_of
from ..files import write_text
from ..modeling.backbones import pretrained_parts
from ..runtime.private import load_model
from .conventions import check_conventions
from .fine_tuning import CLASS_OUTPUTS, carry_over
from .stored import LAST, open_checkpoint, write_checkpoint
from .value import Checkpoint


class Checkpointer(DetectionCheckpointer):
    """It reads without running code, and writes our format.

    Attributes:
        unfilled: the weights that the last load left as they were.
        knows_some_classes: whether fine-tuning starts with the outputs of any class.
        saving: whoever saves does so within this context, whose value goes into the file.
        reserved: names under which only `save_weights` writes.
    """

    def __init__(self, model: nn.Module, cfg: CfgNode, **checkpointables: Any) -> None:
        super().__init__(model, cfg.OUTPUT_DIR, **checkpointables)
        self.cfg = cfg
        self.unfilled: list[str] = []
        self.knows_some_classes = False
        self.saving: Callable[[], AbstractContextManager[dict[str, Any]]] = lambda: nullcontext({})
        self.reserved: set[str] = set()

    def save(self, name: str, **extras: Any) -> None:
        """Write a checkpoint from which the run can resume."""
        if f"{name}.pth" in self.reserved:
            self.logger.info(f"The run keeps {name}.pth itself. Give your hook another file name.")
        elif self.save_to_disk:
            with self.saving():
                states = {key: part.state_dict() for key, part in self.checkpointables.items()}
                self.save_weights(f"{name}.pth", **states | extras)
            write_text(Path(self.save_dir, LAST), f"{name}.pth")

    def save_weights(self, file_name: str, **extras: Any) -> None:
        """Write all that prediction needs, and leave the place to resume from as it is."""
        with self.saving() as facts:
            write_checkpoint(Path(self.save_dir, file_name), self.model, self.cfg, **facts | extras)

    def load(self, path: str, checkpointables: Iterable[str] | None = None) -> dict[str, Any]:
        if not path:
            return {}
        checkpoint = open_checkpoint(path)
        self._load_weights(checkpoint, checkpoint.weights)
        rest = {key: x for key, x in checkpoint.content.items() if key != "model"}
        for key in self.checkpointables if checkpointables is None else checkpointables:
            if key in rest:
                self.checkpointables[key].load_state_dict(rest.pop(key))
        return rest

    def load_whole(self, checkpoint: Checkpoint) -> None:
        """Load weights that must fill the model: to evaluate, to predict or to resume."""
        self._load_weights(checkpoint, checkpoint.weights)
        if self.unfilled:
            raise UserError(
                f"{checkpoint.source} lacks, or has another shape for, {some_of(self.unfilled)}. "
                "Set MODEL.WEIGHTS to a checkpoint that was trained with this config."
            )

    def load_to_fine_tune(self, checkpoint: Checkpoint) -> None:
        """Load what fits, and say what starts fresh."""
        names = list(self.cfg.MODEL.FSAF.CLASS_NAMES)
        self._load_weights(
            checkpoint, carry_over(checkpoint.content, self.model.state_dict(), names)
        )
        outputs = [key for key in self.model.state_dict() if key.startswith(CLASS_OUTPUTS)]
        self.knows_some_classes = bool({*outputs} - {*self.unfilled})
        parts = (key.split(".")[:2] for key in self.unfilled)
        fresh = dict.fromkeys("the pyramid" if x[0] == "backbone" else ".".join(x) for x in parts)
        listed = f" Starting fresh: {some_of(fresh, 8)}." * bool(fresh)
        logger.info(f"Loaded {checkpoint.source}.{listed}")

    def _load_weights(self, checkpoint: Checkpoint, weights: Any) -> None:
        check_conventions(checkpoint, self.cfg)
        try:  # Detectron2 changes the dicts that it is given.
            report = load_model(self, {**checkpoint.content, "model": dict(weights)})
        except ValueError as error:
            raise UserError(
                f"{checkpoint.source} does not hold weights for this model: {error}"
            ) from error
        self.unfilled = [x for x in report.missing_keys if not x.endswith("num_batches_tracked")]
        if misfits := self._misfits(report.unexpected_keys):
            raise UserError(
                f"{checkpoint.source} does not fit the backbone, at {some_of(misfits, 3)}. Make "
                "MODEL.WEIGHTS and the config describe the same network."
            )

    def _misfits(self, unused: list[str]) -> list[str]:
        """Fine-tuning expects a new head or pyramid, but a half-loaded backbone is a mistake."""
        backbone: Any = getattr(self.model, "backbone", self.model)
        parts = pretrained_parts(backbone)
        prefixes = tuple(f"{name}." for name, x in self.model.named_modules() if x in parts)
        # Weights that Detectron2 matches by their endings keep their short names if it finds none.
        stages = (x for part in parts for x in part.named_children())
        short = tuple(f"{name}." for name, stage in stages if isinstance(stage, nn.Sequential))
        unused = [key for key in unused if not key.endswith("num_batches_tracked")]
        return [key for key in (*self.unfilled, *unused) if key.startswith(prefixes + short)]
