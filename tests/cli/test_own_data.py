"""From a labelling tool's folder to a report, and to a trained model."""

import json
import shutil
from html.parser import HTMLParser

import pytest
import torch
from detectron2.data import MetadataCatalog

from exports import SAMPLE, export, save_image, write
from fsaf import Predictor, register_dataset
from fsaf.cli import main
from helpers import SHARED_DATA, edit_json, load, needs_shared_data

QUICKLY = ["--config", "fsaf_demo", "--epochs", 1]


def fsaf(*words):
    main([str(word) for word in words])


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_check_counts_and_lists_and_its_page_keeps_names_as_text(tmp_path, capsys):
    data = export("labelimg yolo", SAMPLE, tmp_path / "data")
    write(data / "val/c.txt", "3 0.3 0.5 0.4 0.8\n3 1 0.5 0.4 0.8\n3 0.5 0.5 0 0.8")
    fsaf("check", data, "--output", "out")
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["007", "1", "1", "1", "2"] in lines
    assert ["(all)", "3", "4", "1", "2"] in lines
    repairs = [" ".join(line) for line in lines if line[:1] == ["repaired:"]]
    assert "c.txt: clipped a box to the image (annotation 2" in repairs[0]
    assert "c.txt: dropped a box with no area in the image (annotation 3" in repairs[1]

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "out/report.html").read_text(encoding="utf-8"))
    assert "猫 & <i>" in texts
    assert not {"i", "script", "link"} & {tag for tag, _ in tags}
    assert [x["src"][:5] for tag, x in tags if tag == "img"] == ["data:"] * 4
    boxes = [x["style"] for _, x in tags if x.get("class") == "box"]
    assert len(boxes) == 6
    assert boxes[4].startswith("left:10.00%;top:10.00%;width:40.00%;height:80.00%")


def test_check_plots_boxes_at_the_scale_that_training_chooses(tmp_path):
    save_image(tmp_path / "data/a.jpg", (1664, 1664))
    write(tmp_path / "data/a.txt", f"0 0.5 0.5 {28 / 1664} {28 / 1664}")
    fsaf("check", tmp_path / "data", "--output", "out")
    # At the recipe's 416 the box measures 7 pixels, and it should measure 14.
    assert "a shorter side of 832 " in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_check_lists_every_error_and_training_stops_at_them(tmp_path, capsys):
    data = export("labelimg yolo", SAMPLE, tmp_path / "data")
    write(data / "train/b.1.txt", "9 0.3 0.5 0.4 0.8\n0 30 50 40 80")
    (data / "train/empty.jpg").write_text("damaged")
    with pytest.raises(SystemExit, match="3 in all"):
        fsaf("check", data)
    assert capsys.readouterr().out.count("\nerror: ") == 3
    assert (tmp_path / "runs/check/report.html").exists()
    with pytest.raises(SystemExit, match=r"(?s)line 1.*line 2.*empty\.jpg"):
        fsaf("train", data, *QUICKLY)
    assert not list(tmp_path.rglob("*.pth"))


def test_without_a_validation_split_a_recorded_share_is_held_out(tmp_path, capsys):
    images = {f"p{n}": ((40, 40), [("cat", (n, 2, 30, 30))]) for n in range(20)}
    data = export("labelimg voc", {"train": images}, tmp_path / "data") / "train"
    for n in range(20):
        for suffix in ("jpg", "xml"):
            shutil.copy(data / f"p{n}.{suffix}", data / f"p{n} copy.{suffix}")
    for run, seed in (("a", 1), ("b", 2)):
        fsaf("train", data, *QUICKLY, "--output", data / run, "SEED", seed)
        assert "Holding out 6 images" in capsys.readouterr().out
    held, again = ((data / run / "holdout/held_out.txt").read_text().splitlines() for run in "ab")
    assert held == again
    assert len({file.replace(" copy", "") for file in held}) == 3  # Copies stay together.
    trained = json.loads((data / "a/holdout/train.json").read_text())["images"]
    assert len({entry["file_name"] for entry in trained} | set(held)) == 40 == len(trained) + 6

    fsaf("eval", data / "a", data, "--output", "scored")
    for folder in (data / "a", tmp_path / "scored"):
        scored = json.loads((folder / "inference/analysis.json").read_text())
        assert scored["images"] == 6
        assert set() < {image["file"] for image in scored["worst"]} <= set(held)


def test_a_single_image_trains_without_validation(tmp_path, capsys):
    fsaf("train", export("labelme", {"train": SAMPLE["val"]}, tmp_path / "data"), *QUICKLY)
    assert "no AP is measured" in capsys.readouterr().out
    save_image(tmp_path / "new.jpg", (30, 30))
    fsaf("predict", "runs/data", "new.jpg", "--threshold", 0)
    (entry,) = json.loads((tmp_path / "runs/predict/predictions.json").read_text())
    assert {detection["label"] for detection in entry["detections"]} == {"007"}


def test_a_difficult_object_trains_and_is_a_crowd_in_evaluation(tmp_path):
    data = export(
        "classic voc", {"train": SAMPLE["val"], "val": {"d": SAMPLE["val"]["c"]}}, tmp_path / "data"
    )
    for file in data.glob("Annotations/*"):
        write(file, file.read_text().replace("<difficult>0", "<difficult>1"))
    fsaf("train", data, *QUICKLY)
    run = tmp_path / "runs/data"
    assert json.loads((run / "metrics.json").read_text().splitlines()[0])["loss_af_box_reg"] > 0
    assert json.loads((run / "results.json").read_text())["bbox"]["AP"] is None


def test_the_caps_rise_to_fit_a_crowded_image(run, own_scenes, tmp_path, capsys):
    boxes = [[6 * (n % 20), 8 * (n // 20), 5, 7] for n in range(300)]
    crowd = [{"image_id": 1, "category_id": 1, "bbox": box} for box in boxes]
    edit_json(
        own_scenes / "val.json", own_scenes / "val.json", lambda c: c.update(annotations=crowd)
    )
    fsaf("eval", run, own_scenes, "MODEL.RETINANET.SCORE_THRESH_TEST", 0)
    fsaf("train", own_scenes, *QUICKLY, "--output", "crowded")
    assert capsys.readouterr().out.count("300 objects: TEST.DETECTIONS_PER_IMAGE 500") == 2
    assert (
        len(json.loads((tmp_path / "runs/eval/inference/coco_instances_results.json").read_text()))
        == 6 * 500
    )
    assert "DETECTIONS_PER_IMAGE: 500" in torch.load("crowded/model_final.pth")["config"]


@pytest.mark.slow
@needs_shared_data
@pytest.mark.parametrize(
    "name", ["roboflow_coco", "roboflow_yolo", "label_studio_coco", "labelimg_voc"]
)
def test_each_real_export_trains_with_no_option_but_the_epochs(name, tmp_path):
    fsaf("train", SHARED_DATA / "exports" / name, "--epochs", 2)
    run = tmp_path / "runs" / name
    names = MetadataCatalog.get(register_dataset(SHARED_DATA / "exports" / name)["train"])
    assert Predictor(run).class_names == names.thing_classes
    assert {f"AP-{label}" for label in names.thing_classes} < load(run / "results.json")[
        "bbox"
    ].keys()
