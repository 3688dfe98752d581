"""What the formats that keep one annotation file per image, and no list of classes, share."""

from collections.abc import Callable
from pathlib import Path

from ..folder import Folder
from ..records import LabelledImage, Problem, Split, name_classes


def read_each(
    folder: Folder,
    files_by_split: dict[str, list[Path]],
    read_image: Callable[[Folder, Path, Split], LabelledImage],
    whole: bool = True,
) -> dict[str, Split]:
    """Read the files. If they are the `whole` dataset, note the images that have none."""
    if not folder.images:  # This is the labels' own folder, so the images lie next to it.
        folder = Folder(folder.root.parent)
    splits = {name: Split() for name in files_by_split}
    for name, files in files_by_split.items():
        for file in files:
            with splits[name].reading(file):
                splits[name].images.append(read_image(folder, file, splits[name]))
    if whole and splits:
        # These tools write no file for an image that was skipped, so it may well hold objects.
        labelled = {image.file for split in splits.values() for image in split.images}
        next(iter(splits.values())).problems.extend(
            Problem("note", "left out, since it has no annotation file", str(image))
            for image in folder.images
            if str(image) not in labelled
        )
    return name_classes(splits)
