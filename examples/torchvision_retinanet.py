"""FSAF's anchor-free branch on torchvision's RetinaNet, trained jointly and merged in one NMS."""

import torch
from torchvision.ops import batched_nms

import fsaf


class RetinaNetWithFSAF(torch.nn.Module):
    """Takes and returns what torchvision's RetinaNet does."""

    def __init__(self, retinanet, strides=(8, 16, 32, 64, 128)):
        super().__init__()
        self.retinanet = retinanet
        self.fsaf_head = fsaf.FSAFHead(
            in_channels=retinanet.backbone.out_channels,
            num_classes=retinanet.head.classification_head.num_classes,
            strides=strides,
        )

    def forward(self, images, targets=None):
        net, sizes = self.retinanet, [image.shape[-2:] for image in images]
        images, targets = net.transform(images, targets)
        pyramid = list(net.backbone(images.tensors).values())
        # RetinaNet's head keeps its towers' outputs to itself; hooks collect them as it runs.
        cls_tower, box_tower = net.head.classification_head.conv, net.head.regression_head.conv
        cls_features, box_features = [], []
        with (
            cls_tower.register_forward_hook(lambda _, __, x: cls_features.append(x)),
            box_tower.register_forward_hook(lambda _, __, x: box_features.append(x)),
        ):
            outputs = net.head(pyramid)
        predictions = self.fsaf_head(cls_features, box_features)
        anchors = net.anchor_generator(images, pyramid)

        if self.training:
            objects = fsaf.Objects.pad(
                [t["boxes"] for t in targets], [t["labels"] for t in targets]
            )
            anchor_free = self.fsaf_head.compute_losses(predictions, objects)
            return net.compute_loss(targets, outputs, anchors) | anchor_free

        per_cell = net.anchor_generator.num_anchors_per_location()[0]
        counts = [per_cell * count for count in predictions.cells.level_counts]
        outputs = {name: x.split(counts, 1) for name, x in outputs.items()}
        found = net.postprocess_detections(
            outputs, [a.split(counts) for a in anchors], images.image_sizes
        )
        for own, ours in zip(
            found, self.fsaf_head.detect(predictions, images.image_sizes), strict=True
        ):
            added = {
                "boxes": ours.pred_boxes.tensor,
                "scores": ours.scores,
                "labels": ours.pred_classes,
            }
            both = {name: torch.cat([own[name], x]) for name, x in added.items()}
            kept = batched_nms(*both.values(), net.nms_thresh)[: net.detections_per_img]
            own.update({name: x[kept] for name, x in both.items()})
        return net.transform.postprocess(found, images.image_sizes, sizes)
