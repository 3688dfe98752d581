"""Memory: reusing it on a CPU, and running out of it on a GPU."""

import ctypes
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ..errors import UserError

SHARED_MEMORY = Path("/dev/shm")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def reuse_freed_memory() -> None:
    """Let this process reuse freed memory, as PyTorch already does on a GPU.

    glibc maps each large block afresh, so on a CPU every step would fault in and zero all of its
    activations again. The price is that the process keeps its peak size.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def has_shared_memory(size: int) -> bool:
    """Whether /dev/shm has room for twice this many bytes. Docker's has 64 MB by default."""
    return not SHARED_MEMORY.is_dir() or shutil.disk_usage(SHARED_MEMORY).free > 2 * size


def is_lack_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "ALLOC_FAILED")  # cuDNN, cuBLAS and capture have words of their own
    return isinstance(error, torch.OutOfMemoryError) or any(x in str(error) for x in signs)


@contextmanager
def explaining_lack_of_memory(cure: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_lack_of_memory(error):
            raise UserError(f"The GPU ran out of memory. {cure}") from error
        raise
