"""Starting from Detectron2's RetinaNet, from our own checkpoints, and from MMDetection's FSAF."""

import pickle
from argparse import Namespace
from pathlib import Path

import cv2
import pytest
import timm
import torch
from torch.nn.functional import conv2d, interpolate, relu

import fsaf
from fsaf.api.evaluate import run_evaluation
from fsaf.checkpoint import find_checkpoint
from fsaf.checkpoint.conventions import CAFFE
from fsaf.checkpoint.fine_tuning import coco_class_names
from fsaf.cli import main
from fsaf.config import setting
from fsaf.modeling.batch import pad_images
from fsaf.planning import Request
from fsaf.training import Cluster
from helpers import assert_same_detections, edit_json, lively, load, tiny_config, tiny_model, train

RETINANET = {"MODEL.META_ARCHITECTURE": "RetinaNet"}


def started(settings):
    trainer = fsaf.Trainer(tiny_config(settings))
    trainer.resume_or_load(resume=False)
    return trainer


def retinanet(folder, form, settings):
    """Detectron2's own model, saved as its zoo or its trainer would."""
    model = lively(tiny_model(RETINANET | settings)).eval()
    weights = model.state_dict()
    weights["backbone.bottom_up.stem.conv1.weight"].div_(58 / model.pixel_std.mean())
    if form == "zoo":
        arrays = {name: value.numpy() for name, value in weights.items()}
        content = {"model": arrays, "__author__": "Detectron2 Model Zoo"}
        (folder / "model.pkl").write_bytes(pickle.dumps(content, 2))
        return model, folder / "model.pkl"
    if form == "from Caffe":
        weights["backbone.bottom_up.stem.conv1.norm.running_mean"].zero_()
    if form == "with its config":
        (folder / "config.yaml").write_text(tiny_config(RETINANET | settings).dump())
    torch.save({"model": weights, "iteration": 9}, folder / "model.pth")
    return model, folder / "model.pth"


@pytest.mark.parametrize(
    ("form", "own"),
    [
        ("zoo", CAFFE),
        ("from Caffe", CAFFE),
        ("from torchvision", {}),
        ("with its config", {"MODEL.PIXEL_STD": [9.0] * 3, "MODEL.ANCHOR_GENERATOR.OFFSET": 0.5}),
    ],
)
def test_retinanet_starts_a_run_with_its_conventions(on_scenes, scenes, tmp_path, form, own):
    theirs, file = retinanet(tmp_path, form, own)
    settings = on_scenes | {"MODEL.WEIGHTS": str(file)}
    trainer = started(settings)
    assert {key: setting(trainer.cfg, key) for key in own} == own
    assert {key.split(".")[0] for key in trainer.checkpointer.unfilled} == {"fsaf_head"}

    ours = started(settings | {"MODEL.FSAF.ANCHOR_FREE": False}).model.eval()
    image = [{"image": torch.from_numpy(cv2.imread(str(scenes / "val/0001.png"))).permute(2, 0, 1)}]
    with torch.no_grad():
        assert_same_detections(ours(image)[0]["instances"], theirs(image)[0]["instances"], 0.01)


def test_the_runs_checkpoint_evaluates_and_resumes_under_the_config_it_began_from(
    on_scenes, tmp_path
):
    file, folder = retinanet(tmp_path, "zoo", CAFFE)[1], Path(on_scenes["OUTPUT_DIR"])
    settings = on_scenes | {"MODEL.WEIGHTS": str(file)}
    train(settings)
    file.unlink()
    assert train(settings, resume=True).cfg.INPUT.FORMAT == "BGR"
    scored = run_evaluation(
        Request(tiny_config(settings)),
        find_checkpoint(folder / "model_final.pth"),
        tmp_path,
        Cluster(),
    )
    found = "inference/coco_instances_results.json"
    assert (tmp_path / found).read_text() == (folder / found).read_text()
    assert scored["bbox"]["AP"] == load(folder / "results.json")["bbox"]["AP"]


def test_a_convention_that_was_typed_is_not_overruled(on_scenes, tmp_path):
    settings = {"MODEL.WEIGHTS": str(retinanet(tmp_path, "zoo", CAFFE)[1]), "INPUT.FORMAT": "RGB"}
    with pytest.raises(fsaf.UserError, match=r"was trained with INPUT\.FORMAT BGR"):
        started(on_scenes | settings)


