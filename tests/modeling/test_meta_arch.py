"""The whole model, through Detectron2's model interface."""

import copy
import math

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer

from fsaf import UserError
from fsaf.config import default_config
from helpers import assert_same_detections, entry, gradients, lively, random_batch, tiny_model
from reference import nms

BRANCHES = {
    "both": {},
    "anchor-based": {"MODEL.FSAF.ANCHOR_FREE": False},
    "anchor-free": {"MODEL.FSAF.ANCHOR_BASED": False},
}
each_branch = pytest.mark.parametrize("branches", BRANCHES.values(), ids=BRANCHES)


def detect(model, seed=0):
    return model.eval()(random_batch(seed)[:1])[0]["instances"]


@pytest.mark.parametrize(
    ("branches", "names", "absent"),
    [
        ("both", {"loss_cls", "loss_box_reg", "loss_af_cls", "loss_af_box_reg"}, ()),
        ("anchor-based", {"loss_cls", "loss_box_reg"}, ("fsaf_head",)),
        ("anchor-free", {"loss_af_cls", "loss_af_box_reg"}, ("head.cls_score", "head.bbox_pred")),
    ],
)
def test_a_branch_that_is_off_has_no_loss_and_no_parameters(branches, names, absent):
    model = tiny_model(BRANCHES[branches])
    assert set(model(random_batch(0))) == names
    assert not [name for name in model.state_dict() if name.startswith(absent)]


def test_both_branches_go_through_one_nms():
    keep_all = {
        "MODEL.RETINANET.TOPK_CANDIDATES_TEST": 30,
        "MODEL.RETINANET.NMS_THRESH_TEST": 1.0,
        "TEST.DETECTIONS_PER_IMAGE": 10_000,
    }
    both = lively(tiny_model(keep_all | {"MODEL.RETINANET.NMS_THRESH_TEST": 0.1})).eval()
    images, _ = both.training_batch([entry([])])
    candidates = []
    for branch in ("anchor-based", "anchor-free"):
        alone = tiny_model(keep_all | BRANCHES[branch]).eval()
        alone.load_state_dict(both.state_dict(), strict=False)
        boxes, scores, classes = (x[0].tolist() for x in alone.find_candidates(images, 30)[:3])
        candidates.append([x for x in zip(scores, classes, boxes, strict=True) if x[0] > 0.05])
    joint = nms(candidates[0] + candidates[1], 0.1, 10_000)
    assert all(any(x in found for x in joint) for found in candidates)
    assert len(joint) < sum(len(nms(found, 0.1, 10_000)) for found in candidates)
    inside = [
        score for score, _, (x0, y0, x1, y1) in joint if min(x1, y1) > 0 and max(x0, y0) < 128
    ]
    assert both([entry([])])[0]["instances"].scores.tolist() == pytest.approx(inside)


@each_branch
def test_a_batch_without_objects_trains_as_background(branches):
    model = tiny_model(branches)
    losses = model([entry([]), entry([], size=(96, 160))])
    for name, loss in losses.items():
        assert loss == 0 if "box" in name else 0 < loss < 1
    assert all(gradient.isfinite().all() for gradient in gradients(model, losses).values())


def test_a_box_without_area_counts_as_no_box():
    box = [20, 30, 80, 90]
    with_empty = tiny_model()([entry([[50, 50, 50, 70], box, [9, 9, 3, 3]])])
    torch.testing.assert_close(with_empty, tiny_model()([entry([box])]))


@pytest.mark.parametrize(
    "bad", [entry([[1, 1, 9, 9]], [4]), entry([[1, 1, 9, 9]], [-1]), entry([[1, 1, math.nan, 9]])]
)
def test_a_bad_label_or_box_is_refused_with_its_file(bad):
    with pytest.raises(UserError, match=r"cat\.jpg"):
        tiny_model()([bad | {"file_name": "cat.jpg"}])


@pytest.mark.parametrize("selection", ["online", "heuristic"])
def test_a_huge_box_in_half_precision_stays_close_to_float32(selection):
    batch = [entry([[16, 16, 816, 816]], size=(832, 832))]
    settings = {"MODEL.FSAF.SELECTION": selection, "MODEL.FSAF.BOX_BIAS": 1.0}
    full, half = (
        tiny_model(settings | {"MODEL.FSAF.PRECISION": p}) for p in ("float32", "bfloat16")
    )
    with torch.no_grad():
        expected, losses = full(batch), half(batch)
        assert losses != expected
        torch.testing.assert_close(losses, expected, rtol=0.03, atol=0)
        levels = []
        for model in (full, half):
            images, objects = model.training_batch(batch)
            levels.append(
                model.fsaf_head.select_levels(model.predict_densely(images)[1], objects).levels
            )
        assert levels[0] == levels[1]


