"""Every format and layout gives the same records, however its files were saved."""

import json
import shutil
import struct
import tempfile
import unicodedata
import zlib
from pathlib import Path

import pytest
from detectron2.data import DatasetCatalog
from detectron2.evaluation import COCOEvaluator
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import fsaf
from exports import LAYOUTS, SAMPLE, export, read_back, save_image, voc_xml, write
from fsaf import UserError
from fsaf.data import checks, load_dataset, read_image, scan
from helpers import SHARED_DATA, edit_json, needs_shared_data

each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "my training data"


def label_files(root):
    return [
        x
        for x in root.rglob("*")
        if x.suffix in (".json", ".xml", ".txt", ".yaml", ".csv", ".data", ".names")
    ]


def replace_in(file, old, new):
    assert old in file.read_text(encoding="utf-8")
    write(file, file.read_text(encoding="utf-8").replace(old, new))


def kinds(root, severity):
    problems = [p for split in load_dataset(root).splits.values() for p in split.problems]
    return [str(problem) for problem in problems if problem.severity == severity]


@st.composite
def images(draw, least_boxes):
    size = draw(st.tuples(st.integers(4, 70), st.integers(4, 70)))

    def ends(side):  # in quarters of a pixel
        start = draw(st.integers(0, 4 * side - 6))
        return start / 4, draw(st.integers(start + 6, 4 * side)) / 4

    label = st.sampled_from(["cat", "Cat", "1", "1.0", "null", "off", "a, b", "ёж", "魚"])
    labels = draw(st.lists(label, min_size=least_boxes, max_size=3))
    spans = [(x, ends(size[0]), ends(size[1])) for x in labels]
    return size, [(x, (xs[0], ys[0], xs[1], ys[1])) for x, xs, ys in spans]


split = st.tuples(images(1), st.lists(images(0), max_size=2))


@each_layout
@settings(max_examples=10)
@given(
    st.fixed_dictionaries({"train": split}, optional={"val": split, "test": split}),
    st.text("aZ9 é木-.%", max_size=6),
)
def test_a_dataset_reads_back_the_same(layout, splits, word):
    """Each split numbers its images from 0, where the layout has room for namesakes."""
    data = {
        name: {
            f"{n}{word}_{name * (layout == 'classic voc')}": image
            for n, image in enumerate([first, *more])
        }
        for name, (first, more) in splits.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        assert read_back(export(layout, data, Path(folder))) == data


@each_layout
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode("utf-16"),
        lambda text: ("\n" + text.replace("\n", " \t\n\n")).encode(),
        lambda text: unicodedata.normalize("NFD", text).encode(),
    ],
    ids=["mark and crlf", "utf-16 and cr", "blank lines", "decomposed accents"],
)
def test_files_saved_in_other_ways(layout, save, root):
    for file in label_files(export(layout, SAMPLE, root)):
        file.write_bytes(save(file.read_text(encoding="utf-8")))
    assert read_back(root) == SAMPLE


@each_layout
def test_upper_case_suffixes_and_a_macs_litter(layout, root):
    for file in list(export(layout, SAMPLE, root).rglob("*.*")):
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\26\7")
        if file.suffix == ".jpg":
            file.rename(file.with_suffix(".JPG"))
    before = {file: file.stat().st_mtime_ns for file in root.rglob("*")}
    assert read_back(root) == SAMPLE
    assert {file: file.stat().st_mtime_ns for file in root.rglob("*")} == before


@pytest.mark.parametrize(
    ("layout", "part"),
    [
        ("roboflow coco", "valid"),
        ("cvat coco", "annotations/instances_val.json"),
        ("classic voc", "ImageSets/Main/val.txt"),
        ("labelimg voc", "val"),
        ("ultralytics yolo", "images/val"),
        ("ultralytics yolo", "labels/val"),
        ("roboflow yolo", "valid"),
        ("roboflow yolo", "valid/images"),
        ("labelimg yolo", "val/classes.txt"),
        ("labelme", "val/c.json"),
        ("labelme apart", "val/shapes"),
        ("home-made coco", "boxes/pets_val.json"),
        ("listed voc", "lists/val.txt"),
        ("label studio", "val.json"),
        ("tensorflow csv", "val_labels.csv"),
    ],
)
def test_one_splits_folder_or_file(layout, part, root):
    assert read_back(export(layout, SAMPLE, root) / part) == {"train": SAMPLE["val"]}


