"""The examples learn: each overfits one image, and then finds its objects."""

import subprocess
import sys

import torch
from torchvision.models.detection import RetinaNet, retinanet_resnet50_fpn
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import box_iou
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

import fsaf
from detectron2_regnet import RegNetFSAF
from helpers import ROOT, entry
from torchvision_retinanet import RetinaNetWithFSAF

BOXES, CLASSES = [[6, 8, 30, 28], [34, 20, 58, 60]], [0, 1]


def one_scene():
    image = torch.zeros(3, 64, 64)
    for (x0, y0, x1, y1), label in zip(BOXES, CLASSES, strict=True):
        image[label, y0:y1, x0:x1] = 1
    return image


def overfit(model, losses, steps, rate):
    optimizer = torch.optim.Adam(
        [p for p in model.parameters() if p.requires_grad], rate, fused=True
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        sum(losses().values()).backward()
        optimizer.step(), schedule.step()
    model.eval()


def assert_found(boxes, classes):
    order = classes[:2].argsort()
    assert classes[order].tolist() == CLASSES
    assert box_iou(boxes[order], torch.tensor(BOXES)).diag().min() > 0.7


def test_on_torchvisions_retinanet():
    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(
        backbone_name="resnet18",
        weights=None,
        trainable_layers=0,
        returned_layers=[2, 3, 4],
        extra_blocks=LastLevelP6P7(256, 256),
    )
    model = RetinaNetWithFSAF(RetinaNet(backbone, num_classes=2, min_size=64))
    targets = [{"boxes": torch.tensor(BOXES).float(), "labels": torch.tensor(CLASSES)}]
    overfit(model, lambda: model([one_scene()], targets), 70, 3e-4)
    with torch.no_grad():
        (joint,) = model([one_scene()])
        model.retinanet.score_thresh = 1  # leaves the anchor-free branch alone
        (anchor_free,) = model([one_scene().repeat_interleave(2, 1).repeat_interleave(2, 2)])
    assert_found(joint["boxes"], joint["labels"])
    assert_found(anchor_free["boxes"] / 2, anchor_free["labels"])


def test_torchvisions_own_losses_and_detections_are_untouched():
    torch.manual_seed(0)
    options = {"num_classes": 2, "min_size": 64, "score_thresh": 0.001}
    model = RetinaNetWithFSAF(retinanet_resnet50_fpn(weights_backbone=None, **options))
    targets = [{"boxes": torch.tensor(BOXES).float(), "labels": torch.tensor(CLASSES)}]
    with torch.no_grad():
        losses, expected = model([one_scene()], targets), model.retinanet([one_scene()], targets)
        assert set(losses) - set(expected) == {"loss_af_cls", "loss_af_box_reg"}
        torch.testing.assert_close({name: losses[name] for name in expected}, expected)
        model.eval().fsaf_head.cls_logits.bias.fill_(-99)
        (found,), (own,) = model([one_scene()]), model.retinanet([one_scene()])
    assert len(own["scores"]) > 0
    torch.testing.assert_close(found["scores"], own["scores"])


def test_on_a_regnet_with_p2_to_p6():
    torch.manual_seed(0)
    model = RegNetFSAF(num_classes=2)
    assert model.head.fsaf.strides == (4, 8, 16, 32, 64)
    batch = [entry(BOXES, CLASSES, (64, 64)) | {"image": 255 * one_scene()}] * 2
    overfit(model, lambda: model(batch), 120, 3e-3)
    found = model(batch)[0]["instances"]
    assert_found(found.pred_boxes.tensor, found.pred_classes)


def test_a_rule_of_ones_own_trains_and_its_checkpoint_predicts_without_it(scenes, tmp_path):
    command = [sys.executable, ROOT / "examples/selection_rule.py", "train", scenes]
    command += ["--config", "fsaf_demo", "--epochs", "1", "--output", tmp_path]
    subprocess.run([*command, "MODEL.FSAF.SELECTION", "best_box"], check=True)
    predictor = fsaf.Predictor(tmp_path, threshold=0)
    assert predictor.cfg.MODEL.FSAF.SELECTION == "best_box"
    assert len(predictor(scenes / "val/0001.png")) == 100
