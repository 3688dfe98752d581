"""timm's networks under our pyramids, with random weights in place of published ones."""

import json

import numpy as np
import pytest
import timm
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model
from safetensors.torch import save_file
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map
from torchvision.transforms.functional import normalize

import fsaf
from fsaf import UserError
from fsaf.api.train import SIZES
from fsaf.checkpoint import read_checkpoint
from fsaf.config import load_config
from fsaf.modeling.backbones import pretrained_depths, pretrained_parts
from fsaf.training.optimizer import build_optimizer
from helpers import command, gradients, random_batch, tiny_config, train

VIT = "test_vit"  # six blocks, and patches of 16
CONVOLUTIONAL = ["mobilenetv3_small_050", "test_efficientnet", "test_convnext"]


def on(name, **keys):
    network = {"MODEL.BACKBONE.NAME": "build_timm_backbone", "MODEL.TIMM.NAME": name}
    return network | {key.replace("__", "."): value for key, value in keys.items()}


def model_on(name, **keys):
    return build_model(tiny_config(on(name, **keys), "fsaf_plus_R_18_small"))


def publish(name, folder):
    """Write a network as timm does on the hub, and return it."""
    torch.manual_seed(0)
    network = timm.create_model(name)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    network(torch.randn(2, *network.pretrained_cfg["input_size"]))
    save_file(network.state_dict(), folder / "model.safetensors")
    card = {"architecture": name, "pretrained_cfg": network.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(card))
    return network.eval()


@pytest.mark.parametrize("name", [*CONVOLUTIONAL, VIT])
@torch.no_grad()
def test_published_weights_give_timms_own_features(name, tmp_path):
    network, file = publish(name, tmp_path), tmp_path / "model.safetensors"
    content = read_checkpoint(file)
    model = build_model(tiny_config(content["conventions"])).eval()
    torch.save(content, tmp_path / "converted.pth")
    DetectionCheckpointer(model).load(str(tmp_path / "converted.pth"))
    rgb, statistics = torch.rand(1, 3, 160, 160), network.pretrained_cfg
    theirs = normalize(rgb, statistics["mean"], statistics["std"])
    ours = (255 * rgb - model.pixel_mean) / model.pixel_std
    if name == VIT:
        expected = network.forward_features(theirs)[:, 1:]
        found = model.backbone._tokens(ours)[:, -64:].flatten(2).mT
    else:
        expected = network.forward_intermediates(theirs, 1, intermediates_only=True)[0]
        found = model.backbone.bottom_up(ours)["res5"]
    assert expected.std() > 0.01
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_weights_of_another_network_than_their_cards_are_refused(tmp_path):
    publish("test_convnext", tmp_path)
    save_file(timm.create_model(VIT).state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="does not hold the weights of timm's test_convnext"):
        read_checkpoint(tmp_path / "model.safetensors")


@pytest.mark.parametrize("size", SIZES)
def test_each_size_states_the_network_and_the_statistics_of_its_weights(size):
    model = load_config(SIZES[size]).MODEL
    card = timm.models.get_pretrained_cfg(model.WEIGHTS.removeprefix("hf://timm/"))
    assert card.architecture == model.TIMM.NAME
    stated = [*model.PIXEL_MEAN, *model.PIXEL_STD]
    assert stated == pytest.approx([255 * x for x in (*card.mean, *card.std)])


def test_a_size_cannot_go_with_a_config(scenes):
    with pytest.raises(SystemExit, match="Give only one"):
        command("train", scenes, "--size", "fast", "--config", "fsaf_demo")


def test_weights_alone_choose_the_backbone_of_a_run(scenes, tmp_path):
    publish("test_efficientnet", tmp_path)
    small = {"MODEL.FPN.OUT_CHANNELS": 32, "SOLVER.MAX_ITER": 1, "DATASETS.TEST": ()}
    settings = small | {"MODEL.WEIGHTS": str(tmp_path / "model.safetensors")}
    run = fsaf.train(scenes, batch=1, output=tmp_path / "run", settings=settings)
    assert load_config(run / "config.yaml").MODEL.TIMM.NAME == "test_efficientnet"


