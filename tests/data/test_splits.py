"""What files state about splits outranks what folders are called."""

import pytest

from exports import boxes_in, coco_json, images_in, said_of, save, voc_xml
from fsaf import UserError

ROW, CAT = "0 .5 .5 .2 .2\n", [("cat", (40, 40, 60, 60))]


def yolo(*images):
    labels = (x.replace("images/", "labels/").removesuffix("jpg") + "txt" for x in images)
    return dict.fromkeys(images) | dict.fromkeys(labels, ROW)


def voc(*stems):
    labels = {f"{x}.xml": voc_xml(x.rpartition("/")[2], (100, 100), CAT) for x in stems}
    return labels | {f"{x}.jpg": None for x in stems}


def coco(*stems):
    return coco_json(dict.fromkeys(stems, ((100, 100), CAT)), ["cat"])


DAY_AND_NIGHT = yolo("set/images/day/1.jpg", "set/images/night/1.jpg")
AS_STATED = {"train": "set/images/day/1.jpg", "val": "set/images/night/1.jpg"}


@pytest.mark.parametrize("give", ["folder", "yaml", "the yaml's folder"])
@pytest.mark.parametrize(
    ("file", "path", "prefix"),
    [
        ("data.yaml", "set", ""),
        ("data.yaml", "../datasets/set", ""),
        ("data.yaml", "C:\\work\\set", ""),
        ("set/data.yaml", "set", ""),
        ("set/data.yaml", "", "/gone/training/"),
        ("code/pets.yml", "{root}/set", ""),
        ("code/pets.yml", "", "../SET/"),
        ("code/pets.yml", "", "{root}/set/"),
        ("code/pets.yml", "set", ""),
    ],
)
def test_a_yaml_is_followed_from_wherever_it_lies(tmp_path, file, path, prefix, give):
    text = f"path: {path}\ntrain: {prefix}images/day\nval: {prefix}images/night/\nnames: [cat]"
    save(tmp_path, DAY_AND_NIGHT | {file: text.format(root=tmp_path)})
    part = {"folder": "", "yaml": file}.get(give, file.rpartition("/")[0])
    assert images_in(tmp_path, part) == AS_STATED


@pytest.mark.parametrize(
    ("splits", "named"),
    [
        ("train: images/day\nval: images/dusk", "val split has no images at images/dusk"),
        ("train: [images/day, images/dusk]", "train split has no images at images/dusk"),
        ("train: images/day\ntest: images/dusk", "test split has no images at images/dusk"),
        ("train: /x/day/images\nval: /x/night/images", "train split has no images at /x/day"),
        ("train: images/day\nval: ../valid/images", "val split has no images at ../valid/images"),
        ("train: images/day\nval: labels/night", "val split has no images at .*labels/night"),
        ("train: images/day\nval: empty.txt", "val split has no images at .*empty.txt"),
    ],
)
def test_a_stated_split_that_is_not_found_is_an_error(tmp_path, splits, named):
    files = {"set/data.yaml": f"{splits}\nnames: [cat]", "set/empty.txt": ""}
    with pytest.raises(UserError, match=rf"data\.yaml: its {named}"):
        images_in(save(tmp_path, DAY_AND_NIGHT | files))


def test_images_in_no_stated_split_are_left_out_and_named(tmp_path):
    text = "train: images/day\nval: images/night\nnames: [cat]"
    save(tmp_path, DAY_AND_NIGHT | yolo("set/images/dusk/1.jpg") | {"set/data.yaml": text})
    assert images_in(tmp_path) == AS_STATED
    assert "images/dusk: left out, since data.yaml puts it in no split" in said_of(tmp_path)


@pytest.mark.parametrize(
    ("train", "val", "expected"),
    [
        ("images", "images/night", AS_STATED),
        ("images/day", "images", AS_STATED),
        ("images", "images", {"train": "set/images/day/1.jpg set/images/night/1.jpg"}),
    ],
)
def test_no_image_is_both_trained_on_and_scored(tmp_path, train, val, expected):
    text = f"train: {train}\nval: {val}\nnames: [cat]"
    assert images_in(save(tmp_path, DAY_AND_NIGHT | {"set/data.yaml": text})) == expected


