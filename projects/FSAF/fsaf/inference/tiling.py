"""Cuts a large image into overlapping views, and joins what was found in them.

Two views found the same object if their boxes agree on the part of the image that both see.
That one rule removes duplicates and joins the pieces of an object that lies across a seam.
"""

import math
from collections import deque

import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from ..errors import UserError
from ..modeling.decoding import suppress

OVERLAP = 0.4  # of a tile's side, at least
EDGE = 0.02  # A box this close to a seam, as a share of the tile's side, may go on beyond it.
AGREEMENT = 0.5
MOST_TILES = 20_000
OUTWARD = np.array([-1, -1, 1, 1])


def views_of(height: int, width: int, tile: int) -> np.ndarray:
    """(V, 4) corners: the whole image, then its tiles if it is larger than one."""
    columns, rows = (_starts(side, tile) for side in (width, height))
    if len(columns) * len(rows) > MOST_TILES:
        raise UserError(
            f"Tiles of {tile} pixels would cut a {width}×{height} image into more than "
            f"{MOST_TILES:,}, the limit. Choose a larger --tile."
        )
    tiles = [(x, y, min(x + tile, width), min(y + tile, height)) for y in rows for x in columns]
    return np.array([(0, 0, width, height), *(tiles if len(tiles) > 1 else [])])


def _starts(side: int, tile: int) -> list[int]:
    spare = max(0, side - tile)
    count = 1 + math.ceil(spare / (tile * (1 - OVERLAP)))
    return np.linspace(0, spare, count).round().astype(int).tolist()


def merge_views(found: list[Instances], views: np.ndarray, nms_threshold: float) -> Instances:
    """One image's detections, best first, from each view's in that view's own pixels."""
    if len(views) == 1:
        return found[0]
    tile = (views[1, 2:] - views[1, :2]).max()
    # The whole view sees small objects far worse than the tiles do.
    sides = found[0].pred_boxes.tensor[:, 2:] - found[0].pred_boxes.tensor[:, :2]
    found = [found[0][sides.amax(1) > OVERLAP * tile], *found[1:]]
    merged = Instances.cat([Instances(found[0].image_size, **x.get_fields()) for x in found])
    pieces = _Pieces(merged, [len(x) for x in found], views, EDGE * tile)
    joined = {index: row for index in pieces.best_first if (row := pieces.join(index)) is not None}
    rows = torch.from_numpy(np.array(list(joined.values())).reshape(-1, 5)).float()
    merged = merged[torch.tensor(list(joined), dtype=torch.int64)]
    merged.pred_boxes, merged.scores = Boxes(rows[:, :4]), rows[:, 4]
    merged = merged[merged.scores.argsort(descending=True, stable=True)]
    fields = merged.pred_boxes.tensor, merged.scores, merged.pred_classes
    return merged[suppress(*fields, nms_threshold, len(merged))]


class _Pieces:
    def __init__(self, found: Instances, counts: list[int], views: np.ndarray, edge: float) -> None:
        self.views, self.view = views, np.repeat(np.arange(len(views)), counts)
        self.in_view = np.split(np.arange(len(found)), np.cumsum(counts)[:-1])
        self.regions, self.edge = views[self.view], edge
        self.boxes = found.pred_boxes.tensor.numpy() + self.regions[:, [0, 1, 0, 1]]
        self.scores, self.classes = found.scores.numpy(), found.pred_classes.numpy()
        self.cut = (abs(self.boxes - self.regions) < edge) & (self.regions != views[0])
        self.free = np.ones(len(found), bool)
        self.best_first = np.argsort(-self.scores, kind="stable").tolist()

    def join(self, index: int) -> np.ndarray | None:
        """The box and the score of the object that this piece, if still free, is a part of."""
        if not self.free[index]:
            return None
        members = self._take_with(index)
        if whole := [member for member in members if not self.cut[member].any()]:
            best = [member for member in whole if self.view[member]] or whole  # tiles, if any
            scores = self.scores[best]
            return np.append(np.average(self.boxes[best], axis=0, weights=scores), scores.mean())
        box = (self.boxes[members] * OUTWARD).max(0) * OUTWARD
        seen = (self.regions[members] * OUTWARD).max(0) * OUTWARD
        cut = (abs(box - seen) < self.edge) & (seen != self.views[0])
        # The next tile saw all of such a stump, and no object there.
        overlap = OVERLAP * (self.views[1, 2:] - self.views[1, :2])
        is_stump = (cut & np.tile(box[2:] - box[:2] < overlap, 2)).any()
        return None if is_stump else np.append(box, self.scores[index])

    def _take_with(self, index: int) -> list[int]:
        """Follow an object from view to view, one piece in each, until one shows it whole."""
        members, self.free[index] = {self.view[index]: index}, False
        queue = deque([index])
        while queue:
            for other in self._same_object(member := queue.popleft()):
                if members.setdefault(self.view[other], other) == other:
                    self.free[other] = False
                    queue.append(other)
            if not self.cut[member].any():
                break
        return list(members.values())

    def _same_object(self, index: int) -> np.ndarray:
        """Free pieces of other views, best first."""
        box, region = self.boxes[index], self.regions[index]
        near = np.flatnonzero(
            ((self.views[:, :2] < box[2:]) & (self.views[:, 2:] > box[:2])).all(1)
        )
        others = np.concatenate([self.in_view[view] for view in near])
        alike = (self.classes[others] == self.classes[index]) & (
            self.view[others] != self.view[index]
        )
        others = others[self.free[others] & alike]
        ours, theirs = _common(box, self.regions[others]), _common(self.boxes[others], region)
        shared = _area(_common(ours, theirs))
        others = others[shared > AGREEMENT * (_area(ours) + _area(theirs) - shared)]
        return others[np.argsort(-self.scores[others], kind="stable")]


def _common(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.minimum(first * OUTWARD, second * OUTWARD) * OUTWARD


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(-1)
