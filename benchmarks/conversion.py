"""Checks `fsaf convert` against the real MMDetection, with weights trained briefly there.

    ./run python benchmarks/conversion.py DATA --mmdetection PYTHON

PYTHON belongs to an environment that has MMDetection 3.3; docs/speed.md says how to make one.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from fsaf.cli import main as command
from fsaf.data import load_dataset
from fsaf.data.formats.coco import as_coco
from fsaf.files import write_json
from fsaf.inference.loading import load_model


def compare(folder: Path) -> None:
    settings = {"MODEL.FSAF.PRECISION": "float32", "MODEL.DEVICE": "cpu"}
    model = load_model(folder / "ours.pth", settings).model
    counts, box_error, score_error = [0, 0], 0.0, 0.0
    for bgr, boxes, scores, classes in torch.load(folder / "detections.pth", map_location="cpu"):
        ours = model([{"image": bgr.flip(0)}])[0]["instances"]
        counts = [counts[0] + len(scores), counts[1] + len(ours)]
        distances = (boxes[:, None] - ours.pred_boxes.tensor).abs().amax(-1)
        nearest = distances.masked_fill(classes[:, None] != ours.pred_classes, torch.inf).min(1)
        box_error = max(box_error, float(nearest.values.max()))
        score_error = max(score_error, float((scores - ours.scores[nearest.indices]).abs().max()))
    print(f"Detections: {counts[0]} in MMDetection, {counts[1]} here.")
    print(f"Greatest difference: {box_error:.4f} pixels, {score_error:.1e} in score.")
    if counts[0] != counts[1] or box_error > 0.1 or score_error > 1e-4:
        raise SystemExit("They differ.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--mmdetection", required=True, metavar="PYTHON")
    parser.add_argument("--steps", default="60")
    parser.add_argument("--keep", metavar="DIR", help="work here, and leave the files")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, split = Path(args.keep or scratch), load_dataset(args.data).usable("train")
        write_json(folder / "train.json", as_coco(split.images, split.category_ids))
        backbone = load_file(hf_hub_download("timm/resnet50.tv_in1k", "model.safetensors"))
        torch.save(backbone, folder / "backbone.pth")
        peer = [args.mmdetection, Path(__file__).with_name("conversion_peer.py")]
        subprocess.run([*peer, folder / "train.json", "/", folder, args.steps], check=True)
        command(["convert", str(folder / f"iter_{args.steps}.pth"), str(folder / "ours.pth")])
        compare(folder)


if __name__ == "__main__":
    main()
