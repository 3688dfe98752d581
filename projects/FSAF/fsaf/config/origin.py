"""Tells the keys that a user set from those of a recipe, whether in a file or in Python."""

import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import detectron2
import yaml
from detectron2.config import CfgNode, get_cfg

from ..path_manager import PathManager
from .values import flatten, plain, setting
from .yaml_files import read_yaml

SHIPPED_CONFIGS = Path(__file__).parents[1] / "configs"
# What a run's config.yaml says of that run alone, and not of how to train.
OF_ONE_RUN = (
    "OUTPUT_DIR",
    "DATASETS.",
    "EXPLICIT_KEYS",
    "MODEL.DEVICE",
    "MODEL.WEIGHTS",
    "MODEL.FSAF.CLASS_NAMES",
    "MODEL.RETINANET.NUM_CLASSES",
    "MODEL.ROI_HEADS.NUM_CLASSES",
)


class Config(CfgNode):
    """A `CfgNode` that remembers which keys were assigned, even if to the value that they had."""

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        _assigned(self).add(name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Copying a dict would assign every key."""
        return _rebuilt, (dict(self), vars(self))

    def merge_from_file(self, cfg_filename: str, allow_unsafe: bool = True) -> None:
        super().merge_from_file(cfg_filename, allow_unsafe)
        credit_recipes(self, str(cfg_filename))


def _rebuilt(items: dict[str, Any], state: dict[str, Any]) -> Config:
    node = Config()
    dict.update(node, items)
    node.__dict__.update(state)
    return node


def _assigned(node: CfgNode) -> set[str]:
    return vars(node).setdefault("assigned", set())


def start_tracking(node: CfgNode) -> None:
    """In place. Nothing counts as assigned yet."""
    object.__setattr__(node, "__class__", Config)
    _assigned(node).clear()
    for child in node.values():
        if isinstance(child, CfgNode):
            start_tracking(child)


def mark(cfg: CfgNode, keys: Iterable[str], as_users: bool) -> None:
    for section, _, name in (key.rpartition(".") for key in keys):
        assigned = _assigned(setting(cfg, section) if section else cfg)
        (assigned.add if as_users else assigned.discard)(name)


def users_keys(cfg: CfgNode) -> set[str]:
    """The one answer to whether the user set a key."""
    if not isinstance(cfg, Config):  # It was built from a dict, as a copy of some config.
        return {*_edits_to_a_recipe(cfg, dict(flatten(cfg)), is_dump=True), *cfg.EXPLICIT_KEYS}
    return {*_assigned_keys(cfg), *cfg.EXPLICIT_KEYS} - {"EXPLICIT_KEYS"}


def _assigned_keys(node: CfgNode, prefix: str = "") -> Iterator[str]:
    for name, value in node.items():
        if name in _assigned(node):
            yield from (key for key, _ in flatten({name: value}, prefix))
        elif isinstance(value, CfgNode):
            yield from _assigned_keys(value, f"{prefix}{name}.")


def credit_recipes(cfg: CfgNode, file: str) -> None:
    """After `file` was merged: what came from a recipe, its base included, is not the user's."""
    known = dict(flatten(cfg))
    with PathManager.open(file, "rb") as stream:
        text = stream.read()
    # This loader reads every value as text, and so runs no code.
    stated = dict(flatten(yaml.load(text, yaml.BaseLoader) or {}))
    if base := stated.pop("_BASE_", None):
        base = os.path.expanduser(base)  # noqa: PTH111  (it may be an address)
        credit_recipes(cfg, base if "://" in base else os.path.join(os.path.dirname(file), base))  # noqa: PTH118, PTH120
    keys = stated.keys() & known.keys()
    own: Iterable[str] = keys
    if text in _shipped_texts() or _is_in_model_zoo(file):
        own = ()
    elif any(key.startswith("SOLVER.REFERENCE.") for key in keys):  # as only recipes and dumps do
        own = _edits_to_a_recipe(cfg, keys, is_dump="EXPLICIT_KEYS" in keys)
    mark(cfg, keys, as_users=False)
    mark(cfg, own, as_users=True)


def _edits_to_a_recipe(cfg: CfgNode, keys: Iterable[str], is_dump: bool) -> list[str]:
    """In a copy of a shipped config, or in a run's config.yaml, only the changes are the user's."""
    keys = [key for key in keys if not (is_dump and key.startswith(OF_ONE_RUN))]
    values = {key: plain(setting(cfg, key)) for key in keys}
    tuned = {f"SOLVER.{name}": plain(value) for name, value in cfg.SOLVER.REFERENCE.items()}
    edits = (
        [key for key, x in values.items() if key not in recipe or x != recipe[key]]
        for recipe in _shipped_values(with_defaults=is_dump)
    )
    return [key for key in min(edits, key=len) if values[key] != tuned.get(key)]


def _is_in_model_zoo(file: str) -> bool:
    zoo = Path(detectron2.__file__).parent / "model_zoo" / "configs"
    return Path(file).resolve().is_relative_to(zoo.resolve())


@cache
def _shipped_texts() -> set[bytes]:
    return {file.read_bytes() for file in SHIPPED_CONFIGS.rglob("*.yaml")}


@cache
def _shipped_values(with_defaults: bool) -> list[dict[str, Any]]:
    from .keys import default_config  # which needs this module

    defaults = dict(flatten(plain(default_config()))) if with_defaults else {}
    files = map(str, sorted(SHIPPED_CONFIGS.rglob("*.yaml")))
    return [defaults | dict(flatten(plain(read_yaml(x)))) for x in files]


def changed_from_detectron2s(cfg: CfgNode) -> list[str]:
    """For a config that was not tracked so far."""
    defaults = dict(flatten(get_cfg()))
    return [key for key, value in flatten(cfg) if key not in defaults or value != defaults[key]]
