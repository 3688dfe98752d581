"""MMDetection's FSAF, from its stock config."""

from pathlib import Path
from typing import Any

import mmdet
import torch
from mmdet.apis import inference_detector, init_detector
from mmdet.structures import DetDataSample
from mmengine import Config
from mmengine.optim import build_optim_wrapper
from mmengine.structures import InstanceData

from .common import Workload, raise_scores


def _model(workload: Workload) -> Any:
    cfg = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs/fsaf/fsaf_r50_fpn_1x_coco.py")
    cfg.model.bbox_head.num_classes = workload.classes
    resize = next(x for x in cfg.test_dataloader.dataset.pipeline if x.type == "Resize")
    resize.scale = (workload.width, workload.height)
    model = init_detector(cfg, palette="random", device=workload.device)
    model.neck.init_weights()
    model.bbox_head.init_weights()
    model.backbone.load_state_dict(torch.load(workload.backbone), strict=False)
    return model


def step(contender: str, workload: Workload) -> list[float]:
    model, samples = _model(workload).train(), []
    wrapper = model.cfg.optim_wrapper
    wrapper.optimizer.lr = 1e-6
    if "AMP" in contender:
        wrapper.type = "AmpOptimWrapper"
        model.to(memory_format=torch.channels_last)
    optimizer, batch = build_optim_wrapper(model, wrapper), workload.batch()
    for image, boxes, classes in batch:
        sample = DetDataSample(metainfo={"img_shape": tuple(image.shape[1:])})
        sample.gt_instances = InstanceData(bboxes=boxes, labels=classes)
        samples.append(sample)
    inputs = {"inputs": [image for image, *_ in batch], "data_samples": samples}
    return workload.repeat(lambda: model.train_step(inputs, optimizer))


def one_image(contender: str, workload: Workload) -> list[float]:
    model, image = _model(workload), workload.image()
    raise_scores(model.bbox_head.retina_cls, lambda: inference_detector(model, image), 2000)
    with torch.autocast(workload.device, enabled="AMP" in contender):
        return workload.repeat(lambda: inference_detector(model, image).pred_instances.cpu())
