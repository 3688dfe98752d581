"""A checkpoint as a value: read once, and passed along."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..config import parse_config
from ..errors import UserError


@dataclass(frozen=True)
class Checkpoint:
    """Weights of any origin. docs/architecture.md lists what ours hold besides."""

    source: str  # as the user named it
    file: Path
    content: Mapping[str, Any]
    guessed: Mapping[str, Any] = field(default_factory=dict)  # conventions that it does not state

    @property
    def weights(self) -> Mapping[str, Any]:
        return self.content["model"]

    @property
    def is_ours(self) -> bool:
        return "format_version" in self.content

    @property
    def is_detector(self) -> bool:
        """As opposed to a backbone."""
        return self.is_ours or any(name.startswith("head.") for name in self.weights)

    @cached_property
    def config(self) -> CfgNode:
        """The one that it was trained with, frozen, for this machine's device."""
        if not self.is_ours:
            raise UserError(
                f"{self.file} carries no config, so fsaf.Trainer did not write it. Use it with its "
                f"own: train_net.py --eval-only --config-file FILE MODEL.WEIGHTS {self.file}"
            )
        return parse_config(self.content["config"], self.file)

    @property
    def asked(self) -> Mapping[str, Any]:
        """The values that its config had before they were fitted to the data."""
        return self.content.get("asked", {})

    @property
    def given(self) -> Mapping[str, Any]:
        """What the user asked of its run."""
        return self.content.get("given", {})

    @property
    def display_threshold(self) -> float | None:
        """The confidence threshold with the best F1 on validation."""
        return self.content.get("display_threshold")
