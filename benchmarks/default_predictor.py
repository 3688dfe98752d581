"""Scores a run through Detectron2's `DefaultPredictor` and pycocotools, as a user's program would.

./run python benchmarks/default_predictor.py RUN_FOLDER COCO_FILE
"""

import sys
from pathlib import Path

import numpy as np
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import fsaf
from fsaf.console import speaking
from fsaf.data import read_image


@speaking()
def main(run: Path, annotations: Path) -> None:
    cfg = get_cfg()
    fsaf.add_fsaf_config(cfg)
    cfg.merge_from_file(run / "config.yaml")
    cfg.MODEL.WEIGHTS, cfg.MODEL.FSAF.COMPILE = str(run / "model_final.pth"), "auto"
    predictor, truth, rows = DefaultPredictor(cfg), COCO(annotations), []
    truth.dataset.setdefault("info", {})
    ids = {category["name"]: number for number, category in truth.cats.items()}
    for number, image in truth.imgs.items():
        file = next(annotations.parent.rglob(image["file_name"]))
        found = predictor(read_image(file))["instances"].to("cpu")
        for (x, y, right, bottom), score, k in zip(
            found.pred_boxes.tensor.tolist(), found.scores.tolist(), found.pred_classes, strict=True
        ):
            category = ids[cfg.MODEL.FSAF.CLASS_NAMES[k]]
            rows.append([number, x, y, right - x, bottom - y, score, category])
    if not rows:
        sys.exit("The model detected nothing.")
    scoring = COCOeval(truth, truth.loadRes(np.array(rows)), "bbox")
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    path = predictor.model.fast_prediction.path
    route = f"{path.route}, with {path.graphs} graphs" if path else "eager code"
    print(f"{len(rows)} detections in {len(truth.imgs)} images, on {route}.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
