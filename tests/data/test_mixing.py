import itertools
from collections import Counter

import numpy as np
import pytest
from detectron2.structures import BoxMode
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fsaf.data import build_train_loader
from fsaf.data.loader import TrainingBatches
from fsaf.data.mapper import Mapper
from fsaf.data.mixing import mix
from helpers import tiny_config

MIXED = {"INPUT.WINDOW": 96, "INPUT.MOSAIC": 0.4, "INPUT.MIXUP": 0.5, "INPUT.STRETCH": 0.2}
SIZES = [(200, 150), (120, 160), (40, 130), (150, 150)]
COLOURS = [(240, 0, 0), (0, 240, 0), (0, 0, 240), (240, 240, 0)]


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    """Each image is black but for one block, whose colour is its class's."""
    records, folder = [], tmp_path_factory.mktemp("blocks")
    for k, (size, colour) in enumerate(zip(SIZES, COLOURS, strict=True)):
        image, box = Image.new("RGB", size), (8, 50 + k, 32, 70)
        image.paste(colour, box)
        image.save(file := folder / f"{k}.png")
        objects = [{"bbox": list(box), "bbox_mode": BoxMode.XYXY_ABS, "category_id": k}]
        records.append({"file_name": str(file), "annotations": objects})
    return records


def mapper(**keys):
    settings = MIXED | {"INPUT.MIN_SIZE_TRAIN": (0,), "INPUT.FORMAT": "RGB"}
    return Mapper(tiny_config(settings | {f"INPUT.{k}": x for k, x in keys.items()}), True)


def bounds(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@given(seed=st.integers(0, 2**31))
def test_a_mosaics_boxes_lie_on_their_objects(blocks, seed):
    np.random.seed(seed)
    entry = mix(blocks, mapper(), 96)
    pixels, objects = entry["image"].permute(1, 2, 0).numpy().astype(int), entry["instances"]
    assert pixels.shape[:2] == objects.image_size == (96, 96)
    boxes = dict(zip(objects.gt_classes.tolist(), objects.gt_boxes.tensor.tolist(), strict=True))
    for k, colour in enumerate(COLOURS):
        block = (abs(pixels - colour) < 100).all(-1)
        if k in boxes:
            assert boxes[k] == pytest.approx(bounds(block), abs=1.1)
        else:  # At most a quarter of it is left.
            assert block.sum() < 0.25 * 1.2**2 * 24 * 20


def test_mixup_is_the_mean_of_two_images_and_has_the_objects_of_both(blocks):
    entry = mix(blocks[:2], mapper(WINDOW=0, STRETCH=0.0, RANDOM_FLIP="none"), 0)
    assert entry["instances"].gt_boxes.tensor.tolist() == [[8, 50, 32, 70], [8, 51, 32, 70]]
    assert entry["instances"].gt_classes.tolist() == [0, 1]
    assert entry["image"].shape == (3, 160, 200)
    assert entry["image"][:, 60, 20].tolist() == [120, 120, 0]
    assert entry["image"][:, 50, 20].tolist() == [120, 0, 0]


def test_each_side_is_stretched_by_itself_and_only_in_training(blocks):
    np.random.seed(0)
    stretching = mapper(WINDOW=0)
    factors = np.array([stretching(blocks[0])["image"].shape[1:] for _ in range(200)]) / (150, 200)
    assert factors.min(0) == pytest.approx([0.8, 0.8], abs=0.02)
    assert factors.max(0) == pytest.approx([1.2, 1.2], abs=0.02)
    assert abs(np.corrcoef(factors.T)[0, 1]) < 0.2
    testing = Mapper(tiny_config(MIXED | {"INPUT.MIN_SIZE_TEST": 0}), training=False)
    assert testing(blocks[0])["image"].shape == (3, 150, 200)


def test_images_are_mixed_after_five_epochs_and_before_the_runs_last_steps():
    settings = MIXED | {"SOLVER.MAX_ITER": 1000, "SOLVER.IMS_PER_BATCH": 4, "SEED": 0}
    batches = list(itertools.islice(TrainingBatches(tiny_config(settings), [{}] * 80), 1000))
    counts = [[len(images) for images, _ in batch] for batch in batches]
    assert {n for batch in counts[:100] + counts[850:] for n in batch} == {1}
    shares = {n: x / 3000 for n, x in Counter(itertools.chain(*counts[100:850])).items()}
    assert shares == pytest.approx({4: 0.4, 2: 0.3, 1: 0.3}, abs=0.03)
    assert {x for batch in batches for images, _ in batch for x in images[1:]} == set(range(80))


def test_mixed_batches_do_not_depend_on_the_start_or_on_workers(on_scenes):
    def images(start, workers):
        settings = MIXED | {"SOLVER.MAX_ITER": 1000, "DATALOADER.NUM_WORKERS": workers}
        loader = build_train_loader(tiny_config(on_scenes | settings))
        loader.batch_sampler.start = start
        return [x["image"].tolist() for xs in itertools.islice(loader, 506 - start) for x in xs]

    assert images(503, 2) == images(500, 0)[6:]
