"""Writing checkpoints, loading them strictly, and weights from elsewhere."""

from .checkpointer import Checkpointer
from .conventions import adopt_conventions
from .fine_tuning import class_names_in
from .hub import HubHandler
from .mmdetection import convert_mmdetection
from .reading import read_checkpoint
from .stored import BEST, FINAL, find_checkpoint, local_weights, resumable_checkpoint, stored_config

__all__ = [
    "BEST",
    "FINAL",
    "Checkpointer",
    "HubHandler",
    "adopt_conventions",
    "class_names_in",
    "convert_mmdetection",
    "find_checkpoint",
    "local_weights",
    "read_checkpoint",
    "resumable_checkpoint",
    "stored_config",
]
