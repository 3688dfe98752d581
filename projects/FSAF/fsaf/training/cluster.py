"""Starts a job's processes, on NCCL or on a CPU's gloo, and ends them all when one ends."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm

from ..console import MISTAKES, explain, speaking
from ..errors import Interrupted, UserError
from ..runtime import private
from ..runtime.interruption import SIGNALS
from ..runtime.memory import has_shared_memory

Job = Callable[[], None]
PATIENCE_FOR_PEERS = timedelta(minutes=30)
NCCL_SHARED_BYTES = 2**26  # for each process, with room to spare
SECONDS_TO_END = 30  # for the others to finish writing, once one process has failed


@dataclass(frozen=True)
class Cluster:
    """Where a job runs: the arguments of Detectron2's `launch`, which on 0.6 needs GPUs."""

    gpus_per_machine: int = 1  # or processes, on a CPU
    machines: int = 1
    machine_rank: int = 0
    url: str = "auto"

    @property
    def processes(self) -> int:
        return self.gpus_per_machine * self.machines

    def run(self, job: Job, device: str) -> None:
        """Call `job` in each process. With several, it must be possible to pickle it."""
        self.check(device)
        if self.processes == 1:
            job()
            return
        with tempfile.TemporaryDirectory() as scratch:
            url = Path(scratch, "rendezvous").as_uri() if self.url == "auto" else self.url
            # In a file: as an argument its tensors would go through /dev/shm, which may be tiny.
            Path(scratch, "job").write_bytes(pickle.dumps(job))
            self._supervise((self, url, device, Path(scratch)), Path(scratch))

    def check(self, device: str) -> None:
        if min(self.gpus_per_machine, self.machines) < 1:
            raise UserError("--num-gpus and --num-machines must be at least 1, on a CPU too.")
        if not 0 <= self.machine_rank < self.machines:
            raise UserError(f"--machine-rank must be from 0 to {self.machines - 1}.")
        if self.machines > 1 and self.url == "auto":
            raise UserError("Several machines need --dist-url tcp://FIRST_MACHINE:PORT.")
        if self.processes == 1:
            return
        if device not in ("cpu", "cuda"):
            raise UserError(f"For several processes, MODEL.DEVICE is cuda or cpu, not {device}.")
        # Two processes on a CPU are always allowed, so that any machine can try this path.
        present = torch.cuda.device_count() if device == "cuda" else max(2, os.cpu_count() or 1)
        if self.gpus_per_machine > present:
            units = "GPUs" if device == "cuda" else "cores, as MODEL.DEVICE is cpu"
            raise UserError(
                f"--num-gpus is {self.gpus_per_machine}, but this machine has {present} {units}. "
                "Leave the option out: one device takes the same batch, in micro-batches."
            )

    def _supervise(self, arguments: tuple[Any, ...], reports: Path) -> None:
        received: list[int] = []
        # The processes inherit this, which keeps Ctrl-C from breaking off their imports noisily.
        earlier = {number: signal.getsignal(number) for number in SIGNALS}
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            started = torch.multiprocessing.spawn(
                _run_process, arguments, self.gpus_per_machine, join=False
            )
            assert started

            def pass_on(number: int, frame: Any) -> None:
                received.append(number)
                for process in started.processes:
                    process.terminate()

            for number in SIGNALS:
                signal.signal(number, pass_on)
            first_failure = _wait_for(started.processes)
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)
        if first_failure:
            raise _cause(first_failure, sorted(reports.glob("*.report")), received)


def _wait_for(processes: list[Any]) -> int:
    """The first exit code other than 0. The other processes then have to end too."""
    running = list(processes)
    while running and not any(process.exitcode for process in processes):
        wait([process.sentinel for process in running], timeout=0.5)  # Workers hold them open.
        running = [process for process in running if process.is_alive()]
    # Being killed comes first: the others have failed because of it.
    failure = min((process.exitcode for process in processes if process.exitcode), default=0)
    deadline = time.monotonic() + SECONDS_TO_END
    for process in running:
        process.terminate()
    while any(process.is_alive() for process in running) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in running:
        process.kill()
        process.join()
    return failure


