"""With the same weights, the anchor-based branch is Detectron2's RetinaNet."""

import pytest
import torch
from detectron2.modeling import RetinaNet, build_model
from detectron2.utils.events import EventStorage

from fsaf.config import load_config
from fsaf.modeling import structures
from helpers import (
    assert_same_detections,
    entry,
    gradients,
    lively,
    random_batch,
    tiny_config,
    tiny_model,
)

ALONE = {"MODEL.FSAF.ANCHOR_FREE": False}


def pair(settings):
    ours = lively(tiny_model(settings))
    theirs = build_model(tiny_config(settings | {"MODEL.META_ARCHITECTURE": "RetinaNet"}))
    assert type(theirs) is RetinaNet
    theirs.load_state_dict({k: v for k, v in ours.state_dict().items() if "fsaf_head" not in k})
    return ours, theirs


def assert_same_losses(ours, theirs, batch):
    with EventStorage():
        expected = theirs(batch)
    losses = {name: loss for name, loss in ours(batch).items() if name in expected}
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-6)
    return losses, expected


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "MODEL.RETINANET.SMOOTH_L1_LOSS_BETA": 0.3,
            "MODEL.RETINANET.BBOX_REG_WEIGHTS": (2, 3, 4, 5),
        },
        {"MODEL.RETINANET.BBOX_REG_LOSS_TYPE": "giou", "MODEL.ANCHOR_GENERATOR.OFFSET": 0.5},
        {"MODEL.RETINANET.IOU_THRESHOLDS": [0.3], "MODEL.RETINANET.IOU_LABELS": [0, 1]},
        {"MODEL.RETINANET.FOCAL_LOSS_ALPHA": -1, "MODEL.RETINANET.FOCAL_LOSS_GAMMA": 1.5},
        {"MODEL.RETINANET.NORM": "BN"},
    ],
    ids=str,
)
def test_losses_and_gradients_over_several_steps(settings):
    ours, theirs = pair(settings | ALONE)
    for seed, counts in enumerate([(5, 3), (0, 40), (0, 0), (1, 1)]):  # the normaliser carries over
        losses, expected = assert_same_losses(ours, theirs, random_batch(seed, counts))
        torch.testing.assert_close(
            gradients(ours, losses), gradients(theirs, expected), rtol=1e-2, atol=1e-3
        )


@pytest.mark.parametrize("pairs_per_group", [2**25, 30_000])
def test_small_and_repeated_objects_tie_as_in_detectron2(pairs_per_group, monkeypatch):
    monkeypatch.setattr(structures, "PAIRS_PER_GROUP", pairs_per_group)
    ours, theirs = pair({})
    boxes = [[7.3 * n, 5.1 * n, 7.3 * n + 3, 5.1 * n + 4] for n in range(15)] + [
        [20, 20, 60, 70]
    ] * 12
    assert_same_losses(ours, theirs, [entry(boxes, [n % 4 for n in range(27)])])


@pytest.mark.parametrize("settings", [{}, {"MODEL.RETINANET.TOPK_CANDIDATES_TEST": 7}], ids=str)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_detections(settings, dtype):
    ours, theirs = (model.eval() for model in pair(settings | ALONE))
    batch = [{"image": x["image"].to(dtype), "height": 300, "width": 200} for x in random_batch(0)]
    with torch.no_grad():
        for found, expected in zip(ours(batch), theirs(batch), strict=True):
            assert found["instances"].image_size == (300, 200)
            assert_same_detections(found["instances"], expected["instances"], 1e-2)


def test_the_papers_model_has_retinanets_names_and_four_more():
    ours = build_model(load_config("fsaf_R_50_FPN_1x")).state_dict()
    theirs = build_model(load_config("fsaf_R_50_FPN_1x", ["MODEL.META_ARCHITECTURE", "RetinaNet"]))
    assert {name: tuple(x.shape) for name, x in ours.items()} == {
        **{name: tuple(x.shape) for name, x in theirs.state_dict().items()},
        "fsaf_head.cls_logits.weight": (80, 256, 3, 3),
        "fsaf_head.cls_logits.bias": (80,),
        "fsaf_head.box_offsets.weight": (4, 256, 3, 3),
        "fsaf_head.box_offsets.bias": (4,),
    }
