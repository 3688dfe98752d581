"""The config: its keys, reading it, and who set what. Only `planning` changes one."""

from .keys import FOR_OUR_TRAINER, SCHEDULE_KEYS, add_keys, default_config, default_device
from .loading import load_config, parse_config, shipped_configs, variant
from .origin import OF_ONE_RUN, users_keys
from .requirements import FRACTION, NOT_NEGATIVE, POSITIVE, Requirement, check_settings, one_of
from .values import as_overrides, as_settings, differences, flatten, plain, setting

__all__ = [
    "FOR_OUR_TRAINER",
    "FRACTION",
    "NOT_NEGATIVE",
    "OF_ONE_RUN",
    "POSITIVE",
    "SCHEDULE_KEYS",
    "Requirement",
    "add_keys",
    "as_overrides",
    "as_settings",
    "check_settings",
    "default_config",
    "default_device",
    "differences",
    "flatten",
    "load_config",
    "one_of",
    "parse_config",
    "plain",
    "setting",
    "shipped_configs",
    "users_keys",
    "variant",
]
