"""COCO metrics."""

from .coco import Evaluator, headline_ap, summary, write_results

__all__ = ["Evaluator", "headline_ap", "summary", "write_results"]