def test_two_formats_in_one_folder_are_both_named(root):
    export("labelimg voc", SAMPLE, export("labelimg yolo", SAMPLE, root))
    with pytest.raises(UserError, match=r"as Pascal VOC XML \(.*xml\) and as YOLO text \(.*txt\)"):
        read_back(root)


@each_layout
def test_all_missing_and_truncated_images_are_named(layout, root):
    gone, cut = (
        next(export(layout, SAMPLE, root).rglob(f"{x}.jpg")) for x in ("b.1", "první kočka")
    )
    gone.unlink()
    cut.write_bytes(cut.read_bytes()[:-300])
    with pytest.raises(UserError) as stop:
        read_back(root)
    assert "b.1" in str(stop.value)
    assert "kočka.jpg: is not an image, or is damaged" in str(stop.value)


@pytest.mark.parametrize("layout", ["roboflow coco", "labelimg voc", "labelme"])
@pytest.mark.parametrize("size", [(64, 48), (48, 64)], ids=["as stored", "upright"])
def test_the_stated_size_tells_on_which_image_the_boxes_lie(layout, size, root):
    data = {"train": {"a": (size, [("cat", (1, 2, *size))])}}
    exif = Image.Exif()
    exif[274] = 6
    save_image(export(layout, data, root) / "train/a.jpg", (64, 48), exif=exif)
    assert read_back(root) == data
    assert read_image(root / "train/a.jpg", size[::-1]).shape == (*size[::-1], 3)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_yolo_boxes_lie_on_the_upright_image(root, suffix):
    data = {"train": {"a": ((48, 64), [("cat", (1, 2, 40, 60))])}}
    (export("labelimg yolo", data, root) / "train/a.jpg").unlink()
    exif = Image.Exif()
    exif[274] = 8
    save_image(root / f"train/a.{suffix}", (64, 48), exif=exif)
    assert read_back(root) == data
    assert read_image(root / f"train/a.{suffix}", (64, 48)).shape == (64, 48, 3)


def test_the_image_on_disk_outranks_a_stale_name_and_a_size_of_zero(root):
    export("labelimg voc", SAMPLE, root)
    write(root / "val/c.xml", voc_xml("b.1", (0, 0), SAMPLE["val"]["c"][1]))
    assert read_back(root) == SAMPLE


def test_an_image_that_labelimg_skipped_is_left_out_and_named(root):
    save_image(export("labelimg voc", SAMPLE, root) / "train/skipped.jpg", (9, 9))
    assert read_back(root) == SAMPLE
    assert kinds(root, "note") == [
        f"{root}/train/skipped.jpg: left out, since it has no annotation file"
    ]


def test_a_validation_split_is_never_trained_on_for_want_of_another(root):
    write(export("classic voc", SAMPLE, root) / "ImageSets/Main/train.txt", "")
    with pytest.raises(UserError, match="has no train split, only val"):
        load_dataset(root).usable("train")


def test_stray_characters_in_data_yaml(root):
    file = export("ultralytics yolo", SAMPLE, root) / "data.yaml"
    replace_in(file, "  3: 007", '\t3:\N{NO-BREAK SPACE}"007\\0\\e"')
    assert read_back(root) == SAMPLE


def test_voc_trainval_less_val_is_train(root):
    sets = export("classic voc", SAMPLE, root) / "ImageSets/Main"
    write(sets / "trainval.txt", (sets / "train.txt").read_text() + "\nc.jpg\n")
    (sets / "train.txt").rename(sets / "cat_train.txt")
    assert read_back(root) == SAMPLE


