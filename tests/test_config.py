import subprocess
import sys

import pytest
from detectron2.config import get_cfg
from detectron2.modeling import build_model

import fsaf
from fsaf import UserError
from fsaf.config import load_config, shipped_configs
from helpers import random_batch


@pytest.mark.parametrize("name", shipped_configs())
def test_each_shipped_config_builds_learns_and_predicts_in_detectron2s_way(name):
    cfg = get_cfg()
    fsaf.add_fsaf_config(cfg)
    cfg.merge_from_file(str(shipped_configs()[name]), allow_unsafe=False)
    assert cfg == load_config(name)
    model = build_model(cfg)
    sum(model(random_batch(0)).values()).backward()
    assert model.fsaf_head.cls_logits.weight.grad.abs().sum() > 0
    assert model.eval()(random_batch(0))[1]["instances"].image_size == (140, 100)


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
