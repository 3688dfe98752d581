"""Getting and setting keys by their dotted names, with values as people type them."""

import ast
import difflib
import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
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


def flatten(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in node.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def typed(cfg: CfgNode, key: str, value: Any, source: str = "") -> Any:
    """The value in the key's type: it also takes 1 for 1.0, "true" for True, an item for a list."""
    try:
        example = setting(cfg, key)
    except AttributeError:
        example = cfg
    if isinstance(example, Mapping):
        close = difflib.get_close_matches(key.upper(), dict(flatten(cfg)), n=1)
        hint = f"Did you mean {close[0]}?" if close else "A run's config.yaml lists them all."
        raise UserError(f"{source}{key} is not a config key. {hint}")
    try:
        holds_names = key.startswith("DATASETS.") or key.endswith("CLASS_NAMES")
        return _like(example, str(value) if isinstance(value, Path) else value, holds_names)
    except (ValueError, yaml.YAMLError):
        raise UserError(f"{source}{key} takes a value like {example!r}, not {value!r}.") from None


def put(cfg: CfgNode, key: str, value: Any) -> None:
    """For reading a config, and for `planning.draft`. Nothing else writes to one."""
    *sections, name = key.split(".")
    for section in sections:
        cfg = cfg.setdefault(section, type(cfg)())
    cfg[name] = value


def _like(example: Any, value: Any, holds_names: bool) -> Any:
    """`value`, which may be text as it was typed, in the type of `example`."""
    kind = type(example)
    if type(value) is kind and kind not in (list, tuple):
        return value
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
    try:
        return reduce(operator.getitem, key.split("."), cfg)
    except (KeyError, TypeError):
        raise AttributeError(key) from None


def plain(value: Any) -> Any:
    """As YAML would give it back: with lists for tuples, and dicts for nodes."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def differences(first: CfgNode, second: CfgNode) -> list[str]:
    """The keys that both have, with different values."""
    ours, theirs = (dict(flatten(plain(cfg))) for cfg in (first, second))
    return [key for key, value in ours.items() if theirs.get(key, value) != value]
