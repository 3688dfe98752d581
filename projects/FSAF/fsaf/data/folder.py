"""The files of a dataset's folder, and what their names say."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ..outputs import LEDGER, written_in
from .images import IMAGE_SUFFIXES
from .text import plain

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
IMAGE_WORDS = {"images", "image", "imgs", "img", "jpeg", "jpegimages"}
# Words that say what kind of file a name stands for, and nothing about its subject.
COMMON_WORDS = IMAGE_WORDS | {
    *("labels", "label", "annotations", "annotation", "annots", "anno", "ann", "instances", "gt"),
    *("data", "dataset", "set", "split", "autosplit", "list", "files", "obj", "dev", "new", "v"),
    *("photos", "pictures", "frames", "coco", "voc", "yolo", "xml", "json", "txt", "csv"),
}
MAX_DEPTH = 64
# What shows the folder of a run that kept no ledger.
_OUR_OUTPUT = (
    {"log.txt", "config.yaml"},
    {"log.txt", "inference"},
    {"predictions.json", "drawn"},
    {"held_out.txt"},
)


class Folder:
    """One listing of all below `root` and `more`, less hidden files and our commands' output.

    Nothing is listed until it is asked for. `depth` limits the listing of `root`.
    """

    def __init__(self, root: Path, *more: Path, depth: int = MAX_DEPTH) -> None:
        self.root, self.more = root, more
        self.seen: set[str] = set()  # the folders and files on which the reading depends
        self._depth = depth
        self._splits: dict[Path, str | None] = {}
        self._names: dict[str, tuple[set[str], dict[str, str]]] = {}

    def with_more(self, *more: Path, depth: int | None = None) -> "Folder":
        wider = Folder(self.root, *self.more, *more, depth=self._depth if depth is None else depth)
        wider.seen = self.seen
        return wider

    @cached_property
    def _by_suffix(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = defaultdict(list)
        listed: set[str] = set()
        written: set[str] = set()

        def walk(folder: str, above: tuple[str, ...], depth: int) -> None:
            real = os.path.realpath(folder)
            if real in above:  # A link may lead back up.
                return
            _, below, names = next(os.walk(folder), (folder, [], []))
            if LEDGER in names:
                written.update(map(str, written_in(Path(folder))))
            elif above and any(map({*names, *below}.issuperset, _OUR_OUTPUT)):
                return
            for name in sorted(names) if folder not in listed else []:
                if name[0] != "." and (file := f"{folder}/{name}") not in written:
                    found[name.rpartition(".")[2].lower()].append(file)
            listed.add(folder)
            for name in sorted(below) if len(above) < depth else []:
                if name[0] != "." and name not in ("__MACOSX", "@eaDir"):
                    walk(os.path.join(folder, name), (*above, real), depth)  # noqa: PTH118

        walk(str(self.root), (), self._depth)
        for root in self.more:
            walk(str(root), (), MAX_DEPTH)
        self.seen |= listed
        return found

    def files(self, *suffixes: str) -> list[Path]:
        files = [file for suffix in suffixes for file in self._by_suffix[suffix[1:]]]
        self.seen.update(files)
        return list(map(Path, files))

    @cached_property
    def images(self) -> list[str]:
        return sorted(file for suffix in IMAGE_SUFFIXES for file in self._by_suffix[suffix[1:]])

    @cached_property
    def by_stem(self) -> dict[str, list[str]]:
        """The images, by their plain stems."""
        found: dict[str, list[str]] = {}
        for file in self.images:
            found.setdefault(plain(file[file.rfind("/") + 1 : file.rfind(".")]), []).append(file)
        return found

    def namesakes(self, name: str) -> list[str]:
        """The images of this name, with any suffix."""
        name = plain(name)
        return self.by_stem.get(stem_of(name)) or self.by_stem.get(name, [])

    def has_image_for(self, labels: Path) -> bool:
        return bool(self.namesakes(labels.stem))

    def entry(self, folder: str, name: str) -> str | None:
        """The path of `name` in any folder, however its case and accents are spelt."""
        if folder not in self._names:
            names = []
            with suppress(OSError, ValueError):
                names = os.listdir(folder)  # noqa: PTH208
            self.seen.add(folder)
            self._names[folder] = set(names), {}
        exact, alike = self._names[folder]
        if name not in exact:
            if not alike:
                alike.update({plain(x): x for x in sorted(exact)})
            name = alike.get(plain(name), "")
        return f"{folder.rstrip('/')}/{name}" if name else None

    def split_of(self, path: Path, top: Path | None = None) -> str | None:
        """The split that the innermost such part of a path names, below `top` or the root."""
        top = top or self.root
        while path != top and path.is_relative_to(top):
            if path not in self._splits:
                self._splits[path] = _split_named_by(path)
            if self._splits[path]:
                return self._splits[path]
            path = path.parent
        return None


def _split_named_by(path: Path) -> str | None:
    """images_val and pets_train beside pets_val name splits. test_tube and train_station do not."""
    split, rest = split_and_subject(path.name)
    if not split or not rest or {"val", "validation"} & set(words_of(path.name)):
        return split
    others = []
    with suppress(OSError):
        others = [split_and_subject(x.name) for x in path.parent.iterdir() if x != path]
    named = {other for other, _ in others}
    counterparts = {"train": {"val"}, "val": {"train"}, "test": {"train", "val"}}[split]
    paired = any(other != split and subject == rest for other, subject in others)
    return split if paired or counterparts <= named else None


def split_and_subject(name: str) -> tuple[str | None, list[str]]:
    """The one split that is among a name's words, and its words that are not common ones."""
    words = words_of(name)
    named = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    rest = [x for x in words if not (x in SPLIT_WORDS or x in COMMON_WORDS or x.isdigit())]
    return named.pop() if len(named) == 1 else None, rest


def words_of(name: str) -> list[str]:
    pattern = r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\x00-\x7f]+"
    return [word.lower() for word in re.findall(pattern, name)]


def stem_of(name: str) -> str:
    """Less an image's suffix, but with any other dots."""
    return name[: name.rfind(".")] if name.lower().endswith(IMAGE_SUFFIXES) else name


def counterpart(path: Path, old: tuple[str, ...], new: tuple[str, ...]) -> Path | None:
    """`path`, with its innermost folder of an `old` name replaced by a `new` one beside it."""
    for folder in (path, *path.parents):
        if folder.name.lower() in old:
            for name in (*new, *map(str.capitalize, new)):
                if folder.with_name(name).is_dir():
                    return folder.with_name(name) / path.relative_to(folder)
    return None


def labels_folder_for(images: Path) -> Path | None:
    return counterpart(images, ("images", "jpegimages"), ("labels",))


def images_folder_for(labels: Path) -> Path | None:
    return counterpart(labels, ("labels", "annotations"), ("images", "JPEGImages"))
