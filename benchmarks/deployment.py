"""A trained model's AP in each way that it can be put to work: the table in docs/prediction.md.

    ./run python benchmarks/deployment.py MODEL DATA --tile 600

The mosaic is the split's images side by side, unscaled, in rows at least 6,000 pixels wide.
"""

import argparse
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import torch
from detectron2.structures import Boxes, Instances

import fsaf
from fsaf.data import read_image, source_of
from fsaf.data.augmentation import Resize
from fsaf.evaluation.metrics import coco_figures, curves, match
from fsaf.evaluation.tables import Detections, Truth, read_truth

MOSAIC_WIDTH = 6400
LOWEST = 0.05  # evaluation's threshold
FLOAT32 = {"MODEL.FSAF.PRECISION": "float32"}


def ap(truth: Truth, found: list[Instances], cap: int = 100) -> float:
    corners = torch.cat([x.pred_boxes.tensor for x in found]).double().numpy()
    detections = Detections(
        np.repeat(np.arange(len(found)), [len(x) for x in found]),
        torch.cat([x.pred_classes for x in found]).numpy(),
        np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]),
        torch.cat([x.scores for x in found]).numpy(),
    )
    return coco_figures(*curves(match(truth, detections, cap)))["AP"]


def mosaic(truth: Truth, images: list[np.ndarray]) -> tuple[Truth, np.ndarray]:
    places, x, y, bottom = np.zeros((len(images), 4), int), 0, 0, 0
    for index in sorted(range(len(images)), key=lambda index: len(images[index])):
        height, width, _ = images[index].shape
        if x and x + width > MOSAIC_WIDTH:
            x, y = 0, bottom
        places[index, :2], x, bottom = (x, y), x + width, y + height
    canvas = np.zeros((bottom, max(MOSAIC_WIDTH, x), 3), np.uint8)
    for (x, y, *_), image in zip(places, images, strict=True):
        canvas[y : y + len(image), x : x + image.shape[1]] = image
    boxes = truth.boxes + places[truth.images]
    return truth._replace(records=[{}], images=0 * truth.images, boxes=boxes), canvas


def in_onnx(
    session: onnxruntime.InferenceSession, image: np.ndarray, resize: Callable[..., np.ndarray]
) -> Instances:
    metadata = session.get_modelmeta().custom_metadata_map
    rule = Resize(int(metadata["min_size"]), int(metadata["max_size"])).get_transform(image)
    outputs = session.run(None, {"images": resize(rule, image)[None]})
    boxes, scores, classes = (torch.from_numpy(output[0]) for output in outputs)
    found = Instances(
        (rule.h, rule.w), pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes
    )
    found.pred_boxes.scale(rule.w / rule.new_w, rule.h / rule.new_h)
    return found[scores > 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--tile", type=int, required=True, help="the images' usual shorter side")
    parser.add_argument("--mosaic", metavar="FILE", help="also save the mosaic")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    plain = fsaf.Predictor(args.model, LOWEST, FLOAT32)
    truth = read_truth(source_of(plain.cfg, args.data, "val").name)
    images = [read_image(record["file_name"]) for record in truth.records]

    def row(name: str, value: float) -> None:
        print(f"| {name} | {value:.2f} |", flush=True)

    print("| How | AP |\n|---|---|")
    row("One by one, in float32", ap(truth, [plain(image) for image in images]))
    for precision in ("auto", "bfloat16"):
        fast = fsaf.Predictor(args.model, LOWEST, {"MODEL.FSAF.PRECISION": precision})
        row(f"In batches, with `PRECISION {precision}`", ap(truth, fast([*images])))
    with tempfile.TemporaryDirectory() as scratch:
        file = fsaf.export(args.model, Path(scratch, "model.onnx"))
        session = onnxruntime.InferenceSession(file)
    resizers = {
        "the same resizing": lambda rule, x: rule.apply_image(x),
        "OpenCV's `INTER_AREA`": lambda rule, x: cv2.resize(
            x, (rule.new_w, rule.new_h), interpolation=cv2.INTER_AREA
        ),
    }
    for name, resize in resizers.items():
        row(f"ONNX, with {name}", ap(truth, [in_onnx(session, x, resize) for x in images]))

    joined, canvas = mosaic(truth, images)
    if args.mosaic:
        cv2.imwrite(args.mosaic, canvas)
    name, cap = f"A mosaic of {canvas.shape[1]:,} × {len(canvas):,} pixels", 100 * len(images)
    row(f"{name}, whole", ap(joined, [plain(canvas)], cap))
    tiled = fsaf.Predictor(args.model, LOWEST, FLOAT32, tile=args.tile)
    row(f"The same with `--tile {args.tile}`", ap(joined, [tiled(canvas)], cap))


if __name__ == "__main__":
    main()
