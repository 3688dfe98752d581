"""Putting a trained model to work."""

from .files import find_pictures, predict_files
from .predictor import Predictor

__all__ = ["Predictor", "find_pictures", "predict_files"]
