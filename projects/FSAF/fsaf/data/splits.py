"""Puts labelled images into splits, in the one way that all formats share."""

from collections import defaultdict
from functools import cache
from pathlib import Path

from ..errors import UserError
from .folder import Folder, stem_of
from .pairing import agreement, best
from .records import LabelledImage, Problem
from .statements import Statement
from .text import plain

Members = dict[str, list[LabelledImage]]


class PathSplits:
    """The split that an entry states, else its labels' path, else its image's path."""

    def __init__(self, folder: Folder, per_image: bool) -> None:
        self._per_image = per_image
        self.of_place = cache(lambda place: folder.split_of(Path(place)))

    def of_labels(self, entry: LabelledImage) -> str | None:
        file = entry.labels_file
        return entry.split or self.of_place(file.rpartition("/")[0] if self._per_image else file)

    def of(self, entry: LabelledImage) -> str | None:
        return self.of_labels(entry) or self.of_place(entry.file.rpartition("/")[0])


def by_paths(entries: list[LabelledImage], paths: PathSplits) -> Members:
    """Those that name no split are for training, unless others say that they are."""
    found = defaultdict(list)
    for entry in entries:
        found[paths.of(entry)].append(entry)
    if len(found) == 1 and not any(map(paths.of_labels, entries)):
        return {"train": entries}
    if None in found and "train" in found:
        # A file for all the images is often kept beside the files that split it.
        placed = {x.file for split, members in found.items() if split for x in members}
        if stray := next((x for x in found.pop(None) if x.file not in placed), None):
            raise UserError(
                f"{stray.labels_file} lies in no split, while {found['train'][0].labels_file} is "
                "for training. Move it into a split's folder, or out of the dataset."
            )
    return {split or "train": members for split, members in found.items()}


def stated_images(
    statement: Statement, folder: Folder, entries: list[LabelledImage]
) -> tuple[dict[str, list[str]], list[tuple[str, Problem]]]:
    """Each stated split's images; and for each listed one that is missing, its split and that."""
    labelled = {entry.file for entry in entries}
    by_labels_name = defaultdict(list)  # ImageSets go by the names of the labels files.
    for entry in entries:
        by_labels_name[plain(entry.labels_file.rpartition("/")[2].rpartition(".")[0])].append(
            entry.file
        )
    split_of = cache(lambda place: folder.split_of(Path(place)))

    def find(line: str, file: Path, split: str) -> str | None:
        name = line.rpartition("/")[2]
        found = best(
            folder.namesakes(name) or by_labels_name.get(plain(stem_of(name)), []),
            lambda x: agreement(line, x),
            lambda x: x in labelled,
            lambda x: x.endswith(f"/{name}"),
            lambda x: x.rpartition(".")[0].endswith(f"/{name}"),
            lambda x: split_of(x.rpartition("/")[0]) == split,
            lambda x: x.startswith(f"{file.parent}/"),
        )
        if len(found) > 1:
            raise UserError(
                f"{file} lists {line}, which could be {found[0]} or {found[1]}. List it with its "
                "folder."
            )
        return found[0] if found else None

    images: dict[str, dict[str, None]] = defaultdict(dict)
    missing = []
    for split, places in statement.places.items():
        for place in places:
            if place.is_dir():
                below = [x for x in folder.images if x.startswith(f"{place}/")]
                images[split].update(dict.fromkeys(below))
                if not below:
                    statement.unfound.append((split, str(place)))
                continue
            if statement.bases and not statement.lines[place]:  # A yaml or .data file names it.
                statement.unfound.append((split, str(place)))
            for line, file in statement.lines[place]:
                if file := file or find(line, place, split):
                    images[split][file] = None
                else:
                    kind = "lists an image that is missing. Add it, or remove the line"
                    missing.append((split, Problem("error", kind, str(place), line)))
    return {split: list(files) for split, files in images.items() if files}, missing


def part_from_training(images: dict[str, list[str]], statement: Statement) -> list[Problem]:
    """Take what is stated both for training and for scoring out of one of the two."""
    notes = []
    for split in ("val", "test"):
        train, scored = set(images.get("train", [])), set(images.get(split, []))
        if not (both := train & scored):
            continue
        loser = split if train <= scored else "train"
        images[loser] = [file for file in images[loser] if file not in both]
        if not images[loser]:  # the usual way to say that there is no such split
            del images[loser]
        elif "trainval" not in statement.places["train"][0].stem.lower():
            kind = f"states images for both train and {split}, which are left out of {loser}"
            notes.append(Problem("repaired", kind, str(statement.file), f"{len(both)} in all"))
    return notes
