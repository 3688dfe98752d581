"""Plots."""

from .levels import LEVELS_FILE, plot_levels
from .regions import plot_regions

__all__ = ["LEVELS_FILE", "plot_levels", "plot_regions"]
