"""Runs the check in a child process first, where a crash or a failed capture can do no harm.

After a failed capture a process may be unable to use its GPU's generator, and no `except` catches
a segmentation fault. A success is remembered for the device, the versions and the network.
"""

import hashlib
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
from .routes import Route, Work, checked

SECONDS_TO_HANG = 20 * 60  # Compiling takes minutes. Other ranks wait for half an hour.


class FailedTrial(RuntimeError):
    pass


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device) if torch.cuda.is_available() else "GPU"
    return f"CPU with {torch.backends.cpu.get_cpu_capability()}"


def in_one_line(error: BaseException) -> str:
    text = " ".join(str(error).strip().split("\n\n")[0].split())[:300]
    ours = type(error).__module__.startswith("fsaf")
    return text if ours else f"{type(error).__name__}: {text}".rstrip(": ")


def try_in_child(work: Work, route: Route, arguments: tuple[Any, ...]) -> None:
    """Raises `FailedTrial`, with the reason."""
    versions = [torch.__version__, torch.version.cuda, torch.backends.cudnn.version()]
    job = [device_name(work.device), type(work).__name__, route, work.dtype, repr(work.model)]
    passed = cache_folder() / "trials" / hashlib.sha256(repr([versions, job]).encode()).hexdigest()
    if passed.exists():
        return
    with tempfile.TemporaryDirectory() as scratch:
        task, reason = Path(scratch, "task"), Path(scratch, "reason")
        # cloudpickle also takes the classes that a user's script or notebook defines.
        task.write_bytes(cloudpickle.dumps((work, route, arguments, torch.is_grad_enabled())))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        program = f"from {__name__} import main; main()"
        try:
            child = subprocess.run(
                [sys.executable, "-c", program, task, reason, str(work.device)],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=environment,
                timeout=SECONDS_TO_HANG,
            )
        except subprocess.TimeoutExpired:
            raise FailedTrial(f"its trial hung for {SECONDS_TO_HANG // 60} minutes") from None
        if reason.exists():
            raise FailedTrial(reason.read_text("utf-8"))
    if child.returncode < 0:
        raise FailedTrial(f"its trial crashed with {signal.Signals(-child.returncode).name}")
    if child.returncode:
        last = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise FailedTrial(f"its trial could not start: {last}")
    with suppress(OSError):  # Without a cache it is only slower.
        write_text(passed, f"{route}\n")


def main() -> None:
    task, reason, device = sys.argv[1:]
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)
    work, route, arguments, learning = cloudpickle.loads(Path(task).read_bytes())
    try:
        with torch.set_grad_enabled(learning):
            checked(work, route, arguments)
    except Exception as error:
        Path(reason).write_text(in_one_line(error), "utf-8", "replace")
