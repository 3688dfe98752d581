"""Putting a trained model to work."""

from .detector import as_detector
from .loading import trained_model
from .predictor import Predictor

__all__ = ["Predictor", "as_detector", "trained_model"]
