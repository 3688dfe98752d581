"""Plots and pages."""

from .dataset import describe, problems_of, write_page
from .levels import LEVELS_FILE, plot_levels
from .regions import plot_regions

__all__ = ["LEVELS_FILE", "describe", "plot_levels", "plot_regions", "problems_of", "write_page"]
