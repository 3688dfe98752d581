"""Large images and panoramas keep the scale of training, and go through the model in tiles."""

import cv2
import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, BoxMode, Instances
from hypothesis import given
from hypothesis import strategies as st

from fsaf.config import load_config
from fsaf.data.mapper import Mapper
from fsaf.inference import as_detector

SIZES = {"MIN_SIZE_TEST": 400, "MAX_SIZE_TEST": 600, "MIN_SIZE_TRAIN": (200,), "WINDOW": 256}
NATIVE = {"MIN_SIZE_TEST": 3000, "MAX_SIZE_TEST": 4500, "ENLARGE": False}


def config(**keys):
    keys = SIZES | {"MAX_SIZE_TRAIN": 300} | keys
    return load_config("fsaf_plus_R_18_small", [x for k in keys for x in (f"INPUT.{k}", keys[k])])


class BrightPatches(torch.nn.Module):
    """Finds each bright patch of at least 8 pixels, and notes the longest side that it is given."""

    longest = 0

    def forward(self, inputs):
        return [{"instances": self._find(entry)} for entry in inputs]

    def _find(self, entry):
        image = entry["image"][0].numpy()
        self.longest = max(self.longest, *image.shape)
        stats = cv2.connectedComponentsWithStats((image > 127).astype(np.uint8))[2][1:, :4]
        boxes = torch.from_numpy(stats[stats[:, 2:].min(1) >= 8]).float()
        boxes[:, 2:] += boxes[:, :2]
        return Instances(
            (entry["height"], entry["width"]),
            pred_boxes=Boxes(boxes * entry["width"] / image.shape[1]),
            scores=torch.full((len(boxes),), 0.9),
            pred_classes=torch.zeros(len(boxes), dtype=torch.int64),
        )


def painted(height, width, boxes):
    image = np.zeros((height, width, 3), np.uint8)
    for x0, y0, x1, y1 in boxes:
        image[y0:y1, x0:x1] = 255
    return image


@pytest.mark.parametrize(
    ("keys", "size", "expected"),
    [
        ({}, (600, 800), (400, 533)),
        ({}, (400, 1200), (200, 600)),
        ({}, (800, 16000), (400, 8000)),
        ({}, (2, 5000), (8, 20000)),
        ({"TILE": 0}, (800, 16000), (30, 600)),
        ({"WINDOW": 0}, (800, 16000), (30, 600)),
        (NATIVE, (480, 640), (480, 640)),
        (NATIVE, (6000, 8000), (3000, 4000)),
    ],
)
def test_the_size_at_which_an_image_is_predicted(keys, size, expected):
    record = {"height": size[0], "width": size[1]}
    assert Mapper(config(**keys), training=False).test_size(record) == expected


@pytest.mark.parametrize(
    ("keys", "size", "boxes"),
    [
        ({}, (800, 16000), [[400 * n + 10, 300, 400 * n + 70, 380] for n in range(40)]),
        (
            NATIVE,
            (3000, 4000),
            [[100, 100, 112, 112], [634, 630, 646, 642], [1500, 800, 3400, 2700]],
        ),
    ],
    ids=["panorama", "tiny beside huge"],
)
def test_each_object_is_found_once_by_a_model_that_sees_only_tiles(keys, size, boxes):
    cfg, model = config(**keys), BrightPatches()
    mapper = Mapper(cfg, training=False)
    images = [painted(*size, boxes), painted(400, 600, [[20, 30, 60, 90]])]
    large, ordinary = as_detector(cfg, model)([mapper.from_image(x) for x in images])
    found = np.array(sorted(large["instances"].pred_boxes.tensor.tolist()))
    np.testing.assert_allclose(found, boxes, atol=0.5, rtol=0.005)
    assert large["instances"].image_size == size
    assert ordinary["instances"].pred_boxes.tensor.tolist() == [[20, 30, 60, 90]]
    assert model.longest == 640


@pytest.fixture(scope="module")
def panorama(tmp_path_factory):
    file = tmp_path_factory.mktemp("panorama") / "image.jpg"
    cv2.imwrite(str(file), painted(800, 8000, [[5000, 300, 5080, 380]]))
    box = {"bbox": [5000, 300, 5080, 380], "bbox_mode": BoxMode.XYXY_ABS, "category_id": 0}
    return {"file_name": str(file), "height": 800, "width": 8000, "annotations": [box]}


@given(seed=st.integers(0, 999))
def test_a_panorama_trains_at_the_scale_of_its_shorter_side(panorama, seed):
    np.random.seed(seed)
    entry = Mapper(config(), training=True)(panorama)
    assert entry["image"].shape == (3, 200, 256)
    for x0, y0, x1, y1 in entry["instances"].gt_boxes.tensor.round().int().tolist():
        assert (y0, y1) == (75, 95)
        assert entry["image"][:, y0:y1, x0:x1].float().mean() > 220


def test_the_validation_loss_gets_one_tile_of_a_large_image(panorama):
    entry = Mapper(config(), training=False).with_objects(panorama)
    assert entry["image"].shape == (3, 400, 640)
    assert entry["instances"].gt_boxes.tensor.tolist() == [[300, 150, 340, 190]]
