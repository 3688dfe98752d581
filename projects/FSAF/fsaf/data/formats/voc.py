"""Pascal VOC XML: the classic layout with ImageSets, or labelImg's files beside the images."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from defusedxml import ElementTree

from ...errors import UserError
from ..folder import SPLIT_WORDS, Folder, listed_path, one_meant, plain, read_lines, read_text
from ..records import Annotation, LabelledImage, Problem, Split, class_name, flag, number, turned
from .per_image import read_each

NAME = "Pascal VOC XML"


def evidence(folder: Folder) -> list[Path]:
    def is_voc(file: Path) -> bool:  # A damaged file is known by its image.
        return folder.has_image_for(file) or bool(
            re.search(r"<annotation\b", read_text(file, 4096))
        )

    return list(filter(is_voc, folder.files(".xml")))


def is_image_set(file: Path) -> bool:
    return file.suffix == ".txt" and "ImageSets" in file.parts[-3:-1]


def read(folder: Folder, files: list[Path]) -> dict[str, Split]:
    lists = [file for file in folder.files(".txt") if is_image_set(file)]
    lists = [file for file in lists if file.parent.name == "Main"] or lists
    lists = [file for file in lists if file.stem.lower() in (*SPLIT_WORDS, "trainval")]
    if not lists or len(files) == 1:
        return read_each(folder, folder.by_split(files), _read_image)
    if other := next((file for file in lists if file.parent != lists[0].parent), None):
        raise UserError(f"{lists[0]} and {other} split different datasets. Give one's folder.")

    named = {
        SPLIT_WORDS.get(file.stem.lower(), "trainval"): _members(file, files) for file in lists
    }
    both, held_out = named.pop("trainval", []), set(named.get("val", []))
    named["train"] = named.get("train") or [file for file in both if file not in held_out]
    splits = read_each(folder, {k: v for k, v in named.items() if v}, _read_image, whole=False)
    for file in sorted(set(files).difference(*named.values())):
        note = Problem("note", "left out, since ImageSets lists it in no split", str(file))
        next(iter(splits.values())).problems.append(note)
    return splits


def read_image_set(file: Path) -> Split:
    folder = Folder(next(x for x in file.parents if x.name == "ImageSets").parent)
    members = _members(file, evidence(folder))
    return read_each(folder, {"train": members}, _read_image, whole=False)["train"]


def _members(image_set: Path, files: list[Path]) -> list[Path]:
    by_stem = defaultdict(list)
    for file in files:
        by_stem[plain(file.stem)].append(file)
    members = []
    for name in map(listed_path, read_lines(image_set)):
        namesakes = by_stem[plain(name.name)] or by_stem[plain(name.stem)]
        namesakes = [file for file in namesakes if file.stem == name.name] or namesakes
        absent = (files[0] if files else image_set).with_name(f"{name.name}.xml")
        members.append(one_meant(name, namesakes, image_set) if namesakes else absent)
    return list(dict.fromkeys(members))


def _read_image(folder: Folder, file: Path, split: Split) -> LabelledImage:
    data = file.read_bytes().lstrip()
    # The parser honours a declared encoding, but an editor that saves as UTF-16 declares none.
    root = ElementTree.fromstring(read_text(file).lstrip() if b"\0" in data[:8] else data)
    if root.tag != "annotation":
        raise ValueError(f"it holds <{root.tag}>, not <annotation>")
    width, height = (int(number(_text(root, f"size/{x}") or 0)) for x in ("width", "height"))
    image = LabelledImage(
        str(folder.image_for(file, _text(root, "filename"))), str(file), width, height
    )
    for place, entry in enumerate(root.findall("object"), 1):
        with split.reading(file, f"object {place}"):
            sides = {x: _text(entry, f"bndbox/{x}") for x in ("xmin", "ymin", "xmax", "ymax")}
            if absent := [name for name, text in sides.items() if not text]:
                raise KeyError(absent[0])
            x0, y0, x1, y1 = map(number, sides.values())
            label, difficult = class_name(_text(entry, "name")), flag(_text(entry, "difficult"))
            degrees = _text(entry, "attributes/attribute[name='rotation']/value")  # CVAT's
            box = turned((x0, y0, x1, y1), number(degrees or 0))
            image.annotations.append(Annotation(label, box, place, difficult=difficult))
    return image


def _text(element: Any, path: str) -> str:
    return (element.findtext(path) or "").strip()
