"""A validation split for data that has none, of which no image has a twin in training."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..files import write_bytes, write_json
from .fingerprints import Looks
from .formats.coco import as_coco
from .history import HOLDOUT, History
from .records import LabelledImage, Split
from .twins import Groups, Identity, identity, twins_among

__all__ = ["FILES", "HOLDOUT", "History", "HoldOut", "hold_out", "unseen", "write_hold_out"]

FILES = ("train.json", "val.json", "held_out.txt")  # that `write_hold_out` writes
HELD_OUT_SHARE = 0.15
MOST_HELD_OUT = 5000
SAME_SHOT = 0.7  # the cosine from which images that follow each other by name are of one shot


@dataclass(frozen=True)
class HoldOut:
    train: Split
    val: Split
    history: History  # of a model that has trained on `train`
    with_twins: int = 0  # images of `val` with a twin in training, as when all is one video


def hold_out(split: Split, earlier: History) -> HoldOut | None:
    """None if no image with boxes can be spared. The same images give the same choice."""
    images = sorted(split.images, key=_natural_order)
    own = list(map(identity, images))
    files, sources, scenes = _groups(own, earlier)
    held, free = _settled(own, scenes, earlier)

    labelled = [index for index in free if images[index].annotations]
    share = min(HELD_OUT_SHARE, max(0, MOST_HELD_OUT - len(held)) / max(1, len(free)))
    # Images with and without boxes are drawn apart, so that both parts have boxes.
    least = 0 if any(images[index].annotations for index in held) else 1
    settled = set(range(len(images))).difference(free, held)
    spare = any(images[index].annotations for index in settled)
    wanted = max(least, round(share * len(labelled)))
    most = len(labelled) if spare else len(labelled) // 2
    level, chosen = scenes, _draw(labelled, scenes, own, wanted, most)
    if least and 3 * len(chosen) < wanted:  # Nearly all is one scene, which has to be cut.
        for level in (sources, files):
            if chosen := _last(labelled, level, wanted):
                break
    taken, with_boxes = ({level[x] for x in part} for part in (chosen, labelled))
    empty = [index for index in free if level[index] not in with_boxes]
    wanted = round(share * len(empty))
    taken |= {level[x] for x in _draw(empty, scenes, own, wanted, 2 * wanted)}
    held |= {index for index in free if level[index] in taken}

    held_files = {images[index].file for index in held}
    train, val = (
        _part(split, [x for x in split.images if (x.file in held_files) == side])
        for side in (False, True)
    )
    if not all(any(image.annotations for image in part.images) for part in (train, val)):
        return None
    held_out = [own[index] for index in held]
    history = earlier.with_more((x for n, x in enumerate(own) if n not in held), held_out)
    twins = twins_among(held_out, history.trained)
    return HoldOut(train, val, history, sum(twin is not None for twin in twins))


def write_hold_out(parts: HoldOut, folder: Path) -> None:
    for name, split in (("train", parts.train), ("val", parts.val)):
        write_json(folder / f"{name}.json", as_coco(split.images, split.category_ids))
    listed = "".join(f"{image.file}\n" for image in parts.val.images)
    write_bytes(folder / "held_out.txt", os.fsencode(listed))


def unseen(split: Split, history: History) -> Split:
    """The images that were held out, or neither are nor have a twin among the trained ones."""
    own, held = list(map(identity, split.images)), {x.content for x in history.held_out}
    facts = zip(split.images, own, twins_among(own, history.trained), strict=True)
    return _part(split, [x for x, mine, twin in facts if twin is None or mine.content in held])


def _part(split: Split, images: list[LabelledImage]) -> Split:
    return Split(images, dict(split.category_ids))


def _natural_order(image: LabelledImage) -> str:
    """frame_9 before frame_10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), image.file)


def _groups(own: list[Identity], earlier: History) -> tuple[list[int], list[int], list[int]]:
    """Each image's group: of identical files, of copies of one source, and of one scene.

    The lists go on with the earlier images, the trained ones first.
    """
    every = [*own, *earlier.trained, *earlier.held_out]
    groups, looks = Groups(len(every)), Looks([x.fingerprint for x in every])
    groups.join_equal(x.content for x in every)
    files = groups.labels()
    groups.join_equal(x.source for x in every)
    sources = groups.labels()
    for first, second in looks.links():
        groups.join(zip(first.tolist(), second.tolist(), strict=True))
    later = np.arange(1, len(own))
    later = later[(looks.cosines(later - 1, later) >= SAME_SHOT) & ~looks.plain[later]]
    groups.join((index - 1, index) for index in later.tolist())
    return files, sources, groups.labels()


def _settled(
    own: list[Identity], scenes: list[int], earlier: History
) -> tuple[set[int], list[int]]:
    """The images that `earlier` keeps held out, and those that may go to either side."""
    border = len(own) + len(earlier.trained)
    trained_scenes, held_scenes = set(scenes[len(own) : border]), set(scenes[border:])
    held_contents = {x.content for x in earlier.held_out}
    of_trained, of_held = (twins_among(own, x) for x in (earlier.trained, earlier.held_out))
    held, free = set(), []
    for index, (image, scene) in enumerate(zip(own, scenes, strict=False)):
        if image.content in held_contents:
            held.add(index)
        elif of_trained[index] is not None:
            continue
        elif of_held[index] is not None or (scene in held_scenes and scene not in trained_scenes):
            held.add(index)
        elif scene not in trained_scenes:
            free.append(index)
    return held, free


def _members(images: list[int], groups: list[int]) -> list[list[int]]:
    members = defaultdict(list)
    for index in images:
        members[groups[index]].append(index)
    return list(members.values())


def _draw(
    images: list[int], groups: list[int], own: list[Identity], wanted: int, most: int
) -> list[int]:
    """About `wanted` images in whole groups, which their content shuffles."""
    order = sorted(_members(images, groups), key=lambda group: min(own[x].content for x in group))
    chosen: list[int] = []
    left = []
    for group in order:
        if len(chosen) + len(group) / 2 <= wanted and len(chosen) + len(group) <= most:
            chosen += group
        else:
            left.append(group)
    smallest = min(left, key=len, default=[])
    if 2 * len(chosen) < wanted and len(chosen) + len(smallest) <= most:
        chosen += smallest
    return chosen


def _last(images: list[int], groups: list[int], wanted: int) -> list[int]:
    """The last groups by name: the end of a video has only one border with the rest."""
    chosen: list[int] = []
    for group in reversed(_members(images, groups)[1:]):
        if len(chosen) < wanted and 2 * (len(chosen) + len(group)) <= len(images):
            chosen += group
    return chosen
