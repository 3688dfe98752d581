"""Generated scenes for the demo and the tests: shapes of all sizes on a cluttered background."""

import colorsys
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

CLASSES = ("disc", "block", "wedge", "rod")
SMALLEST_OBJECT = 8  # pixels
LEAST_VISIBLE = 0.6  # the share of an object that later ones must leave uncovered

# A BGR image, and each object's class and [x, y, width, height].
Scene = tuple[np.ndarray, list[tuple[int, list[Any]]]]


def write_scenes(folder: Path, split: str, count: int, seed: int, size: int = 128) -> None:
    random = np.random.default_rng(seed)
    write_coco(folder, split, (generate_scene(random, size) for _ in range(count)), CLASSES)


def write_coco(
    folder: Path, split: str, scenes: Iterable[Scene], classes: Sequence[str], suffix: str = "png"
) -> None:
    """Write `split`.json in COCO format, and its images in `split`/."""
    (folder / split).mkdir(parents=True, exist_ok=True)
    images = []
    annotations: list[dict[str, object]] = []
    for number, (image, objects) in enumerate(scenes, 1):
        name, (height, width) = f"{number:04d}.{suffix}", image.shape[:2]
        (folder / split / name).write_bytes(cv2.imencode(f".{suffix}", image)[1].tobytes())
        images.append({"id": number, "file_name": name, "width": width, "height": height})
        for kind, box in objects:
            annotation = {"image_id": number, "category_id": kind + 1, "bbox": box, "iscrowd": 0}
            annotations.append({"id": len(annotations) + 1, "area": box[2] * box[3], **annotation})
    categories = [{"id": kind + 1, "name": name} for kind, name in enumerate(classes)]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (folder / f"{split}.json").write_text(json.dumps(content))


def generate_scene(random: np.random.Generator, size: int) -> Scene:
    image = clutter(random, size)
    kinds = random.integers(len(CLASSES), size=random.integers(3, 10))
    masks = sorted(((int(k), _shape(random, k, size)) for k in kinds), key=lambda x: -x[1].sum())
    owner = np.full((size, size), -1)
    objects: list[tuple[int, list[int]]] = []
    areas: list[int] = []
    for kind, mask in masks:  # the largest first, so that it lies underneath
        covered = np.where(mask, len(objects), owner)
        if any((covered == n).sum() < LEAST_VISIBLE * area for n, area in enumerate(areas)):
            continue
        owner = covered
        # Each class leans towards a hue, and neighbouring classes overlap in it.
        hue = (kind + random.normal(0, 0.25)) / len(CLASSES) % 1
        colour = np.multiply(colorsys.hsv_to_rgb(hue, *random.uniform(0.55, 1, 2)), 255)
        outline = cv2.dilate(mask.astype(np.uint8), np.ones((3, 3), np.uint8)) > 0
        image[outline] *= 0.5  # a shadow, which sets it off from an object of the same colour
        image[mask] = colour
        objects.append((kind, list(cv2.boundingRect(mask.astype(np.uint8)))))
        areas.append(mask.sum())
    image += 6 * random.standard_normal(image.shape, dtype=np.float32)
    return image.clip(0, 255).astype(np.uint8), objects


def clutter(random: np.random.Generator, size: int) -> np.ndarray:
    """Smooth patches of dull colour, crossed by lines and arcs that are no objects."""
    patches = random.uniform(40, 150, (4, 4, 1)) + random.uniform(-20, 20, (4, 4, 3))
    image = cv2.resize(patches.astype(np.float32), (size, size), interpolation=cv2.INTER_CUBIC)
    for _ in range(6):
        x0, y0, x1, y1, radius = random.integers(size, size=5).tolist()
        colour = (random.uniform(30, 200) + random.uniform(-25, 25, 3)).tolist()
        cv2.line(image, (x0, y0), (x1, y1), colour)
        cv2.circle(image, (x1, y0), radius // 3, colour)
    return image


def _shape(random: np.random.Generator, kind: int, size: int) -> np.ndarray:
    """The (size, size) mask of one object."""
    largest = 0.85 * size
    side = SMALLEST_OBJECT * (largest / SMALLEST_OBJECT) ** random.uniform()
    if CLASSES[kind] == "rod":
        sides = random.permutation([random.uniform(4, 7), np.clip(2 * side, 24, largest)])
    else:
        sides = (side * random.uniform(0.7, 1.2, 2)).clip(SMALLEST_OBJECT, largest)
    width, height = sides.round().astype(int)
    x, y = random.integers(size - width + 1), random.integers(size - height + 1)
    # Pixel centres, from -1 to 1 across the object's box.
    u = ((np.arange(size) + 0.5 - x) / width * 2 - 1)[None, :]
    v = ((np.arange(size) + 0.5 - y) / height * 2 - 1)[:, None]
    inside = (abs(u) < 1) & (abs(v) < 1)
    if CLASSES[kind] == "disc":
        return u**2 + v**2 < 1
    return inside & (2 * abs(u) < v + 1.2) if CLASSES[kind] == "wedge" else inside
