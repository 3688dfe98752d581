"""Keeps the C allocator from handing each step's tensors back to the system."""

import ctypes
import platform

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
