"""Our evaluator beside the reference, and its account of mistakes beside one made by hand."""

import contextlib
import io
import json
import uuid
from unittest.mock import patch

import numpy as np
import pytest
import torch
from detectron2.data.datasets import register_coco_instances
from detectron2.structures import Boxes, Instances
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from fsaf.evaluation import Evaluator, crowds
from fsaf.evaluation.tables import Detections, Truth
from fsaf.report.mistakes import lay_out

FIGURES = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR", "ARs", "ARm", "ARl"]
IDS = [3, 7, 90]


def evaluate(folder, annotations, detections, images=(5,), threshold=None):
    """`detections` are (image, class, x, y, width, height, score)."""
    content = {
        "info": {},
        "images": [{"id": n, "file_name": f"{n}.png", "width": 400, "height": 400} for n in images],
        "annotations": [{"id": n, "iscrowd": 0} | a for n, a in enumerate(annotations, 1)],
        "categories": [{"id": n, "name": f"class {n}"} for n in IDS],
    }
    (folder / "truth.json").write_text(json.dumps(content))
    register_coco_instances(name := uuid.uuid4().hex, {}, folder / "truth.json", str(folder))
    evaluator = Evaluator(name, folder, threshold=threshold)
    rows = torch.tensor(detections, dtype=torch.float32).view(-1, 7)
    for image in images:
        own = rows[rows[:, 0] == image]
        boxes = Boxes(torch.cat([own[:, 2:4], own[:, 2:4] + own[:, 4:6]], 1))
        found = Instances(
            (400, 400), pred_boxes=boxes, scores=own[:, 6], pred_classes=own[:, 1].long()
        )
        evaluator.process([{"image_id": image}], [{"instances": found}])
    return evaluator.evaluate()["bbox"], json.loads((folder / "analysis.json").read_text())


@settings(max_examples=15)
@given(st.integers(0, 10**6))
@pytest.mark.parametrize("most_pairs", [2**20, 50], ids=["whole", "in pieces"])
def test_the_twelve_figures_are_pycocotools(tmp_path_factory, most_pairs, seed):
    chance, folder, images = (
        np.random.default_rng(seed),
        tmp_path_factory.mktemp("c"),
        (9, 2, 40, 5),
    )
    annotations, detections = [], []
    for _ in range(chance.integers(1, 60)):
        image, k = int(chance.choice(images[:3])), int(chance.integers(3))
        box = np.append(chance.uniform(0, 150, 2), 2 ** chance.uniform(3, 8, 2))
        annotations.append(
            {
                "image_id": image,
                "category_id": IDS[k],
                "bbox": box.tolist(),
                "area": box[2] * box[3] * chance.uniform(0.3, 1),  # as of a mask
                "iscrowd": int(chance.random() < 0.1),
            }
        )
        for _ in range(chance.integers(1, 15)):
            where = image if chance.random() < 0.9 else 5
            label, tied_score = k if chance.random() < 0.8 else 0, chance.integers(1, 9) / 10
            detections.append([where, label, *(box * chance.uniform(0.85, 1.15, 4)), tied_score])
    with patch.multiple(crowds, MOST_PAIRS=most_pairs, BLOCK=4):
        scores, analysis = evaluate(folder, annotations, detections, images)

    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(folder / "truth.json")
        reference = COCOeval(
            truth, truth.loadRes(str(folder / "coco_instances_results.json")), "bbox"
        )
        reference.evaluate()
        reference.accumulate()
        reference.summarize()
    expected = np.where(reference.stats < 0, np.nan, 100 * reference.stats)
    assert [scores[key] for key in FIGURES] == pytest.approx(expected, abs=1e-9, nan_ok=True)
    # Each object stands once in the confusion matrix.
    objects = sum(count for true, _, count in analysis["confusion"] if true >= 0)
    assert objects == sum(not a["iscrowd"] for a in annotations)