def test_nms_of_huge_boxes_in_half_precision():
    counts = []
    for precision in ("float32", "bfloat16"):
        settings = {"MODEL.FSAF.PRECISION": precision, "MODEL.RETINANET.IN_FEATURES": ["p5"]}
        model = tiny_model(settings | BRANCHES["anchor-free"]).eval()
        weights = model.fsaf_head.state_dict()
        weights["cls_logits.weight"].zero_(), weights["box_offsets.weight"].zero_()
        weights["cls_logits.bias"][0], weights["box_offsets.bias"][:] = 2, 3.125  # 800 pixels wide
        with torch.autocast("cpu", torch.float16):  # as under Detectron2's AMPTrainer
            counts.append(len(model([entry([], size=(128, 128))])[0]["instances"]))
    assert counts == [1, 1]


OTHER_VALUES = {
    "MODEL.FSAF.ANCHOR_BASED": False,
    "MODEL.FSAF.ANCHOR_FREE": False,
    "MODEL.FSAF.SELECTION": "heuristic",
    "MODEL.FSAF.EFFECTIVE_SCALE": 0.45,
    "MODEL.FSAF.IGNORE_SCALE": 0.0,
    "MODEL.FSAF.OFFSET_NORMALIZER": 2.0,
    "MODEL.FSAF.LOSS_WEIGHT": 1.0,
    "MODEL.FSAF.CLS_LOSS": "quality_focal",
    "MODEL.FSAF.BOX_LOSS": "giou",
    "MODEL.FSAF.BOX_LOSS_WEIGHT": 2.0,
    "MODEL.FSAF.BOX_BINS": 8,
    "MODEL.FSAF.BOTTOM_UP_PATH": True,
    "MODEL.FSAF.BOX_BIAS": 1.0,
    "MODEL.FSAF.CENTERNESS": True,
    "MODEL.FSAF.CELL_CENTER": 0.0,
    "MODEL.FSAF.RELU_BEFORE_P7": False,
    "MODEL.FSAF.CLIP_BEFORE_NMS": True,
    "MODEL.FSAF.PRECISION": "bfloat16",
    "MODEL.RETINANET.BBOX_REG_LOSS_TYPE": "giou",
    "MODEL.RETINANET.BBOX_REG_WEIGHTS": (2.0, 2.0, 2.0, 2.0),
    "MODEL.RETINANET.IOU_LABELS": [0, 0, 1],
    "MODEL.RETINANET.IOU_THRESHOLDS": [0.2, 0.3],
    "MODEL.RETINANET.SMOOTH_L1_LOSS_BETA": 0.5,
}
FOR_EACH_BRANCH = {
    "MODEL.RETINANET.FOCAL_LOSS_ALPHA": 0.5,
    "MODEL.RETINANET.FOCAL_LOSS_GAMMA": 1.0,
    "MODEL.RETINANET.IN_FEATURES": ["p3", "p4"],
    "MODEL.RETINANET.NMS_THRESH_TEST": 0.0,
    "MODEL.RETINANET.NORM": "GN",
    "MODEL.RETINANET.NUM_CLASSES": 5,
    "MODEL.RETINANET.NUM_CONVS": 2,
    "MODEL.RETINANET.PRIOR_PROB": 0.1,
    "MODEL.RETINANET.SCORE_THRESH_TEST": 0.99,
    "MODEL.RETINANET.TOPK_CANDIDATES_TEST": 2,
    "TEST.DETECTIONS_PER_IMAGE": 3,
}


def behaviour(settings):
    model = lively(tiny_model(settings))
    losses = [loss.item() for loss in model(random_batch(0, (20, 20))).values()]
    return losses, detect(model).scores.tolist()


def test_every_model_key_is_tried():
    sections = default_config().MODEL
    keys = {
        f"MODEL.{section}.{key}" for section in ("FSAF", "RETINANET") for key in sections[section]
    }
    tried_elsewhere = {"MODEL.FSAF.COMPILE", "MODEL.FSAF.CUDA_GRAPHS", "MODEL.FSAF.CLASS_NAMES"}
    tried_elsewhere |= {"MODEL.FSAF.BOX_VOTING", "MODEL.FSAF.LAYER_NORM"}  # in files of their own
    assert keys - {*OTHER_VALUES, *FOR_EACH_BRANCH} == tried_elsewhere
    assert behaviour({}) == behaviour({})


@pytest.mark.parametrize("key", OTHER_VALUES)
def test_each_key_changes_behaviour(key):
    assert behaviour({key: OTHER_VALUES[key]}) != behaviour({})


