"""Labels find their own image in every format, or no image at all."""

import pytest

from exports import (
    coco_json,
    csv_table,
    cvat_xml,
    images_in,
    label_studio_json,
    labelme_json,
    said_of,
    save,
    voc_xml,
)
from fsaf import UserError

SIZE, CAT = (100, 100), [("cat", (40, 40, 60, 60))]
SIZED = ["coco", "voc", "labelme", "cvat", "label studio", "csv"]
each_format = pytest.mark.parametrize("kind", [*SIZED, "yolo"])


def labels(kind, *stems, folder="marks"):
    images = dict.fromkeys(stems, (SIZE, CAT))
    files = {
        "coco": {"all.json": coco_json(images, ["cat"])},
        "voc": {f"{x}.xml": voc_xml(x, SIZE, CAT) for x in stems},
        "yolo": {f"{x}.txt": "0 .5 .5 .2 .2" for x in stems} | {"classes.txt": "cat"},
        "labelme": {f"{x}.json": labelme_json(x, SIZE, CAT) for x in stems},
        "cvat": {"all.xml": cvat_xml({"default": images}, ["cat"])},
        "label studio": {"all.json": label_studio_json(images, "gone")},
        "csv": {"all.csv": csv_table(images)},
    }
    return {f"{folder}/{name}": content for name, content in files[kind].items()}


@each_format
def test_images_lie_in_folders_of_any_name_and_depth(tmp_path, kind):
    deep = "a/b/c/d/e/f/g/h/two.JPG"
    save(tmp_path, labels(kind, "one", "two") | {deep: None, "snaps/One.png": None})
    assert set(images_in(tmp_path)["train"].split()) == {deep, "snaps/One.png"}


@each_format
def test_the_nearest_namesake_wins(tmp_path, kind):
    files = labels(kind, "1", folder="north/marks") | labels(kind, "1", folder="south/marks")
    save(tmp_path, files | dict.fromkeys(["north/x/1.jpg", "south/x/1.jpg", "north/x/y/1.jpg"]))
    assert images_in(tmp_path) == {"train": "north/x/1.jpg south/x/1.jpg"}


@pytest.mark.parametrize("kind", SIZED)
def test_the_stated_size_outranks_nearness(tmp_path, kind):
    save(tmp_path, labels(kind, "1") | {"small/1.jpg": (50, 50), "x/large/1.jpg": SIZE})
    assert images_in(tmp_path) == {"train": "x/large/1.jpg"}


@each_format
def test_two_equally_good_images_are_both_named(tmp_path, kind):
    with pytest.raises(UserError, match=r"could belong to two images.*east/1\.jpg or .*west/1"):
        images_in(save(tmp_path, labels(kind, "1") | {"east/1.jpg": None, "west/1.jpg": None}))


@each_format
def test_a_mask_does_not_stand_in_for_a_missing_image(tmp_path, kind):
    images = dict.fromkeys(["images/1.jpg", "masks/1.png", "masks/2.png"])
    with pytest.raises(UserError, match=r"2\.jpg: is missing|2\.\w+: has no image"):
        images_in(save(tmp_path, labels(kind, "1", "2") | images))


@each_format
def test_another_splits_image_does_not_stand_in_for_a_missing_one(tmp_path, kind):
    files = labels(kind, "1", folder="train") | labels(kind, "1", folder="val")
    with pytest.raises(UserError, match=r"is missing.*val/all|val/1\.\w+: has no image"):
        images_in(save(tmp_path, files | {"train/1.jpg": None}))


@each_format
def test_another_datasets_image_does_not_stand_in_for_a_missing_one(tmp_path, kind):
    files = labels(kind, "1", folder="ours") | labels(kind, "1", folder="theirs")
    with pytest.raises(UserError, match=r"is missing|has no image"):
        images_in(save(tmp_path, files | {"theirs/1.jpg": None}), "ours")


@pytest.mark.parametrize("images", [("images/1.jpg", "more/1.jpg"), ("1.jpg", "val/1.jpg")])
def test_two_splits_do_not_share_an_image_while_its_namesake_goes_spare(tmp_path, images):
    (text,) = labels("coco", "1").values()
    save(tmp_path, {"train.json": text, "val.json": text} | dict.fromkeys(images))
    with pytest.raises(UserError, match="{} or .*{}".format(*images)):
        images_in(tmp_path)


@each_format
def test_a_few_strays_are_named_and_left_out(tmp_path, kind):
    images = {f"marks/{n}.jpg": SIZE for n in range(20)}
    save(tmp_path, labels(kind, *map(str, range(20)), "lost") | images | {"marks/bare.jpg": None})
    assert set(images_in(tmp_path)["train"].split()) == set(images)
    lines = [line for line in said_of(tmp_path).splitlines() if "left out" in line]
    assert ["lost." in lines[0], "bare.jpg" in lines[1], len(lines)] == [True, True, 2]


def test_images_that_were_renumbered_with_their_files_keep_their_labels(tmp_path):
    files = {"1.xml": voc_xml("2", SIZE, CAT), "1.jpg": None, "2.jpg": None}
    assert images_in(save(tmp_path, files)) == {"train": "1.jpg"}


def test_only_some_unlabelled_folders_are_background(tmp_path):
    images = ["x/1.jpg", "x/2.jpg", "backgrounds/3.jpg", "runs/train/batch.jpg", "to do/4.jpg"]
    save(tmp_path, labels("yolo", "1") | dict.fromkeys(images))
    assert images_in(tmp_path) == {"train": "backgrounds/3.jpg x/1.jpg x/2.jpg"}
    assert "to do: left out" in said_of(tmp_path)


def test_a_link_that_leads_back_up_is_listed_once(tmp_path):
    save(tmp_path, labels("voc", "1") | {"marks/1.jpg": None})
    (tmp_path / "marks/again").symlink_to(tmp_path)
    assert images_in(tmp_path) == {"train": "marks/1.jpg"}