def _cause(code: int, reports: list[Path], received: list[int]) -> BaseException:
    """From the reports, oldest first. Later ones may only follow from our ending the others."""
    texts = {file.suffixes[0]: file.read_text("utf-8") for file in reversed(reports)}
    first = reports[0].suffixes[0] if reports else ""
    if ".mistake" in texts:
        return UserError(texts[".mistake"])
    if ".fault" in texts:
        return RuntimeError(f"One of the processes failed:\n\n{texts['.fault']}")
    if received or (first == ".interrupted" and code > 0):
        number = received[0] if received else signal.SIGTERM
        return Interrupted(texts.get(".interrupted", "Interrupted."), number)
    if first == ".nccl" and code in (1, -signal.SIGTERM):
        return UserError(f"NCCL failed. A run goes on with --resume. It said:\n{texts[first]}")
    if code < 0:
        return UserError(
            f"A process was killed by {signal.Signals(-code).name}, so the others have stopped. "
            "A run goes on with --resume."
        )
    if not (said := texts.get(".contact") or texts.get(".nccl")):
        return UserError(f"A process exited with status {code}. A run goes on with --resume.")
    return UserError(
        f"The processes lost contact. A run goes on with --resume. The error was:\n{said}"
    )


def _run_process(local_rank: int, cluster: Cluster, url: str, device: str, scratch: Path) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # It also comes if the parent dies.
    try:
        # gloo announces each connection there, but it is also where NCCL explains its errors.
        with nullcontext() if os.environ.get("NCCL_DEBUG") else _without_standard_output():
            _join(local_rank, cluster, url, device)
        with speaking(aloud=comm.is_main_process()):
            pickle.loads((scratch / "job").read_bytes())()
        comm.synchronize()
        dist.destroy_process_group()
    except BaseException as error:
        kind, text = _classify(error)
        report = scratch / f"{time.time_ns()}-{local_rank}.{kind}.report"
        report.write_text(text, "utf-8", "backslashreplace")
        sys.stdout.flush()
        os._exit(1)  # An orderly exit would wait for the processes that have gone.


def _join(local_rank: int, cluster: Cluster, url: str, device: str) -> None:
    count = cluster.gpus_per_machine
    if sys.platform == "linux":  # As in a lone process: a spawned loader imports PyTorch again.
        multiprocessing.set_start_method("fork", force=True)
    if device == "cuda":
        torch.cuda.set_device(local_rank)
        if not has_shared_memory(count * NCCL_SHARED_BYTES):  # NCCL would fail, or hang.
            os.environ.setdefault("NCCL_SHM_DISABLE", "1")
    torch.set_num_threads(max(1, torch.get_num_threads() // count))
    try:
        dist.init_process_group(
            "nccl" if device == "cuda" else "gloo",
            url,
            PATIENCE_FOR_PEERS,
            world_size=count * cluster.machines,
            rank=count * cluster.machine_rank + local_rank,
        )
    except dist.DistBackendError:  # NCCL's own, which the address has no part in
        raise
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"The processes could not meet at {url} ({str(error).splitlines()[0]}). Give "
            "--dist-url tcp://FIRST_MACHINE:PORT, with a port that is free."
        ) from error
    private.group_local_processes(count)
    private.host_group()
    comm.synchronize()


@contextmanager
def _without_standard_output() -> Iterator[None]:
    original = os.dup(1)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(original, 1)
        os.close(original)


def _classify(error: BaseException) -> tuple[str, str]:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", str(error) or "Interrupted."
    if isinstance(error, MISTAKES):
        return "mistake", explain(error)
    # Often it only follows from another process's failure, whose own report then comes first.
    if isinstance(error, dist.DistError) or "gloo/transport" in str(error):
        return "nccl" if "NCCL" in str(error) else "contact", f"{type(error).__name__}: {error}"
    return "fault", "".join(traceback.format_exception(error))