@pytest.mark.parametrize("branch", ["anchor-based", "anchor-free"])
@pytest.mark.parametrize("key", FOR_EACH_BRANCH)
def test_each_shared_key_reaches_both_branches(key, branch):
    assert behaviour(BRANCHES[branch] | {key: FOR_EACH_BRANCH[key]}) != behaviour(BRANCHES[branch])


@pytest.mark.parametrize(
    "settings",
    [
        {"MODEL.FSAF.ANCHOR_BASED": False, "MODEL.FSAF.ANCHOR_FREE": False},
        {"MODEL.FSAF.SELECTION": "Online"},
        {"MODEL.FSAF.EFFECTIVE_SCALE": 0.0},
        {"MODEL.FSAF.IGNORE_SCALE": 1.5},
        {"MODEL.FSAF.OFFSET_NORMALIZER": -4.0},
        {"MODEL.FSAF.LOSS_WEIGHT": math.nan},
        {"MODEL.FSAF.PRECISION": "float8"},
        {"MODEL.FSAF.COMPILE": "yes"},
        {"MODEL.RETINANET.BBOX_REG_LOSS_TYPE": "ciou"},
        {"MODEL.RETINANET.NUM_CONVS": 0},
        {"MODEL.RETINANET.IN_FEATURES": ["p2", "p3"]},
        {"MODEL.RETINANET.IN_FEATURES": ["p4", "p3"]},
        {"MODEL.ANCHOR_GENERATOR.SIZES": [[10], [20]]},
        {"MODEL.MASK_ON": True},
        {"VIS_PERIOD": 10},
    ],
    ids=str,
)
def test_a_value_that_cannot_be_honoured_is_refused_by_name(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        tiny_model(settings)


WITH_RES2 = {
    "MODEL.RESNETS.OUT_FEATURES": ["res2", "res3", "res4", "res5"],
    "MODEL.FPN.IN_FEATURES": ["res2", "res3", "res4", "res5"],
}


@pytest.mark.parametrize(("levels", "settings"), [(range(2, 8), WITH_RES2), (range(3, 6), {})])
def test_levels_can_be_added_and_removed(levels, settings):
    model = lively(
        tiny_model(settings | {"MODEL.RETINANET.IN_FEATURES": [f"p{n}" for n in levels]})
    )
    assert model.fsaf_head.strides == tuple(2**n for n in levels)
    squares = [anchors[1].tolist() for anchors in model.anchor_generator.cell_anchors]
    assert squares == [[-(2 ** (n + 1))] * 2 + [2 ** (n + 1)] * 2 for n in levels]
    assert all(0 < loss < math.inf for loss in model(random_batch(0)).values())
    assert len(detect(model)) > 0


@pytest.mark.parametrize(
    "source",
    [
        {"MODEL.RETINANET.NUM_CLASSES": 5},
        BRANCHES["anchor-based"],
        {"MODEL.RETINANET.NUM_CONVS": 2},
    ],
    ids=["other shape", "missing", "larger network"],
)
def test_after_a_load_that_did_not_fit_it_predicts_only_once_trained(source, tmp_path):
    torch.save(tiny_model(source).state_dict(), tmp_path / "other.pth")
    model = tiny_model()
    DetectionCheckpointer(model).load(str(tmp_path / "other.pth"))
    with torch.no_grad():
        model(random_batch(0))  # A validation loss is not training.
    for guarded in (model, copy.deepcopy(model)):
        with pytest.raises(UserError, match="refuses to predict"):
            detect(guarded)
    model.train()(random_batch(0))
    assert len(detect(model)) == 0


@pytest.mark.parametrize(
    ("layer", "anchor_free"), [("head.cls_score", False), ("fsaf_head.cls_logits", True)]
)
def test_a_detection_tells_its_branch_and_level(layer, anchor_free):
    model = tiny_model({"MODEL.RETINANET.NMS_THRESH_TEST": 1.0, "TEST.DETECTIONS_PER_IMAGE": 999})
    model.state_dict()[f"{layer}.bias"][0] = 3  # one output, at every cell
    found = model.eval()([entry([])])[0]["instances"]
    assert found.pred_anchor_free.unique().tolist() == [anchor_free]
    assert found.pred_levels.bincount().tolist() == [0, 0, 0, 256, 64, 16, 4, 1]


def test_a_copy_is_a_model_of_its_own():
    model = lively(tiny_model())
    twin, expected = copy.deepcopy(model), detect(model)
    model.load_state_dict(
        {name: 0 * x for name, x in model.state_dict().items() if "fpn" in name}, strict=False
    )
    assert_same_detections(detect(twin), expected)


def test_diverged_weights_are_an_error_and_not_an_empty_image():
    model = tiny_model()
    model.state_dict()["backbone.fpn_lateral5.bias"].fill_(math.nan)
    with pytest.raises(FloatingPointError):
        detect(model)
