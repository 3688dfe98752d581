"""Images with thousands of boxes, in memory that grows with the boxes and not with their pairs."""

import numpy as np
from pycocotools.mask import iou

from .tables import Detections, Truth, by_image

LOWEST_IOU = 0.49  # just below COCO's first threshold
MOST_PAIRS = 2**20  # of one image's detections and objects, which the matcher holds as a matrix
BLOCK = 256


def overlapping(first: np.ndarray, second: np.ndarray, least: float) -> tuple[np.ndarray, ...]:
    """Indices into two sets of XYWH boxes, and IoUs, of the pairs that reach `least`. In order."""
    found = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    starts, ends = second[:, :2], second[:, :2] + second[:, 2:]
    from_the_left = np.argsort(first[:, 0])
    for start in range(0, len(first), BLOCK):
        boxes = first[block := from_the_left[start : start + BLOCK]]
        low, high = boxes[:, :2].min(0), (boxes[:, :2] + boxes[:, 2:]).max(0)
        if len(near := np.flatnonzero(((starts < high) & (ends > low)).all(1))):
            overlaps = iou(boxes, second[near], [0] * len(near))
            rows, columns = np.nonzero(overlaps >= least)
            found.append((block[rows], near[columns], overlaps[rows, columns]))
    rows, columns, overlaps = map(np.concatenate, zip(*found, strict=True))
    order = np.lexsort([columns, rows])
    return rows[order], columns[order], overlaps[order]


def in_pieces(truth: Truth, found: Detections) -> tuple[Truth, Detections] | None:
    """Each crowded image as several, between which no match is possible. None if none is crowded.

    Boxes keep their indices. AP and recall stay as they are, if no limit per image applies.
    """
    count = len(truth.records)
    pairs = np.bincount(truth.images, minlength=count) * np.bincount(found.images, minlength=count)
    if not (crowded := pairs > MOST_PAIRS).any():
        return None
    objects_in = by_image(truth.images, np.flatnonzero(~truth.crowd))
    object_images, detection_images = truth.images.copy(), found.images.copy()
    rows, copies_images = [np.arange(len(truth.images))], []
    for image, detections in by_image(found.images, np.flatnonzero(crowded[found.images])).items():
        objects = objects_in.get(image, np.zeros(0, int))
        left, right, _ = overlapping(found.boxes[detections], truth.boxes[objects], LOWEST_IOU)
        linked = found.classes[detections[left]] == truth.classes[objects[right]]
        groups = _groups(
            len(detections) + len(objects), left[linked], len(detections) + right[linked]
        )
        pieces = count + np.bincount(groups).cumsum()[groups] // BLOCK
        detection_images[detections], object_images[objects] = np.split(pieces, [len(detections)])
        # A crowd region takes any number of detections, so each piece gets a copy.
        regions = np.flatnonzero(truth.crowd & (truth.images == image))
        for piece in np.unique(pieces):
            rows.append(regions)
            copies_images.append(np.full(len(regions), piece))
        count = pieces.max() + 1

    # COCO breaks ties between scores by the image, so ranks stand in for the scores.
    ranks = np.lexsort([found.images, -found.scores]).argsort()
    kept = np.concatenate(rows)
    return truth._replace(
        records=[{}] * count,
        images=np.concatenate([object_images, *copies_images]),
        classes=truth.classes[kept],
        boxes=truth.boxes[kept],
        areas=truth.areas[kept],
        crowd=truth.crowd[kept],
    ), found._replace(images=detection_images, scores=1 - ranks / len(ranks))


def _groups(count: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For each node of a graph with these edges, the lowest node that it is connected with."""
    groups = np.arange(count)
    while (groups[left] != groups[right]).any():
        ends = groups[left], groups[right]
        np.minimum.at(groups, np.maximum(*ends), np.minimum(*ends))
        while (groups != groups[groups]).any():
            groups = groups[groups]
    return groups
