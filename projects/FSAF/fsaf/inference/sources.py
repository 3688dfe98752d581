"""Finds the images, videos, cameras and streams that a user names, and names their drawings."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import count
from pathlib import Path

from ..data import IMAGE_SUFFIXES
from ..errors import UserError
from ..outputs import written_in
from .live import Camera
from .video import VIDEO_SUFFIXES, Video

PREDICTIONS, DRAWN, LABELS = "predictions.json", "drawn", "labels"

Source = Path | int | str  # a file, a camera's number or a URL


def is_image(source: Source) -> bool:
    return isinstance(source, Path) and source.suffix.lower() not in VIDEO_SUFFIXES


def name_of(source: Source) -> str:
    """For results and messages, where a URL's password and query do not belong."""
    if isinstance(source, str):
        return re.sub(r"://.*@", "://", source).partition("?")[0]
    return f"camera {source}" if isinstance(source, int) else str(source)


def stem_of(source: Source) -> str:
    if isinstance(source, Path):
        return source.stem
    return f"camera-{source}" if isinstance(source, int) else "stream"


def open_video(source: Source, with_sound: bool) -> Video | Camera:
    return Camera(source) if isinstance(source, int) else Video(source, name_of(source), with_sound)


def find_sources(names: Iterable[Source]) -> list[Source]:
    """Each file, camera and URL as it is, and the images and videos below each folder or glob."""
    sources: list[Source] = []
    written = cache(written_in)
    for name in map(str, names):
        path = Path(name).expanduser()
        if re.match(r"[A-Za-z][\w+]+://", name):
            sources.append(name)
        elif path.is_file():
            sources.append(path)
        elif not path.is_dir() and (camera := re.fullmatch(r"(?:/dev/video)?([0-9]{1,3})", name)):
            sources.append(int(camera[1]))
        else:
            sources += _matching(path, written)
    return list(dict.fromkeys(sources))


def _matching(path: Path, written: Callable[[Path], set[Path]]) -> list[Path]:
    matches = [path] if path.exists() else [*map(Path, glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if not matches:
        raise UserError(
            f"{path} does not exist. Give images, videos, folders of them, a camera's number or a "
            "stream's URL."
        )
    found = sorted({file for match in matches for file in _in_or_below(match)})
    files = [file for file in found if not _is_earlier_output(file, path, written)]
    if found and not files:
        raise UserError(f"{path} holds only what `fsaf predict` wrote. Give the original images.")
    if not files:
        raise UserError(f"{path} holds no images ({', '.join(IMAGE_SUFFIXES)}) or videos.")
    return files


def _in_or_below(path: Path) -> list[Path]:
    files = path.rglob("[!.]*") if path.is_dir() else [path]
    known = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
    return [file for file in files if file.suffix.lower() in known and not file.is_dir()]


def _is_earlier_output(file: Path, given: Path, written: Callable[[Path], set[Path]]) -> bool:
    """A drawing; or the copy of an image in labels/, unless that dataset is what was given."""
    file = Path(os.path.abspath(file))  # noqa: PTH100
    return any(
        file in written(folder.parent)
        and (folder.name == DRAWN or not given.resolve().is_relative_to(folder.resolve()))
        for folder in (file.parent, file.parent.parent)
        if folder.name in (DRAWN, LABELS)
    )


class Namer:
    """Gives no name twice, even where the file system ignores case."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {name.casefold() for name in taken}
        self._counters: dict[str, Iterator[int]] = defaultdict(lambda: count(1))

    def __call__(self, stem: str, suffix: str = "") -> str:
        stem = (
            os.fsencode(stem)[:230].decode(errors="ignore")
            if len(os.fsencode(stem)) > 230
            else stem
        )
        while True:
            number = next(self._counters[stem + suffix])
            name = f"{stem}{f'-{number}' if number > 1 else ''}{suffix}"
            if name.casefold() not in self._taken:
                self._taken.add(name.casefold())
                return name


def drawn_files(sources: Sequence[Source], folder: Path) -> dict[Source, Path]:
    """A file for each source that is neither another's nor one of the inputs."""
    inputs, place = (x.resolve() for x in sources if isinstance(x, Path)), folder.resolve()
    unique = Namer(file.name for file in inputs if file.parent == place)
    return {x: folder / unique(stem_of(x), ".jpg" if is_image(x) else ".mp4") for x in sources}
