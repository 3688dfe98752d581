"""The names of a YOLO dataset's classes."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ...errors import UserError
from .. import settings
from ..folder import Folder
from ..statements import locate
from ..text import class_name, read_text

_SURE = re.compile(r"classes\.txt|.*\.names")
# Other tools keep files of these names for other ends, so they count only where there is no other.
_LIKELY = re.compile(r".*\.labels|(\w*_)?(class(es)?|labels?|names)(_?(names|list))?\.txt")


class Names(NamedTuple):
    file: Path | None = None
    lines: tuple[str, ...] = ()  # some of which may be blank
    task: str = ""

    def by_index(self, used: set[int]) -> dict[int, str]:
        """A blank line may hold a class's place, or mean nothing. The indices `used` may tell."""
        if not self.lines:
            return {index: str(index) for index in sorted(used)}
        in_place = {index: name for index, name in enumerate(self.lines) if name}
        closed_up = dict(enumerate(in_place.values()))
        spaced = len(in_place) > 2 and not (any(self.lines[0::2]) and any(self.lines[1::2]))
        if all(in_place.get(index) == closed_up.get(index) for index in used):
            return closed_up
        if used <= in_place.keys() and not used <= closed_up.keys():
            return in_place
        if spaced or used == closed_up.keys():
            return closed_up
        raise UserError(
            f"Line {self.lines.index('') + 1} of {self.file} is blank, so the classes after it "
            "could have either of two numbers. Remove that line, or write a name on it."
        )


def names_classes(file: Path) -> bool:
    return bool(_SURE.fullmatch(file.name.lower()) or _LIKELY.fullmatch(file.name.lower()))


class NamesFinder:
    """Finds the classes that are named nearest to each folder of labels."""

    def __init__(self, folder: Folder, given: Path | None) -> None:
        self._folder = folder
        self.names_for, self._named_in = cache(self._names_for), cache(self._look_in)
        self._given = self._read(given) if given and _may_name(given) else Names()

    def _names_for(self, labels: Path) -> Names:
        given, root = self._given, self._folder.root
        if given.lines and given.file and not names_classes(given.file):
            own = [x for x in self._named_in(labels) if _rank(x) == 0]  # as labelImg numbered them
            return _agreed([given, *own])
        upwards = [labels, *labels.parents]
        inside = [x for x in upwards if x.is_relative_to(root)] or upwards[:3]
        above = [x for x in upwards[len(inside) :] if len(x.parts) >= len(root.parts) - 2]
        anywhere = self._folder.files(*settings.SUFFIXES, ".names", ".labels", ".txt")
        for found in (
            lambda: [names for place in inside for names in self._named_in(place)],
            lambda: [self._read(file) for file in anywhere if _may_name(file)],
            lambda: next(filter(None, map(self._named_in, above[:2])), []),
        ):
            if named := [names for names in found() if names.lines]:
                rank = min(map(_rank, named))
                names = _agreed([x for x in named if _rank(x) == rank])
                return names._replace(task=given.task or names.task)
        return given

    def _look_in(self, place: Path) -> list[Names]:
        files = [x for x in sorted(place.iterdir()) if _may_name(x) and x.name[0] != "."]
        self._folder.seen.update(map(str, (place, *files)))
        return [names for names in map(self._read, files) if names.lines]

    def _read(self, file: Path) -> Names:
        if file.suffix.lower() not in settings.SUFFIXES:
            return Names(file, _lines(file))
        stated = settings.read_settings(file)
        named = stated.names_file and locate(stated.names_file, file.parents[:2], self._folder)
        if named:
            self._folder.seen.add(str(named))
        elif stated.names_file:
            raise UserError(f"{file} takes its names from {stated.names_file}, which is missing.")
        return Names(file, _lines(named) if named else stated.classes, stated.task)


def _may_name(file: Path) -> bool:
    return (names_classes(file) or file.suffix.lower() in settings.SUFFIXES) and (
        file.is_file() and (names_classes(file) or settings.is_settings(file))
    )


def _rank(names: Names) -> int:
    return int(
        bool(
            names.file
            and not _SURE.fullmatch(names.file.name.lower())
            and names_classes(names.file)
        )
    )


def _agreed(found: list[Names]) -> Names:
    first = [name for name in found[0].lines if name]
    if other := next((x for x in found if [name for name in x.lines if name] != first), None):
        raise UserError(f"{found[0].file} and {other.file} name different classes. Remove one.")
    return max(found, key=lambda names: (bool(names.task), all(names.lines)))


def _lines(file: Path) -> tuple[str, ...]:
    lines = [line.strip(" \t\0\x1a") for line in read_text(file).rstrip().splitlines()]
    numbered = [re.fullmatch(rf"{n}(\s*[:,=]\s*|\s+)(\D.*)", x) for n, x in enumerate(lines)]
    if all(numbered):
        lines = [found[2] for found in numbered if found]
    return tuple(class_name(line) if line.strip() else "" for line in lines)
