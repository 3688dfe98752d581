"""The splits that files state: a yaml, a .data file, ImageSets, or lists of images."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ..errors import UserError
from . import settings
from .folder import SPLIT_WORDS, Folder, split_and_subject
from .images import IMAGE_SUFFIXES
from .pairing import follow
from .records import Problem
from .text import listed_path, peek, read_lines

# Roboflow writes these for folders that lie beside the yaml.
_ROBOFLOWS_PATH = re.compile(r"\.\./(train|valid|test)/images")


@dataclass
class Statement:
    file: Path
    folder: Folder
    places: dict[str, list[Path]] = field(default_factory=dict)  # folders of images, or lists
    bases: tuple[Path, ...] = ()  # from which the paths in those lists may count
    unfound: list[tuple[str, str]] = field(default_factory=list)  # a split, and its stated path
    failure: UserError | None = None

    @cached_property
    def lines(self) -> dict[Path, list[tuple[str, str | None]]]:
        """For each list: its paths, each with the file to which it leads as it is written."""
        lists = [x for places in self.places.values() for x in places if not x.is_dir()]
        self.folder.seen.update(map(str, lists))
        return {file: [(x, self._follow(x, file)) for x in _listed(file)] for file in lists}

    def _follow(self, line: str, file: Path) -> str | None:
        bases = [file.parent] * line.startswith(".") + [*self.bases, *file.parents[:2]]
        if not line.lower().endswith(IMAGE_SUFFIXES):
            return None
        return next(filter(None, (follow(self.folder, str(x), line) for x in bases)), None)

    def image_folders(self) -> list[Path]:
        listed = {x.rpartition("/")[0] for lines in self.lines.values() for _, x in lines if x}
        stated = [x for places in self.places.values() for x in places if x.is_dir()]
        return [*stated, *map(Path, sorted(listed))]

    def problem(self, split: str, path: str) -> Problem:
        kind = f"its {split} split has no images at {path}. Correct that path, or remove it"
        return Problem("error", kind, str(self.file))


def is_list(file: Path) -> bool:
    """Whether a file lists images, one to a line."""
    first = peek(file).strip().partition("\n")[0].strip()
    return file.suffix.lower() == ".txt" and (
        image_sets_of(file) is not None or first.lower().endswith(IMAGE_SUFFIXES)
    )


def image_sets_of(file: Path) -> Path | None:
    return next((x for x in file.parents[:2] if x.name.lower() == "imagesets"), None)


def stated_by(file: Path, folder: Folder) -> Statement:
    """The statement of a yaml or .data file. A list states one split."""
    if file.suffix.lower() not in settings.SUFFIXES:
        return Statement(file, folder, {"train": [file]})
    try:
        stated = settings.read_settings(file)
    except UserError as error:
        return Statement(file, folder, failure=error)
    statement = Statement(file, folder)
    wanted = [(split, path) for split, paths in stated.splits.items() for path in paths]
    # Paths in a folder of configs may count from the project's folder, which is the one above.
    for home in file.parents[:2]:
        base = locate(stated.path, (home,), folder) if stated.path else None
        statement.bases = (base, home) if base else (home,)
        stale = home.is_relative_to(folder.root)
        found = [locate(path, statement.bases, folder, stale) for _, path in wanted]
        if any(found):
            break
    for (split, path), place in zip(wanted, found, strict=True):
        # Different paths may come to one place only because their ends are alike.
        others = (x for (_, x), other in zip(wanted, found, strict=True) if other == place)
        if place and all(_tail(x) == _tail(path) for x in others):
            statement.places.setdefault(split, []).append(place)
        else:
            statement.unfound.append((split, path))
    return statement


def locate(path: str, bases: Sequence[Path], folder: Folder, stale: bool = True) -> Path | None:
    """Where a path leads from one of `bases` or else, if it may be `stale`, its longest end."""
    path = os.path.expanduser(path)  # noqa: PTH111  (Path's raises for an unknown user)
    parts = [part for part in path.split("/") if part not in ("", ".")]
    ways = [(Path("/") if path.startswith("/") else base, parts) for base in bases]
    if _ROBOFLOWS_PATH.fullmatch(path):
        ways.insert(0, (bases[-1], parts[1:]))
    for start in range(not path.startswith("/"), len(parts)) if stale else ():
        # Of valid/images, images alone is some other folder.
        if not (0 < start == len(parts) - 1 and parts[start - 1].lower() in SPLIT_WORDS):
            ways += [(base, parts[start:]) for base in bases]
    for base, steps in ways:
        place: str | None = str(base)
        for step in steps:
            place = place and (
                str(Path(place).parent) if step == ".." else folder.entry(place, step)
            )
        if place:
            return Path(place)
    return None


def find_statement(folder: Folder) -> Statement | None:
    """The statement in a folder: a yaml or .data file, else ImageSets, else lists."""
    files = filter(settings.is_settings, folder.files(*settings.SUFFIXES))
    by_depth = defaultdict(list)
    for statement in (stated_by(file, folder) for file in files):
        depth = len(statement.file.parts) - len(folder.root.parts)
        # A deep one that leads nowhere is an example, as in a copy of some program.
        if statement.places or (depth <= 2 and (statement.unfound or statement.failure)):
            by_depth[depth].append(statement)
    if not by_depth:
        return stated_by_lists(folder)
    nearest = by_depth[min(by_depth)]
    first, *others = [x for x in nearest if x.places] or nearest
    if other := next((x for x in others if x.places != first.places), None):
        raise UserError(f"{first.file} and {other.file} state different splits. Give one of them.")
    return first


def stated_by_lists(folder: Folder) -> Statement | None:
    texts = folder.files(".txt")
    sets = [file for file in texts if "imagesets" in str(file).lower() and image_sets_of(file)]
    sets = [file for file in sets if file.parent.name.lower() == "main"] or sets
    ranked = defaultdict(list)
    for file in sets or texts:
        if (named := _split_of_list(file, bool(sets))) and (sets or _lists_images(file, folder)):
            ranked[named].append(file)
    places: dict[str, list[Path]] = {}
    for (rank, split), files in sorted(ranked.items()):
        if split not in places:
            if len({file.parent for file in files}) > 1 or (len(files) > 1 and rank != _BY_CLASS):
                raise UserError(
                    f"{files[0]} and {files[-1]} both list the {split} split. Move one away, or "
                    "give one dataset's folder."
                )
            places[split] = files
    both = places.pop("trainval", [])
    if both and not any(map(_listed, places.get("train", []))):
        places["train"] = both
    return Statement(next(iter(places.values()))[0], folder, places) if places else None


_BY_CLASS = 2


def _split_of_list(file: Path, in_image_sets: bool) -> tuple[int, str] | None:
    """How plainly a list's name gives a split, 0 being the plainest, and that split."""
    stem, names = file.stem.lower(), SPLIT_WORDS | {"trainval": "trainval"}
    if stem in names:
        return 0, names[stem]
    if in_image_sets and (split := names.get(stem.rpartition("_")[2])):
        return _BY_CLASS, split
    split, subject = split_and_subject(file.stem)
    return (3 if subject else 1, split) if split else None


def _lists_images(file: Path, folder: Folder) -> bool:
    first = peek(file).strip().partition("\n")[0].strip()
    return is_list(file) or bool(folder.namesakes(listed_path(first).rpartition("/")[2]))


def _listed(file: Path) -> list[str]:
    lines = [line for line in read_lines(file) if not line.startswith("#")]
    # A list for one class marks each image with 1, 0 or -1.
    if image_sets_of(file) and "_" in file.stem and all(re.search(r"\s(-?1|0)$", x) for x in lines):
        lines = [line.rsplit(maxsplit=1)[0] for line in lines]
    return [listed_path(line.strip('"')) for line in lines]


def _tail(path: str) -> list[str]:
    return [part for part in path.lower().split("/") if part not in ("", ".")][-2:]