@pytest.mark.parametrize("text", ["MODEL:\n\tPIXEL_STD: [9, 9, 9]", "", "INPUT: {FORMAT: bgr}"])
def test_an_unreadable_config_beside_the_weights_is_not_passed_over(on_scenes, tmp_path, text):
    file = retinanet(tmp_path, "with its config", {})[1]
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(fsaf.UserError, match=r"config\.yaml"):
        started(on_scenes | {"MODEL.WEIGHTS": str(file)})


def test_towers_of_another_build_start_fresh_as_a_whole(on_scenes, tmp_path):
    deep = {"MODEL.RETINANET.NUM_CONVS": 4}
    theirs, file = retinanet(tmp_path, "zoo", CAFFE | deep)
    trainer = started(on_scenes | deep | {"MODEL.WEIGHTS": str(file), "MODEL.RETINANET.NORM": "GN"})
    assert not torch.equal(
        trainer.model.head.cls_subnet[6].weight, theirs.head.cls_subnet[6].weight
    )
    assert torch.equal(
        trainer.model.backbone.fpn_output3.weight, theirs.backbone.fpn_output3.weight
    )


def renamed(data, names):
    def rename(content):
        for category, name in zip(content["categories"], names, strict=False):
            category["name"] = name
        content["categories"] += [{"id": 9, "name": name} for name in names[4:]]

    for split in ("train", "val"):
        edit_json(data / f"{split}.json", data / f"{split}.json", rename)
    return {"DATASETS.TRAIN": str(data), "DATASETS.TEST": str(data)}


@pytest.mark.parametrize("names", [["rod", "new", "disc", "block"], ["w", "x", "wedge", "y", "z"]])
def test_fine_tuning_keeps_the_outputs_of_classes_whose_names_match(
    on_scenes, own_scenes, tmp_path, names
):
    earlier = train(on_scenes | {"SOLVER.BASE_LR": 0.1})
    old_names, old = earlier.cfg.MODEL.FSAF.CLASS_NAMES, earlier.model.state_dict()
    settings = renamed(own_scenes, names) | {"OUTPUT_DIR": str(tmp_path / "new"), "SEED": 2}
    settings["MODEL.RETINANET.NUM_CLASSES"] = len(names)
    fresh = started(settings).model.state_dict()
    new = started(settings | {"MODEL.WEIGHTS": on_scenes["OUTPUT_DIR"]}).model.state_dict()
    for key, value in new.items():
        if "cls_score" not in key and "cls_logits" not in key:
            assert torch.equal(value, old[key])
            continue
        for row in range(len(value)):
            anchor, name = row // len(names), names[row % len(names)]
            kept = name in old_names
            expected = old[key][4 * anchor + old_names.index(name)] if kept else fresh[key][row]
            assert torch.equal(value[row], expected)


def test_a_nameless_retinanet_of_80_classes_keeps_cocos(on_scenes, own_scenes, tmp_path):
    theirs, file = retinanet(tmp_path, "zoo", CAFFE | {"MODEL.RETINANET.NUM_CLASSES": 80})
    settings = (
        on_scenes | renamed(own_scenes, ["a", "dog", "b", "c"]) | {"MODEL.WEIGHTS": str(file)}
    )
    ours, dog = started(settings).model, coco_class_names().index("dog")
    assert torch.equal(ours.head.cls_score.weight[1::4], theirs.head.cls_score.weight[dog::80])


def test_fsaf_train_takes_the_network_of_the_run_that_it_starts_from(
    run, own_scenes, tmp_path, capsys
):
    renamed(own_scenes, ["a", "b", "c", "d", "e"])
    settings = ["MODEL.WEIGHTS", str(run), "SOLVER.MAX_ITER", "1"]
    main(["train", str(own_scenes), "--output", str(tmp_path / "new"), *settings])
    assert "Starting fresh: fsaf_head.cls_logits.\n" in capsys.readouterr().out
    assert fsaf.Predictor(tmp_path / "new").class_names == list("abcde")


def mmdetection_fsaf():
    """Random weights under MMDetection's names, with the ResNet-18 that they begin with."""
    torch.manual_seed(0)
    resnet = timm.create_model("resnet18", zero_init_last=False).eval()
    weights = {f"backbone.{k}": v for k, v in resnet.state_dict().items() if "fc." not in k}
    shapes = {f"neck.lateral_convs.{n}.conv": (16, 128 * 2**n, 1, 1) for n in range(3)}
    shapes |= {f"neck.fpn_convs.{n}.conv": (16, 512 if n == 3 else 16, 3, 3) for n in range(5)}
    shapes |= {
        f"bbox_head.{x}_convs.{n}.conv": (16, 16, 3, 3) for x in ("cls", "reg") for n in (0, 1)
    }
    shapes |= {"bbox_head.retina_cls": (2, 16, 3, 3), "bbox_head.retina_reg": (4, 16, 3, 3)}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5
        weights[f"{name}.bias"] = torch.rand(shape[0])
    return resnet, weights


