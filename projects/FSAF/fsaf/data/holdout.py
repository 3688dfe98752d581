"""A validation split for data that has none."""

import hashlib
import json
from pathlib import Path

from ..files import write_json, write_text
from .formats.coco import as_coco
from .records import Split

HOLDOUT = "holdout"  # the folder, within a run's
HELD_OUT_SHARE = 0.15
MOST_HELD_OUT = 5000


def hold_out(split: Split, folder: Path, seed: int = 0) -> int:
    """Write train.json, val.json and held_out.txt, and return the count held out; 0 if too few.

    The choice depends on the seed and the images' content alone, so copies stay together.
    """
    labelled = {image.digest for image in split.images if image.annotations}
    if len(labelled) < 2:
        return 0
    chosen: set[str] = set()
    # Images with and without boxes are drawn apart, so that both parts have boxes.
    for digests, least in ((labelled, 1), ({x.digest for x in split.images} - labelled, 0)):
        order = sorted(digests, key=lambda x: hashlib.sha256(f"{seed} {x}".encode()).digest())
        share = min(HELD_OUT_SHARE, MOST_HELD_OUT / len(split.images))
        chosen.update(order[: max(least, round(share * len(order)))])
    parts = {
        "train": [image for image in split.images if image.digest not in chosen],
        "val": [image for image in split.images if image.digest in chosen],
    }
    for name, images in parts.items():
        write_json(folder / f"{name}.json", as_coco(images, split.category_ids))
    write_text(folder / "held_out.txt", "".join(f"{image.file}\n" for image in parts["val"]))
    return len(parts["val"])


def repeat_hold_out(split: Split, earlier: Path, folder: Path) -> bool:
    """If a run trained on part of `split`, write the rest as val.json, with today's labels."""
    if not (earlier / "train.json").is_file():
        return False
    trained = {
        entry["file_name"] for entry in json.loads((earlier / "train.json").read_bytes())["images"]
    }
    rest = [image for image in split.images if image.file not in trained]
    if not 0 < len(rest) < len(split.images):
        return False
    write_json(folder / "val.json", as_coco(rest, split.category_ids))
    return True
