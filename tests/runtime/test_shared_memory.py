import shutil
from types import SimpleNamespace

import torch

from fsaf.data import build_train_loader
from helpers import tiny_config


def test_with_a_small_dev_shm_the_same_batch_comes_through_a_pipe(on_scenes, monkeypatch):
    cfg, batches = tiny_config(on_scenes | {"DATALOADER.NUM_WORKERS": 1}), []
    for free in (2**40, 2**25):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: SimpleNamespace(free=free))
        batches.append(next(iter(build_train_loader(cfg))))
    for roomy, tight in zip(*batches, strict=True):
        assert (roomy["image"].is_shared(), tight["image"].is_shared()) == (True, False)
        assert torch.equal(roomy["image"], tight["image"])
        assert torch.equal(*(x["instances"].gt_boxes.tensor for x in (roomy, tight)))