@torch.no_grad()
def test_a_converted_checkpoint_computes_what_mmdetection_does(tmp_path):
    """benchmarks/conversion.py makes the same check against the real one."""
    resnet, weights = mmdetection_fsaf()
    config = "model = dict(mean=[\n 1.0,\n 2.0, 3.0], std=[50, 60, 70], bgr_to_rgb=False, "
    config += "normalizer=2.0, scale=(\n 320,\n 160,\n), nms=dict(iou_threshold=0.45))"
    meta = {"cfg": config, "dataset_meta": {"classes": ("cat", "dog")}}
    torch.save(
        {"state_dict": weights, "meta": meta, "message_hub": Namespace()}, tmp_path / "mm.pth"
    )
    with pytest.raises(fsaf.UserError, match="First run: fsaf convert"):
        fsaf.Predictor(tmp_path / "mm.pth")
    main(["convert", str(tmp_path / "mm.pth"), str(tmp_path / "ours.pth")])
    plain = {"MODEL.DEVICE": "cpu", "MODEL.FSAF.PRECISION": "float32"}
    predictor = fsaf.Predictor(
        tmp_path / "ours.pth", 0.05, plain | {"TEST.DETECTIONS_PER_IMAGE": 100}
    )
    keys = ("INPUT.FORMAT", "INPUT.MIN_SIZE_TEST", "MODEL.RETINANET.NMS_THRESH_TEST")
    assert [setting(predictor.cfg, key) for key in keys] == ["BGR", 160, 0.45]
    assert predictor.class_names == ["cat", "dog"]

    def conv(name, x, stride=1):
        kernel = weights[f"{name}.weight"]
        return conv2d(x, kernel, weights[f"{name}.bias"], stride, kernel.shape[-1] // 2)

    pixels = torch.randint(256, (1, 3, 160, 288), dtype=torch.uint8)
    mean, std = torch.tensor([[1, 2, 3], [50, 60, 70]])[..., None, None]
    stages = resnet.forward_intermediates((pixels - mean) / std, intermediates_only=True)[-3:]
    merged = [conv(f"neck.lateral_convs.{n}.conv", x) for n, x in enumerate(stages)]
    for n in (1, 0):
        merged[n] += interpolate(merged[n + 1], scale_factor=2)
    levels = [conv(f"neck.fpn_convs.{n}.conv", x) for n, x in enumerate(merged)]
    levels.append(conv("neck.fpn_convs.3.conv", stages[-1], 2))
    levels.append(conv("neck.fpn_convs.4.conv", levels[-1], 2))
    logits, boxes = [], []
    for stride, level in zip((8, 16, 32, 64, 128), levels, strict=True):
        outputs = {}
        for tower in ("cls", "reg"):
            x = level
            for n in (0, 1):
                x = relu(conv(f"bbox_head.{tower}_convs.{n}.conv", x))
            outputs[tower] = conv(f"bbox_head.retina_{tower}", x)[0]
        top, bottom, left, right = relu(outputs["reg"]) * 2 * stride
        y, x = torch.meshgrid(*(stride * torch.arange(side) for side in top.shape), indexing="ij")
        boxes.append(torch.stack([x - left, y - top, x + right, y + bottom]).flatten(1).T)
        logits.append(outputs["cls"].flatten(1).T)

    images = pad_images([{"image": pixels[0]}], 32, torch.device("cpu"))
    ours = predictor.model.predict_densely(images)[1]
    torch.testing.assert_close(ours.logits[0], torch.cat(logits), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(ours.boxes[0], torch.cat(boxes), rtol=1e-3, atol=0.1)


def test_a_paper_checkpoint_starts_a_plus_run_with_its_backbone(on_scenes, tmp_path):
    wide = on_scenes | {"MODEL.FPN.OUT_CHANNELS": 32, "DATASETS.TEST": ()}
    paper = train(wide).model
    settings = wide | {"MODEL.WEIGHTS": wide["OUTPUT_DIR"], "OUTPUT_DIR": str(tmp_path / "plus")}
    plus = fsaf.Trainer(tiny_config(settings | {"MODEL.FPN.NORM": "GN"}, "fsaf_plus_R_50_FPN_1x"))
    plus.resume_or_load(resume=False)
    torch.testing.assert_close(*(x.backbone.bottom_up.state_dict() for x in (plus.model, paper)))
    plus.train()
    assert plus.model.fsaf_head.box_offsets.out_channels == 4 * 16
