"""No wrong box passes, and "No problems" means that the dataset will train."""

import os
import subprocess
import sys

import pytest
from detectron2.data import MetadataCatalog

import fsaf
from exports import LAYOUTS, SAMPLE, boxes_in, coco_json, export, said_of, save, voc_xml
from fsaf import UserError
from fsaf.cli import main
from helpers import ROOT


def voc(stated, *boxes):
    files = {f"{n}.xml": voc_xml(str(n), stated, [("cat", box)]) for n, box in enumerate(boxes)}
    return files | {f"{n}.jpg": (100, 60) for n in range(len(boxes))}


@pytest.mark.parametrize(
    ("stated", "drawn", "expected"),
    [
        ((50, 30), [(5, 5, 20, 10)], (10, 10, 40, 20)),
        ((400, 240), [(4, 8, 40, 20), (0, 0, 300, 9)], (1, 2, 10, 5)),
        ((50, 30), [(5, 5, 20, 10), (0, 0, 90, 9)], (5, 5, 20, 10)),
        ((60, 100), [(5, 5, 20, 10), (0, 0, 90, 9)], (5, 5, 20, 10)),
        ((101, 60), [(5, 5, 20, 10)], (5, 5, 20, 10)),
    ],
    ids=["on a small copy", "on the original", "a wrong size", "swapped", "off by one"],
)
def test_boxes_tell_on_which_size_they_lie(tmp_path, stated, drawn, expected):
    assert boxes_in(save(tmp_path, voc(stated, *drawn)))["train"]["0.jpg"] == [("cat", expected)]


@pytest.mark.parametrize("stated", [(200, 120), (60, 100), (640, 640)])
def test_boxes_that_fit_two_sizes_are_refused(tmp_path, stated):
    with pytest.raises(UserError, match=rf"0\.xml: .*another size.*100×60, not {stated[0]}×"):
        boxes_in(save(tmp_path, voc(stated, (5, 5, 20, 10))))


@pytest.mark.parametrize("layout", ["roboflow coco", "labelimg voc", "labelme", "cvat xml"])
def test_shares_are_not_taken_for_pixels(tmp_path, layout):
    data = {"train": {"a": ((64, 48), [("cat", (0.1, 0.2, 0.5, 0.9))])}}
    with pytest.raises(UserError, match="look like shares of the image"):
        boxes_in(export(layout, data, tmp_path))


def test_cocos_width_and_height_are_not_taken_from_corners(tmp_path):
    corners = [(50 + n, 20, 70 + n, 30) for n in range(5)]
    boxes = [("cat", (x0, y0, x0 + x1, y0 + y1)) for x0, y0, x1, y1 in corners]
    save(tmp_path, {"a.jpg": None, "all.json": coco_json({"a": ((100, 100), boxes)}, ["cat"])})
    with pytest.raises(UserError, match="look like two corners"):
        boxes_in(tmp_path)


@pytest.mark.parametrize("layout", [x for x in LAYOUTS if x != "darknet yolo"])
@pytest.mark.parametrize("split", ["train", "val"])
def test_a_split_without_boxes_is_never_passed_over(tmp_path, layout, split):
    export(layout, SAMPLE | {split: {"bare": ((20, 20), [])}}, tmp_path)
    said = said_of(tmp_path)
    if layout == "labelimg yolo":  # Nothing states that the folder is part of the dataset.
        assert f"{split}: left out" in said
    else:
        assert f"error: {tmp_path}: its {split} split has no boxes" in said


def test_rare_unlearnable_and_misspelt_classes_are_named(tmp_path):
    def image(*labels):
        return (64, 48), [(x, (n, 1, 60, 40)) for n, x in enumerate(labels)]

    train = {"a": image(*["cat", "dog"] * 20), "b": image("Cat", "owl", "owl")}
    said = said_of(export("labelme", {"train": train, "val": {"c": image("elk")}}, tmp_path / "a"))
    assert "are scored but have no boxes to train on (elk)" in said
    assert "mend a misspelling (Cat: 1, owl: 2)" in said
    assert "are kept apart (Cat and cat)" in said
    healthy = {"train": {"a": train["a"]}, "val": {"c": image("dog")}}
    assert said_of(export("labelme", healthy, tmp_path / "b")).endswith("No problems.")


def test_a_home_folder_that_cannot_be_written(tmp_path, monkeypatch):
    text = voc_xml("a", (100, 100), [("cat", (1, 2, 3, 4))]).replace("<difficult>0", "<difficult>1")
    save(tmp_path, {"data/a.xml": text, "data/a.jpg": None, "home": "a file, so no folder fits"})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    name = fsaf.register_dataset(tmp_path / "data")["train"]
    with open(MetadataCatalog.get(name).json_file) as truth:  # noqa: PTH123
        assert '"iscrowd": 1' in truth.read()


def test_names_that_are_not_utf8(tmp_path):
    stem = os.fsdecode(b"K\xe4se/br\xfbl\xe9")
    files = {f"{stem}.jpg": None, f"{stem}.txt": "0 .5 .5 1 1", "x/a.jpg": None, "x/a.txt": ""}
    save(tmp_path, files | {"train.txt": b"K\xe4se/br\xfbl\xe9.jpg"})
    assert list(boxes_in(tmp_path)["train"]) == [f"{stem}.jpg"]


def test_a_folder_whose_name_is_not_utf8_trains_into_a_run_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = os.fsdecode(b"K\xe4se")
    images = {f"{n}": ((40, 40), [("cat", (n, 2, 30, 30))]) for n in range(4)}
    export("labelimg yolo", {"train": images}, tmp_path / name)
    settings = ["SOLVER.MAX_ITER", "1", "SOLVER.IMS_PER_BATCH", "1"]
    main(["train", name, "--config", "fsaf_demo", *settings])
    held = (tmp_path / "runs" / name / "holdout/held_out.txt").read_bytes()
    assert held.startswith(bytes(tmp_path / name / "train"))


@pytest.mark.slow
def test_an_ascii_locale(tmp_path):
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    data = export("home-made coco", SAMPLE, tmp_path / "žáby")
    config = (
        save(tmp_path, {"mine.yaml": f"_BASE_: {ROOT}/configs/demo/fsaf_demo.yaml # λ"})
        / "mine.yaml"
    )
    command = [sys.executable, "-m", "fsaf", "train", data, "--output", tmp_path / "běh"]
    command += ["--config", config, "SOLVER.MAX_ITER", "1", "SOLVER.IMS_PER_BATCH", "1"]
    done = subprocess.run(command, env=os.environ | locale, capture_output=True, check=True)
    assert rb"\u017e\xe1ba" in done.stdout
    assert b"3 images and 4 boxes" in done.stdout
