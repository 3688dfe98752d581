"""A few numbers that say how an image looks, and a search for images that look alike."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

SIDE = 32  # of the thumbnail
LENGTH = 80  # bytes: whether the background is plain, 63 waves of brightness and 16 of colour
ALIKE = 0.9  # the cosine from which two images are near-identical
ALIKE_ON_PLAIN = 0.98  # On a plain background, different scenes share much more by chance.
PLAIN_SHARE = 0.5  # of the thumbnail, that has one colour
ROUNDS, BLOCK = 16, 256  # of the search

# In photos a wave's strength falls with its frequency. Undoing that keeps a gradient of light,
# which many scenes share, from outweighing the detail.
_WEIGHTS = np.hypot(*np.mgrid[:8, :8])


def fingerprint(bgr: np.ndarray) -> bytes:
    """It changes little with size, compression, exposure or a small movement."""
    small = cv2.resize(bgr, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    planes = cv2.split(cv2.cvtColor(small.astype(np.float32), cv2.COLOR_BGR2YCrCb))
    waves = np.concatenate(
        [
            (cv2.dct(plane)[:count, :count] * _WEIGHTS[:count, :count]).ravel()[1:]
            for plane, count in zip(planes, (8, 3, 3), strict=True)
        ]
    )
    length = np.linalg.norm(waves)
    if length < SIDE / 4:  # a blank image, which is like no other
        return bytes(LENGTH)
    plain = np.mean(abs(planes[0] - np.median(planes[0])) < 4) > PLAIN_SHARE
    return bytes([int(plain)]) + (waves * (100 / length)).round().astype(np.int8).tobytes()


class Looks:
    """The fingerprints of N images, which are known by their indices."""

    def __init__(self, fingerprints: Sequence[bytes]) -> None:
        joined = b"".join(x or bytes(LENGTH) for x in fingerprints)
        table = np.frombuffer(joined, np.int8).reshape(-1, LENGTH)
        self.plain = table[:, 0] > 0
        self._vectors = table[:, 1:].astype(np.float32)
        self._vectors /= np.linalg.norm(self._vectors, axis=1, keepdims=True).clip(1)

    def cosines(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.einsum("nd,nd->n", self._vectors[first], self._vectors[second])

    def matches(self, among: np.ndarray) -> np.ndarray:
        """(N,) for each image, another that is near-identical and in the mask `among`, or -1."""
        found = np.full(len(among), -1)
        for block, alike in self._blocks():
            alike &= among[block]
            rows = alike.any(1)
            found[block[rows]] = block[alike[rows].argmax(1)]
        return found

    def links(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Pairs of near-identical images: few per image, but enough to connect each group."""
        for block, alike in self._blocks():
            rows = alike.any(1)
            yield block[rows], block[alike[rows].argmax(1)]
            yield block[rows], block[::-1][alike[rows, ::-1].argmax(1)]

    def _blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Indices, and which pairs of them are near-identical.

        Comparing all pairs would take quadratic time. Sorting by the signs of random projections
        brings alike images together, so each round compares only within blocks of that order.
        """
        count, random = len(self._vectors), np.random.default_rng(0)
        least = np.where(self.plain, ALIKE_ON_PLAIN, ALIKE).astype(np.float32)
        size, rounds = (BLOCK, ROUNDS) if count > BLOCK * 8 else (BLOCK * 8, 1)
        for _ in range(rounds):
            signs = self._vectors @ random.standard_normal((LENGTH - 1, 32), np.float32) > 0
            order = np.argsort(np.packbits(signs, axis=1).view(">u4")[:, 0], kind="stable")
            for start in range(0, count, size):
                block = order[start : start + size]
                vectors = self._vectors[block]
                alike = vectors @ vectors.T >= np.maximum.outer(least[block], least[block])
                np.fill_diagonal(alike, False)
                yield block, alike
