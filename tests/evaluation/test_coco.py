import json

import pytest
import torch
from detectron2.data import DatasetCatalog
from detectron2.structures import Boxes, Instances

from fsaf.data.sources import Reader
from fsaf.evaluation import Evaluator
from helpers import edit_json

CLASSES = ["disc", "block", "wedge", "rod"]


def score(file, folder, keep=lambda label: True, truth_from=None, cap=100):
    """AP when the ground truth of the kept classes is given back as detections."""
    name = Reader().source(str(file), "val", CLASSES).name
    evaluator = Evaluator(name, folder, cap)
    evaluator.reset()
    for record in DatasetCatalog.get(Reader().source(str(truth_from or file), "val", CLASSES).name):
        kept = [a for a in record["annotations"] if keep(CLASSES[a["category_id"]])]
        instances = Instances(
            (128, 128),
            pred_boxes=Boxes(torch.tensor([a["bbox"] for a in kept])),
            scores=torch.ones(len(kept)),
            pred_classes=torch.tensor([a["category_id"] for a in kept]),
        )
        evaluator.process([record], [{"instances": instances}])
    return evaluator.evaluate()["bbox"]


def test_ground_truth_scores_100_from_a_file_with_odd_ids_and_no_extras(own_scenes, tmp_path):
    own_ids = {1: 90, 2: 0, 3: 7, 4: 5}

    def roughen(content):
        del content["info"]
        for category in content["categories"]:
            category["id"] = own_ids[category["id"]]
        for annotation in content["annotations"]:
            del annotation["area"], annotation["iscrowd"]
            annotation.update(id=0, category_id=own_ids[annotation["category_id"]])

    file = edit_json(own_scenes / "val.json", own_scenes / "val.json", roughen)
    before = file.read_bytes()
    assert score(file, tmp_path)["AP"] == pytest.approx(100)
    scores = score(file, tmp_path, lambda label: label == "disc")
    assert [round(scores[key]) for key in ("AP", "AP-disc", "AP-block", "AP-rod")] == [
        25,
        100,
        0,
        0,
    ]
    written = json.loads((tmp_path / "coco_instances_results.json").read_text())
    assert {detection["category_id"] for detection in written} == {90}
    assert file.read_bytes() == before


def test_edited_labels_count_in_the_same_folder(own_scenes, scenes, tmp_path):
    file = own_scenes / "val.json"
    assert score(file, tmp_path)["AP"] == pytest.approx(100)
    edit_json(file, file, lambda c: [a.update(bbox=[0, 0, 1, 1]) for a in c["annotations"]])
    assert score(file, tmp_path, truth_from=scenes / "val.json")["AP"] == 0


def test_no_detections_score_zero(scenes, tmp_path):
    assert score(scenes / "val.json", tmp_path, lambda label: False)["AP"] == 0


def test_ap_by_aspect_ratio(own_scenes, tmp_path):
    shapes = {1: [39, 20], 2: [20, 40], 3: [60, 20], 4: [10, 40]}  # square, long, long, thin

    def one_of_each(content):
        content["annotations"] = [
            {"image_id": 1, "category_id": k, "bbox": [5, 5, *size]} for k, size in shapes.items()
        ]

    file = edit_json(own_scenes / "val.json", own_scenes / "val.json", one_of_each)
    for found, expected in (("disc", [100, 0, 0]), ("block", [0, 50, 0]), ("rod", [0, 0, 100])):
        scores = score(file, tmp_path, found.__eq__)
        assert [round(scores[key]) for key in ("APsquare", "APlong", "APthin")] == expected


def test_the_evaluator_counts_as_many_detections_as_the_model_keeps(own_scenes, tmp_path):
    boxes = [[6 * (n % 20), 8 * (n // 20), 5, 7] for n in range(300)]
    crowd = [{"image_id": 1, "category_id": 1, "bbox": box} for box in boxes]
    file = edit_json(
        own_scenes / "val.json", own_scenes / "val.json", lambda c: c.update(annotations=crowd)
    )
    assert [round(score(file, tmp_path, cap=cap)["AP"]) for cap in (100, 500)] == [34, 100]
