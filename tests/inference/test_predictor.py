import itertools
import json
import shutil
import subprocess
import sys
import threading

import cv2
import numpy as np
import pytest
import torch
from detectron2.data.transforms import ResizeShortestEdge
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fsaf
from fsaf import UserError
from fsaf.checkpoint.stored import write_checkpoint
from fsaf.cli import main
from fsaf.config import variant
from fsaf.data.augmentation import Resize
from helpers import assert_same_detections, lively, tiny_config, tiny_model


def test_a_path_an_array_and_a_pil_image_give_the_same_from_a_checkpoint_alone(
    run, scenes, tmp_path
):
    predictor = fsaf.Predictor(shutil.copy(run / "model_final.pth", tmp_path), 0.05)
    assert predictor.class_names == ["disc", "block", "wedge", "rod"]
    file = scenes / "val/0002.png"
    for found in predictor([str(file), cv2.imread(str(file)), Image.open(file)]):
        assert_same_detections(found, predictor(file))


def test_boxes_are_in_the_images_own_pixels(run, scenes):
    predictor, small = fsaf.Predictor(run, 0.05), cv2.imread(str(scenes / "val/0002.png"))
    large = predictor(cv2.resize(small, None, fx=3, fy=3, interpolation=cv2.INTER_CUBIC))
    assert large.image_size == (384, 384)
    expected = predictor(small).pred_boxes.tensor[0] * 3
    assert (large.pred_boxes.tensor[:5] - expected).abs().amax(1).min() < 9


@pytest.mark.parametrize("shape", [(1, 1), (1, 5000), (3000, 2)])
def test_images_of_any_shape(run, shape):
    assert fsaf.Predictor(run)(np.zeros((*shape, 3), np.uint8)).image_size == shape


@pytest.mark.parametrize(
    "bad", [None, np.zeros((9, 9), np.uint8), np.zeros((9, 9, 3)), np.zeros((0, 9, 3), np.uint8)]
)
def test_what_is_not_a_bgr_image_is_refused(run, bad):
    with pytest.raises(UserError, match="uint8 BGR array"):
        fsaf.Predictor(run)(bad)


@pytest.fixture
def checkpoint(tmp_path):
    """Makes one with both branches, whose scores vary from image to image."""

    def make(settings=None):
        usual = {"MODEL.FSAF.CLASS_NAMES": list("abcd"), "TEST.DETECTIONS_PER_IMAGE": 100}
        settings = usual | (settings or {})
        write_checkpoint(
            tmp_path / "model.pth", lively(tiny_model(settings)), tiny_config(settings)
        )
        return tmp_path / "model.pth"

    return make


def test_detections_do_not_depend_on_the_rest_of_the_batch(checkpoint):
    predictor, batches = fsaf.Predictor(checkpoint({"MODEL.RETINANET.NORM": "GN"}), 0.05), []
    chance = np.random.default_rng(0)
    widths = [128, 150, 300, 140, 155, 128, 160, 290]  # The first pad to 128, 160 and 320.
    images = [chance.integers(256, size=(128, width, 3), dtype=np.uint8) for width in widths]
    alone = [predictor(image) for image in images]
    predictor.model.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    for ours, expected in zip(predictor(images), alone, strict=True):
        assert_same_detections(ours, expected, 0.01)
    assert (sorted(batches), predictor([])) == ([2, 2, 4], [])


@pytest.mark.parametrize("order", ["RGB", "BGR"])
def test_a_path_an_array_and_the_test_loader_agree(checkpoint, scenes, order):
    predictor = fsaf.Predictor(checkpoint({"INPUT.FORMAT": order, "INPUT.MIN_SIZE_TEST": 96}), 0.05)
    cfg = variant(predictor.cfg, {"MODEL.FSAF.CLASS_NAMES": []})
    batch = next(iter(fsaf.Trainer.build_test_loader(cfg, str(scenes / "val.json"))))
    assert len(batch) == 4
    for entry, output in zip(batch, predictor.model(batch), strict=True):
        for image in (entry["file_name"], cv2.imread(entry["file_name"])):
            assert_same_detections(predictor(image), output["instances"], 0.01)
    red = cv2.imread(batch[0]["file_name"])[..., 2].mean()
    assert batch[0]["image"][order.index("R")].float().mean() == pytest.approx(red, abs=0.5)


@given(st.integers(1, 300), st.integers(1, 300), st.integers(8, 200))
def test_resizing_is_detectron2s_to_within_a_grey_level(height, width, size):
    image = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    ours, theirs = (
        kind(size, 10**5).get_transform(image).apply_image(image)
        for kind in (Resize, ResizeShortestEdge)
    )
    assert np.abs(ours.astype(int) - theirs).max() <= 2
    assert np.abs(ours.astype(int) - theirs).mean() < 0.5  # A few pixels may all round apart.


