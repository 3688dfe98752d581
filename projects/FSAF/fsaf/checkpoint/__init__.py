"""Writing checkpoints, loading them strictly, and weights from elsewhere."""

from .checkpointer import Checkpointer
from .hub import HubHandler
from .stored import BEST, find_checkpoint, last_checkpoint, read_checkpoint, stored_config

__all__ = [
    "BEST",
    "Checkpointer",
    "HubHandler",
    "find_checkpoint",
    "last_checkpoint",
    "read_checkpoint",
    "stored_config",
]
