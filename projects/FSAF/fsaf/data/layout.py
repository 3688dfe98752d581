"""Finds a data set's annotation files, and tells from their names which split each is."""

import re
from collections import defaultdict
from pathlib import Path

from ..errors import UserError, some_of

SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def find_splits(data: str | Path) -> dict[str, Path]:
    """The annotation file of each split. Data with no splits is "train"."""
    root = Path(data).expanduser().absolute()
    if root.is_file():
        return {"train": root}
    if not root.is_dir():
        raise UserError(f"{data} does not exist. Give a data set's folder or its COCO JSON file.")
    found = [*root.glob("*.[jJ][sS][oO][nN]"), *root.glob("*/*.[jJ][sS][oO][nN]")]
    files = sorted(file for file in found if not file.name.startswith("."))
    # COCO and CVAT keep captions and key points beside the boxes.
    files = [file for file in files if file.name.startswith("instances_")] or files
    if not files:
        raise UserError(f"{data} holds no COCO JSON file. Export the labels in COCO format.")

    by_split: dict[str | None, list[Path]] = defaultdict(list)
    for file in files:
        words = re.findall("[a-z]+", str(file.relative_to(root)).lower())
        by_split[next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)].append(
            file
        )
    unnamed = by_split.pop(None, [])
    if unnamed and "train" not in by_split:
        by_split["train"] = unnamed
    for split, candidates in by_split.items():
        if len(candidates) > 1:
            raise UserError(
                f"Several files could be the {split} split: {some_of(candidates)}. Move the others "
                "away, or give the one file instead of its folder."
            )
    return {str(split): candidates[0] for split, candidates in by_split.items()}


def find_split(data: str | Path, wanted: str) -> Path:
    """The annotation file of one split, or the only one that there is."""
    splits = find_splits(data)
    if len(splits) == 1:
        return next(iter(splits.values()))
    if wanted not in splits:
        raise UserError(f"{data} has no {wanted} split, only {' and '.join(splits)}.")
    return splits[wanted]
