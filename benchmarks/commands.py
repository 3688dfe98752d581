"""Times whole commands, from a cold start to their exit, for the table in docs/speed.md.

    ./run python benchmarks/commands.py MODEL ... --images FOLDER [--only PATTERN] [--write]

Each MODEL is a trained run folder. FOLDER holds images like those that it was trained on.
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from loading import generate
from pages import hardware, replace_table
from timed.common import Workload
from timed.models import plus_size

FRAMES, CLASSES = 100, 1000
Words = Callable[[], list[Any]]  # A command's inputs are made only if it is timed.


def commands(models: list[Path], images: list[Path], folder: Path) -> Iterator[tuple[str, Words]]:
    @cache
    def video() -> Path:
        writer = cv2.VideoWriter(
            str(folder / "in.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 25, (1920, 1080)
        )
        for frame in itertools.islice(resized((1920, 1080)), FRAMES):
            writer.write(frame)
        writer.release()
        return folder / "in.avi"

    @cache
    def mosaic() -> Path:
        parts = list(itertools.islice(resized((800, 600)), 25))
        rows = [np.hstack(parts[n : n + 5]) for n in range(0, 25, 5)]
        cv2.imwrite(str(folder / "mosaic.jpg"), np.vstack(rows))
        return folder / "mosaic.jpg"

    def resized(size: tuple[int, int]) -> Iterator[np.ndarray]:
        return (cv2.resize(np.asarray(cv2.imread(str(x))), size) for x in itertools.cycle(images))

    def predict(model: Path, source: Callable[[], Path], *options: Any) -> list[Any]:
        return ["predict", model, source(), *options]

    def check(count: int) -> list[Any]:
        if not (data := folder / str(count)).exists():
            generate(data, count, 0)
        return ["check", data]

    def evaluate() -> list[Any]:
        work = Workload("cpu", 600, 800, "", str(folder), 0, boxes=40, classes=CLASSES)
        return ["eval", plus_size("fast", work), work.files(100) / "data.json"]

    for model in models:
        name = f"`{model.name}`"
        yield f"`fsaf predict`, one image, {name}", partial(predict, model, lambda: images[0])
        yield f"{FRAMES} frames of 1080p, drawn, {name}", partial(predict, model, video)
        tiles = partial(predict, model, mosaic, "--tile", 800)
        yield f"A 4000×3000 image with `--tile 800`, {name}", tiles
        file = folder / f"{model.name}.onnx"
        yield f"`fsaf export`, {name}", partial(list, ["export", model, file])
    yield "`fsaf check`, 1,000 images", partial(check, 1000)
    yield "`fsaf check`, 100,000 images", partial(check, 100_000)
    yield "The same again", partial(check, 100_000)
    yield f"`fsaf eval` and its report, 100 images, {CLASSES:,} classes, `fast`", evaluate


def seconds(words: list[Any], folder: Path) -> float:
    command, started = [sys.executable, "-m", "fsaf", *map(str, words)], time.perf_counter()
    own_cache = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    subprocess.run(command, cwd=folder, env=own_cache, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", type=Path, metavar="MODEL")
    parser.add_argument("--images", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--only", default="", metavar="PATTERN", help="rows whose names match")
    parser.add_argument("--write", action="store_true", help="replace the table in the docs")
    args = parser.parse_args()
    images, models = sorted(args.images.absolute().iterdir()), [x.absolute() for x in args.models]
    lines = [f"{hardware('cpu', torch.get_num_threads())}.\n", "| Command | Seconds |\n|---|---|"]
    print(*lines, sep="\n")
    with tempfile.TemporaryDirectory() as scratch:
        for name, words in commands(models, images, Path(scratch)):
            if re.search(args.only, name):
                lines.append(f"| {name} | {seconds(words(), Path(scratch)):.1f} |")
                print(lines[-1], flush=True)
    if args.write:
        replace_table("speed.md", "commands", lines)


if __name__ == "__main__":
    main()