@pytest.mark.parametrize(
    "row",
    [
        "3\t0.3\t0.5\t0.4\t0.8",
        "3.0 3e-1 .5  0.4 0.8 ",
        "3 0,3 0,5 0,4 0,8",
        "3,0.3,0.5,0.4,0.8",
        "3, 0.3, 0.5, 0.4, 0.8",
    ],
)
def test_yolo_rows_as_people_type_them(root, row):
    write(export("labelimg yolo", SAMPLE, root) / "val/c.txt", row)
    assert read_back(root) == SAMPLE


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("3 15 25 20 40", "look like pixels"),
        ("4 0.3 0.5 0.4 0.8", "class 4 is not one of the 0 to 3"),
        ("-1 0.3 0.5 0.4 0.8", "class -1 is not"),
        ("3 0.3 0.5 0.4 0.8 0.9", "a row is a class, then"),
        ("cat 0.3 0.5 0.4 0.8", "'cat'"),
    ],
)
def test_a_bad_yolo_row_is_named_with_its_line(root, row, cause):
    write(export("labelimg yolo", SAMPLE, root) / "val/c.txt", f"\n{row}")
    with pytest.raises(UserError, match=rf"c\.txt.*line 2.*{cause}"):
        read_back(root)


def test_data_yaml_outranks_the_folders_names(root):
    export("ultralytics yolo", SAMPLE, root)
    for kind in ("images", "labels"):
        (root / kind / "train").rename(root / kind / "monday")
        (root / kind / "val").rename(root / kind / "tuesday")
    write(root / "held.txt", "/home/other/images/tuesday/c.jpg\n")
    replace_in(
        root / "data.yaml", "images/train\nval: images/val", "C:\\x\\images\\monday\nval: held.txt"
    )
    assert read_back(root) == SAMPLE == read_back(root / "data.yaml")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("nc: 9\nnames: [a, b, c, d]", "nc is 9"),
        ("names: {0: a, 1: b, 2: c, 4: d}", "numbered 0, 1, 2"),
        ("a: &a [x, x]\nnames: [*a, *a, *a, *a]", "plain text"),
        ("names: [a", "Mend"),
    ],
)
def test_a_bad_data_yaml(root, text, cause):
    write(export("roboflow yolo", SAMPLE, root) / "data.yaml", text)
    with pytest.raises(UserError, match=cause):
        read_back(root)


def test_yaml_tags_run_nothing(root, tmp_path):
    with (export("roboflow yolo", SAMPLE, root) / "data.yaml").open("a") as file:
        file.write(f"download: !!python/object/apply:os.mkdir ['{tmp_path}/sprung']")
    assert read_back(root) == SAMPLE
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("entity", ['"many"', 'SYSTEM "c.jpg"'])
def test_xml_entities_are_refused(root, entity):
    file = export("labelimg voc", SAMPLE, root) / "val/c.xml"
    replace_in(file, "<annotation>", f"<!DOCTYPE annotation [<!ENTITY e {entity}>]><annotation>&e;")
    with pytest.raises(UserError, match=r"c\.xml.*EntitiesForbidden"):
        read_back(root)


@pytest.mark.parametrize(
    "layout", ["labelimg voc", "labelme", "roboflow coco", "label studio", "tensorflow csv"]
)
@pytest.mark.parametrize("length", [0, 8, 90])
def test_a_labels_file_cut_short_is_named(layout, length, root):
    file = next(
        x
        for x in label_files(export(layout, SAMPLE, root))
        if "train" not in (x.parent.name, x.stem)
    )
    file.write_bytes(file.read_bytes()[: min(length, file.stat().st_size - 9)])
    with pytest.raises(UserError, match=file.name):
        read_back(root)


def test_labelme_circles_groups_and_points(root):
    shapes = [
        {"label": "a", "shape_type": "circle", "points": [[20, 20], [23, 24]]},
        {"label": "b", "group_id": 1, "points": [[1, 1], [5, 1], [5, 5]]},
        {"label": "b", "group_id": 1, "points": [[30, 30], [40, 30], [40, 45]]},
        {"label": "b", "shape_type": "point", "points": [[9, 9]]},
    ]
    file = export("labelme", SAMPLE, root) / "val/c.json"
    edit_json(file, file, lambda content: content.update(shapes=shapes))
    assert read_back(root)["val"]["c"][1] == [("a", (15, 15, 25, 25)), ("b", (1, 1, 40, 45))]
    assert "shape 4, a point" in kinds(root, "repaired")[0]


def test_a_coco_mask_without_a_box_gives_its_bounds(root):
    file = export("roboflow coco", SAMPLE, root) / "valid/_annotations.coco.json"
    shape = {"bbox": [], "segmentation": {"size": [50, 50], "counts": [105, 3, 47, 3, 2342]}}
    edit_json(file, file, lambda content: content["annotations"][0].update(shape))
    assert read_back(root)["val"]["c"][1] == [("007", (2, 5, 4, 8))]


