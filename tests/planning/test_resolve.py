"""`resolve` as a table: no model, no dataset and no checkpoint file."""

from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
import yaml
from detectron2 import model_zoo
from detectron2.config import CfgNode, get_cfg
from hypothesis import given
from hypothesis import strategies as st

import fsaf
from fsaf.checkpoint import Checkpoint
from fsaf.checkpoint.resnet import from_torchvision
from fsaf.config import load_config, plain, setting, shipped_configs, users_keys
from fsaf.data.scale import scale_in_test
from fsaf.planning import Machine, Purpose, Request, Summary, describe_schedule, resolve

PLUS, PAPER = "fsaf_plus_R_18_small", "fsaf_R_50_FPN_1x"
SIZE, LIMIT = "INPUT.MIN_SIZE_TEST", "TEST.DETECTIONS_PER_IMAGE"
COMPILE = "MODEL.FSAF.COMPILE"


def data(image=416, small=200, large=200, most=21, classes=("cat", "rare"), shape=1):
    boxes = [(0, 0, large, large)] * 20 + [(0, 1, small, small)]
    sides = np.array([[image * shape, image]], float)
    return Summary(("a",), ("b",), classes, 500, 50, most, sides, np.array(boxes, float))


def trained(request, summary=None, checkpoint=None, purpose=Purpose.TRAIN):
    return resolve(request, checkpoint, summary or data(), purpose, Machine(seed=7))


def checkpoint_of(resolved):
    cfg = resolved.cfg
    content = {"format_version": 2, "config": cfg.dump(), "asked": resolved.asked, "model": {}}
    content["given"] = resolved.given
    content["class_names"] = list(cfg.MODEL.FSAF.CLASS_NAMES)
    return Checkpoint("run/model.pth", Path("run/model.pth"), content)


def in_python(settings, name=PLUS):
    cfg = get_cfg()
    fsaf.add_fsaf_config(cfg)
    cfg.merge_from_file(str(shipped_configs()[name]))
    for key, value in settings.items():
        section, _, last = key.rpartition(".")
        setattr(setting(cfg, section), last, value)
    return Request(cfg.clone())


def in_own_yaml(settings, folder, name=PLUS):
    file = folder / "mine.yaml"
    content = {"_BASE_": str(shipped_configs()[name])}
    for key, value in settings.items():
        *sections, last = key.split(".")
        reduce(lambda node, x: node.setdefault(x, {}), sections, content)[last] = plain(value)
    file.write_text(yaml.safe_dump(content))
    return Request(load_config(file))


@pytest.mark.parametrize(
    ("image", "small", "large", "settings", "size", "crop"),
    [
        (416, 14, 200, {}, 416, 256),
        (416, 19, 200, {}, 312, 256),  # large objects need fewer pixels
        (416, 200, 200, {}, 260, 256),
        (416, 14, 384, {}, 416, 384),  # and must fit in the random crop
        (416, 14, 384, {"INPUT.WINDOW": 256}, 416, 256),
        (416, 4, 20, {}, 416, 256),  # no detail is to be had
        (1664, 28, 100, {}, 832, 256),  # tiny objects need more
        (1664, 28, 100, {"INPUT.WINDOW": 0}, 416, 0),
        (416, 200, 200, {SIZE: 416, "INPUT.SMALL_OBJECT_SIZE": 14}, 260, 256),
    ],
)
def test_the_input_size_suits_the_objects(image, small, large, settings, size, crop):
    cfg = trained(Request(load_config(PLUS), settings), data(image, small, large)).cfg
    assert (cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MIN_SIZE_TRAIN[2]) == (size, size)
    assert crop == cfg.INPUT.WINDOW


