"""MMDetection's FSAF, for benchmarks/conversion.py. Run it with the Python that has MMDetection.

    python conversion_peer.py TRAIN.json IMAGES FOLDER STEPS

It trains a ResNet-50 briefly with MMDetection's own runner, which leaves its checkpoint in FOLDER,
and saves there some of the network's inputs with the detections on them.
"""

import json
import sys
from pathlib import Path
from typing import Any

import mmdet
import torch
from mmengine import Config
from mmengine.runner import Runner

SCALE, COMPARED_IMAGES = (256, 192), 16


def stock_config() -> Any:
    return Config.fromfile(
        Path(mmdet.__file__).parent / ".mim/configs/fsaf/fsaf_r50_fpn_1x_coco.py"
    )


def main(annotations: str, images: str, folder: str, steps: str) -> None:
    names = [x["name"] for x in json.loads(Path(annotations).read_bytes())["categories"]]
    cfg = stock_config()
    cfg.work_dir, cfg.log_level, cfg.randomness = folder, "WARNING", {"seed": 0}
    cfg.model.backbone.init_cfg.checkpoint = f"{folder}/backbone.pth"
    cfg.model.bbox_head.num_classes = len(names)
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.update(data_root=None, ann_file=annotations, data_prefix={"img": images})
        loader.dataset.metainfo = {"classes": names}
        next(step for step in loader.dataset.pipeline if step.type == "Resize").scale = SCALE
    cfg.val_evaluator.ann_file = annotations
    cfg.train_cfg = {"type": "IterBasedTrainLoop", "max_iters": int(steps), "val_interval": 10**9}
    cfg.param_scheduler = [{"type": "LinearLR", "start_factor": 0.1, "by_epoch": False, "end": 10}]
    cfg.optim_wrapper.optimizer = {"type": "AdamW", "lr": 1e-4}
    cfg.default_hooks.checkpoint.update(by_epoch=False, interval=int(steps), save_optimizer=False)
    validation = cfg.val_dataloader
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    model = Runner.from_cfg(cfg).train().eval()

    compared = []
    for _, batch in zip(range(COMPARED_IMAGES), Runner.build_dataloader(validation), strict=False):
        bgr = batch["inputs"][0].clone()
        with torch.no_grad():
            prepared = model.data_preprocessor(batch, False)
            found = model.predict(prepared["inputs"], prepared["data_samples"], rescale=False)
        fields = found[0].pred_instances
        compared.append((bgr, fields.bboxes, fields.scores, fields.labels))
    torch.save(compared, f"{folder}/detections.pth")


if __name__ == "__main__":
    main(*sys.argv[1:])
