"""Finds the image that labels belong to, in the one way that all formats share."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import UserError
from .folder import COMMON_WORDS, IMAGE_WORDS, SPLIT_WORDS, Folder, stem_of, words_of
from .images import read_header
from .records import LabelledImage
from .scan import Facts
from .text import plain

STATED = 1000  # how far a path agrees with a stated one that leads to it


def pair(entries: list[LabelledImage], folder: Folder, per_image: bool) -> list[list[str]]:
    """For each entry: its image, or none, or the several that fit equally well.

    Args:
        per_image: whether each labels file is for one image, and so is named after it.
    """
    found = _Pairing(entries, folder, per_image).images()
    if entries and not any(found) and (wider := _surroundings(folder, entries[0].labels_file)):
        found = _Pairing(entries, wider, per_image).images()
        folder.seen |= wider.seen
    return found


def best(candidates: list[str], *preferences: Callable[[str], Any]) -> list[str]:
    """Those that rank highest by the first preference, then by the second, and so on."""
    for rank in preferences:
        if len(candidates) > 1:
            ranks = list(map(rank, candidates))
            top = max(ranks)
            candidates = [x for x, own in zip(candidates, ranks, strict=True) if own == top]
    return candidates


def follow(folder: Folder, base: str, stated: str) -> str | None:
    """The file to which a stated path leads from `base`."""
    below, slash, name = stated.rpartition("/")
    return folder.entry(_joined(base, below + slash), name) if name else None


def agreement(stated: str, file: str) -> int:
    """How many of the last folders of two paths have the same names."""
    return _shared(_parts(_parent(stated))[::-1], _parts(_parent(file))[::-1])


class _Pairing:
    def __init__(self, entries: list[LabelledImage], folder: Folder, per_image: bool) -> None:
        self.entries, self.folder, self.per_image = entries, folder, per_image
        self._top = Path(os.path.commonpath([folder.root, *folder.more]))
        self._split_of = cache(lambda place: folder.split_of(Path(place), self._top))
        self._nearness = cache(_nearness)
        self._size_of = cache(_size_of)

    def images(self) -> list[list[str]]:
        stated = list(map(self._stated, self.entries))
        found = [[file] if file else [] for file in stated]
        if not all(stated):
            self._search(found)
        if len({x[0] for x in found if x}) < sum(map(bool, found)):
            self._settle_rivals(found, stated)
        return found

    def _stated(self, entry: LabelledImage) -> str | None:
        file = follow(self.folder, _parent(entry.labels_file), entry.file)
        # Renaming an image along with its labels file leaves the old name inside that file.
        if file and self.per_image and not self._named_alike(entry, file):
            own = self.folder.namesakes(_stem(entry.labels_file))
            if own and (any(self._fits(entry, x) for x in own) or not self._fits(entry, file)):
                return None
        return file

    def _search(self, found: list[list[str]]) -> None:
        """Fill in, by name, the images to which no stated path leads."""
        namesakes = list(map(self._namesakes, self.entries))
        guessed = [index for index, files in enumerate(found) if not files]
        contested = [index for index, files in enumerate(namesakes) if len(files) > 1]
        holdings: Counter[tuple[str, str]] = Counter()
        for entry, files in zip(self.entries, namesakes, strict=True) if contested else ():
            holdings.update({(self._source(entry), _parent(file)) for file in files})
        for index in guessed:
            files, entry = namesakes[index], self.entries[index]
            if len(files) > 1:
                files = self._choose(entry, files, holdings)
            elif not files and (
                file := follow(self.folder, _parent(entry.labels_file), entry.hint)
            ):
                files = [file]
            found[index] = files

        # A folder that keeps losing, as one of masks or previews does, replaces no missing image.
        lead: Counter[tuple[str, str]] = Counter()
        for index in contested:
            source, winners = self._source(self.entries[index]), set(map(_parent, found[index]))
            for place in set(map(_parent, namesakes[index])):
                lead[source, place] += 1 if place in winners else -1
        for index in guessed if contested else ():
            entry = self.entries[index]
            found[index] = [
                file
                for file in found[index]
                if lead[self._source(entry), _parent(file)] >= 0
                or agreement(entry.file, file)
                or agreement(entry.hint, file)
            ]

    def _namesakes(self, entry: LabelledImage) -> list[str]:
        namesakes = self.folder.namesakes
        own = namesakes(_stem(entry.labels_file)) if self.per_image else None
        return own or namesakes(_name(entry.file)) or namesakes(_name(entry.hint))

    def _choose(
        self, entry: LabelledImage, files: list[str], holdings: Counter[tuple[str, str]]
    ) -> list[str]:
        source, stem, name = self._source(entry), _stem(entry.labels_file), _name(entry.file)
        return best(
            files,
            lambda x: agreement(entry.file, x),
            lambda x: self._same_split(entry, x),
            lambda x: agreement(entry.hint, x),
            lambda x: plain(_name(x)) in (plain(name), plain(stem)),
            lambda x: self._fits(entry, x),
            lambda x: self._nearness(source, _parent(x)),
            lambda x: holdings[source, _parent(x)],
            lambda x: -x.count("/"),
            lambda x: (_name(x) == name, _stem(x) in (stem, stem_of(name))),
        )

    def _settle_rivals(self, found: list[list[str]], stated: list[str | None]) -> None:
        """Where several entries come to one image, those with a weaker claim have lost theirs."""
        claims = defaultdict(list)
        for index, files in enumerate(found):
            if len(files) == 1:
                claims[files[0]].append(index)
        for file, indices in claims.items():
            if len(indices) == 1:
                continue
            rivals = [self.entries[index] for index in indices]
            several_lists = not self.per_image and len({x.labels_file for x in rivals}) > 1
            strengths = [
                (bool(stated[index]) or self._same_split(entry, file) >= 0,)
                if several_lists  # Two lists may well share images.
                else self._strength(entry, file, bool(stated[index]))
                for index, entry in zip(indices, rivals, strict=True)
            ]
            strongest = max(strengths)
            for index, entry, strength in zip(indices, rivals, strengths, strict=True):
                if strength < strongest:
                    found[index] = []
                elif several_lists:  # unless a namesake goes spare
                    spare = [x for x in self._namesakes(entry) if x not in claims]
                    if stated[index]:
                        least = self._same_split(entry, file)
                        spare = [x for x in spare if self._same_split(entry, x) > least]
                    alike = (
                        x
                        for x in spare
                        if _name(x) == _name(file) and (not entry.width or self._fits(entry, x))
                    )
                    found[index] = [file, *alike]

    def _strength(self, entry: LabelledImage, file: str, stated: bool) -> tuple[Any, ...]:
        return (
            self.per_image and self._named_alike(entry, file),
            STATED if stated else agreement(entry.file, file),
            self._same_split(entry, file),
        )

    def _source(self, entry: LabelledImage) -> str:
        """What holds a batch of labels: their folder, or their file."""
        return _parent(entry.labels_file) if self.per_image else entry.labels_file

    def _named_alike(self, entry: LabelledImage, file: str) -> bool:
        return plain(_stem(entry.labels_file)) in (plain(_stem(file)), plain(_name(file)))

    def _same_split(self, entry: LabelledImage, file: str) -> int:
        """1 if both name the same split or none, -1 if they name different ones, and else 0."""
        own = entry.split or self._split_of(self._source(entry))
        other = self._split_of(_parent(file))
        return 1 if own == other else -1 if own and other else 0

    def _fits(self, entry: LabelledImage, file: str) -> bool:
        return entry.width > 0 and self._size_of(file).has_size(entry.width, entry.height)


def _nearness(source: str, place: str) -> tuple[int, int, int, bool]:
    """Shared folders from the top, then from the end, then shared words, then a usual name."""
    labels, images = _parts(source), _parts(place)
    top = _shared(labels, images)
    words = [{x for part in path[top:] for x in words_of(part)} for path in (labels, images)]
    shared = (words[0] & words[1]) - COMMON_WORDS
    usual = bool(words[1] & IMAGE_WORDS) and words[1] <= IMAGE_WORDS | shared | set(SPLIT_WORDS)
    end = _shared(labels[top:][::-1], images[top:][::-1])
    return top + (labels == images), end, len(shared), usual


def _surroundings(folder: Folder, labels_file: str) -> Folder | None:
    """Where to look if the root holds labels alone: beside it, but in no other dataset."""
    parent = folder.root.parent
    if parent.name.lower() in ("labels", "annotations"):
        parent = parent.parent
    if parent == parent.parent:
        return None
    wider = Folder(parent, depth=3)
    holders = {
        x.relative_to(parent).parts[0] for x in wider.files(Path(labels_file).suffix.lower())
    }
    usual = COMMON_WORDS | set(SPLIT_WORDS)
    others = [x for x in holders if not all(w in usual or w.isdigit() for w in words_of(x))]
    prefixes = tuple(f"{parent}/{name}/" for name in others)
    wider.images = [file for file in wider.images if not file.startswith(prefixes)]
    return wider


def _size_of(file: str) -> Facts:
    try:
        with Path(file).open("rb") as stream:
            header = read_header(stream)
    except (OSError, UserError):
        return Facts()
    return Facts(header.width, header.height, header.turned)


def _shared(first: Sequence[str], second: Sequence[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


# Paths are text here, since making a Path for each of 100,000 files is slow.


def _joined(base: str, below: str) -> str:
    return os.path.normpath(os.path.join(base, below)) if below else base  # noqa: PTH118


def _parts(path: str) -> list[str]:
    return plain(path).split("/") if path else []


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


def _name(path: str) -> str:
    return path.rpartition("/")[2]


def _stem(path: str) -> str:
    return _name(path).rpartition(".")[0]
