"""Detectron2's own classes, unmodified, on our model."""

import json
import sys
import types
from functools import partial
from pathlib import Path

import cv2
import pytest
import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.data import DatasetMapper, build_detection_test_loader, build_detection_train_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultPredictor, DefaultTrainer, EvalHook, default_setup
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY
from torch import nn

import fsaf
from fsaf.config import shipped_configs
from fsaf.modeling import FSAF
from helpers import (
    TINY,
    as_list,
    assert_same_detections,
    lively,
    logged,
    random_batch,
    tiny_config,
    tiny_model,
    train,
)


@pytest.fixture
def run_config(run):
    cfg = get_cfg()
    fsaf.add_fsaf_config(cfg)
    cfg.merge_from_file(str(run / "config.yaml"))
    cfg.MODEL.WEIGHTS = str(run / "model_final.pth")
    return cfg


def test_default_trainer_with_an_eval_hook(scenes, tmp_path):
    names = fsaf.register_dataset(scenes)
    settings = {"DATASETS.TRAIN": (names["train"],), "DATASETS.TEST": (names["val"],)}
    cfg = tiny_config(
        settings
        | {
            "OUTPUT_DIR": str(tmp_path),
            "MODEL.RETINANET.SCORE_THRESH_TEST": 0.0,
            "SOLVER.WARMUP_ITERS": 2,
        }
    )
    trainer = DefaultTrainer(cfg)
    evaluator = COCOEvaluator(names["val"], output_dir=str(tmp_path))
    trainer.register_hooks([EvalHook(3, lambda: trainer.test(cfg, trainer.model, evaluator))])
    trainer.resume_or_load(resume=False)
    before = {name: x.clone() for name, x in trainer.model.named_parameters()}
    trainer.train()
    assert all(not torch.equal(x, before[name]) for name, x in trainer.model.named_parameters())
    assert [step for _, step in trainer.storage.history("bbox/AP").values()] == [2, 6]
    assert trainer.storage.history("loss_af_cls").latest() > 0


def test_default_predictor_equals_ours(run, run_config, scenes):
    image = scenes / "val/0001.png"
    found = DefaultPredictor(run_config)(cv2.imread(str(image)))["instances"]
    assert_same_detections(found, fsaf.Predictor(run, 0.05)(image))


def test_coco_evaluator_and_detectron2s_loader_give_the_runs_ap(run, run_config, scenes, tmp_path):
    name = fsaf.register_dataset(scenes)["val"]
    loader = build_detection_test_loader(run_config, name)
    evaluator = COCOEvaluator(name, output_dir=str(tmp_path))
    ap = inference_on_dataset(DefaultPredictor(run_config).model, loader, evaluator)["bbox"]["AP"]
    assert ap > 1
    assert ap == pytest.approx(json.loads((run / "results.json").read_text())["bbox"]["AP"])


def test_default_predictor_refuses_the_wrong_class_count(run_config, scenes):
    run_config.MODEL.RETINANET.NUM_CLASSES = 80
    with pytest.raises(fsaf.UserError, match=r"refuses to predict.*fsaf_head\.cls_logits"):
        DefaultPredictor(run_config)(cv2.imread(str(scenes / "val/0001.png")))


class WithMapper(fsaf.Trainer):
    @classmethod
    def build_train_loader(cls, cfg):
        return build_detection_train_loader(cfg, mapper=DatasetMapper(cfg, is_train=True))


ONE_OF_EACH_KIND = ("fsaf_R_50_FPN_1x", "fsaf_plus_R_18_small", "fcos_R_50_FPN_1x")


@pytest.mark.parametrize("kind", [DefaultTrainer, WithMapper])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=[pytest.mark.slow] * (x not in ONE_OF_EACH_KIND))
        for x in shipped_configs()
    ],
)
def test_detectron2s_tutorial_trains_each_shipped_config(name, kind, scenes, tmp_path):
    dataset = f"tutorial_{tmp_path.name}"
    register_coco_instances(dataset, {}, str(scenes / "train.json"), str(scenes / "train"))
    cfg = get_cfg()
    fsaf.add_fsaf_config(cfg)
    cfg.merge_from_file(str(shipped_configs()[name]))
    cfg.merge_from_list(as_list(TINY | {"SOLVER.MAX_ITER": 2, "SOLVER.WARMUP_ITERS": 1}))
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST, cfg.OUTPUT_DIR = (dataset,), (), str(tmp_path)
    trainer = kind(cfg)
    trainer.resume_or_load(resume=False)
    before = trainer.model.head.cls_subnet[0].weight.clone()
    trainer.train()
    cfg.MODEL.WEIGHTS = str(tmp_path / "model_final.pth")
    assert not torch.equal(DefaultPredictor(cfg).model.head.cls_subnet[0].weight, before)
    if kind is WithMapper:
        assert fsaf.Predictor(tmp_path).class_names == ["disc", "block", "wedge", "rod"]


