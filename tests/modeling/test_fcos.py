"""The wrapper adds a config and guards to Detectron2's FCOS, and changes none of its results."""

import pytest
import torch
from detectron2.modeling import build_backbone
from detectron2.modeling.meta_arch.fcos import FCOS, FCOSHead
from detectron2.utils.events import EventStorage

from helpers import (
    assert_same_detections,
    entry,
    gradients,
    lively,
    random_batch,
    tiny_config,
    tiny_model,
)

PLAIN = {"MODEL.RETINANET.NORM": ""}


@pytest.fixture(autouse=True)
def _storage():
    with EventStorage():
        yield


def test_it_equals_detectron2s_class():
    ours, cfg = lively(tiny_model(PLAIN, "fcos_R_50_FPN_1x")), tiny_config()
    backbone = build_backbone(cfg)
    shapes = list(backbone.output_shape().values())
    theirs = FCOS(
        backbone=backbone,
        head=FCOSHead(input_shape=shapes, conv_dims=[16], num_classes=4),
        num_classes=4,
        test_score_thresh=0.05,
        pixel_mean=cfg.MODEL.PIXEL_MEAN,
        pixel_std=cfg.MODEL.PIXEL_STD,
    )
    theirs.load_state_dict(ours.state_dict())
    batch = random_batch(0)
    torch.testing.assert_close(ours(batch), theirs(batch))
    with torch.no_grad():
        assert_same_detections(
            *(model.eval()(batch)[0]["instances"] for model in (ours, theirs)), 1e-2
        )


def test_without_centerness_the_score_is_the_class_score():
    model = tiny_model(name="fcos_no_centerness_R_50_FPN_1x")
    assert set(model(random_batch(0))) == {"loss_fcos_cls", "loss_fcos_loc"}
    weights = model.state_dict()
    assert not [name for name in weights if "ctrness" in name]
    weights["head.cls_score.weight"].zero_(), weights["head.bbox_pred.bias"].fill_(1)
    weights["head.cls_score.bias"].copy_(torch.tensor([0.04, 0.06, 0.01, 0.01]).logit())
    model.max_detections_per_image = 10_000
    found = model.eval()([entry([])])[0]["instances"]
    assert found.pred_classes.unique().tolist() == [1]
    assert found.scores.tolist() == pytest.approx([0.06] * len(found), rel=1e-4)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_an_image_without_objects_trains_as_background(precision):
    model = tiny_model({"MODEL.FSAF.PRECISION": precision}, "fcos_R_50_FPN_1x")
    losses = model([entry([])])
    assert losses["loss_fcos_cls"] > losses["loss_fcos_loc"] == losses["loss_fcos_ctr"] == 0
    assert all(gradient.isfinite().all() for gradient in gradients(model, losses).values())