def test_tiny_objects_keep_their_size_in_tiles_and_huge_ones_train_in_a_whole_view():
    boxes = np.array([(0, 0, 12, 12)] * 30 + [(0, 1, 1900, 1900)] * 30, float)
    summary = replace(data(), image_sides=np.array([[3000.0, 4000]]), boxes=boxes, train_images=20)
    cfg = trained(Request(load_config(PLUS)), summary).cfg
    keys = cfg.INPUT
    assert (keys.MIN_SIZE_TEST, keys.ENLARGE, keys.WINDOW) == (3016, False, 256)
    assert keys.MIN_SIZE_TRAIN[:3] == (386, 531, 2262)  # 0.8 and 1.1 times a tile's 640 × 480
    assert cfg.SOLVER.MAX_ITER == 2000  # not 100 crops of each image


def test_one_stray_speck_does_not_put_a_dataset_in_tiles():
    cfg = trained(Request(load_config(PLUS)), data(4000, small=3, large=2400)).cfg
    assert (cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.ENLARGE) == (416, True)


def test_a_panorama_is_measured_at_the_scale_of_its_shorter_side():
    cfg = trained(Request(load_config(PLUS)), data(16000, 28, 28, shape=0.052)).cfg
    assert cfg.INPUT.MIN_SIZE_TEST == 416


@given(st.floats(400, 9000), st.floats(0.05, 1), st.floats(4, 400), st.floats(0.01, 1))
def test_no_common_class_vanishes_and_a_step_stays_affordable(image, shape, small, share):
    large = max(small, share * image)
    boxes = np.array([(0, 0, small, small), (0, 1, large, large)] * 10, float)
    summary = replace(data(image, shape=shape), boxes=boxes)
    keys = trained(Request(load_config(PLUS)), summary).cfg.INPUT
    assert small * scale_in_test(keys, image * shape, image) >= 0.9 * min(small, 7)
    assert keys.WINDOW <= 1280


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet34", (34, 1, 64)),
        ("resnext50_32x4d", (50, 32, 4)),
        ("wide_resnet50_2", (50, 1, 128)),
    ],
)
def test_a_resnets_weights_alone_choose_that_resnet(name, expected):
    with torch.device("meta"):
        content = from_torchvision(torchvision.models.get_model(name).state_dict(), None)
    weights = Checkpoint("resnet.pth", Path("resnet.pth"), content)
    model = trained(Request(load_config("fsaf_plus_accurate")), checkpoint=weights).cfg.MODEL
    assert model.BACKBONE.NAME == "build_retinanet_resnet_fpn_backbone"
    assert expected == (
        model.RESNETS.DEPTH,
        model.RESNETS.NUM_GROUPS,
        model.RESNETS.WIDTH_PER_GROUP,
    )


def test_a_resnets_keys_are_refused_beside_another_network():
    with pytest.raises(fsaf.UserError, match="DEPTH has no effect on timm's convnext_atto"):
        trained(Request(load_config("fsaf_plus_fast"), {"MODEL.RESNETS.DEPTH": 34}))


@pytest.mark.parametrize(("device", "workers"), [("cpu", 0), ("cuda:1", 4)])
def test_only_a_gpu_gets_loader_workers(device, workers):
    request = Request(load_config("fsaf_plus_accurate"), {"MODEL.DEVICE": device}, own_data=True)
    assert workers == trained(request).cfg.DATALOADER.NUM_WORKERS


@pytest.mark.parametrize("way", ["command line", "own yaml", "Python"])
@pytest.mark.parametrize(
    ("key", "value"),
    [  # Most are the recipe's own values, which the rules would change for this data.
        (SIZE, 416),
        (SIZE, 320),
        (LIMIT, 100),
        ("SOLVER.MAX_ITER", 90000),
        ("SOLVER.STEPS", (60000, 80000)),
        ("SOLVER.WARMUP_ITERS", 9000),
        ("SOLVER.WEIGHT_DECAY", 0.0001),
        ("SOLVER.LR_SCHEDULER_NAME", "WarmupMultiStepLR"),
        ("DATALOADER.SAMPLER_TRAIN", "TrainingSampler"),
        ("MODEL.RETINANET.TOPK_CANDIDATES_TEST", 1000),
    ],
)
def test_what_the_user_sets_stands(way, key, value, tmp_path):
    request = {
        "command line": lambda: Request(load_config(PLUS), {key: str(value)}),
        "own yaml": lambda: in_own_yaml({key: value}, tmp_path),
        "Python": lambda: in_python({key: value}),
    }[way]()
    crowded = data(most=300)
    assert setting(trained(Request(load_config(PLUS)), crowded).cfg, key) != value
    resolved = trained(request, crowded)
    assert (setting(resolved.cfg, key), resolved.cfg.EXPLICIT_KEYS) == (value, [key])