def test_a_fresh_process_knows_the_class_names(run):
    program = "import fsaf, sys; print(*fsaf.Predictor(sys.argv[1]).class_names)"
    printed = subprocess.check_output([sys.executable, "-c", program, run], text=True)
    assert printed == "disc block wedge rod\n"


def test_both_branches_obey_the_threshold(checkpoint, scenes):
    file = checkpoint({"TEST.DETECTIONS_PER_IMAGE": 10**4, "MODEL.RETINANET.NMS_THRESH_TEST": 1.0})
    everything = fsaf.Predictor(file, 0.0)(scenes / "val/0001.png")
    threshold = float(everything.scores[everything.pred_anchor_free][20])
    found = fsaf.Predictor(file, threshold)(scenes / "val/0001.png")
    assert set(found.pred_anchor_free.tolist()) == {False, True}
    assert_same_detections(found, everything[everything.scores > threshold])


def test_the_display_threshold_is_the_best_f1s_and_leaves_ap_alone(run, scenes, tmp_path):
    results = json.loads((run / "results.json").read_text())["bbox"]
    predictor = fsaf.Predictor(run / "model_final.pth", "display")
    assert predictor.threshold == results["F1_threshold"] > 0.05
    assert fsaf.Predictor(run).threshold == predictor.display_threshold == predictor.threshold
    torch.save(
        torch.load(run / "model_final.pth") | {"display_threshold": 0.99}, tmp_path / "m.pth"
    )
    main(["eval", str(tmp_path / "m.pth"), str(scenes), "--output", str(tmp_path)])
    assert json.loads((tmp_path / "results.json").read_text())["bbox"]["AP"] == results["AP"]


def test_a_stream_reads_only_a_little_ahead(run):
    taken = itertools.count()
    endless = (np.zeros((16, 16, 3), np.uint8) for _ in taken)
    assert len(list(itertools.islice(fsaf.Predictor(run).stream(endless), 100))) == 100
    assert next(taken) < 200


def test_a_stream_holds_no_result_back_and_its_source_may_reuse_a_buffer(run, scenes):
    predictor, answered = fsaf.Predictor(run, 0.05), threading.Event()
    images = [cv2.imread(str(scenes / f"val/000{n}.png")) for n in range(1, 7)]

    def camera():
        buffer = np.empty_like(images[0])
        for number, buffer[:] in enumerate(images):
            yield buffer
            assert number != 2 or answered.wait(20)
        raise OSError("unplugged")

    results = predictor.stream(camera())
    for number, image in enumerate(images):
        assert_same_detections(next(results), predictor(image), 0.01)
        if number == 2:
            answered.set()
    with pytest.raises(OSError, match="unplugged"):
        next(results)


@pytest.mark.parametrize("settings", [{}, {"TEST.AUG.ENABLED": True, "TEST.AUG.MIN_SIZES": [640]}])
def test_a_crowd_is_reported_whole_unless_the_user_set_a_limit(run, scenes, settings):
    crowd = np.tile(cv2.imread(str(scenes / "val/0002.png")), (5, 5, 1))
    settings = settings | {"INPUT.MIN_SIZE_TEST": 0, "TEST.AUG.FLIP": False}
    roomy = {"TEST.DETECTIONS_PER_IMAGE": 10**5, "MODEL.RETINANET.TOPK_CANDIDATES_TEST": 10**5}
    tight = {"MODEL.RETINANET.TOPK_CANDIDATES_TEST": 20}  # fewer candidates than detections
    expected = fsaf.Predictor(run, 0.1, settings | roomy)(crowd)
    assert len(expected) > 100
    assert_same_detections(fsaf.Predictor(run, 0.1, settings | tight)(crowd), expected)
    limited = fsaf.Predictor(run, 0.1, settings | {"TEST.DETECTIONS_PER_IMAGE": 100})
    assert len(limited(crowd)) == 100


def test_weak_guesses_stay_within_the_limit(run):
    assert len(fsaf.Predictor(run, 0.0)(np.zeros((128, 128, 3), np.uint8))) == 100


@pytest.mark.parametrize("classes", ["c, d ,a", ["a", "c, d"]])
def test_only_the_chosen_classes_are_reported(run, scenes, classes):
    file, names = scenes / "val/0002.png", {"MODEL.FSAF.CLASS_NAMES": ["a", "b", "c, d", "c"]}
    everything = fsaf.Predictor(run, 0.05, names)(file)
    found = fsaf.Predictor(run, 0.05, names, classes=classes)(file)
    assert set(everything.pred_classes.tolist()) > set(found.pred_classes.tolist()) == {0, 2}
    assert_same_detections(found, everything[everything.pred_classes % 2 == 0])
    with pytest.raises(UserError, match=r"no class 'cat'\. Its classes are disc, block"):
        fsaf.Predictor(run, classes="disc,cat")
