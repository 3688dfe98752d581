import cv2
import torch
from detectron2.structures import Boxes, Instances

import fsaf
from fsaf.inference import as_detector
from helpers import assert_same_detections, tiny_config


class FindsTheWhiteBox(torch.nn.Module):
    """Each view's detection gets a class of its own, so that NMS keeps them all."""

    def __init__(self):
        super().__init__()
        self.views = []

    def forward(self, inputs):
        outputs = []
        for entry in inputs:
            white = (entry["image"][0] > 127).nonzero()
            corners = torch.cat([white.amin(0).flip(0), white.amax(0).flip(0) + 1])
            found = Instances(
                (entry["height"], entry["width"]),
                pred_boxes=Boxes(corners[None] * entry["height"] / entry["image"].shape[1]),
                scores=torch.ones(1),
                pred_classes=torch.tensor([len(self.views)]),
            )
            self.views.append((*entry["image"].shape[1:], found.pred_boxes.tensor[0, 0].item()))
            outputs.append({"instances": found})
        return outputs


def test_every_size_and_flip_comes_back_to_the_original_image():
    cfg = tiny_config(
        {"TEST.AUG.ENABLED": True, "TEST.AUG.MIN_SIZES": (50, 200, 900), "TEST.AUG.MAX_SIZE": 600}
    )
    image, model = torch.zeros(3, 100, 200, dtype=torch.uint8), FindsTheWhiteBox()
    image[:, 20:60, 30:80] = 255
    found = as_detector(cfg, model)([{"image": image}])[0]["instances"]
    assert model.views == [(h, 2 * h, left) for h in (50, 200, 300) for left in (30, 120)]
    assert found.pred_boxes.tensor.tolist() == [[30, 20, 80, 60]] * 6


def test_with_flips_a_mirrored_image_gives_mirrored_detections(run, scenes):
    predictor = fsaf.Predictor(
        run, settings={"TEST.AUG.ENABLED": True, "TEST.AUG.MIN_SIZES": [128]}
    )
    image = cv2.imread(str(scenes / "val/0001.png"))
    found, mirrored = predictor([image, image[:, ::-1]])
    x0, y0, x1, y1 = mirrored.pred_boxes.tensor.T
    mirrored.pred_boxes = Boxes(torch.stack([128 - x1, y0, 128 - x0, y1], 1))
    assert_same_detections(found, mirrored, 1e-2)


def test_evaluating_leaves_the_models_mode_as_it_was(on_scenes):
    trainer = fsaf.Trainer(
        tiny_config(on_scenes | {"TEST.AUG.ENABLED": True, "TEST.AUG.MIN_SIZES": [64]})
    )
    for training in (True, False):
        trainer.test(trainer.cfg, trainer.model.train(training))
        assert trainer.model.training == training