def test_two_yamls_that_disagree_are_both_named_and_either_can_be_given(tmp_path):
    text = "train: images/{}\nval: images/{}\nnames: [cat]".format
    files = {"set/a.yaml": text("day", "night"), "set/b.yaml": text("night", "day")}
    with pytest.raises(UserError, match=r"a\.yaml and .*b\.yaml state different splits"):
        images_in(save(tmp_path, DAY_AND_NIGHT | files))
    assert images_in(tmp_path, "set/a.yaml") == AS_STATED


@pytest.mark.parametrize(
    "lists",
    [
        {"train.txt": "a.jpg", "valid.txt": "b.jpg"},
        {"splits/train_list.txt": "a", "splits/val_list.txt": "b"},
        {"ImageSets/Main/cat_train.txt": "a  1", "ImageSets/Main/cat_val.txt": "b -1"},
        {"ImageSets/trainval.txt": "a\nb", "ImageSets/Validation.txt": "b"},
    ],
)
@pytest.mark.parametrize("kind", ["voc", "yolo", "coco"])
def test_lists_split_any_format(tmp_path, kind, lists):
    files = {"voc": voc("all/a", "all/b"), "yolo": yolo("all/a.jpg", "all/b.jpg")}.get(kind)
    files = files or {"all/a.jpg": None, "all/b.jpg": None, "boxes.json": coco("a", "b")}
    assert images_in(save(tmp_path, files | lists)) == {"train": "all/a.jpg", "val": "all/b.jpg"}


@pytest.mark.parametrize(
    ("folders", "splits"),
    [
        ("flask test_tube", "train train"),
        ("train_station test_track", "train train"),
        ("valid_tickets forged_tickets", "train train"),
        ("latest contest", "train train"),
        ("pets_train pets_test", "train test"),
        ("day night_val", "train val"),
        ("TrainImages ValidImages", "train val"),
        ("train2017 test-dev2017", "train test"),
    ],
)
def test_which_folders_name_splits(tmp_path, folders, splits):
    found = boxes_in(save(tmp_path, voc(*(f"{x}/1" for x in folders.split()))))
    split_of = {image[:-6]: split for split, images in found.items() for image in images}
    assert split_of == dict(zip(folders.split(), splits.split(), strict=True))


def test_a_stale_yaml_beside_another_format_gives_way_only_to_stated_splits(tmp_path):
    save(tmp_path, voc("x/a", "x/b") | {"data.yaml": "train: day\nval: night\nnames: [cat]"})
    with pytest.raises(UserError, match="train split has no images at day"):
        images_in(tmp_path)
    save(tmp_path, {"ImageSets/train.txt": "a", "ImageSets/val.txt": "b"})
    assert images_in(tmp_path) == {"train": "x/a.jpg", "val": "x/b.jpg"}


def test_a_folder_beside_the_splits_is_not_guessed_at(tmp_path):
    with pytest.raises(UserError, match=r"more/1\.xml lies in no split"):
        images_in(save(tmp_path, voc("train/1", "val/1", "more/1")))


def test_files_that_split_one_for_all_images_outrank_it(tmp_path):
    files = {"all.json": coco("a", "b"), "train.json": coco("a"), "val.json": coco("b")}
    save(tmp_path, files | {"x/a.jpg": None, "x/b.jpg": None})
    assert images_in(tmp_path) == {"train": "x/a.jpg", "val": "x/b.jpg"}


def test_batches_with_their_own_files_and_ids_make_one_split(tmp_path):
    dogs = coco_json({"1": ((100, 100), [("dog", (1, 2, 3, 4))])}, ["dog"])
    save(
        tmp_path, {"may.json": coco("1"), "june.json": dogs, "may/1.jpg": None, "june/1.jpg": None}
    )
    assert boxes_in(tmp_path)["train"] == {"may/1.jpg": CAT, "june/1.jpg": [("dog", (1, 2, 3, 4))]}
