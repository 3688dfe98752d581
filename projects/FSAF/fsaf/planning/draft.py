"""What the user asks for, the config while it is being decided, and the result."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from detectron2.config import CfgNode

from ..config import OF_ONE_RUN, default_config, flatten, plain, setting, users_keys
from ..config.origin import mark, start_tracking
from ..config.values import put, typed
from ..errors import UserError


@dataclass(frozen=True)
class Request:
    """What the user asks for. The settings outrank the user's own values in the config."""

    config: CfgNode | None = None  # a recipe with the user's changes; None takes the checkpoint's
    settings: Mapping[str, Any] = field(default_factory=dict)  # values may be text, as typed
    image_size: int | None = None  # the longer side of the network's input
    own_data: bool = False  # from `fsaf train`, to which COCO's schedule does not apply

    def __post_init__(self) -> None:
        side = self.image_size
        if side is not None and not (isinstance(side, int) and side > 0):
            raise UserError(f"An image size is a whole number of pixels, not {side!r}.")

    def in_config(self) -> dict[str, Any]:
        if self.config is None:
            return {}
        return {key: setting(self.config, key) for key in sorted(users_keys(self.config))}

    def get(self, key: str, default: Any = None) -> Any:
        """A key's value, if the user set it."""
        own = {**self.in_config(), **self.settings}
        return own.get(key, default)


class Choice(NamedTuple):
    value: Any
    reason: str  # empty for bookkeeping, which is not worth printing


@dataclass(frozen=True)
class Resolved:
    cfg: CfgNode  # frozen
    choices: Mapping[str, Choice]
    asked: Mapping[str, Any]  # the values from before a rule changed them
    given: Mapping[str, Any]  # what the user asked for, so that a resume knows what is new

    def describe(self) -> list[str]:
        """A line for each reason, with the values that follow from it."""
        by_reason = defaultdict(list)
        for key, (value, reason) in self.choices.items():
            if reason:
                by_reason[reason].append(f"{key} {_as_typed(value)}")
        return [f"{reason}: {', '.join(values)}." for reason, values in by_reason.items()]


def _as_typed(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(plain(value))


_stock = cache(default_config)


class Draft:
    """The only object that writes to a config. It keeps the reason for each change.

    Attributes:
        own: the keys that the user set, which `choose` leaves alone.
    """

    def __init__(self, base: CfgNode) -> None:
        self.base, self.cfg = base, base.clone()
        self.cfg.defrost()
        self.own: set[str] = set()
        self.asked: dict[str, Any] = {}
        self.given: dict[str, Any] = {}
        self._choices: dict[str, Choice] = {}

    def __getitem__(self, key: str) -> Any:
        return setting(self.cfg, key)

    def take(self, settings: Mapping[str, Any]) -> None:
        """The user's own values."""
        for key, value in settings.items():
            put(self.cfg, key, value := self.typed(key, value))
            self.own.add(key)
            self.given[key] = plain(value)
            self.asked.pop(key, None)

    def typed(self, key: str, value: Any) -> Any:
        """A script may assign one size or name for a list, so the stock type is tried first."""
        with suppress(UserError):
            return typed(_stock(), key, value)
        return typed(self.cfg, key, value)

    def inherit(self, key: str, value: Any, reason: str = "") -> None:
        """A value from a checkpoint, perhaps of a key that only its own project has."""
        if key not in self.own:
            self._put(key, value, reason)

    def choose(self, key: str, value: Any, reason: str) -> None:
        """A value that follows from a rule, unless the user set the key."""
        if key not in self.own:
            self.settle(key, value, reason)

    def settle(self, key: str, value: Any, reason: str = "") -> None:
        """A value in place of one that asks for it, such as -1, whoever set that."""
        before = self[key]
        if self._put(key, value, reason) and not key.startswith(OF_ONE_RUN):
            self.asked.setdefault(key, plain(before))

    def _put(self, key: str, value: Any, reason: str) -> bool:
        try:
            if plain(self[key]) == plain(value):
                return False
            value = typed(self.cfg, key, value)
        except AttributeError:
            pass  # It is a new key.
        put(self.cfg, key, value)
        self._choices[key] = Choice(value, reason)
        return True

    def finish(self) -> Resolved:
        known = dict(flatten(self.cfg))
        own = sorted(key for key in self.own if key in known)
        put(self.cfg, "EXPLICIT_KEYS", [key for key in own if not key.startswith(OF_ONE_RUN)])
        start_tracking(self.cfg)
        mark(self.cfg, own, as_users=True)
        self.cfg.freeze()
        return Resolved(self.cfg, self._choices, self.asked, self.given)
