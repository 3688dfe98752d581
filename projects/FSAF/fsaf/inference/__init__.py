"""Putting a trained model to work."""

from .detector import as_detector
from .files import predict_files
from .predictor import Predictor, for_inference
from .sources import find_sources

__all__ = ["Predictor", "as_detector", "find_sources", "for_inference", "predict_files"]
