"""Twins: identical files, augmented copies of one source, and near-identical images."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .fingerprints import Looks
from .records import SPLITS, LabelledImage, Problem, Split

KEY_LENGTH = 8  # bytes
# Roboflow's NAME_jpg.rf.HASH.jpg. Its dots become dashes if it is uploaded and exported again.
_ROBOFLOW_COPY = re.compile(r"[.-]rf[.-][0-9a-f]{6,}", re.IGNORECASE)


class Identity(NamedTuple):
    """What an image is known by, wherever it lies."""

    content: bytes
    source: bytes  # is shared by augmented copies, and is `content` for any other image
    fingerprint: bytes


def identity(image: LabelledImage) -> Identity:
    content = bytes.fromhex(image.digest)[:KEY_LENGTH]
    name, *copy = _ROBOFLOW_COPY.split(image.file.rpartition("/")[2], maxsplit=1)
    source = hashlib.sha256(ascii(name).encode()).digest()[:KEY_LENGTH] if copy else content
    return Identity(content, source, image.fingerprint)


def twins_among(images: Sequence[Identity], others: Sequence[Identity]) -> list[int | None]:
    """For each image, the index of one of `others` that is the same or its twin."""
    if not images or not others:
        return [None] * len(images)
    by_content = {other.content: index for index, other in enumerate(others)}
    by_source = {other.source: index for index, other in enumerate(others)}
    looks = Looks([x.fingerprint for x in (*others, *images)])
    alike = looks.matches(np.arange(len(others) + len(images)) < len(others))[len(others) :]
    return [
        by_content.get(x.content, by_source.get(x.source, index if index >= 0 else None))
        for x, index in zip(images, alike.tolist(), strict=True)
    ]


def twins_across(splits: dict[str, Split]) -> list[Problem]:
    """A note on each image that has a twin in an earlier split. Identical files have their own."""
    earlier: list[tuple[str, LabelledImage]] = []
    known: list[Identity] = []
    notes = []
    for name in filter(splits.__contains__, SPLITS):
        images = [image for image in splits[name].images if image.digest]
        own = list(map(identity, images))
        for image, mine, index in zip(images, own, twins_among(own, known), strict=True):
            if index is not None and mine.content != known[index].content:
                split, twin = earlier[index]
                copy = mine.source == known[index].source
                how = "an augmented copy of" if copy else "nearly identical to"
                kind = f"is {how} an image of the {split} split, which flatters the AP"
                notes.append(Problem("note", kind, image.file, twin.file))
        earlier += [(name, image) for image in images]
        known += own
    return notes


class Groups:
    """Indices that are joined into ever larger groups."""

    def __init__(self, count: int) -> None:
        self._parents = list(range(count))

    def of(self, index: int) -> int:
        parents = self._parents
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    def join(self, pairs: Iterable[tuple[int, int]]) -> None:
        for first, second in pairs:
            self._parents[self.of(first)] = self.of(second)

    def join_equal(self, keys: Iterable[bytes]) -> None:
        firsts: dict[bytes, int] = {}
        self.join((index, firsts.setdefault(key, index)) for index, key in enumerate(keys))

    def labels(self) -> list[int]:
        return [self.of(index) for index in range(len(self._parents))]
