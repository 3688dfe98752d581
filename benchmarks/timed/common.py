"""Inputs and timing that all contenders share. A peer's own Python has none of our packages."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

FILE_SIZES = [(480, 640), (427, 640), (640, 480), (375, 500), (640, 427), (612, 612), (360, 640)]


@dataclass(frozen=True)
class Workload:
    device: str
    height: int  # of the input; for files, the shorter and the greatest longer side after resizing
    width: int
    backbone: str  # a file of timm's ResNet-50 weights
    folder: str  # for files
    seconds: float
    images: int = 2
    boxes: int = 7
    classes: int = 80
    photo: bool = False  # files of 12 megapixels, in place of COCO's sizes
    rehearsal: bool = False  # a single call will do

    def batch(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Each image with its boxes and classes."""
        torch.manual_seed(0)
        shape = (3, self.height, self.width)
        return [
            (torch.randint(256, shape, dtype=torch.uint8), *self.objects(self.height, self.width))
            for _ in range(self.images)
        ]

    def objects(self, height: int, width: int) -> tuple[Tensor, Tensor]:
        extent = torch.tensor([width, height])
        sides = 16 * (extent / 20) ** torch.rand(self.boxes, 2)
        corner = (extent - sides) * torch.rand(self.boxes, 2)
        return torch.cat([corner, corner + sides], 1), torch.randint(self.classes, (self.boxes,))

    def files(self, count: int) -> Path:
        """A folder of JPEGs of mixed sizes, with their COCO file, data.json."""
        folder = Path(self.folder, f"{count} {'photos' if self.photo else 'images'}")
        if folder.exists():
            return folder
        folder.mkdir()
        torch.manual_seed(0)
        chance, images = np.random.default_rng(0), []
        annotations: list[dict[str, Any]] = []
        for n in range(count):
            height, width = (3000, 4000) if self.photo else FILE_SIZES[n % len(FILE_SIZES)]
            # Detail on several scales, so that a file is about as large as a photo's.
            layers = (
                chance.integers(64, size=(height // k, width // k, 3)) for k in (2, 4, 16, 64)
            )
            image = sum(cv2.resize(x.astype(np.uint8), (width, height)) for x in layers)
            cv2.imwrite(str(folder / f"{n}.jpg"), np.asarray(image))
            images.append({"id": n + 1, "file_name": f"{n}.jpg", "height": height, "width": width})
            for (x, y, right, bottom), k in zip(
                *(v.tolist() for v in self.objects(height, width)), strict=True
            ):
                box = [x, y, right - x, bottom - y]
                own = {"id": len(annotations) + 1, "bbox": box, "area": box[2] * box[3]}
                annotations.append(own | {"image_id": n + 1, "category_id": k + 1, "iscrowd": 0})
        categories = [{"id": k + 1, "name": str(k)} for k in range(self.classes)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (folder / "data.json").write_text(json.dumps(content | {"info": {}}))
        return folder

    def image(self) -> np.ndarray:
        return np.asarray(cv2.imread(str(self.files(1) / "0.jpg")))

    def array(self) -> np.ndarray:
        """The image at the workload's own size."""
        return cv2.resize(self.image(), (self.width, self.height))

    def now(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def repeat(self, call: Callable[[], Any], items: int = 1) -> list[float]:
        """Milliseconds for each of the `items` that a call deals with, after warming up."""
        # A GPU runs behind the host, as in real training, so it is timed over a block of calls.
        block = 10 if self.device == "cuda" and items == 1 else 1
        began = self.now()
        for _ in range(3 * block if self.device == "cuda" else 1 - self.rehearsal):
            call()
        while self.now() - began < self.seconds / 3:  # Short calls take a few to settle the heap.
            call()
        samples: list[float] = []
        began = self.now()
        while len(samples) < (1 if self.rehearsal else 3) or self.now() - began < self.seconds:
            start = self.now()
            for _ in range(block):
                call()
            samples.append((self.now() - start) * 1000 / block / items)
        return samples


@torch.no_grad()
def raise_scores(layer: Any, predict: Callable[[], Any], passing: int) -> None:
    """Let that many of a class output's scores pass 0.05, so that NMS has its usual work."""
    outputs = []
    hook = layer.register_forward_hook(lambda _, __, output: outputs.append(output.flatten()))
    predict()
    hook.remove()
    logits = torch.cat(outputs).float()
    gain = 1 / logits.std()  # spread out as a trained head's are, or half precision would tie
    layer.weight.mul_(gain)
    layer.bias.sub_(logits.topk(passing).values[-1]).mul_(gain).sub_(math.log(1 / 0.05 - 1))
