import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsaf import UserError
from fsaf.config import SCHEDULE_KEYS, load_config, shipped_configs
from fsaf.planning import Machine, Purpose, Request, Summary, describe_schedule, resolve


def fitted(settings, config="fsaf_R_50_FPN_1x", images=64, processes=1):
    request = Request(load_config(config) if isinstance(config, str) else config, settings)
    data = Summary(train=("some",), train_images=images)
    return resolve(request, None, data, Purpose.TRAIN, Machine(processes)).cfg


def schedule(cfg):
    return tuple(cfg.SOLVER[key] for key in SCHEDULE_KEYS)


BATCH, RATE, LENGTH = "SOLVER.IMS_PER_BATCH", "SOLVER.BASE_LR", "SOLVER.MAX_ITER"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (16, 0.01, 90000, (60000, 80000), 1000)),
        ({LENGTH: 90}, (16, 0.01, 90, (60, 80), 18)),
        ({LENGTH: 270000}, (16, 0.01, 270000, (180000, 240000), 1000)),
        ({LENGTH: 90, "SOLVER.STEPS": (30,), "SOLVER.WARMUP_ITERS": 5}, (16, 0.01, 90, (30,), 5)),
        ({LENGTH: 90, "SOLVER.STEPS": (100, 200)}, (16, 0.01, 90, (100, 200), 18)),
        ({"SOLVER.EPOCHS": 9}, (16, 0.01, 36, (24, 32), 7)),
        ({LENGTH: 1}, (16, 0.01, 1, (), 0)),
        ({BATCH: 2}, (2, 0.00125, 720000, (480000, 640000), 8000)),
        ({BATCH: 64, "SOLVER.OPTIMIZER": "adamw"}, (64, 0.02, 22500, (15000, 20000), 250)),
        ({BATCH: 2, RATE: 0.01, LENGTH: 90000}, (2, 0.01, 90000, (60000, 80000), 8000)),
    ],
)
def test_the_schedule_follows_the_batch_and_the_length(settings, expected):
    assert schedule(fitted(settings)) == expected


@pytest.mark.parametrize(
    ("images", "settings", "steps"),
    [
        (10, {}, 250),
        (100, {}, 2000),
        (100, {BATCH: 8}, 1000),
        (1000, {}, 5000),
        (100_000, {}, 90_000),
        (100, {"SOLVER.EPOCHS": 2}, 50),
        (10, {LENGTH: 900}, 900),
    ],
)
def test_the_plus_recipes_length_follows_the_data(images, settings, steps):
    assert schedule(fitted(settings, "fsaf_plus_R_18_small", images))[2] == steps


def test_a_rate_that_a_program_sets_stands():
    cfg = load_config("fsaf_R_50_FPN_1x")
    cfg.SOLVER.IMS_PER_BATCH, cfg.SOLVER.BASE_LR = 4, 0.003
    assert schedule(fitted({}, cfg)) == (4, 0.003, 360000, (240000, 320000), 4000)


def test_a_configs_batch_grows_to_fit_the_gpus_and_a_users_is_refused():
    assert schedule(fitted({}, processes=5))[:3] == (20, 0.0125, 72000)
    with pytest.raises(UserError, match=r"multiple of the number of GPUs \(5\)"):
        fitted({BATCH: 16}, processes=5)


@given(st.integers(1, 64), st.integers(1, 300), st.integers(1, 10**5))
def test_a_fitted_schedule_is_sound_and_stays_as_it_is(batch, epochs, images):
    cfg = fitted({BATCH: batch, "SOLVER.EPOCHS": epochs}, images=images)
    _, _, steps, milestones, warm_up = once = schedule(cfg)
    assert 0 <= steps * batch - epochs * images < batch
    assert all(warm_up <= step < steps for step in milestones)
    assert schedule(fitted({}, cfg, images)) == once


@pytest.mark.parametrize("name", shipped_configs())
def test_each_config_is_its_own_reference(name):
    solver = load_config(name).SOLVER
    assert all(solver.REFERENCE[key] == solver[key] for key in SCHEDULE_KEYS)


def test_the_run_states_its_schedule():
    assert describe_schedule(fitted({}), 120_000, 2) == (
        "Training for 90000 steps of 16 images (2 processes × 4 micro-batches × 2), "
        "which is 12 epochs.\n"
        "The learning rate rises to 0.01 in 1000 steps, "
        "then is multiplied by 0.1 at 60000 and 80000."
    )
