import shutil
import subprocess

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

import fsaf
from fsaf.inference import drawing, fonts

FIRST_COLOUR = [255, 102, 102]  # RGB


def one(box, size):
    fields = {"scores": torch.ones(1), "pred_classes": torch.zeros(1, dtype=torch.int64)}
    return Instances(size, pred_boxes=Boxes(torch.tensor([box])), **fields)


def test_draw_gives_an_rgb_copy_with_the_box_in_its_place(run):
    predictor, bgr = fsaf.Predictor(run), np.full((90, 120, 3), (1, 2, 3), np.uint8)
    drawn = np.asarray(predictor.draw(bgr, one([20, 40, 100, 80], (90, 120))))
    expected = np.full((50, 120, 3), (3, 2, 1))
    expected[:40, 20:100] = FIRST_COLOUR
    expected[2:38, 22:98] = 3, 2, 1
    assert (drawn[40:] == expected).all() and (bgr == (1, 2, 3)).all()
    assert drawn[39, 20].tolist() == FIRST_COLOUR  # the label's corner
    with pytest.raises(fsaf.UserError, match="Give the image that was predicted"):
        predictor.draw(bgr[:50], one([20, 40, 100, 80], (90, 120)))


@given(st.integers(1, 60), st.integers(1, 60), st.lists(st.floats(0, 1), min_size=4, max_size=4))
def test_the_label_is_visible_wherever_the_box_lies(height, width, shares):
    box = (np.sort(np.reshape(shares, (2, 2)), axis=0) * [width, height]).ravel().tolist()
    blank, found = np.zeros((height, width, 3), np.uint8), one(box, (height, width))
    assert (drawing.draw_detections(blank, found, ["a"]) == FIRST_COLOUR[::-1]).all(-1).any()


@pytest.mark.parametrize(("language", "name"), [("zh", "猫鱼"), ("ja", "ねこ"), ("ko", "고양이")])
def test_names_are_drawn_with_a_system_font_that_has_them(language, name):
    query = ["fc-list", "--format", "%{file}\n", f":lang={language}"]
    files = shutil.which("fc-list") and subprocess.check_output(query, text=True).splitlines()
    if not files:
        pytest.skip(f"no font for {language}")

    def ink(grey):
        image = Image.fromarray(255 - np.asarray(grey))
        return image.crop(image.getbbox()).tobytes()

    def plainly(file):
        page = Image.new("L", (200, 60), 255)
        ImageDraw.Draw(page).text((2, 40), name, 0, ImageFont.truetype(file, 24), "ls")
        return ink(page)

    assert ink(fonts.rendered(name, 24)) in map(plainly, files)


def test_a_missing_font_is_said_once(caplog):
    drawing._ask_for_a_font.cache_clear()
    for name in ("Ωμέγα é я", "\U0010fff0", "\U0010fff0"):  # No font has the last.
        drawing.draw_detections(np.zeros((9, 9, 3), np.uint8), one([1, 1, 5, 5], (9, 9)), [name])
        assert caplog.text.count("no font") == (name == "\U0010fff0")
