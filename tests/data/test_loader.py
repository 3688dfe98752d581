import itertools

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, DatasetMapper
from PIL import Image

import fsaf
from fsaf import UserError
from fsaf.data import build_train_loader, images, read_image
from fsaf.data.loader import SAMPLERS, repeats_by_objects
from fsaf.data.mapper import Mapper
from fsaf.data.scenes import generate_scene
from helpers import edit_json, tiny_config


@pytest.mark.parametrize("order", ["RGB", "BGR"])
@pytest.mark.parametrize("crop", [False, True])
def test_the_mapper_equals_detectron2s(scenes, order, crop):
    cfg = tiny_config(
        {"INPUT.FORMAT": order, "INPUT.MIN_SIZE_TRAIN": (90, 200), "INPUT.CROP.ENABLED": crop}
    )
    for seed, record in enumerate(DatasetCatalog.get(fsaf.register_dataset(scenes)["val"])):
        record["annotations"][0]["iscrowd"] = 1
        results = []
        for mapper in (Mapper(cfg, training=True), DatasetMapper(cfg, is_train=True)):
            np.random.seed(seed)
            x = mapper(record)
            results.append(
                (x["image"], x["instances"].gt_boxes.tensor, x["instances"].gt_classes, x["height"])
            )
        (ours, *labels), (theirs, *expected) = results
        torch.testing.assert_close(labels, expected)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2)  # Its resizing is Pillow's.


def test_an_image_with_only_crowd_boxes_trains_as_background(own_scenes, on_scenes):
    file = own_scenes / "train.json"
    edit_json(file, file, lambda c: [a.update(iscrowd=a["image_id"] > 1) for a in c["annotations"]])
    loader = build_train_loader(tiny_config(on_scenes | {"DATASETS.TRAIN": (str(file),)}))
    epoch = [entry for batch in itertools.islice(loader, 32) for entry in batch]
    assert sorted(entry["image_id"] for entry in epoch) == list(range(1, 65))
    assert [entry["image_id"] for entry in epoch if len(entry["instances"])] == [1]


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_batch_depends_on_seed_and_step_and_not_on_workers(on_scenes, sampler):
    def images(settings, start):
        settings |= {"DATALOADER.SAMPLER_TRAIN": sampler, "DATALOADER.REPEAT_THRESHOLD": 0.9}
        loader = build_train_loader(tiny_config(on_scenes | settings))
        loader.batch_sampler.start = start
        return [x["image"].tolist() for batch in itertools.islice(loader, 6 - start) for x in batch]

    whole = images({}, 0)
    assert images({"DATALOADER.NUM_WORKERS": 2}, 3) == whole[6:]
    assert images({"SEED": 2}, 0) != whole


def test_images_with_more_and_rarer_objects_come_oftener():
    objects = [[{"category_id": 0}] * 7, [{"category_id": 5}], [{"category_id": 5, "iscrowd": 1}]]
    roots = np.sqrt([0.3 + 7 * (4 / 7) ** 0.5, 0.3 + 2, 0.3])  # The average class has 4 objects.
    repeats = repeats_by_objects([{"annotations": x} for x in objects])
    assert repeats.tolist() == pytest.approx(3 * roots / roots.sum())


@pytest.mark.parametrize(
    ("pixels", "bgr"),
    [
        (np.full((4, 6), 77, np.uint8), [77, 77, 77]),
        (np.full((4, 6), 128 * 257, np.uint16), [128, 128, 128]),
        (np.full((4, 6, 4), [10, 20, 30, 255], np.uint8), [30, 20, 10]),
    ],
    ids=["grey", "16 bits", "alpha"],
)
def test_every_kind_of_image_becomes_bgr(pixels, bgr, tmp_path):
    Image.fromarray(pixels).save(tmp_path / "ü ü.png")
    assert read_image(tmp_path / "ü ü.png").tolist() == [[bgr] * 6] * 4


def test_a_palette_is_expanded(tmp_path):
    Image.new("RGB", (6, 4), (10, 20, 30)).quantize().save(tmp_path / "palette.png")
    assert read_image(tmp_path / "palette.png").tolist() == [[[30, 20, 10]] * 6] * 4


def test_boxes_follow_the_pixels_through_every_augmentation(tmp_path):
    pixels = np.zeros((80, 120, 3), np.uint8)
    pixels[10:40, 70:110] = 200
    Image.fromarray(pixels).save(tmp_path / "a.png")
    box = {"bbox": [70, 10, 110, 40], "bbox_mode": 0, "category_id": 0}
    settings = {
        "INPUT.RANDOM_FLIP": "both",
        "INPUT.CROP.ENABLED": True,
        "INPUT.CROP.SIZE": [0.7, 0.7],
    }
    settings |= {
        f"INPUT.COLOR_JITTER.{key}": 0.2 for key in ("BRIGHTNESS", "CONTRAST", "SATURATION")
    }
    mapper, corners = Mapper(tiny_config(settings), training=True), set()
    for seed in range(30):
        np.random.seed(seed)
        entry = mapper({"file_name": tmp_path / "a.png", "annotations": [box]})
        ys, xs = (entry["image"][0] > 90).nonzero().T.numpy().tolist()
        found = entry["instances"].gt_boxes.tensor[0].tolist()
        assert found == pytest.approx([min(xs), min(ys), max(xs) + 1, max(ys) + 1], abs=1.5)
        corners.add((np.mean(xs) > entry["image"].shape[2] / 2, np.mean(ys) > 64))
    assert len(corners) == 4


