"""`fsaf predict --format`: each dataset read back by our readers, and as its tool reads it."""

import csv
import os
from pathlib import Path
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
import yaml
from PIL import ExifTags, Image
from pycocotools.coco import COCO

from fsaf.data import load_dataset, read_image
from fsaf.inference.labels import FORMATS
from helpers import command, load
from videos import write_video

NAMES = ["=1+1", "猫 & <b>", "no", "'-a, b"]
SOURCES = {  # and the names of their copies
    "=sum.png": "=sum.png",
    "a/same.png": "same.png",
    "b/Same.bmp": "Same-2.bmp",
    "blank.png": "blank.png",
    os.fsdecode(b"caf\xe9 #1.jpg.tif"): "caf_ #1_jpg.png",
    "classes.png": "classes-2.png",
    "turned.jpg": "turned.jpg",
}


@pytest.fixture(scope="module")
def labelled(run, scenes, tmp_path_factory):
    """A folder with an output for each format."""
    folder = tmp_path_factory.mktemp("labelled")
    for number, name in enumerate(SOURCES, 1):
        (file := folder / "shots" / name).parent.mkdir(parents=True, exist_ok=True)
        image, exif = (
            Image.open(scenes / f"train/000{number}.png").crop((0, 0, 128, 96)),
            Image.Exif(),
        )
        if name == "turned.jpg":
            image, exif[ExifTags.Base.Orientation] = image.rotate(90, expand=True), 6
        (Image.new("RGB", (50, 40), "grey") if name == "blank.png" else image).save(file, exif=exif)
    write_video(folder / "shots/video.mp4", [cv2.imread(str(scenes / "val/0001.png"))] * 2)
    options = "--no-draw", "--threshold", 0.2, "--set", "MODEL.FSAF.CLASS_NAMES", NAMES
    for name in FORMATS:
        command(
            "predict", run, folder / "shots", *options, "--format", name, "--output", folder / name
        )
    return folder


@pytest.fixture
def expected(labelled):
    """Each copy's name, with its entry of predictions.json."""
    names = [*SOURCES.values(), "video-000000.jpg", "video-000001.jpg"]
    entries = dict(zip(names, load(labelled / "coco/predictions.json"), strict=True))
    assert [name for name, x in entries.items() if not x["detections"]] == ["blank.png"]
    assert {x["label"] for entry in entries.values() for x in entry["detections"]} >= {*NAMES[:2]}
    assert (entries["turned.jpg"]["width"], entries["turned.jpg"]["height"]) == (128, 96)
    return entries


def assert_same(found, expected):
    """`found` holds (class, x0, y0, x1, y1) for each image's name."""
    assert found.keys() == expected.keys()
    for name, entry in expected.items():
        assert [row[0] for row in found[name]] == [x["label"] for x in entry["detections"]]
        corners = [float(number) for row in found[name] for number in row[1:]]
        assert corners == pytest.approx(
            [n for x in entry["detections"] for n in x["box"]], abs=0.01
        )


@pytest.mark.parametrize("format", FORMATS)
def test_our_readers_read_back_the_same_boxes_and_images(labelled, expected, format, tmp_path):
    (split,) = load_dataset(labelled / format / "labels").splits.values()
    assert [x for x in split.problems if x.severity != "note"] == []
    images = {Path(image.file).name: image for image in split.images}
    assert_same(
        {k: [(a.label, *a.box) for a in x.annotations] for k, x in images.items()}, expected
    )
    for source, name in SOURCES.items():
        assert np.array_equal(
            read_image(images[name].file), read_image(labelled / "shots" / source)
        )
    command("check", labelled / format / "labels", "--output", tmp_path)


def test_pycocotools_reads_the_coco_file(labelled, expected):
    coco = COCO(labelled / "coco/labels/annotations.json")
    found = {
        image["file_name"]: [
            (
                coco.cats[a["category_id"]]["name"],
                *a["bbox"][:2],
                *np.add(a["bbox"][:2], a["bbox"][2:]),
            )
            for a in coco.imgToAnns[number]
        ]
        for number, image in coco.imgs.items()
    }
    assert_same(found, expected)
    assert coco.dataset["info"]["description"] == "Model-labelled by run"


def test_supervision_reads_the_yolo_and_voc_folders(labelled, expected):
    datasets = pytest.importorskip("supervision").DetectionDataset
    yolo, voc = (labelled / f"{name}/labels" for name in ("yolo", "voc"))
    assert yaml.safe_load((yolo / "data.yaml").read_bytes())["names"] == dict(enumerate(NAMES))
    for dataset, tolerance in (
        (datasets.from_yolo(*(str(yolo / x) for x in ("images", "labels", "data.yaml"))), 0.01),
        (datasets.from_pascal_voc(str(voc), str(voc)), 1.01),  # It counts pixels from 1.
    ):
        found = {Path(file).name: x for file, x in dataset.annotations.items()}
        for name in ("same.png", "blank.png", "video-000001.jpg"):
            boxes = np.reshape([x["box"] for x in expected[name]["detections"]], (-1, 4))
            assert found[name].xyxy == pytest.approx(boxes, abs=tolerance)


def test_label_studios_tasks_fit_their_config_and_name_the_model(labelled, expected):
    folder, found = labelled / "label-studio/labels", {}
    image, control = ElementTree.parse(folder / "label_config.xml").getroot()
    assert [label.get("value") for label in control] == NAMES
    for task in load(folder / "tasks.json"):
        (file,) = parse_qs(urlsplit(task["data"][image.get("value")[1:]]).query)["d"]
        (prediction,) = task["predictions"]
        assert (folder / file).is_file() and prediction["model_version"] == "run"
        rows = found[Path(file).name] = []
        for region in prediction["result"]:
            assert (region["from_name"], region["to_name"]) == (
                control.get("name"),
                image.get("name"),
            )
            box, size = region["value"], [region["original_width"], region["original_height"]] * 2
            corners = box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"]
            rows.append((*box["rectanglelabels"], *np.multiply(corners, size) / 100))
    assert_same(found, expected)


def test_no_cell_of_the_csv_is_a_formula(labelled):
    with (labelled / "csv/labels/annotations.csv").open(encoding="utf-8") as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert {"'=1+1", "'=sum.png"} < cells
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]
