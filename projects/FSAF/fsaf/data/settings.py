"""Ultralytics' yaml and darknet's .data file, which name classes and splits."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ..errors import UserError
from .folder import SPLIT_WORDS
from .records import MALFORMED
from .text import class_name, listed_path, peek, read_lines, read_text

SUFFIXES = (".yaml", ".yml", ".data")


class Settings(NamedTuple):
    splits: dict[str, list[str]]  # folders, or files that list images
    path: str = ""  # to which those are relative
    classes: tuple[str, ...] = ()
    names_file: str = ""  # in place of `classes`
    task: str = ""  # "pose" if rows go on with key points; "segment" or "obb" if they are polygons


def is_settings(file: Path) -> bool:
    if file.suffix.lower() not in SUFFIXES:
        return False
    text = peek(file, 2**20)
    if not text.strip():  # A failed export must not pass for one that states nothing.
        return file.stem.lower() in ("data", "dataset") or file.suffix.lower() == ".data"
    if file.suffix.lower() == ".data":
        return bool(re.search(r"(?m)^\s*(train|valid|names)\s*=", text))
    names = re.search(r"""(?im)(^[ \t]*|[{,]\s*)["']?(names|nc)["']?\s*[:：]""", text)  # noqa: RUF001
    # Other programs' configs have these keys too, but for maps and switches.
    a_path = r"(?im)^{}\w*\s*:(\s*-|[ \t]*(?!true|false)[^\s#{{])".format
    return bool(names or (re.search(a_path("train"), text) and re.search(a_path("val"), text)))


def read_settings(file: Path) -> Settings:
    try:
        content = _darknet(file) if file.suffix.lower() == ".data" else _yaml(file)
        content = {key.strip().lower(): value for key, value in content.items()}
        content = {k: v for k, v in content.items() if v and v not in ("null", "~", "None")}
        splits = {SPLIT_WORDS[k]: _paths(v) for k, v in content.items() if k in SPLIT_WORDS}
        path, names = _paths(content.get("path", ""))[0], content.get("names", [])
        task = "pose" if "kpt_shape" in content else str(content.get("task", "")).lower()
        if isinstance(names, str) and re.search(r"\.(names|txt|labels|list)$", names):
            return Settings(splits, path, names_file=listed_path(names), task=task)
        return Settings(splits, path, _classes(names, content.get("nc")), task=task)
    except (yaml.YAMLError, *MALFORMED, RecursionError) as error:
        raise UserError(f"Mend {file}: {' '.join(str(error).split())}") from error


def _yaml(file: Path) -> dict[str, Any]:
    text = read_text(file).replace("\t", "  ").replace("\N{NO-BREAK SPACE}", " ")
    # This loader builds only text, lists and maps: it runs nothing, and "no" stays "no".
    content = yaml.load(text, yaml.BaseLoader)
    if not isinstance(content, dict):
        raise ValueError("it must hold lines such as `train: images/train`")
    return content


def _darknet(file: Path) -> dict[str, Any]:
    lines = [re.sub(r"\s+[#;].*", "", line).partition("=") for line in read_lines(file)]
    if not lines:
        raise ValueError("it must hold lines such as `train = train.txt`")
    return {key: value.strip().strip("\"'") for key, _, value in lines}


def _classes(names: Any, count: str | None) -> tuple[str, ...]:
    if isinstance(names, dict):
        by_index = {float(index): name for index, name in names.items()}
        if sorted(by_index) != list(range(len(names))):
            raise ValueError("its names must be numbered 0, 1, 2 and so on")
        names = [by_index[index] for index in sorted(by_index)]
    if not isinstance(names, list):
        raise ValueError("its names must be a list or a map")
    if names and float(count or len(names)) != len(names):
        raise ValueError(f"nc is {count}, but it has {len(names)} names")
    return tuple(map(class_name, _texts(names)))


def _paths(value: Any) -> list[str]:
    return [listed_path(text) for text in _texts(value)]


def _texts(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in values):
        raise ValueError("names and paths must be plain text")
    return values