def test_a_class_count_that_disagrees_is_refused_although_it_is_the_default():
    with pytest.raises(fsaf.UserError, match="NUM_CLASSES is 80, but there are 2 classes"):
        trained(in_python({"MODEL.RETINANET.NUM_CLASSES": 80}))


def test_only_the_edits_to_a_copy_of_a_recipe_are_the_users(tmp_path):
    for file in shipped_configs()[PLUS].parent.glob("*.yaml"):
        (tmp_path / file.name).write_text(file.read_text())
    copy = tmp_path / f"{PLUS}.yaml"
    assert users_keys(load_config(copy)) == set()
    copy.write_text(copy.read_text().replace("MIN_SIZE_TEST: 416", "MIN_SIZE_TEST: 800"))
    assert users_keys(load_config(copy)) == {SIZE}
    assert users_keys(CfgNode(plain(load_config(copy)))) == {SIZE}
    copy.write_text(copy.read_text() + "OUTPUT_DIR: ./output\n")
    assert users_keys(load_config(copy)) == {SIZE, "OUTPUT_DIR"}


def test_detectron2s_own_configs_are_recipes_and_earlier_assignments_are_the_users():
    cfg = get_cfg()
    cfg.SEED, cfg.MINE = 3, CfgNode({"WIDTH": 1})
    fsaf.add_fsaf_config(cfg)
    cfg.merge_from_file(model_zoo.get_config_file("COCO-Detection/retinanet_R_50_FPN_1x.yaml"))
    cfg.merge_from_list(["SOLVER.BASE_LR", 0.01])
    assert users_keys(cfg) == {"SEED", "MINE.WIDTH", "SOLVER.BASE_LR"}


def test_it_changes_no_input_freezes_its_result_and_gives_the_reasons():
    request = Request(load_config(PLUS), {"SOLVER.IMS_PER_BATCH": "16"})
    before = request.config.dump()
    resolved = trained(request)
    assert (request.config.dump(), resolved.cfg.is_frozen()) == (before, True)
    assert trained(request).cfg == resolved.cfg
    said = "\n".join(resolved.describe())
    assert "62%, the least allowed: INPUT.MIN_SIZE_TEST 260, INPUT.MAX_SIZE_TEST 380" in said
    assert "For a batch of 16 in place of 4: SOLVER.BASE_LR 0.008, SOLVER.WARMUP_ITERS 15" in said
    assert "To suit 500 images: SOLVER.MAX_ITER 625" in said


def test_the_image_size_is_the_longer_side_and_the_other_sizes_follow():
    keys = trained(Request(load_config(PLUS), image_size=832), data(large=20, shape=0.5)).cfg.INPUT
    assert (keys.MIN_SIZE_TEST, keys.MAX_SIZE_TEST) == (832, 832)
    # An image of 1 by 2 had a shorter side of 304 in the recipe, and now has 416.
    assert (keys.MIN_SIZE_TRAIN[2], keys.MAX_SIZE_TRAIN) == (569, 1084)


def test_a_limit_on_the_longer_side_makes_room_unless_the_user_set_it_too():
    model = checkpoint_of(trained(Request(load_config(PLUS))))
    for settings, limit in [({SIZE: 800}, 1333), ({SIZE: 800, "INPUT.MAX_SIZE_TEST": 380}, 380)]:
        assert (
            limit
            == resolve(Request(None, settings), model, None, Purpose.USE).cfg.INPUT.MAX_SIZE_TEST
        )


