"""A dataset from its path: read, scanned and checked once, until its files change."""

import gc
import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import permutations
from pathlib import Path

import msgspec

from ..console import logger
from ..errors import UserError
from .checks import check
from .folder import Folder, swap_folder
from .formats import read_any
from .records import SPLITS, Problem, Split
from .scan import Stamp, scan, stamp
from .twins import twins_across

LABEL_SUFFIXES = (".json", ".xml", ".txt", ".yaml", ".yml", ".names", ".data")


@dataclass
class Dataset:
    path: Path
    format: str
    splits: dict[str, Split]
    stamps: dict[str, Stamp]  # of every file that went into it
    listing: list[Path]
    version: str  # changes with any of them
    _announced: set[str] = field(default_factory=set)

    @cached_property
    def twins(self) -> list[Problem]:
        """Notes on copies and near-identical images across splits. Only those who ask wait."""
        return twins_across(self.splits)

    def split_name(self, wanted: str) -> str:
        """`wanted`; or, to evaluate on, the only split that there is."""
        if wanted not in self.splits and (len(self.splits) > 1 or wanted == "train"):
            raise UserError(f"{self.path} has no {wanted} split, only {' and '.join(self.splits)}.")
        return wanted if wanted in self.splits else next(iter(self.splits))

    def usable(self, wanted: str) -> Split:
        """A split that has no errors. The first call says what it holds and what was repaired."""
        name = self.split_name(wanted)
        split = self.splits[name]
        if errors := [problem for problem in split.problems if problem.severity == "error"]:
            lines = "\n".join(f"  {error}" for error in errors)
            raise UserError(f"{self.path} cannot be used as it is:\n{lines}")
        if not split.images:
            raise UserError(f"{self.path} lists no images.")
        if name not in self._announced:
            self._announced.add(name)
            where = f"{self.path}, {name}" if len(self.splits) > 1 else self.path
            boxes = sum(len(image.annotations) for image in split.images)
            logger.info(f"{where}: {len(split.images)} images and {boxes} boxes in {self.format}.")
            _count(split.problems)
        return split


def _count(problems: list[Problem]) -> None:
    alike = defaultdict(list)
    for problem in problems:
        alike[problem.kind].append(problem)
    for first, *more in alike.values():
        rest = f", and {len(more)} more like it, which `fsaf check` lists" if more else ""
        logger.warning(f"  {first}{rest}")


_loaded: dict[Path, Dataset] = {}


def load_dataset(data: str | Path) -> Dataset:
    """Splits may hold errors; `Dataset.usable` stops at them."""
    if not Path(data).expanduser().exists():
        raise UserError(f"{data} does not exist. Give a dataset's folder or its annotation file.")
    # Not resolved: the images lie beside a linked annotation file, not beside its target.
    path = Path(os.path.abspath(Path(data).expanduser()))  # noqa: PTH100
    listing = _listing(path)
    known = _loaded.get(path)
    if known and known.listing == listing and all(stamp(k) == v for k, v in known.stamps.items()):
        return known

    stamps = {str(file): stamp(file) for file in listing}
    with paused_garbage_collection():
        format_name, splits = read_any(path)
        images = [image for split in splits.values() for image in split.images]
        image_stamps = {image.file: stamp(image.file) for image in images}
        check(splits, scan(image_stamps, path))
    stamps |= image_stamps
    version = hashlib.sha256(msgspec.json.encode(list(stamps.values()))).hexdigest()
    ordered = {name: splits[name] for name in SPLITS if name in splits}
    _loaded[path] = Dataset(path, format_name, ordered, stamps, listing, version)
    return _loaded[path]


def _listing(path: Path) -> list[Path]:
    """The label files, and their folders, whose stamps change when a file is added."""
    if path.suffix.lower() == ".json" and path.is_file():
        return [path]
    root = path if path.is_dir() else path.parent
    # Given one split, its labels or its images lie beside it, and its class names above.
    roots = {root, *(swap_folder(root, *pair) for pair in permutations(["images", "labels"]))}
    roots |= {
        place.parent for place in (root, root.parent) if place.name in ("ImageSets", "Annotations")
    }
    listing = {file for place in root.parents[:2] for file in place.glob("*.y*ml")}
    for folder in map(Folder, roots):
        listing.update(folder.files(*LABEL_SUFFIXES), folder.image_folders())
    return sorted(listing)


@contextmanager
def paused_garbage_collection() -> Iterator[None]:
    """Records hold no cycles, and looking for some in a million of them doubles the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
