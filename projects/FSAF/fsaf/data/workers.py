"""The loader's worker processes: how they take signals, and how they send their results."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from detectron2.utils import comm
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ..runtime.memory import has_shared_memory
from .catalog import Record

_KNOWS_SENDERS = hasattr(signal, "sigwaitinfo")  # macOS does not


class Loader(DataLoader[Record]):
    """Its workers take signals from their parent alone.

    Terminals and schedulers signal every process of a job, but its last step needs the workers.
    """

    def __init__(
        self, cfg: CfgNode, images: Dataset[Record], batches: Iterable[Any], batch_bytes: int
    ) -> None:
        workers = cfg.DATALOADER.NUM_WORKERS
        # Each worker of each process keeps two batches ready, and prepares a third.
        shared = has_shared_memory(3 * workers * comm.get_local_size() * batch_bytes)
        super().__init__(
            images,
            batch_sampler=batches,
            num_workers=workers,
            collate_fn=partial(_ready_to_send, shared=shared),
            pin_memory=torch.device(cfg.MODEL.DEVICE).type == "cuda",
            worker_init_fn=_start_worker,
            # Python 3.14's default would import PyTorch anew, under a parent that is not this one.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            generator=torch.Generator(),  # or starting it would draw from training's
        )

    def __iter__(self) -> Any:
        if not _KNOWS_SENDERS:
            return super().__iter__()
        # Workers inherit the mask, so they are safe from their first moment.
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        try:
            return super().__iter__()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def _start_worker(worker: int) -> None:
    gc.freeze()  # A forked process crashes if it frees its parent's garbage on the GPU.
    _listen_to_parent()


def _listen_to_parent() -> None:
    def exit_when_told() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if _KNOWS_SENDERS:
        threading.Thread(target=exit_when_told, daemon=True).start()


def _ready_to_send(batch: list[Record], shared: bool) -> list[Record]:
    """Boxes go by value, as sharing them costs more. So do images, unless they can be `shared`."""
    if not get_worker_info():
        return batch
    keys = {"instances"} if shared else {"instances", "image"}
    return [entry | {key: _ByValue(entry[key]) for key in keys & entry.keys()} for entry in batch]


class _ByValue:
    """Arrives as the tensor or the `Instances` that it holds, through a pipe."""

    def __init__(self, value: Instances | torch.Tensor) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        x = self._value
        if isinstance(x, torch.Tensor):
            return _as_image, (x.permute(1, 2, 0).numpy(),)
        return _as_instances, (x.image_size, x.gt_boxes.tensor.numpy(), x.gt_classes.numpy())


def _as_image(pixels: np.ndarray) -> torch.Tensor:
    return torch.tensor(pixels).permute(2, 0, 1)


def _as_instances(size: tuple[int, int], boxes: np.ndarray, classes: np.ndarray) -> Instances:
    return Instances(size, gt_boxes=Boxes(torch.tensor(boxes)), gt_classes=torch.tensor(classes))
