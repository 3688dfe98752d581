"""Finds the images and videos that a user names, and a file for each one's drawing."""

import glob
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from ..data import IMAGE_SUFFIXES
from ..errors import UserError
from .video import VIDEO_SUFFIXES, is_video

PREDICTIONS, DRAWN = "predictions.json", "drawn"


def find_sources(names: Sequence[str | Path], output: Path) -> list[Path]:
    """Each file as it is, and the images and videos in and below each folder or glob."""
    # Predicting into a folder a second time must not take the first drawings for images.
    drawings = (output / DRAWN).resolve() if (output / PREDICTIONS).exists() else None
    files: list[Path] = []
    for name in names:
        path = Path(name).expanduser()
        if path.is_file():
            files.append(path)
            continue
        matches = [path] if path.exists() else [*map(Path, glob.glob(str(path), recursive=True))]  # noqa: PTH207
        if not matches:
            raise UserError(f"{name} does not exist. Give images, videos, or folders of them.")
        found = sorted({file for match in matches for file in _in_or_below(match)})
        if drawings and path.resolve() != drawings:
            found = [file for file in found if file.parent.resolve() != drawings]
        if not found:
            raise UserError(f"{name} holds no images ({', '.join(IMAGE_SUFFIXES)}) or videos.")
        files += found
    return list(dict.fromkeys(files))


def _in_or_below(path: Path) -> list[Path]:
    files = path.rglob("[!.]*") if path.is_dir() else [path]
    known = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
    return [file for file in files if file.suffix.lower() in known and not file.is_dir()]


def drawn_files(sources: Sequence[Path], folder: Path) -> Iterator[Path]:
    """A file for each source that is neither another's nor one of the inputs."""
    taken = {str(source.resolve()).casefold() for source in sources}
    counters: dict[str, Iterator[int]] = defaultdict(lambda: count(1))
    for source in sources:
        stem, suffix = source.stem, ".mp4" if is_video(source) else ".jpg"
        for number in counters[stem + suffix]:
            file = folder / f"{stem}{f'-{number}' if number > 1 else ''}{suffix}"
            if (key := str(file.resolve()).casefold()) not in taken:
                taken.add(key)
                yield file
                break
