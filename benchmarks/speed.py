"""Times FSAF beside its peers through each interface, and writes the table in docs/speed.md.

    ./run python benchmarks/speed.py [--mmdetection PYTHON] [--ultralytics PYTHON] [--write]

The contenders take turns, each in a process of its own, on the same inputs and weights.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import hf_hub_download
from pages import hardware, replace_table
from timed.common import Workload

from fsaf.checkpoint.reading import read_file
from fsaf.config import default_device
from fsaf.runtime import network_dtype

HERE = Path(__file__).parent
PEERS = ("RetinaNet", "pycocotools", "YOLO", "RT-DETR")  # A row's fastest sets its speed-ups.
# The peers that run in a Python of their own, and the module in timed/ that knows each.
OUTSIDERS = {"MMDetection": "mmdetection"}
OUTSIDERS |= dict.fromkeys(["YOLO26n", "YOLO11l", "RT-DETR-L"], "ultralytics")
IMAGES_IN_1X = 90_000 * 16
STEP, TRAINER = "Step, 2 images of 7 boxes", "`train_net.py`, per step of 2 JPEGs"
SIXTEEN, PREDICTION = "Step, 16 images", "`fsaf.Predictor`, one image"
TARGETS_ON_H100 = {STEP: 4, PREDICTION: 4, SIXTEEN: 2.5, TRAINER: 3.5}  # against plain RetinaNet


class Failure(RuntimeError):
    pass


class Row(NamedTuple):
    name: str
    task: str  # in timed/
    workload: Workload
    contenders: list[str]


def rows(base: Workload) -> Iterator[Row]:
    gpu = base.device == "cuda"  # Only there do the peers have mixed precision, and we compile.
    peer = ["RetinaNet", *["RetinaNet, AMP and channels-last"] * gpu]
    other = ["MMDetection", *["MMDetection, AMP and channels-last"] * gpu]
    ours, free = ([name, *[f"{name}, compiled"] * gpu] for name in ("FSAF", "FSAF, anchor-free"))
    both, step, one = [*peer, *ours], "training.step", "prediction.one_image"
    simple, default = "FSAF in `SimpleTrainer`", "FSAF in `DefaultPredictor`"

    yield Row(STEP, step, base, [*both, simple, "FSAF, float32", *free, *other])
    yield Row("Step, 2 images of 60 boxes", step, replace(base, boxes=60), [*both, *free, *other])
    if gpu or base.rehearsal:
        yield Row(SIXTEEN, step, replace(base, images=16), both)
    yield Row(TRAINER, "training.trainer", base, both)
    yield Row(PREDICTION, one, base, [*both, default, "FSAF, float32", *other])
    array, sized = replace(base, height=600, width=800), "prediction.sized"
    yield Row("`--size fast`, a 600×800 array", sized, array, ["YOLO26n", "FSAF, fast"])
    yield Row("`--size accurate`, that array", sized, array, ["RT-DETR-L", "FSAF, accurate"])
    yield Row("For the plot, that array", sized, array, ["YOLO11l"])
    exports = ["YOLO26n, ONNX", "FSAF, fast, ONNX", "FSAF, fast, ONNX, int8"]
    yield Row("An export, that array", sized, replace(array, device="cpu"), exports)
    yield Row("`fsaf predict --no-draw`, per JPEG", "prediction.folder", base, [*peer, "FSAF"])
    yield Row("`fsaf eval`, per JPEG", "prediction.evaluation", base, [*peer, "FSAF"])
    on_host = replace(base, device="cpu", height=800, width=1333)
    yield Row("COCO metrics, 5,000 images", "prediction.metrics", on_host, ["pycocotools", "FSAF"])
    for name, photo in (("COCO's sizes", False), ("12 megapixels", True)):
        work = replace(on_host, photo=photo)
        yield Row(
            f"One loader worker, per JPEG of {name}", "training.loader", work, [peer[0], "FSAF"]
        )

    small, large = replace(base, height=320, width=320), replace(base, height=1200, width=1600)
    for name, work in {"320×320": small, "1200×1600, 1 image": replace(large, images=1)}.items():
        yield Row(f"Step, {name}", step, work, [*peer, "FSAF", simple])
    for name, work in {"at 320": small, "at 1,600": large}.items():
        yield Row(f"`fsaf.Predictor`, {name}", one, work, [*peer, "FSAF", default])
    for name, work in {
        "320×320, 1 class, 0 boxes": replace(small, classes=1, boxes=0),
        "480×320, 1,200 classes": replace(base, height=480, width=320, classes=1200),
        "704×1600, 1 image of 2,000 boxes": replace(
            base, height=704, width=1600, images=1, boxes=2000
        ),
    }.items():
        yield Row(f"Step, {name}", step, work, [*peer, "FSAF"])
    for name, work in {
        "at 320, 1 class": replace(small, classes=1),
        "at 320, 1,200 classes": replace(base, height=320, width=480, classes=1200),
    }.items():
        yield Row(f"`fsaf.Predictor`, {name}", one, work, [*peer, "FSAF"])


def measure(
    task: str, contender: str, workload: Workload, pythons: dict[str, str] | None = None
) -> tuple[list[float], int]:
    """Milliseconds, and the peak of memory in bytes."""
    (module, function), python = task.split("."), sys.executable
    if pythons and (outside := OUTSIDERS.get(contender.split(",")[0])):
        module, python = outside, pythons[outside]
    result = Path(workload.folder, "result.json")
    command = [python, "-m", "timed", module, function, contender, json.dumps(asdict(workload))]
    process = subprocess.run([*command, str(result)], cwd=HERE, capture_output=True, text=True)
    if process.returncode:
        raise Failure(f"{contender} failed at {task}:\n{process.stderr}")
    return tuple(json.loads(result.read_text()).values())


def take_turns(
    row: Row, names: list[str], pythons: dict[str, str], failures: list[str]
) -> tuple[dict[str, list[float]], dict[str, int]]:
    """Each contender's milliseconds and peak. One that fails does not cost the others theirs."""
    if re.search("trainer|image|folder|evaluation", row.task):
        measure("models.prepare", "FSAF", row.workload)  # or it would count in someone's memory
    samples, peaks = defaultdict[str, list[float]](list), {}
    for name in names:
        try:
            times, peaks[name] = measure(row.task, name, row.workload, pythons)
            samples[name] += times
        except Failure as failure:
            print(failure, file=sys.stderr, flush=True)
            failures.append(f"{name} at {row.name}")
    return samples, peaks


