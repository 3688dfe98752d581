"""Runs the check in a child process first, where a crash or a failed capture can do no harm.

After a failed capture a process may be unable to use its GPU's generator, and no `except` catches
a segmentation fault. A success is remembered for the device, the versions and the network.
"""

import hashlib
import inspect
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from ..files import cache_folder, write_text
from .memory import is_lack_of_memory
from .routes import Route, Work, checked

SECONDS_TO_HANG = 20 * 60  # Compiling takes minutes. Other ranks wait for half an hour.
NO_ROOM = 75  # the child's exit status


class FailedTrial(RuntimeError):
    pass


class UnfinishedTrial(FailedTrial):
    pass


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device) if torch.cuda.is_available() else "GPU"
    return f"CPU with {torch.backends.cpu.get_cpu_capability()}"


def in_one_line(error: BaseException) -> str:
    # A compiler's error holds the cause in its first paragraph, and advice on debugging after it.
    text = " ".join(str(error).strip().split("\n\n")[0].split())[:300]
    ours = type(error).__module__.startswith("fsaf")
    return text if ours else f"{type(error).__name__}: {text}".rstrip(": ")


def try_in_child(work: Work, route: Route, arguments: tuple[Any, ...]) -> None:
    """Raises `FailedTrial`, with the reason, unless this trial has passed before."""
    passed = cache_folder() / "trials" / _fingerprint(work, route)
    if not passed.exists() and run_trial(work, route, arguments):
        with suppress(OSError):  # Without a cache it is only slower.
            write_text(passed, f"{route}\n")


def _fingerprint(work: Work, route: Route) -> str:
    installed = Path(__file__).stat().st_mtime  # which any upgrade of this package changes
    versions = [installed, torch.__version__, torch.version.cuda, torch.backends.cudnn.version()]
    job = [device_name(work.device), type(work).__name__, route, work.dtype, repr(work.model)]
    # A module's repr leaves out its functions, and a user's selection rule is one that can fail.
    held = (x for module in work.model.modules() for x in vars(module).values())
    functions = [(x.__code__.co_code, x.__code__.co_names) for x in held if inspect.isfunction(x)]
    return hashlib.sha256(repr([versions, job, functions]).encode()).hexdigest()


def run_trial(
    work: Work, route: Route, arguments: tuple[Any, ...], seconds: float = SECONDS_TO_HANG
) -> bool:
    """True if it passed; False if the GPU has no room for a second process. Else it raises."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "PYTHONSAFEPATH": "1",
        "OMP_NUM_THREADS": str(torch.get_num_threads()),  # so that its compiled code serves us too
        "MKL_NUM_THREADS": str(torch.get_num_threads()),
    }
    with tempfile.TemporaryDirectory() as scratch:
        task, reason, log = (Path(scratch, name) for name in ("task", "reason", "log"))
        # cloudpickle also takes the classes that a user's script or notebook defines.
        task.write_bytes(cloudpickle.dumps((work, route, arguments, torch.is_grad_enabled())))
        program = f"from {__name__} import main; main()"
        try:
            with log.open("wb") as output:  # The compiler's workers would hold a pipe open.
                status = subprocess.call(
                    [sys.executable, "-c", program, task, reason, str(work.device)],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=environment,
                    timeout=seconds,
                )
        except subprocess.TimeoutExpired:
            raise UnfinishedTrial(f"its trial did not end within {seconds:.0f} s") from None
        if reason.exists():
            raise FailedTrial(reason.read_text("utf-8"))
        last_line = log.read_text("utf-8", "replace").strip().rpartition("\n")[2]
    if status < 0:
        raise FailedTrial(f"its trial crashed with {signal.Signals(-status).name}")
    if status not in (0, NO_ROOM):
        raise FailedTrial(f"its trial could not run: {last_line}")
    return status == 0


def main() -> None:
    task, reason, device = sys.argv[1:]
    try:
        if device.startswith("cuda:"):
            torch.cuda.set_device(device)
        work, route, arguments, learning = cloudpickle.loads(Path(task).read_bytes())
        with torch.set_grad_enabled(learning):
            checked(work, route, arguments)
    except Exception as error:
        # Many clusters let only one process use a GPU. That says nothing about the route.
        if is_lack_of_memory(error) or "busy or unavailable" in str(error):
            sys.exit(NO_ROOM)
        Path(reason).write_text(in_one_line(error), "utf-8", "replace")
