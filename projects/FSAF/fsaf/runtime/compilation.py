"""When and how to use `torch.compile`."""

import shutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .private import has_triton, mark_dynamic, tree_leaves

COMPILE_MODES = ("auto", "always", "never")
# Compiling takes up to a few minutes and saves a few milliseconds per megapixel of training.
PIXELS_THAT_REPAY_COMPILING = 1e11


def should_compile(mode: str, device: torch.device, pixels: float) -> bool:
    """Whether to compile, for a process that has this many pixels left to train on."""
    if mode != "auto":
        return mode == "always"
    if device.type != "cuda" or pixels < PIXELS_THAT_REPAY_COMPILING:
        return False
    return has_triton() and shutil.which("gcc") is not None  # Triton builds its launchers in C.


def compile_for_any_size(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function(images, *rest)` once, for every image size and count of objects.

    Left to itself the compiler would start over each time that it saw another of them vary.
    """
    compiled = torch.compile(function)

    def call(images: Any, *rest: Any) -> Any:
        mark_dynamic(images.pixels, [2, 3])
        for per_object in tree_leaves(rest):
            if isinstance(per_object, Tensor):
                mark_dynamic(per_object, 1)
        return compiled(images, *rest)

    return call
