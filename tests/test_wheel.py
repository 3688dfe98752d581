"""The wheel, outside the checkout, in a new environment that has only Detectron2."""

import shutil
import subprocess
import sys
import zipfile

import pytest

import build_environment
from helpers import ROOT, load

ONLY_DETECTRON2 = """
channels: [conda-forge]
dependencies:
  - python=3.12
  - detectron2=0.6
  - pytorch=2.10
  - pip
  - pip: ["{wheel}[onnx]"]
"""


@pytest.mark.slow
def test_the_wheel_runs_the_demo_and_trains_a_config_by_name(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    ignored = shutil.ignore_patterns(".*", "runs", "output", "datasets", "build", "*.egg-info")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", source], check=True)
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("fsaf-*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".yaml")}
    assert packed == {f"fsaf/{x.relative_to(ROOT)}" for x in (ROOT / "configs").rglob("*.yaml")}

    build_environment.create(tmp_path / "env", "cpu", ONLY_DETECTRON2.format(wheel=wheel))
    fsaf = tmp_path / "env/bin/fsaf"
    demo = subprocess.run([fsaf, "demo"], capture_output=True, text=True)
    assert (demo.returncode, demo.stderr) == (0, "")
    assert "fsaf train" in demo.stdout
    assert load(tmp_path / "runs/demo/results.json")["bbox"]["AP50"] >= 80
    assert len(list((tmp_path / "runs/demo/drawn").iterdir())) == 8

    short = ["--output", "out", "MODEL.WEIGHTS", "", "SOLVER.MAX_ITER", "2"]
    subprocess.run([fsaf, "train", scenes, "--config", "fsaf_plus_R_18_small", *short], check=True)
    subprocess.run([fsaf, "export", "runs/demo", "out/model.onnx"], check=True)
    assert {"model_final.pth", "report.html", "model.onnx"} <= {
        x.name for x in tmp_path.glob("out/*")
    }
    shutil.rmtree(tmp_path / "env")
