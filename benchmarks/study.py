"""Trains a study's rows with several seeds, and writes its table in docs/studies.md.

    ./run python benchmarks/study.py ablation DATA --recipe small --jobs 2 --write

Give the same command again to go on. Studies share the runs that they have in common.
"""

import argparse
import logging
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pages import hardware, replace_table
from studied import scenes, tables
from studied.intervals import Scores
from studied.plans import FOR_PLUS, ONLINE, RECIPES, ROWS, STUDIES, rows_for_rules
from studied.runs import Runs

from fsaf import UserError
from fsaf.config import as_settings, default_device, load_config
from fsaf.console import reporting_mistakes
from fsaf.data import load_dataset, source_of
from fsaf.evaluation.metrics import Grouping
from fsaf.evaluation.tables import read_truth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("data", help="a dataset with a validation split; coco; or scenes")
    parser.add_argument("--recipe", choices=RECIPES, default="paper")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, which share the cores")
    parser.add_argument("--num-gpus", type=int, default=1, help="for our rows; a peer takes one")
    parser.add_argument("--mmdetection", default="", metavar="PYTHON", help="a Python that has it")
    parser.add_argument("--rules", type=Path, metavar="FILE.py", help="adds a row for each rule")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY VALUE")
    parser.add_argument("--output", metavar="DIR", help="default: under runs/studies/")
    parser.add_argument("--write", action="store_true", help="replace the table in the docs")
    args = parser.parse_args()
    logging.disable(logging.WARNING)

    settings, data = RECIPES[args.recipe] | as_settings(args.set), Path(args.data).absolute()
    if args.data == "scenes":
        scenes.write(data := Path(args.output or "runs/studies", "scenes").absolute())
    elif args.study == "scenes":
        parser.error("the study scenes needs scenes as its data")
    if args.data != "coco":
        if not {"train", "val"} <= set(load_dataset(data).splits):
            raise UserError(
                f"{data} needs a train and a val split. `fsaf train` makes them, in its run's "
                "holdout folder: give that."
            )
        settings |= {"DATASETS.TRAIN": str(data), "DATASETS.TEST": str(data)}
    root = Path(args.output or f"runs/studies/{data.name}-{args.recipe}").absolute()
    threads = max(1, (os.cpu_count() or 1) // args.jobs)
    for_plus = FOR_PLUS[args.recipe] | as_settings(args.set)
    runs = Runs(root, settings, for_plus, threads, args.num_gpus, args.mmdetection)
    runs.claim()

    study = STUDIES[args.study]
    rows = {name: ROWS[name] for name in study.rows}
    rows = {k: row for k, row in rows.items() if args.mmdetection or row.peer != "mmdetection"}
    rows |= (own := rows_for_rules(args.rules) if args.rules else {})
    pairs = [*study.differences, *((name, ONLINE) for name in own if ONLINE in rows)]
    seeds = range(args.seeds)
    left = [(row, seed) for seed in seeds for row in rows.values() if not runs.is_done(row, seed)]
    with ThreadPoolExecutor(args.jobs) as pool:
        for done, _ in enumerate(pool.map(lambda run: runs.train(*run), left)):
            print(f"{done + 1} of {len(left)}: {runs.folder(*left[done])}", flush=True)

    folders = {name: [runs.folder(row, seed) for seed in seeds] for name, row in rows.items()}
    device = settings.get("MODEL.DEVICE", default_device())
    lines = [
        f"{data.name}, the {args.recipe} recipe{f' with {args.set}' * bool(args.set)}, seeds 0 to "
        f"{args.seeds - 1}; {hardware(device, threads)}.\n",
        *results(args.study, folders, pairs if args.seeds > 1 else []),
    ]
    print("\n".join(lines))
    if args.write:
        replace_table(study.page, args.study, lines)


def results(study: str, folders: tables.Rows, pairs: list[tuple[str, str]]) -> Iterator[str]:
    if study == "levels":
        yield from tables.levels(folders)
        return
    cfg = load_config(next(iter(folders.values()))[0] / "config.yaml")
    bins = {name: (n, n + 1) for n, name in enumerate(scenes.BINS)} if study == "scenes" else {}
    grouping = Grouping(scenes.bin_numbers, {"All": (0, math.inf)} | bins)
    scores = Scores(read_truth(source_of(cfg, cfg.DATASETS.TEST[0], "val").name), grouping)
    yield from tables.by_bin(folders, scores) if bins else tables.accuracy(folders)
    if pairs:
        yield from ["", *tables.differences(folders, pairs, scores)]


if __name__ == "__main__":
    with reporting_mistakes():
        main()
