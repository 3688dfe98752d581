"""Putting a trained model to work."""

from .detector import as_detector
from .files import predict_files
from .loading import trained_model
from .predictor import Predictor
from .sources import find_sources

__all__ = ["Predictor", "as_detector", "find_sources", "predict_files", "trained_model"]
