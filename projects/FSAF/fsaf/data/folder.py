"""The files of a dataset's folder, and what their names say."""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath

from ..errors import UserError
from ..outputs import LEDGER, written_in
from .images import IMAGE_SUFFIXES

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
MAX_DEPTH = 6
_OUR_OUTPUT = (
    {"log.txt", "config.yaml"},
    {"log.txt", "inference"},
    {"predictions.json", "drawn"},
    {"held_out.txt"},
)


class Folder:
    """One listing of all that lies below `root`, less hidden files and our commands' output."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._by_suffix: dict[str, list[str]] = defaultdict(list)
        written: set[str] = set()
        for folder, below, names in os.walk(root, followlinks=True):
            depth = len(Path(folder).relative_to(root).parts)
            if LEDGER in names:
                written.update(map(str, written_in(Path(folder))))
            ours = depth and LEDGER not in names
            ours = ours and any(map({*names, *below}.issuperset, _OUR_OUTPUT))
            below[:] = sorted(x for x in below if x[0] != "." and x != "__MACOSX")
            if ours or depth == MAX_DEPTH:
                below.clear()
            for name in sorted(names):
                if name[0] != "." and not ours and f"{folder}/{name}" not in written:
                    self._by_suffix[f".{name.rpartition('.')[2].lower()}"].append(
                        f"{folder}/{name}"
                    )

    def files(self, *suffixes: str) -> list[Path]:
        return [Path(file) for suffix in suffixes for file in self._by_suffix[suffix]]

    def image_folders(self) -> list[Path]:
        files = (file for suffix in IMAGE_SUFFIXES for file in self._by_suffix[suffix])
        return sorted(map(Path, {file.rpartition("/")[0] for file in files}))

    @cached_property
    def images(self) -> list[Path]:
        return sorted(self.files(*IMAGE_SUFFIXES))

    @cached_property
    def _images_by_stem(self) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for image in self.images:
            found[plain(image.stem)].append(image)
        return dict(found)

    def has_image_for(self, labels: Path) -> bool:
        return plain(labels.stem) in self._images_by_stem

    def image_for(self, labels: Path, stated: str) -> Path:
        """The image that is named like a labels file or, failing that, as the file states."""
        name = listed_path(stated or labels.name)
        stems = [labels.stem, name.stem]
        if Path(labels.stem).suffix.lower() in IMAGE_SUFFIXES:  # as in cat.jpg.xml
            stems.insert(0, Path(labels.stem).stem)
        matches = (self._images_by_stem.get(plain(stem)) for stem in stems)
        found: list[Path] = next(filter(None, matches), [])
        split = self.split_of(labels.parent)
        found = [x for x in found if split is None or self.split_of(x.parent) in (split, None)]
        for prefer in (
            lambda x: x.parent == labels.parent,
            lambda x: x.parent.parent == labels.parent.parent,
            lambda x: x.parent.name == labels.parent.name,
            lambda x: x.stem == labels.stem,
            lambda x: x.name == name.name,
            lambda x: x.suffix == name.suffix,
        ):
            found = list(filter(prefer, found)) or found
        if len(found) > 1:
            raise ValueError(f"it could belong to {found[0]} or to {found[1]}; rename one")
        return found[0] if found else labels.parent / name.name  # The checks report it as missing.

    def split_of(self, path: Path) -> str | None:
        """The split that a path below the root names; the innermost part that names just one."""
        parts = path.relative_to(self.root).parts if path.is_relative_to(self.root) else ()
        for part in reversed(parts):
            words = re.findall("[A-Z]?[a-z]+|[A-Z]+", part)
            named = {SPLIT_WORDS[word.lower()] for word in words if word.lower() in SPLIT_WORDS}
            if len(named) == 1:
                return named.pop()
        return None

    def by_split(self, files: Iterable[Path]) -> dict[str, list[Path]]:
        """Files by the split that their folders name. Those that name none are for training."""
        found = defaultdict(list)
        for file in files:
            found[self.split_of(file.parent)].append(file)
        if None in found and "train" in found:
            raise UserError(
                f"{found[None][0]} lies in no split, while {found['train'][0]} is for training. "
                "Move it into a split's folder, or out of the dataset."
            )
        return {split or "train": members for split, members in found.items()}


def swap_folder(path: Path, old: str, new: str) -> Path:
    """`path`, with its innermost folder `old` replaced by a `new` beside it, if there is one."""
    for folder in (path, *path.parents):
        if folder.name.lower() == old:
            for other in (folder.with_name(new), folder.with_name(new.capitalize())):
                if other.is_dir():
                    return other / path.relative_to(folder)
    return path


def one_meant(listed: PurePosixPath, namesakes: list[Path], listing: Path) -> Path:
    """Of files that all have the name of a listed path, the one whose folders agree most."""
    for depth in range(2, len(listed.parts) + 1):
        alike = [x for x in namesakes if x.parts[-depth:-1] == listed.parts[-depth:-1]]
        namesakes = alike or namesakes
    if len(namesakes) > 1:
        raise UserError(
            f"{listing} lists {listed}, which could be {namesakes[0]} or {namesakes[1]}. "
            "List it with its folder."
        )
    return namesakes[0]


def plain(name: str) -> str:
    """A file's name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", name).casefold()


def listed_path(text: str) -> PurePosixPath:
    """A path that any system wrote."""
    return PurePosixPath(text.strip().replace("\\", "/"))


def read_text(file: Path, limit: int = -1) -> str:
    """UTF-8 or UTF-16 text; or just a look at its first `limit` bytes."""
    with file.open("rb") as stream:
        data = stream.read(limit)
    try:
        return data.decode(json.detect_encoding(data), "strict" if limit < 0 else "ignore")
    except UnicodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it again as UTF-8.") from None


def read_lines(file: Path) -> list[str]:
    return [line.strip() for line in read_text(file).splitlines() if line.strip()]
