"""One owner for every output file.

A command replaces only files that an earlier run of the same command wrote, and that nobody has
changed since. A ledger in the output folder records each file's command and digest. Every
`files.atomic_write` below an owned folder passes through it.
"""

import hashlib
import json
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from .console import logger
from .errors import UserError, some_of

LEDGER = ".fsaf-outputs"  # JSON lines of [command, path within the folder, digest]
_ANY_CONTENT = "*"  # the digest of a file that only grows, such as a log

_owners: list["Outputs"] = []


class Outputs:
    """The files of one command in one folder."""

    def __init__(self, folder: Path, command: str) -> None:
        self.folder, self.command = folder, command
        self._root = folder.absolute()
        self.shared_name = ""  # of files that the calling program writes as well
        self._lock = threading.Lock()
        # All of a file's digests count, since a kill may come between an entry and its rename.
        self._digests: dict[str, set[str]] = defaultdict(set)
        for writer, name, digest in _entries(folder):
            if writer == command:
                self._note(name, digest)

    def claim(self, names: Iterable[str | Path]) -> list[Path]:
        """Refuse, before any work, if one of these paths within the folder is not ours to write.

        Returns those that exist, and so will be replaced.
        """
        files = [self.folder / name for name in names]
        parents = {parent for file in files for parent in file.parents} | {self.folder}
        if blocking := sorted(x for x in parents if _exists(x) and not x.is_dir()):
            raise UserError(
                f"{blocking[0]} is a file, and `fsaf {self.command}` needs a folder there. Move "
                "it, or choose another output."
            )
        present = [file for file in files if file.name != self.shared_name and _exists(file)]
        if foreign := [file for file in present if not self.is_own(file)]:
            raise UserError(
                f"Refusing to overwrite {some_of(foreign)}, which `fsaf {self.command}` did not "
                "write or which changed since. Move it away, or choose another output."
            )
        return present

    def is_own(self, file: Path) -> bool:
        """Whether the file is as an earlier run of this command left it."""
        known = self._digests.get(self._name(file))
        if not known or file.is_symlink() or not file.is_file():
            return False
        return _ANY_CONTENT in known or _digest(file) in known

    def earlier(self) -> list[Path]:
        """This command's files that are still there, unchanged."""
        files = (self.folder / name for name in self._digests)
        return [file for file in files if self.is_own(file)]

    def record(self, file: Path, content: Path | None = None) -> None:
        """Enter `file` in the ledger, with the digest of `content`, or as a file that grows."""
        name, digest = self._name(file), _digest(content) if content else _ANY_CONTENT
        with self._lock:
            if digest not in (known := self._digests[name]) or _ANY_CONTENT in known:
                self._note(name, digest)
                self.folder.mkdir(parents=True, exist_ok=True)
                with (self.folder / LEDGER).open("a") as ledger:  # A kill may have torn a line.
                    ledger.write(f"\n{json.dumps([self.command, name, digest])}")

    @contextmanager
    def growing(self, file: Path) -> Iterator[None]:
        """For a log. Whatever it holds is ours until the end, which a kill may never reach."""
        self.record(file)
        try:
            yield
        finally:
            with suppress(OSError):  # It may never have been opened, or the disk may be full.
                self.record(file, content=file)

    def _note(self, name: str, digest: str) -> None:
        self._digests[name].discard(_ANY_CONTENT)
        self._digests[name].add(digest)

    def holds(self, file: Path) -> bool:
        return file.absolute().is_relative_to(self._root)

    def _name(self, file: Path) -> str:
        return file.absolute().relative_to(self._root).as_posix()


@contextmanager
def owning(folder: Path, command: str, names: Iterable[str | Path] = ()) -> Iterator[Outputs]:
    """Claim these paths within `folder`, then guard and record each write below it."""
    outputs = Outputs(folder, command)
    if replaced := outputs.claim(names):
        logger.info(f"Replacing {some_of(replaced, 3)}, from an earlier `fsaf {command}`.")
    _owners.append(outputs)
    try:
        yield outputs
    finally:
        _owners.remove(outputs)


@contextmanager
def recording_for(folder: Path, command: str, shared_name: str = "") -> Iterator[None]:
    """For a program that writes to a command's folder later. The files stay the command's."""
    has_written = not owner_of(folder) and any(x == command for x, *_ in _entries(folder))
    with owning(folder, command) if has_written else nullcontext() as outputs:
        if outputs:
            outputs.shared_name = shared_name
        yield


def owner_of(file: Path) -> Outputs | None:
    return next((outputs for outputs in reversed(_owners) if outputs.holds(file)), None)


def written_in(folder: Path) -> set[Path]:
    """The files below `folder` that its ledger names, whichever command wrote them."""
    return {folder / name for _, name, _ in _entries(folder)}


def _entries(folder: Path) -> Iterator[tuple[str, str, str]]:
    ledger = folder / LEDGER
    for line in ledger.read_bytes().splitlines() if ledger.is_file() else []:
        try:
            command, name, digest = json.loads(line)
        except (ValueError, TypeError):
            continue
        if not Path(name).is_absolute() and ".." not in Path(name).parts:
            yield command, name, digest


def _exists(path: Path) -> bool:
    return path.exists() or path.is_symlink()


def _digest(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            digest.update(block)
    return digest.hexdigest()[:32]
