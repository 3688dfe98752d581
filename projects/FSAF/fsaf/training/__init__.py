"""The step, the loop and its hooks, the run's folder, and a job's processes."""

from .cluster import Cluster
from .trainer import Trainer

__all__ = ["Cluster", "Trainer"]
