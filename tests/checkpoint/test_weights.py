import errno
import json
import os
import pickle
from argparse import Namespace

import numpy as np
import pytest
import timm
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling import build_model
from safetensors.torch import save_file
from torchvision.transforms.functional import normalize

from fsaf import UserError
from fsaf.checkpoint import Checkpointer, open_checkpoint, read_checkpoint
from fsaf.config import load_config, shipped_configs
from helpers import tiny_config, tiny_model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves one of timm's models, with random weights, in place of any repository."""
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda _, name: (tmp_path / name).resolve(strict=True)
    )

    def serve(name, **changes):
        torch.manual_seed(0)
        resnet = timm.create_model(name, zero_init_last=False)
        for module in resnet.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1
                torch.nn.init.uniform_(module.weight, 0.1, 0.5)
        resnet(torch.randn(2, 3, 96, 96))
        save_file(resnet.state_dict(), tmp_path / "model.safetensors")
        card = {
            "architecture": name.split(".")[0],
            "pretrained_cfg": resnet.pretrained_cfg | changes,
        }
        (tmp_path / "config.json").write_text(json.dumps(card))
        return resnet.eval()

    return serve


ONE_CONFIG_PER_BACKBONE = {
    cfg.MODEL.WEIGHTS: name
    for name in shipped_configs()
    if not (cfg := load_config(name)).MODEL.TIMM.NAME  # Those are in test_backbones.py.
}


@pytest.mark.parametrize("weights", sorted(set(ONE_CONFIG_PER_BACKBONE) - {""}))
@torch.no_grad()
def test_each_backbone_gives_timms_features_under_detectron2s_loader(hub, weights):
    name = weights.removeprefix("hf://timm/")
    assert name in timm.list_pretrained()
    resnet, cfg = hub(name), load_config(ONE_CONFIG_PER_BACKBONE[weights], ["MODEL.DEVICE", "cpu"])
    model = build_model(cfg).eval()
    DetectionCheckpointer(model).load(weights)
    rgb, statistics = torch.rand(1, 3, 64, 96), resnet.pretrained_cfg
    expected = resnet.forward_features(normalize(rgb, statistics["mean"], statistics["std"]))
    assert cfg.INPUT.FORMAT == "RGB"
    found = model.backbone.bottom_up((rgb * 255 - model.pixel_mean) / model.pixel_std)["res5"]
    assert expected.std() > 0.1
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("depth", "overrides", "message"),
    [
        (34, [], "does not fit the backbone"),
        (18, ["MODEL.RESNETS.DEPTH", 34], "does not fit the backbone"),
        (18, ["INPUT.FORMAT", "BGR"], "was trained with INPUT.FORMAT RGB"),
        (18, ["MODEL.WEIGHTS", "hf://../../up"], "names no repository"),
        (18, ["MODEL.WEIGHTS", "gone.pth"], "gone.pth are not a file"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(hub, depth, overrides, message):
    hub(f"resnet{depth}")
    cfg = load_config("fsaf_plus_R_18_small", overrides)
    with pytest.raises(UserError, match=message):
        Checkpointer(build_model(cfg), cfg).load(cfg.MODEL.WEIGHTS)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("resnet18", {"std": [0.5] * 3}, r"PIXEL_STD \[127.5"),
        ("resnetblur18", {}, "MODEL.TIMM.NAME resnetblur18"),
    ],
)
def test_timms_own_description_of_a_backbone_counts(hub, name, changes, message):
    hub(name, **changes)
    cfg = load_config("fsaf_plus_R_18_small")
    with pytest.raises(UserError, match=message):
        Checkpointer(build_model(cfg), cfg).load(cfg.MODEL.WEIGHTS)


SAVERS = {
    "torchvision.pth": torch.save,
    "old.pth": lambda x, file: torch.save(x, file, _use_new_zipfile_serialization=False),
    "timm.safetensors": save_file,
    "training.pth.tar": lambda weights, file: torch.save(
        {"state_dict": {f"module.{k}": v for k, v in weights.items()}, "args": Namespace(lr=1)},
        file,
    ),
}


@pytest.mark.parametrize("name", SAVERS)
@torch.no_grad()
def test_a_backbone_loads_from_a_local_file(hub, tmp_path, name):
    resnet, cfg = hub("resnet18"), load_config("fsaf_plus_R_18_small", ["MODEL.DEVICE", "cpu"])
    (tmp_path / "config.json").unlink()
    SAVERS[name](resnet.state_dict(), tmp_path / name)
    model, image = build_model(cfg).eval(), torch.randn(1, 3, 64, 64)
    Checkpointer(model, cfg).load_to_fine_tune(open_checkpoint(str(tmp_path / name)))
    found = model.backbone.bottom_up(image)["res5"]
    torch.testing.assert_close(found, resnet.forward_features(image), rtol=1e-3, atol=1e-3)
    cfg.MODEL.PIXEL_STD = [1.0, 1.0, 1.0]
    with pytest.raises(UserError, match=r"was trained with MODEL\.PIXEL_STD"):
        Checkpointer(model, cfg).load(str(tmp_path / name))


def test_a_failed_download_says_what_to_do(hub):
    cfg = tiny_config()
    with pytest.raises(UserError, match="Could not download hf://timm/absent"):
        Checkpointer(tiny_model(), cfg).load("hf://timm/absent")


def test_a_failed_save_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    checkpointer = Checkpointer(tiny_model(), tiny_config({"OUTPUT_DIR": str(tmp_path)}))
    checkpointer.save("model", iteration=1)

    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*model\.pth"):
        checkpointer.save("model", iteration=2)
    assert read_checkpoint(tmp_path / "model.pth")["iteration"] == 1
    assert sorted(file.name for file in tmp_path.iterdir()) == ["last_checkpoint", "model.pth"]


@pytest.mark.parametrize("name", ["trap.pth", "trap.pkl", "trap.pyth"])
def test_reading_a_checkpoint_runs_no_code(tmp_path, name):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    with (tmp_path / name).open("wb") as file:
        (pickle.dump if name == "trap.pkl" else torch.save)({"model": Trap()}, file)
    with pytest.raises(UserError, match=name):
        Checkpointer(tiny_model(), tiny_config()).load(str(tmp_path / name))
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_pickle_of_arrays_is_read_and_one_of_objects_is_not(tmp_path, protocol):
    file, weights = tmp_path / "zoo.pkl", np.arange(6, dtype=np.float32).reshape(2, 3)
    file.write_bytes(pickle.dumps({"blobs": {"w": weights, "w_momentum": weights}}, protocol))
    content = read_checkpoint(file)
    assert (list(content["model"]), content["__author__"]) == (["w"], "Caffe2")
    assert content["model"]["w"].tolist() == [[0, 1, 2], [3, 4, 5]]
    file.write_bytes(pickle.dumps({"model": weights.astype(object)}, protocol))
    with pytest.raises(UserError, match="tensors and plain values"):
        read_checkpoint(file)


def test_numpys_numbers_in_a_trainers_state_do_not_hide_the_weights(tmp_path):
    torch.save({"model": {"w": torch.ones(1)}, "AP": np.float64(3.5)}, tmp_path / "model.pth")
    assert read_checkpoint(tmp_path / "model.pth")["AP"] == 3.5
