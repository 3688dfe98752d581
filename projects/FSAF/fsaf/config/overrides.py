"""Getting and setting keys by their dotted names, with values as people type them."""

import ast
import difflib
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import yaml
from detectron2.config import CfgNode

from ..errors import UserError


def as_settings(overrides: Sequence[Any]) -> dict[str, Any]:
    """KEY VALUE KEY VALUE ... as a dict."""
    if len(overrides) % 2:
        given = " ".join(map(str, overrides))
        raise UserError(f"Settings come in pairs, KEY VALUE, but one is short in: {given}")
    return dict(zip(overrides[::2], overrides[1::2], strict=True))


def as_overrides(settings: Mapping[str, Any]) -> list[Any]:
    """A dict as KEY VALUE KEY VALUE ..."""
    return [item for pair in settings.items() for item in pair]


def apply_overrides(cfg: CfgNode, overrides: Sequence[Any]) -> None:
    settings = as_settings(overrides)
    # A run ends at the earlier of these two, so whichever is asked for lifts the other.
    if "SOLVER.MAX_ITER" in settings:
        settings = {"SOLVER.EPOCHS": 0} | settings
    elif "SOLVER.EPOCHS" in settings:
        settings = {"SOLVER.MAX_ITER": 0} | settings
    if any(key.startswith(("INPUT.MIN_SIZE", "INPUT.MAX_SIZE")) for key in settings):
        settings = {"INPUT.SMALL_OBJECT_SIZE": 0} | settings  # A size that is asked for stands.
    for key, value in settings.items():
        set_key(cfg, key, value)
    cfg.EXPLICIT_KEYS = sorted({*cfg.EXPLICIT_KEYS, *settings})


def flatten(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in node.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def set_key(cfg: CfgNode, key: str, value: Any, source: str = "") -> None:
    """As yacs would, but it also takes 1 for 1.0, "true" for True and one item for a list."""
    known = dict(flatten(cfg))
    if key not in known:
        close = difflib.get_close_matches(key.upper(), known, n=1)
        hint = f"Did you mean {close[0]}?" if close else "A run's config.yaml lists them all."
        raise UserError(f"{source}{key} is not a config key. {hint}")
    try:
        holds_names = key.startswith("DATASETS.") or key.endswith("CLASS_NAMES")
        value = _like(known[key], value, holds_names)
    except (ValueError, yaml.YAMLError):
        raise UserError(
            f"{source}{key} takes a value like {known[key]!r}, not {value!r}."
        ) from None
    section, _, name = key.rpartition(".")
    setattr(setting(cfg, section) if section else cfg, name, value)


def _like(example: Any, value: Any, holds_names: bool) -> Any:
    """`value`, which may be text as it was typed, in the type of `example`."""
    kind = type(example)
    if isinstance(value, str) and kind is not str:
        try:
            value = ast.literal_eval(value)
        except (ValueError, SyntaxError):
            value = yaml.safe_load(value) if kind is bool or value.startswith("[") else value
    if kind in (list, tuple):
        items = value if isinstance(value, list | tuple) else [value]
        if holds_names or any(isinstance(item, str) for item in example):
            return kind(map(str, items))
        if not example or not any(isinstance(item, str) for item in items):
            return kind(items)
    elif kind is float and type(value) is int:
        return float(value)
    elif type(value) is kind or example is None:
        return value
    raise ValueError


def setting(cfg: CfgNode, key: str) -> Any:
    return reduce(getattr, key.split("."), cfg)


def differences(first: CfgNode, second: CfgNode) -> list[str]:
    """The keys that both have, with different values."""
    ours, theirs = (dict(flatten(yaml.safe_load(cfg.dump()))) for cfg in (first, second))
    return [key for key, value in ours.items() if theirs.get(key, value) != value]


def editable_copy(cfg: CfgNode) -> CfgNode:
    cfg = cfg.clone()
    cfg.defrost()
    return cfg
