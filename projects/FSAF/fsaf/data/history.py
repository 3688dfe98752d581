"""Which images a model trained on, and which were held out from it."""

import base64
import json
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .fingerprints import LENGTH
from .records import LabelledImage, Split
from .scan import scan, stamp
from .twins import KEY_LENGTH, Identity, identity

HOLDOUT = "holdout"  # the folder, within a run's


@dataclass(frozen=True, repr=False)
class History:
    """It goes by content and holds no path. An image that was ever trained on is not held out."""

    trained: tuple[Identity, ...] = ()
    held_out: tuple[Identity, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.trained or self.held_out)

    def __repr__(self) -> str:
        return f"History({len(self.trained)} trained, {len(self.held_out)} held out)"

    def after_training_on(self, split: Split) -> "History":
        return self.with_more(trained=map(identity, split.images))

    def with_more(
        self, trained: Iterable[Identity] = (), held_out: Iterable[Identity] = ()
    ) -> "History":
        every = {*self.trained, *trained}
        contents = {image.content for image in every}
        held = {x for x in (*self.held_out, *held_out) if x.content not in contents}
        return History(tuple(sorted(every)), tuple(sorted(held)))

    def to_plain(self) -> dict[str, str]:
        return {"trained": _pack(self.trained), "held_out": _pack(self.held_out)}

    @classmethod
    def from_plain(cls, plain: dict[str, str] | None) -> "History":
        return cls(_unpack(plain["trained"]), _unpack(plain["held_out"])) if plain else cls()

    @classmethod
    def of_run_folder(cls, run: Path, split: Split) -> "History":
        """For a run whose checkpoints hold none. `split` is where its images may have moved."""
        files = [run / HOLDOUT / f"{name}.json" for name in ("train", "val")]
        if not all(file.is_file() for file in files):
            return cls()
        trained, held = (_listed(json.loads(file.read_bytes())) for file in files)
        found = _find(trained | held, split, run)
        return cls().with_more(
            *(
                [identity(x) for file in part for x in found.get(file, [])]
                for part in (trained, held)
            )
        )


def _pack(images: tuple[Identity, ...]) -> str:
    rows = b"".join(x.content + x.source + x.fingerprint for x in images)
    return base64.b64encode(zlib.compress(rows, 1)).decode()


def _unpack(text: str) -> tuple[Identity, ...]:
    data, keys = zlib.decompress(base64.b64decode(text)), 2 * KEY_LENGTH
    rows = (data[start : start + keys + LENGTH] for start in range(0, len(data), keys + LENGTH))
    return tuple(Identity(row[:KEY_LENGTH], row[KEY_LENGTH:keys], row[keys:]) for row in rows)


def _listed(coco: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each image's entry by its path, with the top left corners of its boxes."""
    corners = defaultdict(set)
    for annotation in coco["annotations"]:
        corners[annotation["image_id"]].add(tuple(annotation["bbox"][:2]))
    return {x["file_name"]: x | {"corners": corners[x["id"]]} for x in coco["images"]}


def _find(
    listed: dict[str, dict[str, Any]], split: Split, run: Path
) -> dict[str, list[LabelledImage]]:
    """The images behind listed paths: where they were, or else in `split` by name and size."""
    by_file = {image.file: image for image in split.images}
    found = {file: [by_file[file]] for file in listed if file in by_file}
    elsewhere = {file: seen for file in listed if file not in found and (seen := stamp(file))}
    for file, facts in scan(elsewhere, run / HOLDOUT).items():
        if not facts.error:
            image = LabelledImage(file, "", digest=facts.digest, fingerprint=facts.fingerprint)
            found[file] = [image]

    by_tail = defaultdict(list)
    for image in split.images:
        for tail in _tails(image.file):
            by_tail[tail, image.width, image.height].append(image)
    moved, agreeing = {}, []
    for file, entry in listed.items():
        keys = ((tail, entry["width"], entry["height"]) for tail in _tails(file))
        if file not in found and (images := next(filter(None, map(by_tail.get, keys)), None)):
            moved[file] = images
            if entry["corners"]:
                corners = {a.box[:2] for image in images for a in image.annotations}
                agreeing.append(bool(corners & entry["corners"]))
    # Another dataset may number its images alike, but it will not have the same boxes.
    return found | moved if 4 * sum(agreeing) >= len(agreeing) else found


def _tails(file: str) -> list[str]:
    """The longest first."""
    parts = file.split("/")
    return ["/".join(parts[start:]) for start in range(1, len(parts))]
