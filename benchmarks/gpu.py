"""Measures everything that needs a GPU, in parts of under ten minutes that need no network.

    ./run python benchmarks/gpu.py [PART ...] --output DIR --data DIR --resnet FILE --backbone FILE

Each part writes DIR/PART.txt as it goes, and a line in DIR/summary.txt when it ends.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SECONDS_PER_PART = 570
Command = list[Any]  # Python's arguments

# Parts of speed.py's table: the rows, and the contenders to leave out. A part can compile once.
STEP, STEP_16, TRAINER = "of 7 boxes", "16 images", "train_net"
PREDICTION = "one image"
WITH_TARGET = "|".join([STEP, STEP_16, TRAINER, PREDICTION])
SPEED_PARTS = {
    "speed": (WITH_TARGET, "float32|anchor-free| in `|compiled"),
    "compiled-step": (f"{STEP}|{TRAINER}", "float32|anchor-free|SimpleTrainer|AMP"),
    "compiled-16": (STEP_16, "AMP"),
    "compiled-prediction": (PREDICTION, "float32|DefaultPredictor|AMP"),
    "speed-variants": (f"{STEP}|{PREDICTION}|60 boxes", "compiled"),
    "speed-sizes": ("--size", "compiled"),
    "speed-files": ("per JPEG$", "compiled"),
    "speed-extremes": (r"Step, \d+×|, at ", "compiled"),
}


class Setup(NamedTuple):
    args: argparse.Namespace
    scratch: Path  # for the runs, which are large

    @property
    def device(self) -> str:
        return "cpu" if self.args.rehearse else "cuda"

    def small(self, *words: Any) -> Command:
        return list(words) if self.args.rehearse else []


def tests(setup: Setup) -> Iterator[Command]:
    """A rehearsal runs their twins for the CPU. Other files may need packages that a host lacks."""
    files = ["tests/runtime", "tests/training/test_distributed.py", "tests/cli/test_doctor.py"]
    chosen = ["-k", "cpu"] if setup.args.rehearse else ["-m", "gpu and not slow"]
    yield ["-m", "pytest", *files, *chosen, "-v", "--tb=short", "-p", "no:cacheprovider"]


def compiled_tests(setup: Setup) -> Iterator[Command]:
    chosen = ["--collect-only"] if setup.args.rehearse else []
    yield ["-m", "pytest", "tests/runtime", "-m", "gpu and slow", "-v", "--tb=short", *chosen]


def doctor(setup: Setup) -> Iterator[Command]:
    yield ["-m", "fsaf", "doctor", "--device", setup.device]


def speed(rows: str, without: str) -> Callable[[Setup], Iterator[Command]]:
    def part(setup: Setup) -> Iterator[Command]:
        options = ["--device", setup.device, "--weights", setup.args.resnet, "--seconds", 1]
        options += [f"--only={rows}", "--without", without, *setup.small("--rehearse")]
        options += ["--ultralytics", setup.args.ultralytics] * bool(setup.args.ultralytics)
        yield ["benchmarks/speed.py", *options]

    return part


def paper(setup: Setup) -> Iterator[Command]:
    """The paper's config on its fast path, for as many steps as fit beside compiling."""
    data, run = setup.args.data, setup.scratch / "paper"
    settings = {
        "MODEL.DEVICE": setup.device,
        "MODEL.WEIGHTS": setup.args.resnet,
        "MODEL.FSAF.COMPILE": "always",
        "DATASETS.TRAIN": (str(data / "train.json"),),
        "DATASETS.TEST": (),  # Prediction would be compiled too, for each size of batch.
        "SOLVER.IMS_PER_BATCH": 4,
        "SOLVER.MAX_ITER": 2000,
        "OUTPUT_DIR": run,
    }
    if setup.args.rehearse:
        settings |= {"MODEL.FSAF.COMPILE": "never", "SOLVER.MAX_ITER": 2}
        settings |= {"INPUT.MIN_SIZE_TRAIN": (96,), "INPUT.MIN_SIZE_TEST": 96}
        settings["MODEL.RETINANET.SCORE_THRESH_TEST"] = 0.0
    words = [word for pair in settings.items() for word in pair]
    yield ["train_net.py", "--config-file", "configs/fsaf_R_50_FPN_1x.yaml", *words]
    yield ["benchmarks/default_predictor.py", run, data / "val.json"]


def default(setup: Setup) -> Iterator[Command]:
    """No options but the backbone's file, which a user's run would download."""
    options = ["--output", setup.scratch / "default", "--device", setup.device]
    small = setup.small("--image-size", 96, "--batch", 2, "--set", "SOLVER.MAX_ITER", 2)
    weights = ["--set", "MODEL.WEIGHTS", setup.args.backbone]
    yield ["-m", "fsaf", "train", setup.args.data, *options, *weights, *small]


# Each part, and the arguments that it needs.
PARTS = {
    "tests": (tests, []),
    "doctor": (doctor, []),
    "paper": (paper, ["data", "resnet"]),
    "default": (default, ["data", "backbone"]),
    **{name: (speed(*choice), ["resnet"]) for name, choice in SPEED_PARTS.items()},
    "compiled-tests": (compiled_tests, []),
}


def run_part(commands: Iterator[Command], log: Path, seconds: float) -> str:
    """Returns how it ended."""
    deadline = time.monotonic() + seconds
    paths = [str(ROOT / "projects/FSAF"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    environment |= {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    with log.open("w", encoding="utf-8") as output:
        for command in commands:
            words = list(map(str, command))
            print(f"$ python {shlex.join(words)}", file=output, flush=True)
            process = subprocess.Popen(
                [sys.executable, *words],
                cwd=ROOT,
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,  # so that its own children can be ended with it
            )
            try:
                if status := process.wait(deadline - time.monotonic()):
                    return f"failed with status {status}"
            except subprocess.TimeoutExpired:
                return "ran out of time"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    return "finished"


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).absolute()  # not resolved: a model's config.json lies beside its link


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR")
    parser.add_argument("--data", type=existing, metavar="DIR", help="with train.json and val.json")
    parser.add_argument("--resnet", type=existing, metavar="FILE", help="timm's ResNet-50")
    parser.add_argument("--backbone", type=existing, metavar="FILE", help="the default recipe's")
    parser.add_argument("--ultralytics", type=existing, metavar="PYTHON", help="one that has it")
    parser.add_argument("--seconds", type=float, default=SECONDS_PER_PART, help="at most, per part")
    parser.add_argument("--rehearse", action="store_true", help="a little of each, on the CPU")
    args = parser.parse_args()
    names = args.parts or list(PARTS)
    for name in names:
        if name not in PARTS:
            parser.error(f"the parts are {', '.join(PARTS)}, not {name}")
        if missing := [f"--{x}" for x in PARTS[name][1] if not getattr(args, x)]:
            parser.error(f"the part {name} needs {' and '.join(missing)}")

    args.output.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running part ends too
    endings = []
    for name in names:
        started, log = time.monotonic(), args.output / f"{name}.txt"
        with tempfile.TemporaryDirectory() as scratch:
            endings.append(run_part(PARTS[name][0](Setup(args, Path(scratch))), log, args.seconds))
        line = f"{name}: {endings[-1]} after {time.monotonic() - started:.0f} s"
        print(*log.read_text("utf-8", "replace").splitlines()[-25:], line, "", sep="\n", flush=True)
        with (args.output / "summary.txt").open("a", encoding="utf-8") as summary:
            print(line, file=summary)
    sys.exit(set(endings) != {"finished"})


if __name__ == "__main__":
    main()