def windows(tmp_path, size, box, count):
    """Windows of 64 pixels on an image that is black but for the box."""
    pixels = np.zeros((*size, 3), np.uint8)
    pixels[box[1] : box[3], box[0] : box[2]] = 200
    Image.fromarray(pixels).save(tmp_path / "a.png")
    mapper = Mapper(tiny_config({"INPUT.WINDOW": 64, "INPUT.MIN_SIZE_TRAIN": min(size)}), True)
    annotation = {"bbox": box, "bbox_mode": 0, "category_id": 0}
    for seed in range(count):
        np.random.seed(seed)
        yield mapper({"file_name": tmp_path / "a.png", "annotations": [annotation]})


def test_a_window_labels_what_it_shows_of_an_object_unless_that_is_little(tmp_path):
    shares = []
    for entry in windows(tmp_path, (100, 240), [60, 30, 100, 70], 100):
        assert entry["image"].shape == (3, 64, 64)
        ys, xs = entry["image"][0].nonzero().T.tolist()
        shares.append(len(xs) / 1600)
        shown = [[min(xs), min(ys), max(xs) + 1, max(ys) + 1]] if shares[-1] > 0.25 else []
        assert entry["instances"].gt_boxes.tensor.tolist() == shown
    assert {np.searchsorted([0.25, 0.99], share) for share in shares} == {0, 1, 2}


def test_most_windows_find_a_lone_tiny_object_at_any_place_within_them(tmp_path):
    found = [
        x["instances"].gt_boxes.tensor
        for x in windows(tmp_path, (600, 600), [300] * 2 + [306] * 2, 100)
    ]
    corners = torch.cat(found)[:, :2]
    assert 60 < len(corners) < 80
    assert corners.amin(0).max() < 6
    assert corners.amax(0).min() > 52


def test_an_object_that_fills_a_window_is_never_background(tmp_path):
    for entry in windows(tmp_path, (40, 600), [0, 0, 600, 40], 5):
        assert entry["instances"].gt_boxes.tensor.tolist() == [[0, 0, 64, 40]]


def test_exif_rotation_is_applied_unless_the_boxes_were_drawn_without_it(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (60, 40)).save(tmp_path / "turned.jpg", exif=exif)
    assert read_image(tmp_path / "turned.jpg").shape == (60, 40, 3)
    assert read_image(tmp_path / "turned.jpg", (40, 60)).shape == (40, 60, 3)
    with pytest.raises(UserError, match="is 40×60, but its annotations say 30×20"):
        read_image(tmp_path / "turned.jpg", (20, 30))


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_image_is_named(scenes, tmp_path, suffix, share):
    file = tmp_path / f"cut{suffix}"
    Image.open(scenes / "val/0001.png").save(file)
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * share)])
    with pytest.raises(UserError, match=f"cut{suffix} is not an image, or is damaged"):
        read_image(file)


def test_scenes_have_tiny_huge_thin_and_overlapping_objects():
    random = np.random.default_rng(0)
    scenes = [[box for _, box in generate_scene(random, 128)[1]] for _ in range(100)]
    sides = np.array([box[2:] for scene in scenes for box in scene])
    assert sides.max(1).min() == 8
    assert sides.min(1).max() > 0.75 * 128
    assert (sides.max(1) / sides.min(1)).max() > 20
    pairs = [pair for scene in scenes for pair in itertools.permutations(scene, 2)]
    assert any(a[0] < b[0] < a[0] + a[2] and a[1] < b[1] < a[1] + a[3] for a, b in pairs)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize(("orientation", "crop"), [(1, False), (6, False), (1, True)])
def test_a_large_photo_is_decoded_small_and_its_boxes_stay_on_their_objects(
    tmp_path, monkeypatch, suffix, orientation, crop
):
    upright = np.zeros((1203, 1605, 3), np.uint8)
    upright[560:660, 700:900] = 255
    stored, tag = Image.fromarray(np.rot90(upright, int(orientation == 6))), Image.Exif()
    tag[0x112] = orientation
    stored.save(file := tmp_path / f"a.{suffix}", exif=tag)
    annotation = {"bbox": [700, 560, 900, 660], "bbox_mode": 0, "category_id": 0}
    record = {"file_name": file, "height": 1203, "width": 1605, "annotations": [annotation]}
    cfg = tiny_config({"INPUT.CROP.ENABLED": crop, "INPUT.CROP.SIZE": [0.7, 0.7]})
    decoded, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda *x: decoded.append(decode(*x)) or decoded[-1])
    np.random.seed(0)
    entry = Mapper(cfg, training=True)(record)
    assert len(decoded[0]) == {"png": 1203, "jpg": 301 if crop else 151}[suffix]
    rows, columns = (entry["image"][0] > 127).nonzero().T.numpy()
    white = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert entry["instances"].gt_boxes.tensor[0].tolist() == pytest.approx(white, abs=0.7)
    assert (entry["height"], min(entry["image"].shape[1:])) == (1203, 128)
