"""Reading a config: by name, from a file, or from a checkpoint's text."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from ..errors import UserError
from .keys import default_config
from .origin import SHIPPED_CONFIGS, credit_recipes, start_tracking
from .values import as_settings, flatten, put, typed
from .yaml_files import read_yaml


def shipped_configs() -> dict[str, Path]:
    return {file.stem: file for file in sorted(SHIPPED_CONFIGS.rglob("[!B]*.yaml"))}  # no Base-


def load_config(name_or_file: str | Path, overrides: Sequence[Any] = ()) -> CfgNode:
    """A yaml file or a shipped config, with KEY VALUE overrides. No code in the file is run."""
    shipped = shipped_configs()
    file = Path(name_or_file)
    if not file.is_file():
        name = str(name_or_file).removesuffix(".yaml")
        if name not in shipped:
            close = ", ".join(difflib.get_close_matches(Path(name).name, shipped, cutoff=0))
            raise UserError(f"{name_or_file} is no file and no shipped config, such as {close}.")
        file = shipped[name]
    cfg = default_config()
    try:
        values = read_yaml(file)
        settings = list(flatten(values))
    except yaml.constructor.ConstructorError as error:
        raise UserError(_code_in_yaml(file, error)) from error
    except (
        yaml.YAMLError,
        OSError,
        ValueError,
        TypeError,
        AttributeError,
        AssertionError,
    ) as error:
        raise UserError(f"{file} is not a config of plain YAML keys and values: {error}") from error
    for key, value in settings:
        put(cfg, key, typed(cfg, key, value, f"{file}: "))
    credit_recipes(cfg, str(file))
    for key, value in as_settings(overrides).items():
        put(cfg, key, typed(cfg, key, value))
    return cfg


def _code_in_yaml(file: Path, error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark
    place = f"{mark.name}, line {mark.line + 1}," if mark else str(file)
    message = f"{place} is not plain YAML, and no code in a config is run: {error.problem}."
    if "apply:eval" not in str(error.problem):
        return message
    sizes = [[round(2**n * 2 ** (i / 3), 6) for i in range(3)] for n in range(5, 10)]
    return f"{message} For RetinaNet's own anchors, write SIZES: {sizes}"


def parse_config(text: str, source: Path) -> CfgNode:
    """A config that training wrote, frozen, and set to run on this machine's device."""
    cfg = default_config()
    known = dict(flatten(cfg))
    for key, value in flatten(yaml.safe_load(text)):
        if key != "MODEL.DEVICE":  # Other versions of Detectron2, and users, add keys of their own.
            put(cfg, key, typed(cfg, key, value, f"{source}: ") if key in known else value)
    start_tracking(cfg)
    cfg.freeze()
    return cfg


def variant(cfg: CfgNode, settings: Mapping[str, Any]) -> CfgNode:
    """A frozen copy with other values, to build one of Detectron2's parts from."""
    cfg = cfg.clone()
    for key, value in settings.items():
        put(cfg, key, typed(cfg, key, value))
    cfg.freeze()
    return cfg
