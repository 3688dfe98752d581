"""Looks at every image once: whether it is whole, its size, its digest and its fingerprint."""

import contextlib
import hashlib
import io
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from ..console import Progress
from ..errors import UserError
from ..files import cache_folder, write_bytes
from .fingerprints import SIDE, fingerprint
from .images import decode, read_header

Stamp = tuple[int, int, int] | None
MISSING = "is missing. Add it, or remove its labels"


class Facts(msgspec.Struct, array_like=True, frozen=True, gc=False):
    width: int = 0  # as stored
    height: int = 0
    turned: bool = False  # Its EXIF tag swaps the two.
    digest: str = ""
    fingerprint: bytes = b""
    error: str = ""

    def has_size(self, width: int, height: int) -> bool:
        """As stored, or upright."""
        stored = self.width, self.height
        return (width, height) == stored or (self.turned and (height, width) == stored)


_Cache = tuple[bytes, list[Stamp], list[Facts]]  # The paths are joined, and need not be UTF-8.


def stamp(file: str | Path) -> Stamp:
    """What changes when a file does."""
    try:
        status = os.stat(file)  # noqa: PTH116  (a Path for each of 100,000 files is slow)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def scan(stamps: Mapping[str, Stamp], source: Path) -> dict[str, Facts]:
    """Facts for each file. They are cached by `source`, in the user's cache folder."""
    cache = cache_folder() / f"scan-2-{hashlib.sha256(bytes(source)).hexdigest()[:20]}.msgpack"
    facts = {}
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
        paths, seen, known = msgspec.msgpack.decode(cache.read_bytes(), type=_Cache)
        rows = zip(os.fsdecode(paths).split("\0"), seen, known, strict=True)
        facts = {file: found for file, then, found in rows if then == stamps.get(file)}
    if new := [file for file in stamps if file not in facts]:
        progress = Progress("Checking images", len(new), "image")
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:  # Decoding frees the GIL.
            for start in range(0, len(new), 1024):  # so that Ctrl-C need not wait for them all
                part = new[start : start + 1024]
                for file, found in zip(part, pool.map(_look_at, part), strict=True):
                    facts[file] = found
                    progress.advance()
        progress.close()
        if any(not facts[file].error for file in new):
            whole = [file for file, found in facts.items() if not found.error]
            columns = [stamps[x] for x in whole], [facts[x] for x in whole]
            with contextlib.suppress(OSError):  # Without a cache it is only slower.
                write_bytes(
                    cache, msgspec.msgpack.encode((os.fsencode("\0".join(whole)), *columns))
                )
    return facts


def _look_at(file: str) -> Facts:
    try:
        data = Path(file).read_bytes()
        header = read_header(io.BytesIO(data))
        shorter = min(header.width, header.height)
        reduction = next((x for x in (8, 4, 2) if shorter >= 2 * SIDE * x), 1)
        looks = fingerprint(decode(data, header, reduction))
    except FileNotFoundError:
        return Facts(error=MISSING)
    except UserError as error:
        return Facts(error=str(error))
    except (OSError, ValueError) as error:
        return Facts(error=f"cannot be read: {getattr(error, 'strerror', error)}")
    digest = hashlib.sha256(data).hexdigest()[:32]
    return Facts(header.width, header.height, header.turned, digest, looks)
