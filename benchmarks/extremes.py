"""Writes the four extreme datasets of docs/accuracy.md, each in a folder for `fsaf train`.

./run python benchmarks/extremes.py AQUARIUM OUTPUT
"""

import colorsys
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from fsaf.data import load_dataset, read_image
from fsaf.data.records import Split
from fsaf.data.scenes import Scene, clutter, write_coco

Random = np.random.Generator


def tiny(random: Random) -> Scene:
    """Sixty shapes of 12 pixels, and one ellipse that is over a hundred times as large."""
    patches = random.integers(40, 150, (150, 200, 3), dtype=np.uint8)
    image = cv2.resize(patches, (4000, 3000), interpolation=cv2.INTER_CUBIC)
    w, h = random.integers(1300, 2000, 2).tolist()
    x, y = random.integers([4000 - w, 3000 - h]).tolist()
    cv2.ellipse(image, (x + w // 2, y + h // 2), (w // 2, h // 2), 0, 0, 360, (200, 90, 60), -1)
    objects = [(2, [x, y, w, h])]
    outlines = [[0, 0], [11, 0], [11, 11], [0, 11]], [[0, 11], [11, 11], [5, 0]]
    for x, y, kind in random.integers([3988, 2988, 2], size=(60, 3)).tolist():
        colour = random.integers(170, 256, 3).tolist()
        cv2.fillPoly(image, [np.add(outlines[kind], [x, y])], colour)
        objects.append((kind, [x, y, 12, 12]))
    return image, objects


def digits(random: Random) -> Scene:
    """Nine objects, whose class is one of ten digits in one of ten hues."""
    image, objects = clutter(random, 384).clip(0, 255).astype(np.uint8), []
    for row, column in itertools.product(range(3), repeat=2):
        kind, mask = int(random.integers(100)), np.zeros(image.shape[:2], np.uint8)
        x, y = (128 * np.array([column, row]) + random.integers([0, 80], [60, 124])).tolist()
        cv2.putText(
            mask, str(kind % 10), (x, y), cv2.FONT_HERSHEY_SIMPLEX, random.uniform(1, 2.5), 255, 4
        )
        image[mask > 127] = np.multiply(colorsys.hsv_to_rgb(kind // 10 / 10, 1, 1), 255)
        objects.append((kind, list(cv2.boundingRect(mask // 128))))
    return image, objects


def real(split: Split) -> Iterator[Scene]:
    """In a seeded, random order."""
    numbers = {name: k for k, name in enumerate(split.category_ids)}
    for index in np.random.default_rng(0).permutation(len(split.images)):
        boxes = ((numbers[a.label], a.box) for a in split.images[index].annotations)
        objects = [(k, [x0, y0, x1 - x0, y1 - y0]) for k, (x0, y0, x1, y1) in boxes]
        yield read_image(split.images[index].file), objects


def close_ups(scenes: Iterator[Scene], random: Random) -> Iterator[Scene]:
    """Each image's largest object, if it is large, with up to 15% of its size around it."""
    for image, objects in scenes:
        box = np.array(max((box for _, box in objects), key=lambda x: x[2] * x[3], default=[0] * 4))
        if box[2:].min() < 120:
            continue
        low = (box[:2] - random.uniform(0, 0.15, 2) * box[2:]).clip(0).astype(int)
        high = np.ceil(box[:2] + random.uniform(1, 1.15, 2) * box[2:]).astype(int)
        yield image[low[1] : high[1], low[0] : high[0]], [(0, [*box[:2] - low, *box[2:]])]


def main(aquarium: Path, output: Path) -> None:
    random, splits = np.random.default_rng(0), load_dataset(aquarium).splits
    numbers = [f"{digit} in hue {hue}" for hue in range(10) for digit in range(10)]
    for split, large, many in (("train", 8, 400), ("val", 2, 100)):
        shapes = ["square", "triangle", "ellipse"]
        write_coco(output / "tiny", split, (tiny(random) for _ in range(large)), shapes, "jpg")
        write_coco(output / "classes", split, (digits(random) for _ in range(many)), numbers)
        filling = itertools.islice(close_ups(real(splits[split]), random), 40)
        write_coco(output / "filling", split, filling, ["animal"])
    few = itertools.islice(real(splits["train"]), 20)
    write_coco(output / "few", "train", few, list(splits["train"].category_ids))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