def test_each_kind_of_mistake_and_the_best_threshold(tmp_path):
    annotations = [
        {"image_id": 5, "category_id": 3, "bbox": [30 * n, 0, 20, 20], "area": 400}
        for n in range(9)
    ]
    annotations += [{"image_id": 5, "category_id": 3, "bbox": [0, 200, 99, 99], "iscrowd": 1}]
    detections = [
        [5, 0, 0, 0, 20, 20, 0.95],  # right
        [5, 0, 1, 0, 20, 20, 0.9],  # a second box on it
        [5, 1, 30, 0, 20, 20, 0.9],  # of the wrong class
        [5, 0, 60, 10, 20, 20, 0.9],  # with an IoU of a third; its object stays unseen
        [5, 2, 300, 300, 20, 20, 0.9],  # on nothing
        [5, 0, 10, 210, 20, 20, 0.9],  # in the crowd
        *([5, 0, 30 * n, 0, 20, 20, 0.6] for n in range(3, 8)),  # right
        *([5, 0, 30 * n, 100, 20, 20, 0.2] for n in range(9)),  # on nothing
        [5, 0, 240, 0, 20, 20, 0.1],  # right, but not worth the nine above
    ]
    scores, analysis = evaluate(tmp_path, annotations, detections)
    assert (scores["F1_threshold"], scores["F1"]) == pytest.approx((0.4, 100 * 2 * 6 / (10 + 9)))
    assert (analysis["precision"], analysis["recall"]) == pytest.approx((6 / 10, 6 / 9))
    once = ["wrong_class", "duplicate", "misplaced", "background", "low_score", "unseen"]
    assert analysis["kinds"] == {"hit": 6} | dict.fromkeys(once, 1)
    assert sorted(analysis["confusion"]) == [
        [-1, 0, 2],
        [-1, 2, 1],
        [0, -1, 2],
        [0, 0, 6],
        [0, 1, 1],
    ]
    drawn = {box["kind"]: box["box"] for box in analysis["worst"][0]["boxes"]}
    assert (drawn["unseen"], drawn["low_score"]) == ([60, 0, 20, 20], [240, 0, 20, 20])


def test_a_given_threshold_tunes_nothing_and_each_class_gets_its_figures(tmp_path):
    annotations = [
        {"image_id": 5, "category_id": k, "bbox": [30 * n, 0, 20, 20], "area": 400}
        for n, k in enumerate([3, 3, 3, 3, 7])
    ]
    detections = [[5, 0, 0, 0, 20, 20, 0.9], [5, 0, 0, 99, 20, 20, 0.8], [5, 0, 30, 0, 20, 20, 0.3]]
    tuned, _ = evaluate(tmp_path, annotations, detections)
    scores, analysis = evaluate(tmp_path, annotations, detections, threshold=0.5)
    assert (tuned["F1"], tuned["AP"]) == pytest.approx((100 * 4 / 8, scores["AP"]))
    assert (scores["F1_threshold"], scores["F1"]) == pytest.approx((0.5, 100 * 2 / 7))
    assert (analysis["precision"], analysis["recall"]) == pytest.approx((1 / 2, 1 / 5))
    assert (analysis["kinds"]["low_score"], analysis["threshold_is_given"]) == (1, True)
    rows = {
        row["name"]: [row[key] for key in ("precision", "recall", "ap50")]
        for row in lay_out(analysis)["classes"]
    }
    # Precision is 1 at 26 of COCO's 101 recalls, and 2/3 at the next 25.
    assert rows["class 3"] == pytest.approx([50, 25, 100 * (26 + 25 * 2 / 3) / 101], abs=0.01)
    assert (rows["class 7"], rows["class 90"]) == ([None, 0, 0], [None] * 3)


def test_20000_boxes_in_one_image_reach_the_matcher_in_small_pieces():
    boxes = np.array([[8 * x, 8 * y, 6, 6] for x, y in np.ndindex(142, 142)], float)
    zeros = np.zeros(len(boxes), int)
    truth = Truth([{}], ["a"], [1], zeros, zeros, boxes, zeros + 36.0, zeros > 0)
    truth, found = crowds.in_pieces(truth, Detections(zeros, zeros, boxes[::-1] + 0.5, zeros + 0.5))
    assert (found.images == truth.images[::-1]).all()
    assert np.bincount(found.images).max() <= crowds.BLOCK
