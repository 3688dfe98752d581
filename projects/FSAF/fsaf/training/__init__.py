"""The trainer, and the jobs that `train_net.py` and the `fsaf` command share."""

from .cluster import Cluster
from .jobs import evaluate, train
from .run_folder import config_to_resume, refuse_to_overwrite
from .trainer import Trainer

__all__ = ["Cluster", "Trainer", "config_to_resume", "evaluate", "refuse_to_overwrite", "train"]
