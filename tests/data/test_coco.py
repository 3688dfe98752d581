"""COCO files as people really save them, and bad ones."""

import json
import math
import shutil
import tempfile
from pathlib import Path

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from hypothesis import given
from hypothesis import strategies as st

import fsaf
from exports import save
from fsaf import UserError
from fsaf.data import load_dataset
from fsaf.data.formats import coco
from fsaf.data.records import Annotation, Split
from helpers import edit_json


def read(path, split="train"):
    """[(image's name, [(class name, box)])]"""
    name = fsaf.register_dataset(path)[split]
    classes = MetadataCatalog.get(name).thing_classes
    return [
        (
            r["file_name"].rpartition("/")[2],
            [(classes[a["category_id"]], a["bbox"]) for a in r["annotations"]],
        )
        for r in DatasetCatalog.get(name)
    ]


@pytest.fixture
def small(own_scenes):
    def replace(content):
        content["images"] = content["images"][:2]
        content["categories"] = [{"id": 90, "name": "žába"}, {"id": 0, "name": "7"}]
        content["annotations"] = [
            {"id": 0, "image_id": 2, "category_id": 90, "bbox": [10, 20, 30, 40]},
            {"id": 0, "image_id": 2, "category_id": 0, "bbox": [1.5, 2, 3, 4]},
        ]

    return edit_json(own_scenes / "train.json", own_scenes / "train.json", replace)


SMALL = [("0001.png", []), ("0002.png", [("žába", [10, 20, 40, 60]), ("7", [1.5, 2, 4.5, 6])])]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_line_ends(small, encoding):
    text = json.dumps(json.loads(small.read_text()), ensure_ascii=False, indent=1)
    small.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read(small) == SMALL


@pytest.mark.parametrize(
    "folder", ["train/", "train\\", "./train/", "C:\\Users\\me\\train\\", "/gone/train/"]
)
def test_listed_paths(small, folder):
    edit_json(
        small, small, lambda c: [i.update(file_name=folder + i["file_name"]) for i in c["images"]]
    )
    assert read(small) == SMALL
    assert DatasetCatalog.get(fsaf.register_dataset(small)["train"])[0]["file_name"].endswith(
        "data/train/0001.png"
    )


@pytest.mark.parametrize("spell", [str, float, lambda n: f"id-{n}"])
def test_ids_and_numbers_as_text(small, spell):
    def respell(content):
        for entry in (*content["images"], *content["annotations"], *content["categories"]):
            entry.update({key: spell(entry[key]) for key in entry if key.endswith("id")})
            entry.update({key: str(entry[key]) for key in entry if key in ("width", "height")})
        for annotation in content["annotations"]:
            annotation["bbox"] = [str(x) for x in annotation["bbox"]]

    assert read(edit_json(small, small, respell)) == SMALL


def test_classes_are_matched_by_name_across_splits(own_scenes, scenes):
    def renumber(content):
        for entry in content["categories"]:
            entry["id"] = 100 - entry["id"]
        for entry in content["annotations"]:
            entry["category_id"] = 100 - entry["category_id"]

    edit_json(own_scenes / "val.json", own_scenes / "val.json", renumber)
    assert read(own_scenes, "val") == read(scenes, "val")
    for name in fsaf.register_dataset(own_scenes).values():
        assert MetadataCatalog.get(name).thing_classes == ["disc", "block", "wedge", "rod"]


def test_bad_boxes_are_clipped_or_dropped_and_named(small, caplog):
    boxes = [[5, 5, 0, 9], [5, 5, -3, 9], [math.nan, 1, 2, 3], [200, 5, 9, 9], [100, -10, 50, 30]]
    added = [{"image_id": 1, "category_id": 0, "bbox": box} for box in boxes]
    edit_json(small, small, lambda content: content["annotations"].extend(added))
    assert read(small)[0] == ("0001.png", [("7", [100, 0, 128, 20])])
    assert "(annotation 3, 7 at 5, 5, 5, 14 in 0001.png), and 3 more like it" in caplog.text
    assert "clipped a box to the image (annotation 7" in caplog.text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda c: c.pop("categories"), "not COCO JSON"),
        (
            lambda c: c["annotations"][1].pop("image_id"),
            'entry 2 of "annotations": its image_id, None',
        ),
        (lambda c: c["annotations"][0].update(bbox=[1, 2, 3]), "its bbox must be"),
        (lambda c: c["annotations"][0].update(category_id=3), "category_id, 3, is not listed"),
        (lambda c: c["annotations"][0].update(image_id=3), "image_id, 3, is not listed"),
        (lambda c: c["images"][0].update(id=2), "same id"),
        (lambda c: c["images"][0].update(file_name="gone.png"), "gone.png: is missing"),
        (lambda c: c.update(images=[], annotations=[]), "no images"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(small, change, cause):
    with pytest.raises(UserError, match=f"(?s)train.json.*{cause}"):
        read(edit_json(small, small, change))


@given(st.permutations(range(6)), st.lists(st.sampled_from([0, 1]), min_size=6, max_size=6))
def test_numbers_and_text_give_the_same_annotations_in_any_order(order, crowds):
    def annotations(spell):
        entries = [
            {"image_id": spell(n % 3), "category_id": n % 2, "bbox": [n, 1, 2, 3], "area": n}
            | {"iscrowd": crowds[n], "difficult": crowds[n - 1]}
            for n in order
        ]
        images = [{"id": n, "file_name": f"{n}.jpg"} for n in (2, 3, 0, 1)]
        categories = [{"id": 0, "name": "even"}, {"id": 1, "name": "odd"}]
        with tempfile.TemporaryDirectory() as folder:
            content = {"images": images, "categories": categories, "annotations": entries}
            coco.read(save(Path(folder), {"a.json": content}) / "a.json", sheet := Split())
        return [image.annotations for image in sheet.images]

    each = [
        Annotation(("even", "odd")[n % 2], (n, 1, n + 2, 4), place, crowds[n], crowds[n - 1], n)
        for place, n in enumerate(order, 1)
    ]
    expected = [[a for a in each if a.area % 3 == image] for image in (2, 3, 0, 1)]
    assert annotations(int) == expected == annotations(str)


def test_a_file_cut_short(small):
    small.write_text(small.read_text()[:50])
    with pytest.raises(UserError, match=r"train\.json: .*it is not valid JSON"):
        read(small)


def test_the_layout_of_coco_itself(scenes, tmp_path):
    (tmp_path / "annotations").mkdir()
    for split in ("train", "val"):
        shutil.copytree(scenes / split, tmp_path / f"{split}2017")
        shutil.copy(scenes / f"{split}.json", tmp_path / f"annotations/instances_{split}2017.json")
        (tmp_path / f"annotations/captions_{split}2017.json").write_text("{}")
    records = DatasetCatalog.get(fsaf.register_dataset(tmp_path)["val"])
    assert records[0]["file_name"] == str(tmp_path / "val2017/0001.png")


def test_two_files_for_one_split_are_both_named(own_scenes):
    shutil.copy(own_scenes / "train.json", own_scenes / "train_old.json")
    with pytest.raises(UserError, match=r"train\.json.*train_old\.json"):
        load_dataset(own_scenes)
