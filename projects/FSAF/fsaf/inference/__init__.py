"""Putting a trained model to work."""

from .augmented import with_test_augmentation
from .files import find_pictures, predict_files
from .predictor import LESS_MEMORY, Predictor, for_inference

__all__ = [
    "LESS_MEMORY",
    "Predictor",
    "find_pictures",
    "for_inference",
    "predict_files",
    "with_test_augmentation",
]
