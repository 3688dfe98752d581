"""Ultralytics' networks, from their yaml files. With random weights, no box reaches their NMS."""

import os
import tempfile
from typing import Any

import torch

from .common import Workload

THREADS = torch.get_num_threads()
# It would otherwise send analytics, install packages and write to the user's settings.
os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": tempfile.mkdtemp()}


def sized(contender: str, workload: Workload) -> list[float]:
    from ultralytics import RTDETR, YOLO

    os.chdir(workload.folder)  # where it exports to
    name = contender.split(",")[0].lower()
    model: Any = RTDETR("rtdetr-l.yaml") if name == "rt-detr-l" else YOLO(f"{name}.yaml")
    if "ONNX" in contender:  # in the shape that its `predict` gives this image, not as a square
        model = YOLO(model.export(format="onnx", imgsz=(480, 640), simplify=False), task="detect")
    image = workload.array()

    def predict() -> Any:
        return model.predict(image, device=workload.device, verbose=False)[0].boxes.cpu()

    predict()
    torch.set_num_threads(THREADS)  # It had left one core unused.
    return workload.repeat(predict)
