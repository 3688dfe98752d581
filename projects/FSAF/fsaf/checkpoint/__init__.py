"""Checkpoints as values, writing them, loading them strictly, and weights from elsewhere."""

from .checkpointer import Checkpointer
from .conventions import conventions_of, keeps_its_head
from .exports import export_metadata, find_model
from .fine_tuning import class_names_in
from .hub import HubHandler
from .mmdetection import convert_mmdetection
from .reading import EXPORT_SUFFIX, read_checkpoint
from .stored import BEST, FINAL, LAST, find_checkpoint, open_checkpoint, resumable_checkpoint
from .value import Checkpoint

__all__ = [
    "BEST",
    "EXPORT_SUFFIX",
    "FINAL",
    "LAST",
    "Checkpoint",
    "Checkpointer",
    "HubHandler",
    "class_names_in",
    "conventions_of",
    "convert_mmdetection",
    "export_metadata",
    "find_checkpoint",
    "find_model",
    "keeps_its_head",
    "open_checkpoint",
    "read_checkpoint",
    "resumable_checkpoint",
]
