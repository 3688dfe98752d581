"""Plots and pages."""

from .dataset import describe, problems_of, write_page
from .levels import LEVELS_FILE
from .regions import plot_regions
from .run import BEST_ANALYSIS_FILE, REPORT_FILE, write_report

__all__ = [
    "BEST_ANALYSIS_FILE",
    "LEVELS_FILE",
    "REPORT_FILE",
    "describe",
    "plot_regions",
    "problems_of",
    "write_page",
    "write_report",
]
