"""Detectron2's own classes, unmodified, on our model."""

import json

import cv2
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.data import build_detection_test_loader
from detectron2.engine import DefaultPredictor, DefaultTrainer, EvalHook
from detectron2.evaluation import COCOEvaluator, inference_on_dataset

import fsaf
from helpers import assert_same_detections, tiny_config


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