def test_identical_images_in_two_splits_are_found(root):
    data = SAMPLE | {"val": {"c": SAMPLE["train"]["b.1"]}}
    shutil.copy(export("labelme", data, root) / "train/b.1.jpg", root / "val/c.jpg")
    (note,) = kinds(root, "note")
    assert note.startswith(f"{root}/val/c.jpg: is identical to an image of the train split")
    assert "train/b.1.jpg" in note


def test_limits_refuse_from_the_header_alone(root, monkeypatch):
    def chunk(name, data):
        return (
            struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 40_000, 40_000, 8, 2, 0, 0, 0))
    huge = export("labelimg yolo", SAMPLE, root) / "val/huge.png"
    huge.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    monkeypatch.setattr(checks, "MAX_BOXES_PER_IMAGE", 1)
    errors = "\n".join(kinds(root, "error"))
    assert "huge.png: has over 1,000,000,000 pixels" in errors
    assert "b.1.jpg: has over 1 boxes" in errors
    with pytest.raises(UserError, match="pixels, the limit"):
        read_image(huge)


def test_each_image_is_scanned_once_until_it_changes(root, monkeypatch):
    read_back(export("labelimg voc", SAMPLE, root))
    looked, look_at = [], scan._look_at
    monkeypatch.setattr(scan, "_look_at", lambda file: looked.append(file) or look_at(file))
    monkeypatch.setattr("fsaf.data.dataset._loaded", {})  # as in a new process
    assert (read_back(root), looked) == (SAMPLE, [])
    save_image(root / "val/c.jpg", (100, 100))
    assert (read_back(root)["val"]["c"][0], looked) == ((100, 100), [f"{root}/val/c.jpg"])


@pytest.mark.parametrize("part", ["", "images/val"])
def test_edited_and_added_labels_are_read_again(root, part):
    path = export("ultralytics yolo", SAMPLE, root) / part
    save_image(root / "images/val/d.jpg", (10, 10))
    for row, boxes in (
        (None, []),
        ("0 .5 .5 1 1", [(0, 0, 10, 10)]),
        ("0 .5 .5 .2 1", [(4, 0, 6, 10)]),
    ):
        if row:
            write(root / "labels/val/d.txt", row)
        assert [box for _, box in read_back(path)["train" if part else "val"]["d"][1]] == boxes


def test_a_difficult_object_is_a_crowd_only_for_detectron2s_evaluator(root):
    replace_in(export("labelimg voc", SAMPLE, root) / "val/c.xml", "<difficult>0", "<difficult>1")
    name = fsaf.register_dataset(root)["val"]
    (truth,) = COCOEvaluator(name)._coco_api.anns.values()
    (annotation,) = DatasetCatalog.get(name)[0]["annotations"]
    assert (truth["iscrowd"], truth["category_id"]) == (1, annotation["category_id"])
    assert (annotation["iscrowd"], annotation["difficult"]) == (0, True)
    assert json.dumps(annotation["bbox"]) == "[5.0, 5.0, 25.0, 45.0]"


@needs_shared_data
@pytest.mark.parametrize(
    ("folder", "counts", "classes"),
    [
        ("aquarium", {"train": (448, 3324), "val": (127, 909)}, 7),
        ("bccd", {"train": (205, 2804), "val": (87, 1137), "test": (72, 945)}, 3),
        ("exports/roboflow_coco", {"train": (3, 45), "val": (3, 29)}, 13),
        ("exports/roboflow_yolo", {"train": (3, 5), "val": (2, 9)}, 7),
        ("exports/label_studio_coco", {"train": (11, 11)}, 8),
        ("exports/labelimg_voc", {"train": (3, 8)}, 5),
    ],
)
def test_real_data(folder, counts, classes):
    data = read_back(SHARED_DATA / folder)
    assert {
        k: (len(v), sum(len(boxes) for _, boxes in v.values())) for k, v in data.items()
    } == counts
    assert len(load_dataset(SHARED_DATA / folder).splits["train"].category_ids) == classes
