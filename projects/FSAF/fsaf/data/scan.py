"""Looks at every image once: whether it is whole, its size, and a digest of its content."""

import contextlib
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import cv2
import msgspec

from ..console import Progress
from ..errors import UserError
from ..files import cache_folder, write_json
from .images import decode, stored_size

Stamp = tuple[int, int, int] | None


class Facts(NamedTuple):
    width: int = 0  # as stored
    height: int = 0
    turned: bool = False  # Its EXIF tag swaps the two.
    digest: str = ""
    error: str = ""


def stamp(file: str | Path) -> Stamp:
    """What changes when a file does."""
    try:
        status = os.stat(file)  # noqa: PTH116  (a Path for each of 100,000 files is slow)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def scan(stamps: dict[str, Stamp], source: Path) -> dict[str, Facts]:
    """Facts for each file. They are cached by `source`, in the user's cache folder."""
    cache = cache_folder() / f"scan-1-{hashlib.sha256(bytes(source)).hexdigest()[:20]}.json"
    facts = {}
    with contextlib.suppress(OSError, msgspec.DecodeError):
        for file, (seen, known) in msgspec.json.decode(cache.read_bytes()).items():
            if tuple(seen) == stamps.get(file):
                facts[file] = Facts(*known)
    if new := [file for file in stamps if file not in facts]:
        progress = Progress("Checking images", len(new), "image")
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:  # Decoding frees the GIL.
            for start in range(0, len(new), 1024):  # so that Ctrl-C need not wait for them all
                part = new[start : start + 1024]
                for file, found in zip(part, pool.map(_look_at, part), strict=True):
                    facts[file] = found
                    progress.advance()
        progress.close()
        with contextlib.suppress(OSError):  # Without a cache it is only slower.
            write_json(cache, {k: (stamps[k], v) for k, v in facts.items() if not v.error})
    return facts


def _look_at(file: str) -> Facts:
    try:
        with Path(file).open("rb") as stream:
            width, height, turned = stored_size(stream)
            stream.seek(0)
            data = stream.read()
        # A JPEG is checked quicker at an eighth of its size.
        small = data.startswith(b"\xff\xd8") and min(width, height) >= 8
        decode(data, cv2.IMREAD_REDUCED_GRAYSCALE_8 if small else cv2.IMREAD_GRAYSCALE)
    except FileNotFoundError:
        return Facts(error="is missing. Add it, or remove its labels")
    except UserError as error:
        return Facts(error=str(error))
    except (OSError, ValueError) as error:
        return Facts(error=f"cannot be read: {getattr(error, 'strerror', error)}")
    return Facts(width, height, turned, hashlib.sha256(data).hexdigest()[:32])
