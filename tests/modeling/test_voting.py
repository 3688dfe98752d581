"""Box voting, against figures worked by hand and against plain loops."""

import math
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fsaf
from fsaf.modeling import decoding
from fsaf.modeling.structures import Candidates
from helpers import assert_same_detections, tiny_model
from reference import iou


def detected(boxes, scores, classes, spreads, threshold=0.05):
    boxes, scores, classes, spreads = (
        torch.as_tensor(x)[None] for x in (boxes, scores, classes, spreads)
    )
    found = Candidates(boxes.float(), scores, classes, classes, classes, spreads.float())
    return decoding.detections(decoding.merge([found]), [(99, 99)], threshold)[0]


def crowd(seed, count=60):
    generator = torch.Generator().manual_seed(seed)
    corners, sides, spreads = (torch.rand(count, n, generator=generator) for n in (2, 2, 4))
    boxes = torch.cat([30 * corners, 30 * corners + 20 + 10 * sides], 1)
    classes = torch.randint(2, (count,), generator=generator)
    return boxes, torch.rand(count, generator=generator), classes, 0.5 + spreads


def test_a_suppressed_box_moves_the_side_that_it_is_surer_of():
    # The IoU is 0.8, so the second box counts 0.4096 times, and 100 times that on the right.
    found = detected([[0, 0, 8, 10], [0, 0, 10, 10]], [0.9, 0.8], [0, 0], [[1] * 4, [1, 1, 0.1, 1]])
    right = (8 + 40.96 * 10) / 41.96
    assert found.pred_boxes.tensor.tolist() == [pytest.approx([0, 0, right, 10], abs=1e-4)]
    assert found.scores.tolist() == pytest.approx([0.9])


@given(st.integers(0, 999), st.sampled_from([1, 2**25]))
def test_the_boxes_equal_those_of_plain_loops_in_any_number_of_turns(seed, pairs):
    fields = crowd(seed)
    with patch.object(decoding, "PAIRS_PER_GROUP", pairs):
        found = detected(*fields)
    voters = list(zip(*(x.tolist() for x in fields), strict=True))
    for voted, score in zip(found.pred_boxes.tensor.tolist(), found.scores.tolist(), strict=True):
        box, _, label, _ = next(x for x in voters if x[1] == score)
        for side in range(4):
            votes = [
                (b[side], (min(s / score, 0.75) - 0.5) * iou(box, b) ** 4 / spread[side] ** 2)
                for b, s, k, spread in voters
                if k == label and s > score / 2
            ]
            expected = sum(x * weight for x, weight in votes) / sum(weight for _, weight in votes)
            assert voted[side] == pytest.approx(expected, abs=1e-3)


@given(st.integers(0, 999))
def test_the_confidence_threshold_moves_no_box(seed):
    everything = detected(*crowd(seed))
    assert_same_detections(detected(*crowd(seed), 0.6), everything[everything.scores > 0.6])


def test_nothing_above_the_threshold_gives_no_boxes():
    assert detected(*crowd(0), 1.0).pred_boxes.tensor.shape == (0, 4)


def test_a_vague_box_scores_less():
    head = fsaf.FSAFHead(
        in_channels=1, num_classes=1, strides=[8], box_bins=4, offset_normalizer=1, box_voting=True
    )
    with torch.no_grad():  # Each offset is 1 or 3, so a side is 16 ± 8 pixels from the centre.
        head.box_offsets.bias.copy_(torch.tensor([-math.inf, 0, -math.inf, 0]).repeat(4))
    (found,) = head.candidates(head(*[[torch.zeros(1, 1, 1, 1)]] * 2))
    assert found.spreads.tolist() == [[[8, 8, 8, 8]]]
    assert found.scores.item() == pytest.approx(0.01 / (1 + 8 / 32) ** 2)


@pytest.mark.parametrize("settings", [{"BOX_BINS": 8}, {"ANCHOR_BASED": False}], ids=str)
def test_it_is_refused_where_some_boxes_have_no_distribution(settings):
    keys = {f"MODEL.FSAF.{key}": x for key, x in (settings | {"BOX_VOTING": True}).items()}
    with pytest.raises(fsaf.UserError, match="BOX_VOTING must be False"):
        tiny_model(keys)
