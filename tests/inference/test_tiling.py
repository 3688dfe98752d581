import itertools

import cv2
import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances, pairwise_iou
from hypothesis import given
from hypothesis import strategies as st

import fsaf
from fsaf.inference.tiling import merge_views, views_of
from helpers import assert_same_detections


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(100, 2000))
def test_tiles_cover_the_image_and_overlap(height, width, tile):
    whole, *tiles = views_of(height, width, tile).tolist()
    assert whole == [0, 0, width, height]
    assert bool(tiles) == (max(height, width) > tile)
    for axis, side in enumerate([width, height] if tiles else []):
        spans = sorted({(view[axis], view[axis + 2]) for view in tiles})
        assert (spans[0][0], spans[-1][1]) == (0, side)
        assert {end - start for start, end in spans} == {min(tile, side)}
        assert all(a[1] - b[0] >= 0.25 * tile for a, b in itertools.pairwise(spans))


def test_too_many_tiles_are_refused():
    with pytest.raises(fsaf.UserError, match="larger --tile"):
        views_of(6000, 6000, 8)


@given(st.integers(0, 10**6), st.booleans())
def test_a_perfect_detectors_pieces_become_each_object_once(seed, whole_view_is_blind):
    chance, size, tile = np.random.default_rng(seed), np.array([1500, 1100]), 300
    sides = 2 ** chance.uniform(4, 10, (12, 2))
    corners = chance.random((12, 2)) * (size - sides)
    objects, views = np.hstack([corners, corners + sides]), views_of(size[1], size[0], tile)
    found = []
    for number, view in enumerate(views):
        seen = np.clip(objects, view[[0, 1, 0, 1]], view[[2, 3, 2, 3]]) - view[[0, 1, 0, 1]]
        visible = (seen[:, 2:] - seen[:, :2]).min(1) > 3
        visible &= bool(number) or not whole_view_is_blind
        found.append(
            Instances(
                tuple(view[:1:-1] - view[1::-1]),
                pred_boxes=Boxes(torch.tensor(seen[visible])),
                scores=torch.tensor(chance.uniform(0.3, 1, visible.sum())),
                pred_classes=torch.arange(12)[visible],
            )
        )
    merged = merge_views(found, views, 0.5)
    assert sorted(merged.pred_classes.tolist()) == list(range(12))
    assert merged.pred_boxes.tensor.numpy() == pytest.approx(objects[merged.pred_classes], abs=7)


def test_a_mosaic_has_the_objects_of_its_parts_past_the_cap_of_one_image(run, scenes):
    parts = [cv2.imread(str(scenes / f"train/{n:04d}.png")) for n in range(1, 17)]
    mosaic = np.vstack([np.hstack(parts[n : n + 4]) for n in range(0, 16, 4)])
    plain, tiled = (
        fsaf.Predictor(run, 0.05, settings={"TEST.DETECTIONS_PER_IMAGE": 20}, tile=tile)
        for tile in (None, 128)
    )
    assert_same_detections(tiled(parts[0]), plain(parts[0]))
    shifts = torch.tensor([[128 * (n % 4), 128 * (n // 4)] * 2 for n in range(16)])
    best = Boxes(torch.stack([x.pred_boxes.tensor[0] for x in plain(parts)]) + shifts)
    found = tiled(mosaic)
    assert (found.image_size, len(found) > 100) == ((512, 512), True)
    recalls = [
        (pairwise_iou(best, x.pred_boxes).amax(1) > 0.5).sum() for x in (found, plain(mosaic))
    ]
    assert recalls[0] >= 14 > 4 >= recalls[1]
