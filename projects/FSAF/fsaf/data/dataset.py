"""A dataset from its path: read, scanned and checked once, until its files change."""

import gc
import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec

from ..console import logger
from ..errors import UserError, counted
from .checks import check
from .reading import read_any
from .records import Problem, Split
from .scan import Stamp, scan, stamp
from .twins import twins_across


@dataclass
class Dataset:
    path: Path
    format: str
    splits: dict[str, Split]
    stamps: dict[str, Stamp]  # of every file and folder that went into it
    version: str  # changes with any of those files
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
        if name not in self._announced:
            self._announced.add(name)
            where = f"{self.path}, {name}" if len(self.splits) > 1 else self.path
            images = counted(len(split.images), "image")
            boxes = counted(sum(len(image.annotations) for image in split.images), "box")
            logger.info(f"{where}: {images} and {boxes} in {self.format}.")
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
    known = _loaded.get(path)
    if known and all(stamp(file) == then for file, then in known.stamps.items()):
        return known

    with paused_garbage_collection():
        format_name, splits, seen = read_any(path)
        images = [image for split in splits.values() for image in split.images]
        image_stamps = {image.file: stamp(image.file) for image in images}
        stamps = {file: stamp(file) for file in sorted(seen)}
        check(splits, scan(image_stamps, path), path)
        # A folder's stamp changes with whatever is written into it, so it is no part of this.
        files = {k: v for k, v in stamps.items() if not Path(k).is_dir()} | image_stamps
        version = hashlib.sha256(os.fsencode("\0".join(files)))
        version.update(msgspec.msgpack.encode(list(files.values())))
    _loaded[path] = Dataset(path, format_name, splits, stamps | image_stamps, version.hexdigest())
    return _loaded[path]


@contextmanager
def paused_garbage_collection() -> Iterator[None]:
    """Records hold no cycles, and looking for some in a million of them doubles the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            if not gc.get_freeze_count():  # This makes them old, or the next collection would look.
                gc.freeze()
                gc.unfreeze()
            gc.enable()
