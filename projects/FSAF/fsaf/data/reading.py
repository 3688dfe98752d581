"""From a path to splits: find the stated splits, tell the format, read, and assemble."""

from pathlib import Path
from typing import NamedTuple

from ..errors import UserError
from . import settings
from .assembly import Assembly
from .folder import Folder, images_folder_for, labels_folder_for
from .formats import FORMATS, YOLO, Format, format_of, formats_in, names_classes
from .records import Problem, Split
from .statements import (
    Statement,
    find_statement,
    image_sets_of,
    is_list,
    stated_by,
    stated_by_lists,
)


class Reading(NamedTuple):
    format: str
    splits: dict[str, Split]  # not yet checked
    seen: set[str]  # the files and folders on which it depends, images aside


def read_any(path: Path) -> Reading:
    """Read a folder, an annotation file, or a file that states splits or classes."""
    given = path if path.is_file() else None
    sets = given and image_sets_of(given)
    folder = Folder(sets.parent if sets else path.parent if given else path)
    folder.seen.add(str(path))
    if given and not (settings.is_settings(given) or names_classes(given) or is_list(given)):
        format = format_of(given)
        splits = Assembly(format, format.read([given], folder, None), folder, None, False).splits()
        return Reading(format.name, splits, folder.seen)

    states = given and (settings.is_settings(given) or is_list(given))
    statement = stated_by(given, folder) if given and states else find_statement(folder)
    folder = _with_what_belongs_to_it(folder, statement)
    found = formats_in(folder)
    if not found and given and is_list(given):  # Lists may have a folder of their own.
        folder = folder.with_more(folder.root.parent)
        found = formats_in(folder)
    if given and not is_list(given) and YOLO in found:
        found = {YOLO: found[YOLO]}
    format, notes = _one_of(found, path, statement)
    if statement and format is not YOLO and not states:
        statement = _for_another_format(statement, format, found[format], folder)
    if statement and statement.failure:
        raise statement.failure
    if statement and not (statement.places or statement.unfound):  # It only names the classes.
        statement = stated_by_lists(folder)
    names = given if given and not is_list(given) else statement.file if statement else None
    sheets = format.read(found[format], folder, names)
    splits = Assembly(format, sheets, folder, statement, not (given and is_list(given))).splits()
    next(iter(splits.values())).problems.extend(notes)
    return Reading(format.name, splits, folder.seen)


def _with_what_belongs_to_it(folder: Folder, statement: Statement | None) -> Folder:
    """Stated folders may lie anywhere, and one split's labels or images lie beside it."""
    root, stated = folder.root, statement.image_folders() if statement else []
    outside = [x for x in stated if not x.is_relative_to(root) or "/." in str(x)[len(str(root)) :]]
    more = [*outside, *map(labels_folder_for, (root, *outside)), images_folder_for(root)]
    beside = [place for place in more if place and place.is_dir()]
    if outside and len(outside) == len(stated) and statement and statement.file.parent == root:
        # The statement lies among other things, such as code, which are no part of the dataset.
        folder = folder.with_more(*beside, depth=0)
    elif beside:
        folder = folder.with_more(*beside)
    if statement and outside:  # The labels may be in a folder of another name.
        for wider in ([root, *(place.parent for place in outside)], statement.bases):
            folder = folder if formats_in(folder) else folder.with_more(*wider)
    return folder


def _one_of(
    found: dict[Format, list[Path]], path: Path, statement: Statement | None
) -> tuple[Format, list[Problem]]:
    if not found:
        if statement and statement.failure:
            raise statement.failure
        if statement and statement.unfound:
            raise UserError(f"{statement.problem(*statement.unfound[0])}.")
        *most, last = (format.name for format in FORMATS)
        raise UserError(
            f"{path} holds no labels in {', '.join(most)} or {last}. Export them in one of these "
            "formats, or give the folder that holds both the labels and the images."
        )
    chosen = [format for format in found if not format.gives_way] or list(found)
    if len(chosen) > 1:
        readings = " and as ".join(f"{x.name} ({found[x][0]})" for x in chosen)
        raise UserError(
            f"{path} can be read as {readings}. Move one away, or give its annotation file or "
            "its own folder instead."
        )
    kind = f"is not read, since the folder also holds {chosen[0].name}. To read it, give this file"
    others = (files[0] for format, files in found.items() if format != chosen[0])
    return chosen[0], [Problem("note", kind, str(file)) for file in others]


def _for_another_format(
    statement: Statement, format: Format, files: list[Path], folder: Folder
) -> Statement | None:
    """A yaml or a list may be left over from the YOLO labels that these were converted from."""
    names_splits = any(folder.split_of(x.parent if format.per_image else x) for x in files)
    if statement.places:
        return None if names_splits and not format.per_image else statement
    in_force = statement.unfound and not names_splits
    return stated_by_lists(folder) or (statement if in_force else None)
