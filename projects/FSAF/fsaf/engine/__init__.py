"""The trainer, and the jobs that `train_net.py` and the `fsaf` command share."""

from .jobs import Cluster, evaluate, train
from .trainer import Trainer

__all__ = ["Cluster", "Trainer", "evaluate", "train"]
