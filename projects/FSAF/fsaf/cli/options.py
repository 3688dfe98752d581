"""The parsed arguments as the keywords of the Python functions."""

from argparse import Namespace
from typing import Any

from ..config import as_settings

CLUSTER = ("num_gpus", "num_machines", "machine_rank", "dist_url")


def settings_of(args: Namespace) -> dict[str, Any]:
    """From the trailing KEY VALUE pairs, and from --set."""
    return as_settings(args.rest) | dict(args.set)


def keywords(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names} | {"settings": settings_of(args)}