def test_an_unknown_architecture_is_refused_with_a_similar_one():
    with pytest.raises(UserError, match="such as convnext_tiny"):
        model_on("convnext_tinny")


@pytest.mark.parametrize("name", ["test_efficientnet", VIT])
def test_the_step_reaches_every_parameter_and_reads_no_value(name):
    model = model_on(name)
    batch = model.training_batch(random_batch(0))
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        found = gradients(model, model.compute_losses(*tree_map(mode.from_tensor, batch)))
    assert found.keys() == dict(model.named_parameters()).keys()


def test_a_vit_traces_whole_and_its_fused_attention_equals_the_plain():
    backbone, images = model_on(VIT).backbone, torch.randn(2, 3, 64, 96)
    traced = torch.compile(backbone, fullgraph=True, backend="eager")
    torch.testing.assert_close(traced(images), backbone(images), atol=1e-3, rtol=1e-3)


def test_a_vits_blocks_learn_more_slowly_the_deeper_they_lie():
    keys = {"SOLVER.BASE_LR": 1.0, "SOLVER.BACKBONE_LR_FACTOR": 0.1, "SOLVER.LAYER_LR_DECAY": 0.5}
    model = model_on(VIT, MODEL__BACKBONE__FREEZE_AT=3)
    groups = build_optimizer(tiny_config(keys), model).param_groups
    rates = {p: group["lr"] for group in groups for p in group["params"]}
    vit = model.backbone.bottom_up
    assert [rates.get(x.mlp.fc1.weight) for x in vit.blocks] == [None] * 3 + [0.025, 0.05, 0.1]
    assert vit.pos_embed not in rates
    assert (rates[vit.norm.weight], rates[model.backbone.to_p4.weight]) == (0.1, 1.0)


def test_freezing_ends_at_the_stride_that_it_ends_at_in_a_resnet():
    bottom_up = model_on("test_convnext", MODEL__BACKBONE__FREEZE_AT=3).backbone.bottom_up
    learns = {name: x.requires_grad for name, x in bottom_up(torch.zeros(1, 3, 64, 64)).items()}
    assert learns == {"res2": False, "res3": False, "res4": True, "res5": True}
    assert all(x.requires_grad for x in bottom_up.network.stages_2.parameters())


def test_a_backbone_that_says_nothing_has_nothing_pretrained():
    assert pretrained_parts(torch.nn.Linear(1, 1)) == []
    assert pretrained_depths(torch.nn.Linear(1, 1)) == {}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_efficientnet", VIT])
def test_a_run_resumes_predicts_and_exports_without_its_first_weights(name, on_scenes, tmp_path):
    publish(name, tmp_path)
    file = tmp_path / "model.safetensors"
    settings = on_scenes | read_checkpoint(file)["conventions"] | {"MODEL.WEIGHTS": str(file)}
    settings |= {
        "SOLVER.OPTIMIZER": "muon_head",
        "SOLVER.CHECKPOINT_PERIOD": 3,
        "DATASETS.TEST": (),
    }
    whole = train(settings)
    file.unlink()
    run = tmp_path / "run"
    (run / "model_final.pth").unlink()
    (run / "model_0000005.pth").unlink(missing_ok=True)
    (run / "last_checkpoint").write_text("model_0000002.pth")
    resumed = train(settings, resume=True)
    assert resumed.start_iter == 3
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())

    cfg = whole.cfg.clone()
    cfg.defrost()
    cfg.MODEL.WEIGHTS, cfg.MODEL.RETINANET.SCORE_THRESH_TEST = str(run / "model_final.pth"), 0.0
    assert len(DefaultPredictor(cfg)(np.zeros((90, 120, 3), np.uint8))["instances"]) == 100
    command("export", run, tmp_path / "model.onnx")  # which compares with PyTorch at other sizes
    assert (tmp_path / "model.onnx").is_file()
