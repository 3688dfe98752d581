"""From what a reader found to splits: pair it with images, divide it, and name what is left."""

from collections import Counter, defaultdict
from pathlib import Path

from ..errors import UserError, some_of
from .folder import Folder, words_of
from .formats import Format
from .pairing import pair
from .records import SPLITS, LabelledImage, Problem, Split
from .scan import MISSING
from .splits import Members, PathSplits, by_paths, part_from_training, stated_images
from .statements import Statement

FEW = 0.05  # the share of a split that may lack a partner, and be left out
BACKGROUND_WORDS = {"background", "backgrounds", "bg", "negative", "negatives", "neg", "empty"}


class Assembly:
    """
    Args:
        sheets: what the reader gave for each file, or for all files if each is for one image.
        whole: whether a folder was given, and not one file among those in it.
    """

    def __init__(
        self,
        format: Format,
        sheets: list[Split],
        folder: Folder,
        statement: Statement | None,
        whole: bool,
    ) -> None:
        self._format, self._sheets, self._folder = format, sheets, folder
        self._statement, self._whole = statement, whole
        self._paths = PathSplits(folder, format.per_image)
        self._problems: list[tuple[str | None, Problem]] = []  # each with its split, if it has one
        self._strays: list[tuple[str, Problem]] = []

    def splits(self) -> dict[str, Split]:
        entries, unpaired = self._pair()
        if self._statement:
            members = self._as_stated(self._statement, entries)
        elif self._whole:
            members = by_paths(entries + self._backgrounds(entries), self._paths)
        else:
            members = defaultdict(list)
            for entry in entries:
                members[entry.split or "train"].append(entry)
        self._settle_strays(members, unpaired)
        if self._whole:
            self._name_the_rest(members, entries)
        return self._collect(members)

    def _pair(self) -> tuple[list[LabelledImage], list[tuple[LabelledImage, list[str]]]]:
        """The entries that have an image, and the others with their candidates."""
        entries = [entry for sheet in self._sheets for entry in sheet.images]
        paired, unpaired = [], []
        for entry, files in zip(
            entries, pair(entries, self._folder, self._format.per_image), strict=True
        ):
            if len(files) == 1:
                entry.file = files[0]
                paired.append(entry)
            else:
                unpaired.append((entry, files))
        return paired, unpaired

    def _backgrounds(self, entries: list[LabelledImage]) -> list[LabelledImage]:
        """Images with no labels file, among labelled ones or in a folder that is named for them."""
        if not self._format.has_backgrounds:
            return []
        labelled, places = {x.file for x in entries}, {_folder_of(x.file) for x in entries}
        root = self._folder.root
        for place in map(Path, set(map(_folder_of, self._folder.images)) - places):
            if place != root and BACKGROUND_WORDS & set(words_of(place.name)):
                places.add(str(place))
        files = (x for x in self._folder.images if x not in labelled and _folder_of(x) in places)
        return [LabelledImage(file, file) for file in files]

    def _as_stated(self, statement: Statement, entries: list[LabelledImage]) -> Members:
        images, self._strays = stated_images(statement, self._folder, entries)
        taken = {file for files in images.values() for file in files}
        empty = statement.places.keys() - images.keys()
        self._problems += [(None, note) for note in part_from_training(images, statement)]
        by_image = defaultdict(list)
        for entry in entries:
            by_image[entry.file].append(entry)
        members: Members = {split: [] for split in images}
        for split, files in images.items():
            for file in files:
                if file in by_image:
                    members[split] += by_image[file]
                elif self._format.has_backgrounds:
                    members[split].append(LabelledImage(file, file))
                elif not statement.places[split][0].is_dir():
                    kind = f"is listed for {split}, but has no labels. Add them, or remove the line"
                    self._strays.append((split, Problem("error", kind, file)))

        # A split that is not stated may still have a folder. One that is stated is not guessed.
        stated = {*images, *empty, *(split for split, _ in statement.unfound)}
        rest = [x for x in entries + self._backgrounds(entries) if x.file not in taken]
        if self._whole:
            free = [x for x in rest if (self._paths.of(x) or "train") not in stated]
            for entry in free:
                members.setdefault(self._paths.of(entry) or "train", []).append(entry)
            rest = [x for x in rest if (self._paths.of(x) or "train") in stated]
            kind = f"left out, since {statement.file.name} puts it in no split"
            self._note_each([x.file for x in rest if x.annotations], kind, taken)
        for split, path in statement.unfound:
            problem = statement.problem(split, path)
            # Roboflow states a test split whether or not there is one.
            if split == "test" and split not in images and not any(x.annotations for x in rest):
                self._problems.append((None, problem._replace(severity="note")))
            else:
                self._problems.append((split, problem))
        return members

    def _settle_strays(
        self, members: Members, unpaired: list[tuple[LabelledImage, list[str]]]
    ) -> None:
        """A few labels with no image are left out. Many mean that the dataset is not whole."""
        homes: dict[str, str] = {}
        for split, entries in members.items() if unpaired else ():
            homes |= {self._source(entry): split for entry in entries}
        for entry, files in unpaired:
            split = entry.split or homes.get(self._source(entry)) or ""
            problem = self._without_image(entry, files)
            if not split and self._statement and not files:  # It lies outside the stated splits.
                self._problems.append((None, problem._replace(severity="note")))
                continue
            split = split or (self._whole and self._paths.of_labels(entry)) or "train"
            (self._problems if files else self._strays).append((split, problem))
        counts = Counter(split for split, _ in self._strays)
        for split, problem in self._strays:
            if counts[split] <= FEW * (counts[split] + len(members.get(split, []))):
                kind = f"{problem.kind.partition('. ')[0]}, and is left out"
                problem = problem._replace(severity="repaired", kind=kind)
            self._problems.append((split, problem))
        for split, entries in members.items() if self._format.has_backgrounds else ():
            bare = [entry.file for entry in entries if entry.labels_file == entry.file]
            # Beside labels with no image, a few images with no labels are more likely strays too.
            if counts[split] and len(bare) <= FEW * len(entries):
                members[split] = [x for x in entries if x.labels_file != x.file]
                kind = "has no labels file, and is left out"
                self._problems += [(split, Problem("repaired", kind, file)) for file in bare]
                continue
            places = {_folder_of(x.file) for x in entries if x.labels_file != x.file}
            for place in sorted(set(map(_folder_of, bare)) - places):
                kind = "has no labels files, so all its images count as background"
                self._problems.append((split, Problem("note", kind, place)))

    def _without_image(self, entry: LabelledImage, files: list[str]) -> Problem:
        if files:
            kind = "its labels could belong to two images. Rename or remove one"
            return Problem("error", kind, entry.labels_file, f"{files[0]} or {files[1]}")
        if self._format.per_image:
            return Problem("error", "has no image. Add it, or remove this file", entry.labels_file)
        return Problem("error", MISSING, entry.file, f"named in {entry.labels_file}")

    def _source(self, entry: LabelledImage) -> str:
        return _folder_of(entry.labels_file) if self._format.per_image else entry.labels_file

    def _name_the_rest(self, members: Members, entries: list[LabelledImage]) -> None:
        """Tools write nothing for an image that was skipped, so it may well hold objects."""
        used = {entry.file for split in (entries, *members.values()) for entry in split}
        named = used | {problem.file for _, problem in self._problems}
        if rest := [file for file in self._folder.images if file not in named]:
            # Masks and previews share their names with the images that they show.
            copies = {x for file in used for x in self._folder.namesakes(file.rpartition("/")[2])}
            places = set(map(_folder_of, used))
            rest = [x for x in rest if x not in copies or _folder_of(x) in places]
            self._note_each(
                rest,
                "left out, since it has no annotation file"
                if self._format.per_image
                else "left out, since no labels name it",
                used,
            )

    def _note_each(self, files: list[str], kind: str, used: set[str]) -> None:
        """One note stands for a folder of which no image is used."""
        places, by_folder = set(map(_folder_of, used)) if files else set(), defaultdict(list)
        for file in files:
            by_folder[_folder_of(file)].append(file)
        for place, own in by_folder.items():
            if place in places:
                self._problems += [(None, Problem("note", kind, file)) for file in own]
            else:
                names = some_of((file.rpartition("/")[2] for file in own), 3)
                self._problems.append((None, Problem("note", kind, place, names)))

    def _collect(self, members: Members) -> dict[str, Split]:
        """Give each split its images, and the classes and problems of its files."""
        unread = (x.file for sheet in self._sheets if not sheet.images for x in sheet.problems)
        named = {*members, *(split for split, _ in self._problems if split)}
        named = named.union(map(self._named_by, unread)) or {"train"}
        splits = {name: Split(members.get(name, [])) for name in SPLITS if name in named}
        first, holders = next(iter(splits.values())), defaultdict(list)
        for split in splits.values():
            if self._format.has_backgrounds:
                split.images.sort(key=lambda image: image.file.split("/"))
            files = dict.fromkeys(image.labels_file for image in split.images)
            for file in files:
                holders[file].append(split)
            if len(files) > 1 and not self._format.per_image:
                _merge_lists(split)
        for sheet in self._sheets:
            labelled = {image.labels_file for image in sheet.images}
            for problem in sheet.problems:
                # What is wrong within a file that is left out does not matter.
                unused = self._format.per_image and problem.file in labelled
                own = first if sheet.images else splits[self._named_by(problem.file)]
                for split in holders.get(problem.file) or ([] if unused else [own]):
                    split.problems.append(problem)
            users = holders.get(min(labelled, default=""), [first])
            for split in splits.values() if self._format.per_image else users:
                _add_classes(split.category_ids, sheet.category_ids)
        for name, problem in self._problems:
            (splits[name] if name else first).problems.append(problem)
        return splits

    def _named_by(self, file: str) -> str:
        return (self._whole and self._paths.of_place(file)) or "train"


def _merge_lists(split: Split) -> None:
    """Several files may make up a split, if each has its own images."""
    owners: dict[str, str] = {}
    for image in split.images:
        if (other := owners.setdefault(image.file, image.labels_file)) != image.labels_file:
            raise UserError(
                f"{other} and {image.labels_file} both label {image.file}. Move one away, or give "
                "one file instead of the folder."
            )
    if len({image.id for image in split.images}) < len(split.images):
        for image in split.images:
            image.id = None


def _add_classes(ids: dict[str, int], more: dict[str, int]) -> None:
    taken = set(ids.values())
    for name, own in more.items():
        if name not in ids:
            ids[name] = max(taken) + 1 if own in taken else own
            taken.add(ids[name])


def _folder_of(file: str) -> str:
    return file.rpartition("/")[0]
