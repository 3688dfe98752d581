"""Runs the `fsaf` command as a process of its own, forked from one that has done the imports."""

import multiprocessing
import os
import resource
import signal
import time
from contextlib import suppress
from pathlib import Path

import torch

from fsaf.cli import main

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    ["fsaf.cli.commands.train", "torch._dynamo", "torch.utils.tensorboard"]
)


def _run(words, log, largest_file):
    os.setsid()
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    if largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    sync = os.fsync
    os.fsync = lambda file: (time.sleep(0.02), sync(file))  # a slow disk, to be killed on
    main(words)


class Job:
    def __init__(self, words, log, largest_file=0):
        self.log = Path(log)
        self.log.write_text("")
        self.process = _SERVER.Process(target=_run, args=(list(map(str, words)), log, largest_file))

    def __enter__(self):
        self.process.start()
        return self

    def __exit__(self, *_):
        self.signal_all(signal.SIGKILL)
        self.process.join()

    def output(self):
        return self.log.read_text()

    def wait_until(self, condition, seconds=180):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.process.is_alive() or condition(), self.output()
            assert time.monotonic() < deadline, self.output()
            time.sleep(0.003)

    def wait(self, seconds=180):
        self.wait_until(lambda: not self.process.is_alive(), seconds)
        return self.process.exitcode

    def leftovers(self, seconds=15):
        deadline = time.monotonic() + seconds
        while self.members() and time.monotonic() < deadline:
            time.sleep(0.05)
        return self.members()

    def signal_all(self, number):
        """As a terminal or a scheduler does: loader workers get it too."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def members(self):
        """The command lines of its living processes, by id."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                state, _, group = (folder / "stat").read_text().rpartition(") ")[2].split()[:3]
                if int(group) == self.process.pid and state != "Z":
                    found[int(folder.name)] = (folder / "cmdline").read_text()
        return found


def saved_steps(folder):
    """From the name in `last_checkpoint`; infinite once the run has finished."""
    pointer = Path(folder, "last_checkpoint")
    number = pointer.read_text()[6:-4] if pointer.exists() else "-1"
    return float("inf") if number == "final" else int(number) + 1


def assert_same_weights(first, second, name="model_final.pth"):
    ours, theirs = (torch.load(Path(run, name), weights_only=True) for run in (first, second))
    assert ours["iteration"] == theirs["iteration"]
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
