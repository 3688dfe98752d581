"""What particular tools write, beyond the plain form of their format."""

import json

import pytest
from PIL import Image

from exports import write
from fsaf import UserError
from fsaf.data import load_dataset

ROW = "0 .5 .5 .2 .2\n"
TURNED = {0: (10, 45, 90, 55), 90: (45, 10, 55, 90), 330: (12.86, 25.67, 87.14, 74.33)}


@pytest.fixture
def saved(tmp_path):
    """Writes the files, an image for each None, and returns each split's images by name."""

    def save(files):
        for shade, (name, text) in enumerate(files.items()):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if text is None:
                Image.new("L", (100, 100), 20 * shade).save(tmp_path / name)
            else:
                write(tmp_path / name, text if isinstance(text, str) else json.dumps(text))
        dataset = load_dataset(tmp_path)
        return {
            name: {x.file[len(f"{tmp_path}/") :]: x for x in dataset.usable(name).images}
            for name in dataset.splits
        }

    return save


def coco(**annotation):
    annotation = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [10, 45, 80, 10]} | annotation
    content = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [annotation],
    }
    return {"a.jpg": None, "instances_default.json": content}


def voc(more=""):
    box = "<xmin>10</xmin><ymin>45</ymin><xmax>90</xmax><ymax>55</ymax>"
    return f"<annotation><object><name>cat</name><bndbox>{box}</bndbox>{more}</object></annotation>"


def names(splits):
    return {split: list(images) for split, images in splits.items()}


@pytest.mark.parametrize("degrees", TURNED)
@pytest.mark.parametrize("kind", ["coco", "voc"])
def test_cvats_rotated_rectangle_gives_its_bounds(saved, kind, degrees):
    attribute = f"<attribute><name>rotation</name><value>{degrees}.0</value></attribute>"
    files = {
        "coco": coco(attributes={"occluded": False, "rotation": degrees}),
        "voc": {"a.jpg": None, "a.xml": voc(f"<attributes>{attribute}</attributes>")},
    }
    (found,) = saved(files[kind])["train"]["a.jpg"].annotations
    assert found.box == pytest.approx(TURNED[degrees], abs=0.01)


@pytest.mark.parametrize(("attributes", "crowd"), [({"occluded": False}, False), (None, True)])
def test_cvats_masks_are_objects_and_cocos_crowds_are_not(saved, attributes, crowd):
    (found,) = saved(coco(iscrowd=1, attributes=attributes))["train"]["a.jpg"].annotations
    assert found.crowd == crowd


def test_labelmes_reserved_labels_are_no_classes(saved):
    shapes = [
        {"label": label, "points": [[1, 1], [9, 1], [9, 9]]}
        for label in ("__ignore__", "cat", "_background_")
    ]
    image = saved({"a.jpg": None, "a.json": {"shapes": shapes}})["train"]["a.jpg"]
    assert [a.label for a in image.annotations] == ["cat"]


TWO_CAMERAS = {
    "voc": {f"JPEGImages/{x}/1.jpg": None for x in "ab"}
    | {f"Annotations/{x}/1.xml": voc() for x in "ab"}
    | {"ImageSets/Main/train.txt": "a/1", "ImageSets/Main/val.txt": "b/1"},
    "darknet": {f"JPEGImages/{x}/1.jpg": None for x in "ab"}
    | {f"labels/{x}/1.txt": ROW for x in "ab"}
    | {"obj.names": "cat", "obj.data": "classes = 1\ntrain = data/x.txt\nvalid = data/val.txt"}
    | {"x.txt": "/gone/a/1.jpg", "val.txt": "/gone/b/1.jpg"},
}


@pytest.mark.parametrize("kind", TWO_CAMERAS)
def test_a_list_tells_namesakes_apart_by_their_folders(saved, kind):
    expected = {"train": ["JPEGImages/a/1.jpg"], "val": ["JPEGImages/b/1.jpg"]}
    assert names(saved(TWO_CAMERAS[kind])) == expected


@pytest.mark.parametrize(
    ("kind", "change"),
    [("voc", {"ImageSets/Main/val.txt": "1"}), ("darknet", {"val.txt": "1.jpg"})],
)
def test_a_name_that_fits_two_files_is_refused(saved, kind, change):
    with pytest.raises(UserError, match=r"val\.txt lists 1.* could be .*a/1.* or .*b/1"):
        saved(TWO_CAMERAS[kind] | change)


@pytest.mark.parametrize("path", ["set", "../datasets/set", "C:/work/set"])
def test_ultralytics_splits_are_relative_to_its_path(saved, path):
    files = {f"set/images/{x}/1.jpg": None for x in ("day", "night")}
    files |= {f"set/labels/{x}/1.txt": ROW for x in ("day", "night")}
    files["data.yaml"] = f"path: {path}\ntrain: images/day\nval: images/night\nnames: [cat]"
    expected = {"train": ["set/images/day/1.jpg"], "val": ["set/images/night/1.jpg"]}
    assert names(saved(files)) == expected
