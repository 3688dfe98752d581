"""Writing checkpoints, loading them strictly, and weights from elsewhere."""

from .checkpointer import Checkpointer
from .hub import HubHandler
from .reading import read_checkpoint
from .stored import BEST, FINAL, find_checkpoint, resumable_checkpoint, stored_config

__all__ = [
    "BEST",
    "FINAL",
    "Checkpointer",
    "HubHandler",
    "find_checkpoint",
    "read_checkpoint",
    "resumable_checkpoint",
    "stored_config",
]
