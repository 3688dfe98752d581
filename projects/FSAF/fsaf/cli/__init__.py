"""The `fsaf` command. This file only parses, so that `--help` does not wait for PyTorch."""

import argparse
import gc
import importlib
import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from types import ModuleType

from .. import __version__
from ..console import reporting_mistakes, speaking
from ..errors import require_detectron2

DATA_HELP = (
    "a dataset's folder, or its annotation file: COCO, Pascal VOC, YOLO, labelme, CVAT, "
    "Label Studio or CSV"
)
MODEL_HELP = "a run folder (its best checkpoint, else its last) or a checkpoint file"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fsaf", description="Train and use FSAF object detectors.")
    parser.add_argument("--version", action="version", version=f"fsaf {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, output: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=purpose)
        if output:
            sub.add_argument("--output", metavar="DIR", help="default: a new folder under runs/")
        pair, about = ("KEY", "VALUE"), "a config key, such as SOLVER.BASE_LR, the learning rate"
        sub.add_argument("--set", nargs=2, action="append", default=[], metavar=pair, help=about)
        return sub

    def input_and_device(sub: argparse.ArgumentParser) -> None:
        side = "the longer side of the network's input"
        sub.add_argument("--image-size", type=_count, metavar="PIXELS", help=side)
        sub.add_argument("--device", metavar="NAME", help="cpu, cuda or a GPU's number")

    def settings(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("rest", nargs="*", default=[], metavar="KEY VALUE", help="config settings")

    def cluster(sub: argparse.ArgumentParser) -> None:
        each = "on each machine; on a CPU, processes"
        sub.add_argument("--num-gpus", type=_count, default=1, metavar="N", help=each)
        sub.add_argument("--num-machines", type=_count, default=1, metavar="N")
        sub.add_argument("--machine-rank", type=int, default=0, metavar="N", help="from 0")
        sub.add_argument("--dist-url", default="auto", metavar="tcp://FIRST_MACHINE:PORT")

    settings(command("demo", "Train on generated scenes and draw detections, in a few minutes."))

    doctor = command("doctor", "Check that this machine can train, and time it.", output=False)
    doctor.add_argument("--device", metavar="NAME", help="cpu, cuda or a GPU's number")
    settings(doctor)

    check = command("check", "Count a dataset's images and boxes, and list its problems.")
    check.add_argument("data", metavar="DATA", help=DATA_HELP)
    settings(check)

    train = command("train", "Train a detector on labelled images.")
    train.add_argument("data", metavar="DATA", help=DATA_HELP)
    train.add_argument("--size", choices=["fast", "accurate"], help="default: accurate")
    train.add_argument("--config", metavar="NAME|FILE", help="a recipe in place of a size")
    train.add_argument("--epochs", type=_count, metavar="N", help="default: suits the data")
    train.add_argument("--resume", action="store_true", help="continue the run in --output")
    train.add_argument("--batch", type=_count, metavar="N", help="the batch size, over all GPUs")
    train.add_argument(
        "--minutes", type=_duration, metavar="N", help="a time limit for the whole command"
    )
    input_and_device(train)
    cluster(train)
    settings(train)

    evaluate = command("eval", "Measure a model's COCO AP (mAP50-95).")
    evaluate.add_argument("model", metavar="MODEL", help=f"{MODEL_HELP}, or an ONNX export")
    evaluate.add_argument("data", metavar="DATA", help=DATA_HELP)
    evaluate.add_argument("--split", metavar="NAME", help="train, val (the default) or test")
    input_and_device(evaluate)
    cluster(evaluate)
    settings(evaluate)

    predict = command("predict", "Detect objects in images and videos, and draw them.")
    predict.add_argument("model", metavar="MODEL", help=f"{MODEL_HELP}, or an ONNX export")
    predict.add_argument(
        "rest",
        nargs="+",
        metavar="SOURCE",
        help="an image, a video, a folder, a glob, a camera's number or a stream's URL",
    )
    predict.add_argument(
        "--threshold",
        type=_score,
        metavar="T",
        help="the confidence threshold (default: the one with the best F1 on validation)",
    )
    predict.add_argument(
        "--tile", type=_count, metavar="PIXELS", help="cut larger images into tiles of this side"
    )
    predict.add_argument(
        "--format",
        choices=["coco", "yolo", "voc", "labelme", "label-studio", "csv"],
        help="also write the detections as a dataset, in labels/",
    )
    predict.add_argument("--classes", metavar="NAME,NAME", help="report only these classes")
    predict.add_argument("--no-draw", action="store_true", help="write no drawings")
    input_and_device(predict)
    predict.add_argument(
        "--show-levels", action="store_true", help="label each detection with its level and branch"
    )

    export = command("export", "Write a model as one ONNX file, and check it.", output=False)
    export.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    export.add_argument("file", metavar="FILE.onnx")
    export.add_argument(
        "--int8", metavar="DATA", help="quantize with this dataset's images, and check the AP"
    )
    export.add_argument("--image-size", type=_count, metavar="PIXELS", help="the longer side")
    settings(export)

    convert = command("convert", "Turn a checkpoint of MMDetection's FSAF into ours.", output=False)
    convert.add_argument("checkpoint", metavar="CHECKPOINT")
    convert.add_argument("file", metavar="FILE.pth")
    settings(convert)

    explain = command("explain", "Draw one labelled object's cells and cost on each level.")
    explain.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    explain.add_argument("data", metavar="DATA", help=DATA_HELP)
    explain.add_argument("--picture", metavar="NAME", help="default: the first that has a box")
    explain.add_argument("--object", type=_count, default=1, metavar="N", help="its Nth box")
    settings(explain)
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number from 1 up, not {text}")
    return int(text)


def _duration(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"give a number above 0, not {text}")


def _score(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"give a number between 0 and 1, not {text}")


def main(argv: Sequence[str] | None = None) -> None:
    started, parser = time.time(), build_parser()
    # argparse does not collect the positional arguments that follow an option.
    args, stragglers = parser.parse_known_args(argv)
    if unknown := [word for word in stragglers if word.startswith("--")]:
        parser.error(f"unknown option {unknown[0]}; see fsaf {args.command} --help")
    args.rest = [*args.rest, *stragglers]
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime would report to its maker.
    args.started = started
    with reporting_mistakes(), speaking():
        _load(args.command, owns_the_process=argv is None).run(args)


def _load(command: str, owns_the_process: bool) -> ModuleType:
    """Imports make no garbage, and the collector would spend over a second in looking for it."""
    if owns_the_process:
        gc.disable()
    require_detectron2()
    module = importlib.import_module(f".commands.{command}", __name__)
    if owns_the_process:
        gc.freeze()
        gc.enable()
    return module
