"""The options that several commands share."""

from argparse import Namespace
from itertools import count
from pathlib import Path

from ..training import Cluster


def output_folder(chosen: str | None, name: str) -> Path:
    """The folder that the user chose, or a new one under runs/."""
    if chosen:
        return Path(chosen).expanduser()
    candidates = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(folder for folder in candidates if not folder.exists())


def cluster_of(args: Namespace) -> Cluster:
    return Cluster(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)
