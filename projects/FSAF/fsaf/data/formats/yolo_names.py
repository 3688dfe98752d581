"""What a YOLO dataset says beside its labels: the classes, and perhaps the splits."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ...errors import UserError
from ..folder import SPLIT_WORDS, Folder, listed_path, one_meant, plain, read_lines, read_text
from ..records import class_name


class Names(NamedTuple):
    file: Path
    classes: list[str]
    splits: dict[str, list[str]]  # folders, or files that list images
    has_key_points: bool = False
    path: str = ""  # to which those are relative


def names_classes(file: Path) -> bool:
    if file.suffix.lower() in (".yaml", ".yml"):
        return bool(re.search(r"""(^|[\s{])["']?names["']?\s*:""", read_text(file, 2**20)))
    return file.name.lower() == "classes.txt" or file.suffix == ".names"


def names_for(labels_folder: Path, root: Path, given: Path | None) -> Names:
    """The classes that are named nearest to a folder of labels, up to two folders above `root`."""
    if given and given.suffix.lower() in (".yaml", ".yml"):
        return _read(given)
    top = len(root.parts) - 2
    places = [x for x in (labels_folder, *labels_folder.parents) if len(x.parts) >= top]
    found: list[Names] = []
    for place in places:
        if not found or place.is_relative_to(root):
            found += [_read(x) for x in sorted(place.iterdir()) if x.is_file() and names_classes(x)]
    if not found:
        raise UserError(
            f"The YOLO labels in {labels_folder} have no class names. Put a classes.txt beside "
            "them, with one name per line, or a data.yaml above them."
        )
    if other := next((x for x in found if x.classes != found[0].classes), None):
        raise UserError(f"{found[0].file} and {other.file} name different classes. Remove one.")
    return max(found, key=lambda names: len(names.splits))


def _read(file: Path) -> Names:
    if file.suffix.lower() not in (".yaml", ".yml"):
        return Names(file, [class_name(line) for line in read_lines(file)], _darknet_splits(file))
    try:
        # This loader builds only text, lists and maps: it runs nothing, and "no" stays "no".
        text = read_text(file).replace("\t", "  ").replace("\N{NO-BREAK SPACE}", " ")
        content = yaml.load(text, yaml.BaseLoader)
        names = content["names"]
        if isinstance(names, dict):
            by_index = {float(index): name for index, name in names.items()}
            if sorted(by_index) != list(range(len(names))):
                raise ValueError("its names must be numbered 0, 1, 2 and so on")
            names = [by_index[index] for index in sorted(by_index)]
        if not isinstance(names, list):
            raise ValueError("its names must be a list or a map")
        if float(content.get("nc") or len(names)) != len(names):
            raise ValueError(f"nc is {content['nc']}, but it has {len(names)} names")
        splits = {SPLIT_WORDS[k]: _texts(v) for k, v in content.items() if k in SPLIT_WORDS and v}
        classes, path = [*map(class_name, _texts(names))], _texts(content.get("path", ""))[0]
        return Names(file, classes, splits, "kpt_shape" in content, path)
    except (yaml.YAMLError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise UserError(f"Mend {file}: {' '.join(str(error).split())}") from error


def _darknet_splits(names: Path) -> dict[str, list[str]]:
    """The lists of images in obj.data, beside obj.names."""
    file = names.with_suffix(".data")
    settings = [line.partition("=") for line in read_lines(file)] if file.is_file() else []
    return {SPLIT_WORDS[k.strip()]: [v] for k, _, v in settings if k.strip() in SPLIT_WORDS}


def _texts(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in values):
        raise ValueError("names and paths must be plain text")
    return values


def images_by_split(folder: Folder, images: list[Path], names: Names) -> dict[str, list[Path]]:
    """As data.yaml has them, where its paths lead somewhere; else as the folders' names do."""
    stated = {}
    if names.file.is_relative_to(folder.root):  # Otherwise the folder is one split.
        base = _find(names.path, names.file.parent) or names.file.parent
        for split, entries in names.splits.items():
            places = (_find(x, base) or _find(x, names.file.parent) for x in entries)
            if members := [x for place in places if place for x in _members(place, folder, base)]:
                stated[split] = members
    taken = {image for members in stated.values() for image in members}
    rest = [
        x for x in images if x not in taken and (folder.split_of(x.parent) or "train") not in stated
    ]
    splits = stated | folder.by_split(rest)
    if splits.get("val") == splits.get("train"):  # the usual way to say that there is none
        splits.pop("val", None)
    return splits


def _find(entry: str, base: Path) -> Path | None:
    """The longest tail of a path, which may be another computer's, that exists below `base`."""
    parts = [part for part in listed_path(entry).parts if part not in ("/", "..")]
    tails = (base.joinpath(*parts[start:]) for start in range(len(parts)))
    return next((tail for tail in tails if tail.exists()), None)


def _members(place: Path, folder: Folder, base: Path) -> list[Path]:
    if place.is_dir():
        return [image for image in folder.images if image.is_relative_to(place)]
    by_name = defaultdict(list)
    for image in folder.images:
        by_name[plain(image.name)].append(image)

    def by_its_name(line: str) -> Path:
        namesakes = by_name[plain(listed_path(line).name)]
        return one_meant(listed_path(line), namesakes, place) if namesakes else base / line

    return [_find(line, base) or by_its_name(line) for line in read_lines(place)]
