"""The config: its keys, reading it, changing it and checking it."""

from .keys import SCHEDULE_KEYS, add_keys, default_config, default_device
from .loading import load_config, parse_config, shipped_configs
from .overrides import (
    apply_overrides,
    as_overrides,
    as_settings,
    differences,
    editable_copy,
    flatten,
    set_key,
    setting,
)
from .requirements import FRACTION, NOT_NEGATIVE, POSITIVE, Requirement, check_settings, one_of

__all__ = [
    "FRACTION",
    "NOT_NEGATIVE",
    "POSITIVE",
    "SCHEDULE_KEYS",
    "Requirement",
    "add_keys",
    "apply_overrides",
    "as_overrides",
    "as_settings",
    "check_settings",
    "default_config",
    "default_device",
    "differences",
    "editable_copy",
    "flatten",
    "load_config",
    "one_of",
    "parse_config",
    "set_key",
    "setting",
    "shipped_configs",
]
