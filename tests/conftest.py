import logging
import os
import shutil
import sys

import pytest
import torch
from hypothesis import Phase, settings

from fsaf.cli import main
from fsaf.data.scenes import write_scenes
from graphs import DEVICES, imitate_graphs
from helpers import as_list

# ONNX Runtime and OpenVINO would report to their makers, and tests reach no other machine.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None
# On Python 3.14, importing fvcore makes PyTorch warn, and some tests expect a silent stderr.
os.environ["PYTHONWARNINGS"] = "ignore:`torch.jit.script`"
# Tests run in two processes, whose networks are too small to gain from more threads.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.register_profile("first_failure", settings.get_profile("seeded"), phases=[Phase.generate])
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """The whole suite runs in two processes, unless `-n` is given or pytest-xdist is missing."""
    whole = config.args_source is pytest.Config.ArgsSource.TESTPATHS
    if whole and config.getoption("numprocesses", 0) is None and not hasattr(config, "workerinput"):
        config.option.numprocesses, config.option.dist = 2, "worksteal"
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log file names that are not UTF-8, which cannot pass between the processes."""
    report = yield
    report.sections = [
        (name, text.encode(errors="replace").decode()) for name, text in report.sections
    ]
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("no GPU")
        torch.backends.cudnn.allow_tf32 = False  # or float32 would not mean float32


@pytest.fixture(autouse=True, scope="session")
def _own_scan_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _fresh_logging():
    """Commands take over the loggers; give them back, so that `caplog` sees them."""
    for name in ("fsaf", "detectron2", "fvcore"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.INFO)


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    """A GPU with real CUDA graphs, and its twin: the CPU with a stand-in for them."""
    if request.param == "cpu":
        imitate_graphs(monkeypatch)
    return request.param


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A small dataset with a train and a val split. Do not write to it."""
    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder, "train", 64, seed=0)
    write_scenes(folder, "val", 6, seed=1)
    return folder


@pytest.fixture
def own_scenes(scenes, tmp_path):
    return shutil.copytree(scenes, tmp_path / "data")


@pytest.fixture
def on_scenes(scenes, tmp_path):
    """Settings that train on the scenes, into a fresh folder."""
    return {
        "DATASETS.TRAIN": (str(scenes / "train.json"),),
        "DATASETS.TEST": (str(scenes / "val.json"),),
        "OUTPUT_DIR": str(tmp_path / "run"),
    }


@pytest.fixture(scope="session")
def run(scenes, tmp_path_factory):
    """The folder of a run that has learnt enough to detect something. Do not write to it."""
    folder = tmp_path_factory.mktemp("runs") / "run"
    settings = {
        "SOLVER.MAX_ITER": "80",
        "SOLVER.WARMUP_ITERS": "10",
        "MODEL.FSAF.PRECISION": "float32",
    }
    main(
        ["train", str(scenes), "--config", "fsaf_demo", "--output", str(folder), *as_list(settings)]
    )
    return folder
