"""What the formats that keep one annotation file per picture, and no list of classes, share."""

from collections.abc import Callable
from pathlib import Path

from ..folder import Folder
from ..records import Picture, Problem, Split, name_classes


def read_each(
    folder: Folder,
    files_by_split: dict[str, list[Path]],
    read_picture: Callable[[Folder, Path, Split], Picture],
    whole: bool = True,
) -> dict[str, Split]:
    """Read the files. If they are the `whole` data set, note the pictures that have none."""
    if not folder.pictures:  # This is the labels' own folder, so the pictures lie next to it.
        folder = Folder(folder.root.parent)
    splits = {name: Split() for name in files_by_split}
    for name, files in files_by_split.items():
        for file in files:
            with splits[name].reading(file):
                splits[name].pictures.append(read_picture(folder, file, splits[name]))
    if whole and splits:
        # These tools write no file for a picture that was skipped, so it may well hold objects.
        labelled = {picture.file for split in splits.values() for picture in split.pictures}
        next(iter(splits.values())).problems.extend(
            Problem("note", "left out, since it has no annotation file", str(picture))
            for picture in folder.pictures
            if str(picture) not in labelled
        )
    return name_classes(splits)
