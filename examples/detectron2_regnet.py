"""An anchor-free Detectron2 model of one's own: a RegNet, levels P2 to P6, and one shared tower."""

from detectron2.modeling import FPN
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from detectron2.modeling.backbone.regnet import RegNet, ResBottleneckBlock, SimpleStem
from detectron2.modeling.meta_arch.dense_detector import DenseDetector
from torch import nn

import fsaf


class Head(nn.Module):
    def __init__(self, channels, num_classes, strides):
        super().__init__()
        conv = nn.Conv2d(channels, channels, 3, padding=1)
        self.tower = nn.Sequential(conv, nn.GroupNorm(4, channels), nn.ReLU())
        self.fsaf = fsaf.FSAFHead(
            in_channels=channels, num_classes=num_classes, strides=strides, loss_weight=1.0
        )

    def forward(self, pyramid):
        features = [self.tower(level) for level in pyramid]
        return self.fsaf(features, features)


class RegNetFSAF(DenseDetector):
    def __init__(self, num_classes, channels=32):
        stages = ["s1", "s2", "s3", "s4"]
        shape = {"stem_width": 16, "depth": 6, "w_a": 24, "w_0": 16, "w_m": 2, "group_width": 8}
        regnet = RegNet(
            stem_class=SimpleStem, block_class=ResBottleneckBlock, out_features=stages, **shape
        )
        backbone = FPN(regnet, stages, channels, top_block=LastLevelMaxPool())
        strides = [level.stride for level in backbone.output_shape().values()]
        head = Head(channels, num_classes, strides)
        super().__init__(backbone, head, pixel_mean=[128.0] * 3, pixel_std=[64.0] * 3)

    def forward_training(self, images, features, predictions, gt_instances):
        boxes = [instances.gt_boxes.tensor for instances in gt_instances]
        objects = fsaf.Objects.pad(boxes, [instances.gt_classes for instances in gt_instances])
        return self.head.fsaf.compute_losses(predictions, objects)

    def forward_inference(self, images, features, predictions):
        return self.head.fsaf.detect(predictions, images.image_sizes)
