"""Hooks that record which levels the objects choose."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.utils import comm

from ..data import training_records
from ..data.augmentation import usual_pixels
from ..data.mapper import Mapper
from ..files import write_json
from ..modeling import FSAF, FSAFHead
from ..modeling.structures import level_number
from ..report import LEVELS_FILE
from .hooks import WRITE_PERIOD
from .state import leaving_training_alone

# Images looked at, in all: one for each hundred trained on, or in a short run one for each forty.
USEFUL_BUDGET = 48
MOST_LOOKS, MOST_IMAGES = 40, 64


class LevelShares(HookBase):
    """Logs the head's tally when the losses have just been fetched, so it adds no wait."""

    def __init__(self, head: FSAFHead) -> None:
        self._head = head

    def after_step(self) -> None:
        done = self.trainer.iter + 1
        if done % WRITE_PERIOD and done != self.trainer.max_iter:
            return
        *on_level, agreeing = np.sum(comm.all_gather(self._head.tally.tolist()), axis=0)
        self._head.tally.zero_()
        if total := sum(on_level):
            names = [f"selection/P{level_number(stride)}" for stride in self._head.strides]
            counts = dict(zip(names, on_level, strict=True)) | {"selection/as_heuristic": agreeing}
            shares = {name: count / total for name, count in counts.items()}
            self.trainer.storage.put_scalars(**shares, smoothing_hint=False)


class LevelTracker(HookBase):
    """Follows the objects of a few training images, in levels.json.

    It sees the images at the test's size, without augmentation, and changes no training state.
    """

    def __init__(self, cfg: CfgNode, model: FSAF) -> None:
        self._cfg, self._model = cfg, model
        self._file = Path(cfg.OUTPUT_DIR, LEVELS_FILE)
        steps = cfg.SOLVER.MAX_ITER
        trained_on = steps * cfg.SOLVER.IMS_PER_BATCH / comm.get_world_size()
        trained_on *= usual_pixels(cfg.INPUT, True) / usual_pixels(cfg.INPUT, False)  # by area
        budget = np.clip(USEFUL_BUDGET, trained_on / 100, trained_on / 40)
        looks = int(np.clip(math.sqrt(budget), 4, MOST_LOOKS))
        images = int(np.clip(budget / looks, 2, MOST_IMAGES))
        self._steps = {round(steps * (look / (looks - 1))) for look in range(looks)}
        records = [r for r in training_records(cfg) if r.get("annotations")]
        spread = np.unique(np.linspace(0, len(records) - 1, images).astype(int))
        self._records = [records[index] for index in spread]

    def before_train(self) -> None:
        mapper = Mapper(self._cfg, training=False)
        self._sample = [mapper.with_objects(record) for record in self._records]
        self._history: dict[str, Any] = {"looks": []}
        if self.trainer.start_iter and self._file.exists():
            earlier = json.loads(self._file.read_text())
            if earlier["pictures"] == self._names():  # A longer run follows more of them.
                looks = [x for x in earlier["looks"] if x["step"] <= self.trainer.start_iter]
                self._history["looks"] = looks
        if not self._history["looks"]:
            self._look(self.trainer.start_iter)

    def after_step(self) -> None:
        if self.trainer.iter + 1 in self._steps:
            self._look(self.trainer.iter + 1)

    def _names(self) -> list[str]:
        return [Path(entry["file_name"]).name for entry in self._sample]

    @torch.no_grad()
    def _look(self, step: int) -> None:
        levels, sizes = [], []
        with leaving_training_alone(self._model):
            for entry in self._sample:
                objects, _, selection = self._model.inspect_selection([entry])
                levels += selection.levels[objects.is_real()].tolist()
                sizes += objects.areas().sqrt()[objects.is_real()].round(decimals=1).tolist()
        assert self._model.fsaf_head is not None
        strides = self._model.fsaf_head.strides
        self._history |= {"strides": strides, "pictures": self._names(), "sizes": sizes}
        self._history["looks"].append({"step": step, "levels": levels})
        write_json(self._file, self._history)
