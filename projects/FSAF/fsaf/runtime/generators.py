"""Random numbers of our own, which leave the calling program's as they were."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def own_numpy_generator(seed: int | tuple[int, ...] | None = None) -> Iterator[None]:
    state = np.random.get_state()
    try:
        if seed is not None:
            np.random.seed(seed)
        yield
    finally:
        np.random.set_state(state)


@contextmanager
def own_generators(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Python's, NumPy's and PyTorch's global generators, for the host and for `device`."""
    gpus, state = [device] if device.type == "cuda" else [], random.getstate()
    with torch.random.fork_rng(gpus), own_numpy_generator(seed):
        try:
            if seed is not None:
                random.seed(seed)
                torch.default_generator.manual_seed(seed)
                for gpu in gpus:
                    with torch.cuda.device(gpu):
                        torch.cuda.manual_seed(seed)
            yield
        finally:
            random.setstate(state)
