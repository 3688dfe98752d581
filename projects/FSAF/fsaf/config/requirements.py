"""Refusing a value by its key's name. Each part of the package lists what it requires."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from detectron2.config import CfgNode

from ..errors import UserError
from .values import setting

# A test of a key's value, and what to say that the value must be.
Requirement = tuple[Callable[[Any], bool], str]
POSITIVE: Requirement = (lambda value: 0 < value < math.inf, "above 0")
NOT_NEGATIVE: Requirement = (lambda value: 0 <= value < math.inf, "0 or more")
FRACTION: Requirement = (lambda value: 0 <= value <= 1, "between 0 and 1")


def one_of(choices: Iterable[Any]) -> Requirement:
    allowed = list(choices)
    return (lambda value: value in allowed, " or ".join(map(repr, allowed)))


def check_settings(cfg: CfgNode, requirements: Mapping[str, Requirement]) -> None:
    for key, (accepts, wanted) in requirements.items():
        value = setting(cfg, key)
        if not accepts(value):
            raise UserError(f"{key} must be {wanted}, not {value!r}.")