def test_a_script_with_default_setup_trains_tests_and_resumes(on_scenes, monkeypatch):
    monkeypatch.setattr("detectron2.engine.defaults.collect_env_info", str)
    for steps in (2, 4):
        cfg = tiny_config(on_scenes | {"SOLVER.MAX_ITER": steps})
        cfg.freeze()
        default_setup(cfg, types.SimpleNamespace())  # which writes config.yaml and log.txt
        trainer = fsaf.Trainer(cfg)
        trainer.resume_or_load(resume=True)
        trainer.train()
        trainer.model.fsaf_head.cls_logits.bias.data += 3
        trainer.test(trainer.cfg, trainer.model)
    assert (trainer.start_iter, trainer.iter) == (2, 4)


@META_ARCH_REGISTRY.register()
class WithPenalty(FSAF):
    def forward(self, inputs):
        result = super().forward(inputs)
        penalty = {"loss_penalty": 1e6 * self.head.bbox_pred.bias.sum()}
        return result | penalty if self.training else result


def test_a_subclasss_forward_is_what_trains(on_scenes):
    trainer = train(on_scenes | {"MODEL.META_ARCHITECTURE": "WithPenalty", "DATASETS.TEST": ()})
    assert trainer.model.head.bbox_pred.bias.max() < -0.01
    assert trainer.storage.history("loss_penalty").latest() < 0


@BACKBONE_REGISTRY.register()
def build_with_own_key(cfg, shape):
    backbone = BACKBONE_REGISTRY.get(TINY["MODEL.BACKBONE.NAME"])(cfg, shape)
    backbone.register_buffer("mine", torch.zeros(cfg.MINE.SIZES[0]))
    return backbone


def test_a_users_own_keys_reach_the_predictor_and_a_resume(on_scenes, scenes):
    cfg = tiny_config(on_scenes | {"MODEL.BACKBONE.NAME": "build_with_own_key"})
    cfg.MINE = CfgNode({"SIZES": (7, 1), "NOTE": "a"})
    fsaf.Trainer(cfg).train()
    fsaf.train(scenes, output=cfg.OUTPUT_DIR, resume=True, settings={"SOLVER.MAX_ITER": 7})
    predictor = fsaf.Predictor(cfg.OUTPUT_DIR, settings={"MINE.NOTE": "b"})
    assert (len(predictor.model.backbone.mine), predictor.cfg.MINE.NOTE) == (7, "b")


@pytest.fixture
def _without_caffe2(monkeypatch):
    """Detectron2 0.6's export package imports Caffe2, which PyTorch no longer has."""
    monkeypatch.setitem(sys.modules, "detectron2.export.api", types.ModuleType("api"))


@pytest.mark.usefixtures("_without_caffe2")
@pytest.mark.parametrize("precision", ["auto", "bfloat16"])
def test_detectron2_counts_the_flops_of_the_plain_convolutions(precision):
    from detectron2.utils.analysis import flop_count_operators

    settings = {"MODEL.FSAF.PRECISION": precision, "MODEL.FPN.OUT_CHANNELS": 128}
    model, batch, products = tiny_model(settings).eval(), random_batch(0)[:1], []
    counted = flop_count_operators(model, [{"image": batch[0]["image"]}])["conv"]
    for layer in (x for x in model.modules() if isinstance(x, nn.Conv2d)):
        layer.register_forward_hook(
            lambda x, _, y: products.append(y.numel() * x.weight[0].numel())
        )
    model(batch)
    assert counted == pytest.approx(sum(products) / 1e9)


@pytest.mark.usefixtures("_without_caffe2")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
@torch.no_grad()
def test_a_trace_repeats_the_model_at_other_sizes(name):
    from detectron2.export import TracingAdapter

    model = lively(tiny_model(name=name)).eval()
    images = [x["image"].float() for x in random_batch(0, sizes=((60, 70), (300, 210)))]
    adapter = TracingAdapter(model, [{"image": images[0]}])
    traced = torch.jit.trace(adapter, adapter.flattened_inputs, check_trace=False)
    for image in images:
        (found,) = adapter.outputs_schema(traced(image))
        assert_same_detections(found["instances"], model([{"image": image}])[0]["instances"], 0.01)


def test_a_subclass_may_keep_detectron2s_own_hooks(on_scenes):
    class WithTheirHooks(fsaf.Trainer):
        build_hooks = DefaultTrainer.build_hooks

    folder = Path(on_scenes["OUTPUT_DIR"])
    folder.mkdir()
    train(on_scenes | {"TEST.EVAL_PERIOD": 0}, kind=WithTheirHooks)
    assert "loss_af_cls" in logged(folder)[0]
    assert torch.load(folder / "model_final.pth")["iteration"] == 5


def test_a_coco_evaluator_may_share_the_runs_inference_folder(scenes, tmp_path):
    names = fsaf.register_dataset(scenes)
    settings = {"DATASETS.TRAIN": (names["train"],), "DATASETS.TEST": (names["val"],)}
    evaluator = COCOEvaluator(names["val"], output_dir=str(tmp_path / "inference"))
    for steps in (2, 4):
        trainer = fsaf.Trainer(
            tiny_config(settings | {"OUTPUT_DIR": tmp_path, "SOLVER.MAX_ITER": steps})
        )
        trainer.register_hooks(
            [EvalHook(1, partial(trainer.test, trainer.cfg, trainer.model, evaluator))]
        )
        trainer.resume_or_load(resume=True)
        (tmp_path / "config.yaml").write_text(trainer.cfg.dump())
        trainer.train()
    assert torch.load(tmp_path / "model_best.pth")["iteration"] == 3