@pytest.mark.parametrize(
    ("in_training", "asked", "expected"),
    [("always", {}, "auto"), ("never", {}, "never"), ("always", {COMPILE: "always"}, "always")],
)
def test_a_checkpoint_does_not_make_prediction_compile(in_training, asked, expected):
    model = checkpoint_of(trained(Request(load_config(PLUS), {COMPILE: in_training})))
    assert setting(resolve(Request(None, asked), model, None, Purpose.USE).cfg, COMPILE) == expected


@pytest.mark.parametrize(
    ("summary", "settings", "share"),
    [
        (data(small=14, large=120), {}, 0.4),
        (data(small=14, large=140), {}, 0),  # The random crop measures 256.
        (data(small=14, large=140), {"INPUT.MOSAIC": 0.4}, 0.4),
        (data(image=4000, small=12, large=12), {}, 0),
        (data(small=14, large=120), {"INPUT.WINDOW": 0}, 0),
    ],
)
def test_mosaics_are_for_small_objects_in_images_without_tiles(summary, settings, share):
    cfg = trained(Request(load_config("fsaf_plus_accurate"), settings), summary).cfg
    assert share == cfg.INPUT.MOSAIC


def test_mosaics_without_a_random_crop_are_refused():
    with pytest.raises(fsaf.UserError, match=r"Set INPUT\.WINDOW too"):
        trained(Request(load_config(PAPER), {"INPUT.MOSAIC": 0.5}))


def test_one_of_a_thing_is_not_plural():
    settings = {"SOLVER.MAX_ITER": 1, "SOLVER.IMS_PER_BATCH": 1}
    cfg = trained(Request(load_config(PLUS), settings)).cfg
    assert "for 1 step of 1 image, which is 1 epoch." in describe_schedule(cfg, 1, 1)
    assert "which is 0.5 epochs." in describe_schedule(cfg, 2, 1)


def test_evaluation_under_a_recipe_takes_the_checkpoints_values_but_for_the_users():
    model = checkpoint_of(trained(Request(load_config(PLUS), {LIMIT: 100, "MODEL.FPN.NORM": ""})))
    alone, under = (
        resolve(Request(config), model, data(most=300), Purpose.USE).cfg
        for config in (None, load_config(PLUS))
    )
    assert all(plain(alone[part]) == plain(under[part]) for part in ("MODEL", "INPUT", "TEST"))
    assert (setting(under, SIZE), setting(under, LIMIT), under.MODEL.FPN.NORM) == (260, 100, "")
    assert setting(resolve(in_python({SIZE: 200}), model, None, Purpose.USE).cfg, SIZE) == 200


@pytest.mark.parametrize(("classes", "rate"), [(("cat", "rare"), 0.0004), (("a", "b"), 0.004)])
def test_a_fine_tune_is_fitted_to_the_new_data_and_is_gentle_on_what_it_knows(classes, rate):
    model = checkpoint_of(
        trained(Request(load_config(PLUS), {"SOLVER.MAX_ITER": 9}), data(most=300))
    )
    new = data(1664, 28, 100, classes=classes)
    fresh = trained(Request(load_config(PLUS)), new).cfg
    for _ in range(2):  # A second fine-tune does not lower the learning rate again.
        tuned = trained(Request(), new, model)
        assert (tuned.cfg.INPUT, tuned.cfg.TEST) == (fresh.INPUT, fresh.TEST)
        solver = tuned.cfg.SOLVER
        assert (2500, pytest.approx(rate)) == (solver.MAX_ITER, solver.BASE_LR)
        model, rate = checkpoint_of(tuned), 0.0004


