"""Times reading a COCO-sized annotation file, beside Detectron2's `load_coco_json`.

    ./run python benchmarks/loading.py

The data is generated: 7.3 boxes per image, and a tiny JPEG behind every name. Each measurement
runs in a process of its own.
"""

import argparse
import itertools
import json
import logging
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from detectron2.data import DatasetCatalog
from detectron2.data.datasets import load_coco_json

import fsaf.data
from fsaf.config import load_config
from fsaf.data.dataset import paused_garbage_collection
from fsaf.data.reading import read_any

IMAGES, BOXES, SIDE = 118_000, 860_000, 64


def generate(folder: Path, images: int, polygon_points: int) -> None:
    random, boxes = np.random.default_rng(0), images * BOXES // IMAGES
    (folder / "images").mkdir(parents=True)
    jpeg = cv2.imencode(".jpg", np.zeros((SIDE, SIDE, 3), np.uint8))[1].tobytes()
    listed = [
        {"id": n, "file_name": f"{n:012d}.jpg", "width": SIDE, "height": SIDE}
        for n in range(images)
    ]
    for image in listed:
        (folder / "images" / str(image["file_name"])).write_bytes(jpeg)
    annotations = []
    for n, box in enumerate(random.uniform(1, SIDE / 2, (boxes, 4)).round(2).tolist()):
        annotation = {
            "id": n + 1,
            "image_id": n * 7919 % images,
            "category_id": n % 80 + 1,
            "bbox": box,
        }
        annotation |= {"area": round(box[2] * box[3], 2), "iscrowd": 0}
        annotations.append(
            annotation | ({"segmentation": [box * (polygon_points // 2)]} if polygon_points else {})
        )
    categories = [{"id": n, "name": f"class {n}"} for n in range(1, 81)]
    content = {"images": listed, "annotations": annotations, "categories": categories}
    (folder / "train.json").write_text(json.dumps(content))


def with_detectron2(folder: Path) -> list[Any]:
    return load_coco_json(str(folder / "train.json"), str(folder / "images"), "generated")


def with_fsaf(folder: Path) -> list[Any]:
    return DatasetCatalog.get(fsaf.register_dataset(folder / "train.json")["train"])


def parse_with_fsaf(folder: Path) -> None:
    """The reader by itself. Like the peer, it checks no box and opens no image."""
    with paused_garbage_collection():
        read_any(folder / "train.json")


def measure(read: Callable[[Path], Any], folder: Path) -> tuple[float, float]:
    """Seconds of CPU time on all threads, and the rise of the peak memory in MB."""
    logging.disable(logging.WARNING)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    records = read(folder)
    seconds = time.process_time() - start
    boxes = sum(len(record["annotations"]) for record in records or [])
    assert boxes == len(records or []) * BOXES // IMAGES
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def worker_memory(folder: Path) -> float:
    """The MB that a loader's worker has to itself after 4,000 images, on Linux."""
    logging.disable(logging.WARNING)
    settings = [
        "DATASETS.TRAIN",
        str(folder / "train.json"),
        "INPUT.MIN_SIZE_TRAIN",
        SIDE,
        "MODEL.DEVICE",
        "cpu",
    ]
    loader = fsaf.data.build_train_loader(
        load_config("fsaf_R_50_FPN_1x", [*settings, "DATALOADER.NUM_WORKERS", 1])
    )
    loader.multiprocessing_context = "fork"  # as under train_net.py
    batches = iter(loader)
    for _ in itertools.islice(batches, 250):
        pass
    (worker,) = multiprocessing.active_children()
    lines = Path(f"/proc/{worker.pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_")) / 1024


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--polygon-points", type=int, default=0, help="COCO's own have about 24")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    readers: dict[str, Callable[[Path], Any]] = {
        "Detectron2's `load_coco_json`": with_detectron2,
        "FSAF, parsing and finding the images": parse_with_fsaf,
        "FSAF, with the checks and Detectron2's records": with_fsaf,
    }
    print("| Images | Work | CPU seconds | MB | Speed-up |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        for images in (IMAGES // 10, IMAGES):
            folder = Path(scratch, str(images))
            alone(generate, folder, images, args.polygon_points)
            first = alone(measure, with_fsaf, folder)
            runs = [
                [alone(measure, x, folder) for x in readers.values()] for _ in range(args.rounds)
            ]
            rows = dict(zip(readers, np.median(runs, axis=0), strict=True))
            rows["The same, when it first scans the images"] = first
            peer = next(iter(rows.values()))[0]
            for name, (seconds, memory) in rows.items():
                figures = f"{seconds:.2f} | {memory:.0f} | {peer / seconds:.1f}×"
                print(f"| {images:,} | {name} | {figures} |")
            worker = alone(worker_memory, folder)
            print(f"| {images:,} | Each loader worker | | {worker:.0f} | |", flush=True)


if __name__ == "__main__":
    main()
