"""Times FSAF beside Detectron2's RetinaNet, in steady state, and prints the table in docs/speed.md.

    ./run python benchmarks/speed.py

Both are ResNet-50 with 80 classes and share their weights; FSAF has both branches on. Each
measurement runs in a process of its own, and the contenders take turns.
"""

import argparse
import multiprocessing
import platform
import statistics
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from contenders import Workload, contenders, prediction, training_step

from fsaf.acceleration import network_dtype
from fsaf.config import default_device
from fsaf.console import start_logging

TASKS = {"Training step": training_step, "Prediction": prediction}
WARM_UP_CALLS = 3


def measure(task: str, contender: str, workload: Workload, seconds: float) -> list[float]:
    """Milliseconds per call."""
    start_logging(speak=False)
    call = TASKS[task](contender, workload)
    on_gpu = workload.device == "cuda"
    # A GPU runs behind the host, as in real training, so it is timed over a block of calls.
    block = 10 if on_gpu else 1

    def timed(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1000 / calls

    timed(WARM_UP_CALLS * block)
    samples: list[float] = []
    while len(samples) < 3 or sum(samples) * block < seconds * 1000:
        samples.append(timed(block))
    return samples


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {torch.get_num_threads()} threads"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--size", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--boxes", type=int, default=7, help="per picture")
    parser.add_argument("--pictures", type=int, default=2, help="per training step")
    parser.add_argument("--weights", default="hf://timm/resnet50.tv_in1k", help="of the backbone")
    parser.add_argument("--rounds", type=int, default=2, help="turns that each contender takes")
    parser.add_argument("--seconds", type=float, default=8, help="per turn")
    args = parser.parse_args()
    height, width = args.size or ((800, 1333) if args.device == "cuda" else (512, 672))
    workload = Workload(args.device, height, width, args.pictures, args.boxes, args.weights)

    dtype = network_dtype(torch.device(args.device), "auto")
    print(f"{hardware(args.device)}; torch {torch.__version__}; FSAF in {dtype}.")
    print(f"{height}×{width}, {args.pictures} pictures per step, {args.boxes} boxes each.\n")
    print("| Work | Model | Median ms | Range | Speed-up |\n|---|---|---|---|---|")
    for task in TASKS:
        samples: dict[str, list[float]] = defaultdict(list)
        for contender in contenders(args.device) * args.rounds:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                turn = process.submit(measure, task, contender, workload, args.seconds)
                samples[contender] += turn.result()
        medians = {name: statistics.median(times) for name, times in samples.items()}
        peer = min(median for name, median in medians.items() if name.startswith("RetinaNet"))
        for name, times in samples.items():
            cells = f"{medians[name]:.1f} | {min(times):.1f} to {max(times):.1f}"
            print(f"| {task} | {name} | {cells} | {peer / medians[name]:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
