"""Trains one row with one seed, unless its folder holds the result already."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, BoxMode, Instances
from huggingface_hub import hf_hub_download

import fsaf
from fsaf.checkpoint.reading import read_file
from fsaf.config import as_overrides, as_settings, load_config
from fsaf.data import test_records, training_records
from fsaf.evaluation import write_results
from fsaf.files import write_json, write_text
from fsaf.planning import Purpose, Request, prepare_training

from .plans import PLUS, Row

HERE = Path(__file__).parent
_CATALOGS = Lock()  # Detectron2's are not made for threads.


@dataclass(frozen=True)
class Runs:
    root: Path
    settings: dict[str, Any]
    for_plus: dict[str, Any]
    threads: int
    gpus: int
    mmdetection: str

    def folder(self, row: Row, seed: int) -> Path:
        return self.root / row.folder / str(seed)

    def claim(self) -> None:
        """A folder of runs holds one recipe on one dataset."""
        file, text = self.root / "settings.json", json.dumps(self.settings, sort_keys=True)
        if file.exists() and file.read_text() != text:
            raise fsaf.UserError(f"{self.root} holds runs with other settings. Choose another.")
        write_text(file, text)

    def is_done(self, row: Row, seed: int) -> bool:
        return (self.folder(row, seed) / "results.json").exists()

    def train(self, row: Row, seed: int) -> None:
        folder = self.folder(row, seed)
        # With one validation, results.json is of the last weights and marks a run as finished.
        own = {"SEED": seed, "OUTPUT_DIR": folder, "TEST.EVAL_PERIOD": 0}
        settings = self.settings | (self.for_plus if row.config == PLUS else {}) | own
        overrides = [str(item) for item in (*as_overrides(settings), *row.settings)]
        if not row.peer:
            script = HERE / "with_rules.py" if row.rules else HERE.parents[1] / "train_net.py"
            options = ["--config-file", row.config, "--resume", "--num-gpus", self.gpus]
            self._call(row, folder, sys.executable, script, *options, *overrides)
            return
        with _CATALOGS:
            request = Request(load_config(row.config), as_settings(overrides))
            cfg = prepare_training(request, None, Purpose.TRAIN).cfg
            write_text(folder / "config.yaml", cfg.dump())
        if row.peer == "detectron2":
            self._call(row, folder, sys.executable, HERE / "detectron2_retinanet.py", folder)
            return
        with _CATALOGS:
            _write_for_mmdetection(cfg, folder)
        detector = row.folder.removeprefix("mmdetection_")
        self._call(row, folder, self.mmdetection, HERE / "mmdetection_peer.py", detector, folder)
        with _CATALOGS:
            _score(cfg, folder)

    def _call(self, row: Row, folder: Path, *words: Any) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        environment = os.environ | {"OMP_NUM_THREADS": str(self.threads)}
        environment |= {"FSAF_RULES": str(row.rules)} if row.rules else {}
        with (folder / "output.txt").open("a") as log:
            ended = subprocess.run(list(map(str, words)), stdout=log, stderr=log, env=environment)
        if ended.returncode:
            raise fsaf.UserError(f"A run failed: see {log.name}.")


def _write_for_mmdetection(cfg: CfgNode, folder: Path) -> None:
    weights = hf_hub_download(cfg.MODEL.WEIGHTS.removeprefix("hf://"), "model.safetensors")
    torch.save(read_file(weights), folder / "backbone.pth")
    splits = {"train": training_records(cfg), "val": test_records(cfg, cfg.DATASETS.TEST[0])}
    for split, records in splits.items():
        listed = [
            {key: record[key] for key in ("height", "width")}
            | {"img_id": record["image_id"], "img_path": record["file_name"]}
            | {"instances": [_as_instance(a) for a in record["annotations"]]}
            for record in records
        ]
        write_json(folder / f"{split}.json", {"metainfo": {}, "data_list": listed})


def _as_instance(annotation: dict[str, Any]) -> dict[str, Any]:
    return {
        "bbox": BoxMode.convert(annotation["bbox"], annotation["bbox_mode"], BoxMode.XYXY_ABS),
        "bbox_label": annotation["category_id"],
        "ignore_flag": annotation.get("iscrowd", 0),
    }


def _score(cfg: CfgNode, folder: Path) -> None:
    evaluator = fsaf.Trainer.build_evaluator(cfg, cfg.DATASETS.TEST[0])
    for image, (boxes, scores, classes) in torch.load(folder / "detections.pth").items():
        found = Instances((0, 0), pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)
        evaluator.process([{"image_id": image}], [{"instances": found}])
    write_results(evaluator.evaluate(), folder)
