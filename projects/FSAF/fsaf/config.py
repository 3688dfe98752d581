"""The config keys, and reading a config by name or from a file."""

import ast
import difflib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import torch
import yaml
from detectron2.config import CfgNode, get_cfg

from .errors import UserError

SHIPPED_CONFIGS = Path(__file__).parent / "configs"

# A test of a key's value, and what to say that the value must be.
Requirement = tuple[Callable[[Any], bool], str]
POSITIVE: Requirement = (lambda value: 0 < value < math.inf, "above 0")
NOT_NEGATIVE: Requirement = (lambda value: 0 <= value < math.inf, "0 or more")
FRACTION: Requirement = (lambda value: 0 <= value <= 1, "between 0 and 1")

# The keys of SOLVER that are tuned together, each with the value that means "not stated".
SCHEDULE_KEYS = {"IMS_PER_BATCH": 0, "BASE_LR": 0.0, "MAX_ITER": 0, "STEPS": (), "WARMUP_ITERS": 0}


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def add_keys(cfg: CfgNode) -> None:
    """Add this project's keys, with the paper's values. docs/configs.md explains each."""
    if "FSAF" in cfg.MODEL:
        return
    if cfg.MODEL.DEVICE == "cuda":
        cfg.MODEL.DEVICE = default_device()

    fsaf = cfg.MODEL.FSAF = CfgNode()
    fsaf.ANCHOR_BASED = True
    fsaf.ANCHOR_FREE = True
    fsaf.SELECTION = "online"
    fsaf.EFFECTIVE_SCALE = 0.2  # ε_e
    fsaf.IGNORE_SCALE = 0.5  # ε_i
    fsaf.OFFSET_NORMALIZER = 4.0  # S
    fsaf.LOSS_WEIGHT = 0.5  # λ
    fsaf.CLS_LOSS = "focal"
    fsaf.BOX_LOSS = "iou"
    fsaf.BOX_LOSS_WEIGHT = 1.0
    fsaf.BOX_BIAS = 0.1
    fsaf.CENTERNESS = False
    fsaf.CELL_CENTER = 0.5  # in strides; these three are otherwise in MMDetection
    fsaf.RELU_BEFORE_P7 = True
    fsaf.CLIP_BEFORE_NMS = False
    fsaf.PRECISION = "auto"
    fsaf.COMPILE = "auto"
    fsaf.CLASS_NAMES = []  # filled in from the training data

    # Only fsaf.Trainer honours these.
    cfg.SOLVER.OPTIMIZER = "sgd"
    cfg.SOLVER.BACKBONE_LR_FACTOR = 1.0
    cfg.SOLVER.MAX_GRAD_NORM = 0.0
    cfg.SOLVER.EPOCHS = 0
    cfg.SOLVER.IMS_PER_PASS = 0
    cfg.SOLVER.PATIENCE = 0
    cfg.SOLVER.KEEP_CHECKPOINTS = 3
    cfg.SOLVER.REFERENCE = CfgNode(SCHEDULE_KEYS)
    cfg.EXPLICIT_KEYS = []  # follow neither the batch nor a checkpoint
    cfg.INPUT.COLOR_JITTER = CfgNode({"BRIGHTNESS": 0.0, "CONTRAST": 0.0, "SATURATION": 0.0})
    cfg.INPUT.SMALL_OBJECT_SIZE = 0


def default_config() -> CfgNode:
    cfg = get_cfg()
    add_keys(cfg)
    return cfg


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
        values = CfgNode.load_yaml_with_base(str(file), allow_unsafe=False)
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
        set_key(cfg, key, value, f"{file}: ")
    apply_overrides(cfg, overrides)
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
    """A config that training wrote, set to run on this machine's device."""
    cfg = default_config()
    known = dict(flatten(cfg))
    for key, value in flatten(yaml.safe_load(text)):
        # Other versions of Detectron2, and other projects, add keys that this one does not read.
        if key != "MODEL.DEVICE" and key in known:
            set_key(cfg, key, value, f"{source}: ")
    return cfg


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


def one_of(choices: Iterable[Any]) -> Requirement:
    allowed = list(choices)
    return (lambda value: value in allowed, " or ".join(map(repr, allowed)))


def check_settings(cfg: CfgNode, requirements: Mapping[str, Requirement]) -> None:
    for key, (accepts, wanted) in requirements.items():
        value = setting(cfg, key)
        if not accepts(value):
            raise UserError(f"{key} must be {wanted}, not {value!r}.")
