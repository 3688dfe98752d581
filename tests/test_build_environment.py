import pytest
import yaml

import build_environment


@pytest.mark.parametrize(("cuda", "build"), [("", "cpu"), ("12.0", "cuda12"), ("13.1", "cuda12")])
def test_the_driver_chooses_the_builds_of_all_three_packages(monkeypatch, cuda, build):
    monkeypatch.setenv("CONDA_OVERRIDE_CUDA", cuda)
    chosen = build_environment.build_for(build_environment.driver_cuda())
    text = build_environment.with_build(build_environment.ENVIRONMENT.read_text(), chosen)
    assert [x for x in yaml.safe_load(text)["dependencies"] if "*" in x] == [
        f"detectron2 0.6.* {build}*",
        f"pytorch 2.10.* {build}*",
        f"torchvision * {build}*",
    ]


def test_a_driver_that_is_too_old_is_named_before_anything_is_removed(monkeypatch, tmp_path):
    monkeypatch.setenv("CONDA_OVERRIDE_CUDA", "11.4")
    with pytest.raises(SystemExit, match=r"CUDA up to 11\.4.*525.*CONDA_OVERRIDE_CUDA"):
        build_environment.main(tmp_path, "recipe")
    assert tmp_path.exists()
