import os

import pytest
import torch
import torchvision
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling import build_model
from safetensors.torch import save_file

from fsaf import UserError
from fsaf.checkpoint import Checkpointer, read_checkpoint
from fsaf.config import load_config
from helpers import tiny_config, tiny_model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves a torchvision ResNet with random statistics in place of any repository."""
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *_: tmp_path / "model.safetensors"
    )

    def serve(depth):
        torch.manual_seed(0)
        resnet = getattr(torchvision.models, f"resnet{depth}")()
        resnet(torch.randn(2, 3, 64, 64))
        save_file(resnet.state_dict(), tmp_path / "model.safetensors")
        return resnet.eval()

    return serve


@pytest.mark.parametrize(
    ("name", "depth"), [("fsaf_R_50_FPN_1x", 50), ("fsaf_plus_R_18_small", 18)]
)
@torch.no_grad()
def test_hub_weights_give_torchvisions_features_under_detectron2s_loader(hub, name, depth):
    resnet, cfg = hub(depth), load_config(name, ["MODEL.DEVICE", "cpu"])
    model = build_model(cfg).eval()
    DetectionCheckpointer(model).load(cfg.MODEL.WEIGHTS)
    rgb = torch.rand(1, 3, 64, 96)
    normalized = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(rgb)
    expected = torch.nn.Sequential(*list(resnet.children())[:-2])(normalized)
    found = model.backbone.bottom_up((rgb * 255 - model.pixel_mean) / model.pixel_std)["res5"]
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
    hub(depth)
    cfg = load_config("fsaf_plus_R_18_small", overrides)
    with pytest.raises(UserError, match=message):
        Checkpointer(build_model(cfg), cfg).load(cfg.MODEL.WEIGHTS)


def test_a_failed_download_says_what_to_do(hub):
    cfg = tiny_config()
    with pytest.raises(UserError, match="Could not download hf://timm/absent"):
        Checkpointer(tiny_model(), cfg).load("hf://timm/absent")


def test_a_failed_save_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    checkpointer = Checkpointer(tiny_model(), tiny_config({"OUTPUT_DIR": str(tmp_path)}))
    checkpointer.save("model", iteration=1)

    def full_disk(content, file):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", full_disk)
    with pytest.raises(OSError, match="No space"):
        checkpointer.save("model", iteration=2)
    assert read_checkpoint(tmp_path / "model.pth")["iteration"] == 1
    assert sorted(file.name for file in tmp_path.iterdir()) == ["last_checkpoint", "model.pth"]


def test_reading_a_checkpoint_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save({"model": Trap()}, tmp_path / "trap.pth")
    with pytest.raises(UserError, match=r"trap\.pth"):
        read_checkpoint(tmp_path / "trap.pth")
    assert not (tmp_path / "sprung").exists()