def table(base: Workload, args: argparse.Namespace, failures: list[str]) -> Iterator[str]:
    software = f"PyTorch {torch.__version__}; FSAF in {precision(base.device)}"
    machine = hardware(base.device, torch.get_num_threads())
    yield f"{machine}; {software}; {base.height}×{base.width} unless stated.\n"
    yield "| Work | Model | Median ms | Range | Peak GB | Speed-up |\n|---|---|---|---|---|---|"
    fastest, beside_targets = {}, []
    pythons = {module: getattr(args, module) for module in OUTSIDERS.values()}
    absent = tuple(name for name, module in OUTSIDERS.items() if not pythons[module])
    for row in rows(base):
        if not re.search(args.only, row.name):
            continue
        if base.rehearsal:
            row = row._replace(workload=replace(row.workload, height=base.height, width=base.width))
        names = [x for x in row.contenders if not (args.without and re.search(args.without, x))]
        names = [name for name in names if not name.startswith(absent)]
        samples, peaks = take_turns(row, names * args.rounds, pythons, failures)
        medians = {name: statistics.median(times) for name, times in samples.items()}
        peer = min((x for name, x in medians.items() if name.startswith(PEERS)), default=math.nan)
        for index, (name, times) in enumerate(samples.items()):
            spread = f"{number(min(times))} to {number(max(times))}" if len(times) > 1 else "once"
            cells = [row.name * (not index), name, number(medians[name]), spread]
            ratio = "no peer" if math.isnan(peer) else f"{peer / medians[name]:.2f}×"
            yield f"| {' | '.join(cells)} | {peaks[name] / 1e9:.1f} | {ratio} |"
        if ours := [medians[x] for x in ("FSAF", "FSAF, compiled") if x in medians]:
            fastest[row.name] = min(ours)
            if row.name in TARGETS_ON_H100 and (base.device == "cuda" or base.rehearsal):
                beside_targets.append(
                    f"- {row.name}: {medians.get('RetinaNet', math.nan) / min(ours):.2f}× plain "
                    f"RetinaNet. The target on an H100 is {TARGETS_ON_H100[row.name]}×."
                )

    yield from ["", *beside_targets]
    if STEP in fastest:
        selection, arithmetic = (
            statistics.median(measure(f"training.{task}", "FSAF", base)[0]) / fastest[STEP]
            for task in ("selection", "step_at_peak")
        )
        yield f"- Online selection, timed by itself, takes {selection:.2%} of the first step."
        yield (
            f"- The step's arithmetic, counted with plain convolutions, runs at {arithmetic:.0%} "
            "of the rate of a large matrix product."
        )
    if TRAINER in fastest:
        hours = IMAGES_IN_1X / base.images * fastest[TRAINER] / 3.6e6
        yield f"- Estimated from `train_net.py`'s row, the 1× schedule takes {hours:.1f} hours."


def precision(device: str) -> str:
    return str(network_dtype(torch.device(device), "auto")).removeprefix("torch.")


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--size", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--mmdetection", default="", metavar="PYTHON", help="a Python that has it")
    parser.add_argument("--ultralytics", default="", metavar="PYTHON", help="a Python that has it")
    parser.add_argument("--weights", metavar="FILE", help="of timm's ResNet-50; default: download")
    parser.add_argument("--only", default="", metavar="PATTERN", help="rows whose names match")
    parser.add_argument("--without", metavar="PATTERN", help="contenders to leave out")
    parser.add_argument("--rehearse", action="store_true", help="tiny inputs, to try the code")
    parser.add_argument("--rounds", type=int, default=1, help="turns that each contender takes")
    parser.add_argument("--seconds", type=float, default=3, help="at least, per turn")
    parser.add_argument(
        "--write", action="store_true", help="replace this device's table in the docs"
    )
    args = parser.parse_args()
    height, width = args.size or ((800, 1333) if args.device == "cuda" else (512, 672))
    weights = args.weights or hf_hub_download("timm/resnet50.tv_in1k", "model.safetensors")

    lines, failures = [], list[str]()
    with tempfile.TemporaryDirectory() as folder:
        torch.save(read_file(weights), backbone := f"{folder}/backbone.pth")
        base = Workload(args.device, height, width, backbone, folder, args.seconds)
        if args.rehearse:
            base = replace(base, height=160, width=192, seconds=0, rehearsal=True)
        for line in table(base, args, failures):
            print(line, flush=True)
            lines.append(line)
    if failures:
        sys.exit(f"These failed: {'; '.join(failures)}.")
    if args.write:
        replace_table("speed.md", "cuda" if args.device == "cuda" else precision("cpu"), lines)


if __name__ == "__main__":
    main()
