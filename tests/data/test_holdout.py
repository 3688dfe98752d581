"""Held-out images have no twin in training, whatever happens to the folder."""

import json
import pickle
import shutil

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsaf.data import load_dataset
from fsaf.data.fingerprints import Looks, fingerprint
from fsaf.data.holdout import History, hold_out, unseen, write_hold_out
from fsaf.data.records import Annotation, LabelledImage, Split
from fsaf.files import write_text
from fsaf.outputs import owning
from fsaf.report import describe


def landscape(seed, width=120):
    coarse = np.random.default_rng(seed).integers(256, size=(9, width // 10, 3), dtype=np.uint8)
    return cv2.resize(coarse, (width, 90), interpolation=cv2.INTER_LINEAR)


def shot(seed, frames):
    """A camera that pans by a pixel a frame."""
    wide = landscape(seed, 120 + frames)
    return {f"{seed}/f{n}.png": wide[:, n : n + 120] for n in range(frames)}


def stills(seeds):
    return {f"{seed}.png": landscape(seed) for seed in seeds}


def split_of(images, empty=()):
    return Split(
        [
            LabelledImage(
                f"/data/{name}",
                "",
                annotations=[] if name in empty else [Annotation("cat", (1, 1, 9, 9), 1)],
                digest=np.random.default_rng(int(pixels.sum())).bytes(16).hex(),
                fingerprint=fingerprint(pixels),
            )
            for name, pixels in images.items()
        ],
        {"cat": 1},
    )


def names(split):
    return {image.file.removeprefix("/data/") for image in split.images}


def on_disk(folder, images):
    for name, pixels in images.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(folder / name), pixels)
        (folder / name).with_suffix(".txt").write_text(f"0 .5 .5 {pixels[0, 0, 0] / 300 + 0.1} .5")
    (folder / "classes.txt").write_text("cat")
    return folder


def test_augmented_copies_stay_together():
    images = {
        f"p{n}_png.rf.{n + 50 * turns:032x}.jpg": np.rot90(landscape(n), turns) // (turns + 1)
        for n in range(20)
        for turns in range(3)
    }
    held = names(hold_out(split_of(images), History()).val)
    assert (len(held), len({name.split("_")[0] for name in held})) == (9, 3)


@pytest.mark.parametrize(("shots", "held_shots"), [(2, 1), (4, 1), (20, 3)])
def test_shots_are_held_out_whole_whatever_their_frames_are_called(shots, held_shots):
    frames = [(seed, x) for seed in range(shots) for x in shot(seed, 10).values()]
    order = np.random.default_rng(0).permutation(len(frames))
    parts = hold_out(
        split_of({f"{n}_{frames[x][0]}": frames[x][1] for n, x in enumerate(order)}), History()
    )
    held = [name.split("_")[1] for name in names(parts.val)]
    assert (len(held), len(set(held)), parts.with_twins) == (10 * held_shots, held_shots, 0)


def test_one_long_shot_gives_its_end_and_counts_the_twins_at_the_border():
    parts = hold_out(split_of(shot(0, 100)), History())
    assert names(parts.val) == {f"0/f{n}.png" for n in range(85, 100)}
    assert 1 <= parts.with_twins <= 4
    assert names(unseen(split_of(shot(0, 100)), parts.history)) == names(parts.val)


def test_shapes_on_a_plain_background_are_different_scenes():
    images = {}
    for n in range(100):
        x, y = 8 * (n % 10), 6 * (n // 10)
        images[f"{n}.png"] = np.full((90, 120, 3), 240, np.uint8)
        images[f"{n}.png"][y : y + 25, x : x + 25] = (n, 0, 90)
    parts = hold_out(split_of(images), History())
    assert (len(parts.val.images), parts.with_twins) == (15, 0)


@pytest.mark.parametrize(
    "images",
    [
        stills([1, 2]),
        shot(0, 2),
        {f"image_jpg.rf.{n:032x}.jpg": landscape(n) for n in range(2)},
        {f"{n}.png": np.full((9, 9, 3), n, np.uint8) for n in range(2)},
    ],
    ids=["unlike", "alike", "of one name", "blank"],
)
def test_two_labelled_images_are_enough(images):
    parts = hold_out(split_of(images), History())
    assert (len(parts.train.images), len(parts.val.images)) == (1, 1)


def test_nothing_is_held_out_where_no_boxes_can_be_spared():
    assert hold_out(split_of({"a": landscape(0), "copy": landscape(0)}), History()) is None
    assert hold_out(split_of(stills([0, 1]), empty=["1.png"]), History()) is None
    split = split_of(stills(range(9)))
    assert hold_out(split, History().after_training_on(split)) is None


def test_images_without_boxes_are_held_out_in_the_same_share():
    empty = stills(range(20, 60))
    held = names(hold_out(split_of(stills(range(60)), empty), History()).val)
    assert (len(held - set(empty)), len(held & set(empty))) == (3, 6)


FRAMES = split_of({k: v for seed in range(12) for k, v in shot(seed, 3).items()}).images


@given(st.lists(st.sets(st.sampled_from(range(36)), min_size=12), min_size=2, max_size=4))
def test_no_shot_ever_changes_sides_as_images_come_and_go(versions):
    history, sides = History(), {}
    for version in versions:
        if parts := hold_out(Split([FRAMES[n] for n in version], {"cat": 1}), history):
            assert len(parts.train.images) + len(parts.val.images) == len(version)
            for side, part in enumerate((parts.train, parts.val)):
                assert {sides.setdefault(x.split("/")[0], side) for x in names(part)} == {side}
            history = History.from_plain(json.loads(json.dumps(parts.history.to_plain())))
            assert history == parts.history
    assert set(sides.values()) == {0, 1}


def test_smaller_darker_and_recompressed_copies_count_as_seen():
    history = History().after_training_on(split_of(stills(range(3))))
    jpeg = cv2.imencode(".jpg", landscape(2), [cv2.IMWRITE_JPEG_QUALITY, 30])[1]
    copies = {"a": cv2.resize(landscape(0), (60, 45)), "b": landscape(1) // 2}
    copies |= {"c": cv2.imdecode(jpeg, cv2.IMREAD_COLOR), "new": landscape(3)}
    assert names(unseen(split_of(copies), history)) == {"new"}


def test_the_search_in_blocks_finds_twins_among_thousands():
    random = np.random.default_rng(0)
    first = random.normal(0, 11, (5000, 80))
    both = np.concatenate([first, first + random.normal(0, 3, first.shape)]).astype(np.int8)
    both[:, 0] = 0
    found = Looks([row.tobytes() for row in both]).matches(np.arange(10_000) < 5000)
    assert found.tolist() == [-1] * 5000 + list(range(5000))


def test_a_run_folder_gives_its_history_after_the_data_moved(tmp_path):
    data = on_disk(tmp_path / "data", stills(range(14)))
    parts = hold_out(pickle.loads(pickle.dumps(load_dataset(data))).usable("train"), History())
    write_hold_out(parts, tmp_path / "run/holdout")
    moved = load_dataset(shutil.move(data, tmp_path / "moved")).usable("train")
    assert History.of_run_folder(tmp_path / "run", moved) == parts.history
    others = {f"{n}.png": landscape(n + 99) for n in range(14)}
    namesakes = load_dataset(on_disk(tmp_path / "other", others)).usable("train")
    assert History.of_run_folder(tmp_path / "run", namesakes) == History()


def test_check_names_twins_across_stated_splits(tmp_path):
    first, second = shot(0, 2).values()
    images = {"train/a.png": first, "val/b.png": second, "val/c.png": landscape(1)}
    images |= {f"{x}/d_jpg.rf.{n:032x}.png": landscape(n) for n, x in ((2, "train"), (3, "val"))}
    said = describe(load_dataset(on_disk(tmp_path, images)))
    assert "val/b.png: is nearly identical to an image of the train split" in said
    assert "3.png: is an augmented copy of an image of the train split" in said
    assert "c.png" not in said


@pytest.mark.parametrize("output", ["", "train"])
def test_what_a_command_writes_into_a_dataset_is_no_part_of_it(tmp_path, output):
    data = on_disk(tmp_path, {"train/a.png": landscape(0)})
    with owning(data / output, "predict"):
        for name in ("drawn/a.png", "predictions.json", "b.png", "a.xml"):
            write_text(data / output / name, "<annotation>")
    assert [x.file for x in load_dataset(data).usable("train").images] == [f"{data}/train/a.png"]
