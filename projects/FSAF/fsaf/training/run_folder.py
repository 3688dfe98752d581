"""The folder of a run: one trainer at a time, nothing overwritten, and a log that fits a resume."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from detectron2.config import CfgNode

from ..checkpoint import BEST, FINAL, LAST
from ..checkpoint.stored import is_whole, numbered_checkpoints
from ..data import holdout, source_of
from ..errors import UserError
from ..evaluation import ANALYSIS_FILE
from ..files import PARTIAL
from ..outputs import LEDGER, Outputs, owning, written_in
from ..report import BEST_ANALYSIS_FILE, LEVELS_FILE, REPORT_FILE

CONFIG, LOG, METRICS, RESULTS = "config.yaml", "log.txt", "metrics.json", "results.json"
DETECTIONS = "coco_instances_results.json"
PLOTS = ("losses", "ap", "level_shares", "level_changes", "level_by_size")
USUAL_CHECKPOINTS_KEPT = 3


def holds_a_run(folder: Path) -> bool:
    traces = [*folder.glob("model_*.pth"), *folder.glob(METRICS)]
    return any(file.is_file() and file.stat().st_size for file in traces)


def refuse_to_overwrite(folder: Path) -> None:
    if holds_a_run(folder):
        raise UserError(
            f"{folder} already holds a run. Continue it with --resume, or choose another folder. "
            "In a script, those are resume_or_load(resume=True) and cfg.OUTPUT_DIR."
        )


def evaluation_folders(cfg: CfgNode) -> dict[str, Path]:
    return {entry: evaluation_folder(cfg, entry) for entry in cfg.DATASETS.TEST}


def evaluation_folder(cfg: CfgNode, entry: str) -> Path:
    several = len(cfg.DATASETS.TEST) > 1
    return Path(cfg.OUTPUT_DIR, "inference", source_of(cfg, entry, "val").name if several else "")


def threshold_chosen_on(cfg: CfgNode, entry: str) -> float | None:
    file = evaluation_folder(cfg, entry) / ANALYSIS_FILE
    return json.loads(file.read_bytes())["threshold"] if file.is_file() else None


def evaluation_files(cfg: CfgNode) -> list[Path]:
    """What our evaluator writes, within the output folder."""
    folders = (x.relative_to(cfg.OUTPUT_DIR) for x in evaluation_folders(cfg).values())
    names = (DETECTIONS, ANALYSIS_FILE, BEST_ANALYSIS_FILE)
    return [folder / name for folder in folders for name in names]


def run_files(cfg: CfgNode, holds_out: bool) -> list[Path]:
    """What any run may write, within its folder."""
    names = [CONFIG, METRICS, RESULTS, REPORT_FILE, LEVELS_FILE, BEST, FINAL, LAST]
    names += [file.name for file in numbered_checkpoints(Path(cfg.OUTPUT_DIR)).values()]
    names += [f"plots/{name}.png" for name in PLOTS]
    names += [f"{holdout.HOLDOUT}/{name}" for name in holdout.FILES] * holds_out
    return list(map(Path, names))


@contextmanager
def taking_over(folder: Path, names: list[Path], start: int, dumps: list[str]) -> Iterator[Outputs]:
    """Claim and lock the folder, and clear what a killed run left behind after `start` steps.

    Args:
        dumps: this run's config, which Detectron2's `default_setup` may just have written there.
    """
    present = [folder / name for name in names if (folder / name).is_file()]
    adopted = [file for file in present if _may_be_replaced(file, folder, start > 0, dumps)]
    guarded = [name for name in names if folder / name not in adopted]
    if start:  # It has said that it resumes, and replaces nothing but its own earlier state.
        Outputs(folder, "train").claim(guarded)
    with owning(folder, "train", () if start else guarded) as outputs, _locked(folder):
        for file in adopted:
            outputs.record(file, content=file)
        for partial in folder.glob(f".*{PARTIAL}"):
            partial.unlink(missing_ok=True)
        with outputs.growing(folder / METRICS):
            _rewind_metrics(folder / METRICS, start)
            yield outputs


def _may_be_replaced(file: Path, folder: Path, resuming: bool, dumps: list[str]) -> bool:
    """Whether a file that the ledger does not vouch for is the run's all the same."""
    if file.name == METRICS and not file.stat().st_size:  # A user's own writer has opened it.
        return True
    if file.name == CONFIG and file.read_bytes() in [text.encode() for text in dumps if text]:
        return True
    if not resuming:
        return False
    if not (folder / LEDGER).exists():  # Format 1 had none, and `cp run/*` leaves it behind.
        return True
    # People edit the pointer to go back, and a damaged checkpoint of ours is of no use to anyone.
    damaged = file.suffix == ".pth" and file in written_in(folder) and not is_whole(file)
    return file.name == LAST or damaged


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as lock:
        try:
            # Unlike flock's, this lock ends with the process even if its workers linger.
            os.lockf(lock.fileno(), os.F_TLOCK, 0)
        except OSError as error:  # Some network file systems have no locks.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(f"A run is going on in {folder}. Stop it first.") from error
        yield


def prune(outputs: Outputs, iteration: int, keep: int) -> None:
    """Of our numbered checkpoints up to `iteration`, delete all but the last `keep`."""
    numbered = numbered_checkpoints(outputs.folder)
    earlier = [file for number, file in numbered.items() if number <= iteration]
    for file in earlier[: max(0, len(earlier) - keep)]:
        if outputs.is_own(file):
            with suppress(FileNotFoundError):
                file.unlink()


def _rewind_metrics(file: Path, start: int) -> None:
    """Cut off a torn last line, and the steps that will be taken again."""
    if not file.exists():
        return
    size = 0
    for line in file.read_bytes().splitlines(keepends=True):
        try:
            row = json.loads(line)
        except ValueError:
            break
        # The last validation of a finished run is logged under the step after its last.
        if not line.endswith(b"\n") or not start or row["iteration"] >= start + ("lr" not in row):
            break
        size += len(line)
    os.truncate(file, size)
