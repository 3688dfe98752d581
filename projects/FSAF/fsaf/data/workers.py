"""The loader's worker processes: how they take signals, and how they send their results."""

import os
import signal
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data.build import trivial_batch_collator
from detectron2.structures import Boxes, Instances
from torch.utils.data import DataLoader, Dataset, get_worker_info

from .catalog import Record

_KNOWS_SENDERS = hasattr(signal, "sigwaitinfo")  # macOS does not


class Loader(DataLoader[Record]):
    """Its workers take signals from their parent alone.

    Terminals and schedulers signal every process of a job, but its last step needs the workers.
    """

    def __init__(self, cfg: CfgNode, images: Dataset[Record], batches: Iterable[Any]) -> None:
        super().__init__(
            images,
            batch_sampler=batches,
            num_workers=cfg.DATALOADER.NUM_WORKERS,
            collate_fn=trivial_batch_collator,
            pin_memory=torch.device(cfg.MODEL.DEVICE).type == "cuda",
            worker_init_fn=_listen_to_parent,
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


def _listen_to_parent(worker: int) -> None:
    def exit_when_told() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if _KNOWS_SENDERS:
        threading.Thread(target=exit_when_told, daemon=True).start()


def ready_to_send(entry: Record) -> Record:
    """In a worker, with its "instances" by value: sharing a tensor costs more than a few boxes."""
    return entry | {"instances": _ByValue(entry["instances"])} if get_worker_info() else entry


class _ByValue:
    """Arrives as the `Instances` that it holds."""

    def __init__(self, instances: Instances) -> None:
        self._instances = instances

    def __reduce__(self) -> tuple[Any, ...]:
        x = self._instances
        return _as_instances, (x.image_size, x.gt_boxes.tensor.numpy(), x.gt_classes.numpy())


def _as_instances(size: tuple[int, int], boxes: np.ndarray, classes: np.ndarray) -> Instances:
    return Instances(size, gt_boxes=Boxes(torch.tensor(boxes)), gt_classes=torch.tensor(classes))
