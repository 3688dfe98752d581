import shutil

import cv2
import numpy as np
import pytest

import fsaf
from fsaf import UserError
from helpers import assert_same_detections


def test_a_path_an_array_and_a_list_give_the_same_from_a_checkpoint_alone(run, scenes, tmp_path):
    predictor = fsaf.Predictor(shutil.copy(run / "model_final.pth", tmp_path))
    assert predictor.class_names == ["disc", "block", "wedge", "rod"]
    file = scenes / "val/0002.png"
    for found in predictor([str(file), cv2.imread(str(file))]):
        assert_same_detections(found, predictor(file))


def test_boxes_are_in_the_pictures_own_pixels(run, scenes):
    predictor, small = fsaf.Predictor(run), cv2.imread(str(scenes / "val/0002.png"))
    large = predictor(cv2.resize(small, None, fx=3, fy=3, interpolation=cv2.INTER_CUBIC))
    assert large.image_size == (384, 384)
    expected = predictor(small).pred_boxes.tensor[0] * 3
    assert (large.pred_boxes.tensor[:5] - expected).abs().amax(1).min() < 9


@pytest.mark.parametrize("shape", [(1, 1), (1, 5000), (3000, 2)])
def test_pictures_of_any_shape(run, shape):
    assert fsaf.Predictor(run)(np.zeros((*shape, 3), np.uint8)).image_size == shape


@pytest.mark.parametrize(
    "bad", [None, np.zeros((9, 9), np.uint8), np.zeros((9, 9, 3)), np.zeros((0, 9, 3), np.uint8)]
)
def test_what_is_not_a_bgr_picture_is_refused(run, bad):
    with pytest.raises(UserError, match="uint8 BGR array"):
        fsaf.Predictor(run)(bad)
