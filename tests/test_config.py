import math
import subprocess
import sys

import pytest
import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage

import fsaf
from fsaf import UserError
from fsaf.config import load_config, shipped_configs
from fsaf.training.step import Step
from helpers import ROOT, random_batch


@pytest.mark.parametrize("name", shipped_configs())
def test_each_shipped_config_builds_learns_and_predicts_in_detectron2s_way(name):
    cfg = get_cfg()
    fsaf.add_fsaf_config(cfg)
    cfg.merge_from_file(str(shipped_configs()[name]), allow_unsafe=False)
    assert cfg == load_config(name)
    model = build_model(cfg)
    # Without trained statistics, a hundred layers of frozen BatchNorm would overflow.
    for key, value in model.state_dict().items():
        if key.endswith("conv3.norm.weight"):
            value.fill_(0.1)
    batch, before = (
        random_batch(0, sizes=((60, 64), (64, 50))),
        model.head.cls_subnet[0].weight.clone(),
    )
    with EventStorage():  # for FCOS
        losses = Step(model, [], fsaf.Trainer.build_optimizer(cfg, model))(batch)
    assert all(0 < loss < math.inf for loss in losses.values())
    assert not torch.equal(model.head.cls_subnet[0].weight, before)
    assert model.eval()(batch)[1]["instances"].image_size == (64, 50)


@pytest.mark.parametrize("name", shipped_configs())
def test_a_configs_name_tells_what_it_is_and_the_docs_list_it(name):
    cfg = load_config(name)
    head, resnet = cfg.MODEL.FSAF, cfg.MODEL.RESNETS
    assert f"`{name}`" in "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    if "_FPN_" not in name or "plus" in name:
        return
    assert cfg.DATASETS.TRAIN + cfg.DATASETS.TEST == ("coco_2017_train", "coco_2017_val")
    assert (
        "anchor_free" not in name,
        "retinanet" not in name,
    ) == (head.ANCHOR_BASED, head.ANCHOR_FREE)
    assert (1 if "anchor_free" in name else 0.5) == head.LOSS_WEIGHT
    assert ("heuristic" if "heuristic" in name else "online") == head.SELECTION
    assert (
        101 if "101" in name else 50,
        64 if "X_" in name else 1,
    ) == (resnet.DEPTH, resnet.NUM_GROUPS)
    long = (135000, (90000, 120000), 640)
    schedule = (cfg.SOLVER.MAX_ITER, cfg.SOLVER.STEPS, min(cfg.INPUT.MIN_SIZE_TRAIN))
    assert schedule == (long if "1.5x" in name else (90000, (60000, 80000), 800))
    assert ("multiscale" in name) == cfg.TEST.AUG.ENABLED


def test_the_papers_config():
    cfg = load_config("fsaf_R_50_FPN_1x")
    head, solver = cfg.MODEL.FSAF, cfg.SOLVER
    assert (head.ANCHOR_BASED, head.ANCHOR_FREE, head.SELECTION) == (True, True, "online")
    assert (head.EFFECTIVE_SCALE, head.IGNORE_SCALE, head.OFFSET_NORMALIZER, head.LOSS_WEIGHT) == (
        0.2,
        0.5,
        4,
        0.5,
    )
    assert (solver.IMS_PER_BATCH, solver.BASE_LR, solver.MOMENTUM, solver.WEIGHT_DECAY) == (
        16,
        0.01,
        0.9,
        1e-4,
    )
    assert (solver.STEPS, solver.MAX_ITER, cfg.INPUT.MIN_SIZE_TRAIN) == (
        (60000, 80000),
        90000,
        (800,),
    )


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("SOLVER.BASE_LR", "1", 1.0),
        ("SOLVER.BASE_LR", "1e-3", 0.001),
        ("CUDNN_BENCHMARK", "true", True),
        ("OUTPUT_DIR", "2027", "2027"),
        ("DATASETS.TRAIN", "my data/train.json", ("my data/train.json",)),
        ("DATASETS.TRAIN", "('a', 'b')", ("a", "b")),
        ("DATASETS.TRAIN", "[a, b]", ("a", "b")),
        ("DATASETS.TRAIN", "2027", ("2027",)),
        ("DATASETS.TEST", "()", ()),
        ("INPUT.MIN_SIZE_TRAIN", "512", (512,)),
    ],
)
def test_settings_as_people_type_them(key, text, value):
    assert fsaf.config.setting(load_config("fsaf_demo", [key, text]), key) == value


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["SOLVER.BASELR", "1"], "Did you mean SOLVER.BASE_LR"),
        (["SOLVER.MAX_ITER", "many"], "SOLVER.MAX_ITER takes a value like"),
        (["SOLVER.MAX_ITER", "None"], "SOLVER.MAX_ITER takes a value like"),
        (["INPUT.MIN_SIZE_TRAIN", "big"], "INPUT.MIN_SIZE_TRAIN takes a value like"),
        (["SOLVER.MAX_ITER"], "pairs"),
    ],
)
def test_a_bad_setting_is_named(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config("fsaf_demo", overrides)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "- 1",
        "MODEL: [",
        "_BASE_: gone.yaml",
        "MODLE: {DEVICE: cpu}",
        'SEED: !!python/object/apply:eval ["1"]',
    ],
)
def test_a_bad_file_is_named_and_never_run(text, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=r"mine\.yaml"):
        load_config(tmp_path / "mine.yaml")


def test_importing_the_package_and_its_command_is_light():
    program = "import sys, fsaf, fsaf.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_eval_in_detectron2s_own_base_is_not_run_and_the_message_gives_the_sizes(tmp_path):
    base = tmp_path / "Base-RetinaNet.yaml"
    code = f"__import__('os').mkdir('{tmp_path}/sprung')"
    base.write_text(
        f'MODEL:\n  ANCHOR_GENERATOR:\n    SIZES: !!python/object/apply:eval ["{code}"]'
    )
    (tmp_path / "mine.yaml").write_text("_BASE_: Base-RetinaNet.yaml")
    with pytest.raises(UserError, match=r"Base-RetinaNet\.yaml, line 3") as refusal:
        load_config(tmp_path / "mine.yaml")
    assert not (tmp_path / "sprung").exists()
    base.write_text("MODEL:\n  ANCHOR_GENERATOR:\n    " + str(refusal.value).split("write ")[-1])
    sizes = load_config(tmp_path / "mine.yaml").MODEL.ANCHOR_GENERATOR.SIZES
    expected = [x * 2 ** (n / 3) for x in (32, 64, 128, 256, 512) for n in range(3)]
    assert [size for level in sizes for size in level] == pytest.approx(expected)


def test_a_list_whose_default_is_empty_keeps_its_numbers():
    cfg = load_config("fsaf_demo", ["TEST.EXPECTED_RESULTS", '[["bbox", "AP", 38.5, 0.2]]'])
    assert cfg.TEST.EXPECTED_RESULTS == [["bbox", "AP", 38.5, 0.2]]