def test_a_paper_checkpoint_leaves_the_plus_recipe_its_own_head():
    model = checkpoint_of(trained(Request(load_config(PAPER), {"INPUT.FORMAT": "BGR"})))
    cfg = trained(Request(load_config("fsaf_plus_R_50_FPN_1x")), checkpoint=model).cfg
    assert (cfg.MODEL.FSAF.BOX_BINS, cfg.MODEL.FSAF.BOTTOM_UP_PATH) == (16, True)
    assert (cfg.INPUT.FORMAT, cfg.SOLVER.BASE_LR) == ("BGR", 0.002)


SOME_SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "SOLVER.EPOCHS": st.integers(1, 50),
        "SOLVER.IMS_PER_BATCH": st.sampled_from([2, 8, 32]),
        "SOLVER.REFERENCE_WORLD_SIZE": st.just(2),
        "TEST.EVAL_PERIOD": st.sampled_from([-1, 0, 50]),
        "INPUT.SMALL_OBJECT_SIZE": st.just(20),
        "SEED": st.sampled_from([-1, 3]),
    },
)


@given(st.sampled_from([PLUS, PAPER]), SOME_SETTINGS, st.sampled_from([None, 512]), st.booleans())
def test_the_same_command_resumes_with_the_same_config(name, settings, image_size, again):
    image_size = None if "INPUT.SMALL_OBJECT_SIZE" in settings else image_size
    request = Request(load_config(name), settings, image_size, own_data=True)
    first = trained(request)
    request = request if again else Request()
    resumed = resolve(request, checkpoint_of(first), data(), Purpose.RESUME, Machine(seed=8))
    assert plain(resumed.cfg) == plain(first.cfg)


def test_a_resume_applies_a_new_setting_although_it_is_the_recipes_own_value():
    first = trained(Request(load_config(PLUS), {"SOLVER.IMS_PER_BATCH": 2}, own_data=True))
    new = {"SOLVER.BASE_LR": 0.004, "SOLVER.KEEP_CHECKPOINTS": 3, "SOLVER.WEIGHT_DECAY": 0.0001}
    cfg = trained(Request(None, new), None, checkpoint_of(first), Purpose.RESUME).cfg
    assert all(setting(first.cfg, key) != value == setting(cfg, key) for key, value in new.items())


def test_the_image_size_outranks_a_yaml_also_on_a_resume(tmp_path):
    request = replace(
        in_own_yaml({SIZE: 256, "INPUT.MIN_SIZE_TRAIN": [256]}, tmp_path), image_size=96
    )
    first = trained(request)
    assert first.cfg.INPUT.MIN_SIZE_TRAIN == (96,)
    for again in (request, Request()):
        assert (
            trained(again, None, checkpoint_of(first), Purpose.RESUME).cfg.INPUT == first.cfg.INPUT
        )


@pytest.mark.parametrize(
    "reference", [{}, {"SOLVER.REFERENCE.STEPS": (), "SOLVER.REFERENCE.MAX_ITER": 0}]
)
def test_a_fine_tunes_milestones_follow_its_own_length(reference):
    short = {"SOLVER.MAX_ITER": 9, "SOLVER.STEPS": (6, 8)} | reference
    solver = trained(
        Request(), None, checkpoint_of(trained(Request(load_config(PAPER), short)))
    ).cfg.SOLVER
    assert (solver.MAX_ITER, solver.STEPS) == (750, (500, 667))


def test_a_script_may_assign_one_size_for_a_list():
    assert trained(in_python({"INPUT.MIN_SIZE_TRAIN": 96})).cfg.INPUT.MIN_SIZE_TRAIN == (96,)


@pytest.mark.parametrize(
    "settings", [{"MODEL.FSAF.ANCHOR_BASED": True}, {"MODEL.FSAF.BOX_BINS": 0}]
)
def test_a_recipes_box_voting_gives_way_to_settings_that_rule_it_out(settings):
    recipe = load_config("fsaf_plus_fast")
    assert trained(Request(recipe)).cfg.MODEL.FSAF.BOX_VOTING
    assert not trained(Request(recipe, settings)).cfg.MODEL.FSAF.BOX_VOTING
