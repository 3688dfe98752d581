"""COCO metrics, and an account of the mistakes behind them."""

from .evaluator import ANALYSIS_FILE, Evaluator
from .results import Results, headline, summary, write_results

__all__ = ["ANALYSIS_FILE", "Evaluator", "Results", "headline", "summary", "write_results"]
