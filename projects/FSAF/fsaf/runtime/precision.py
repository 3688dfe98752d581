"""The number type in which the network runs. Losses, selection and decoding stay in float32."""

import platform

import torch

from . import private

PRECISIONS = ("auto", "bfloat16", "float16", "float32")


@torch.compiler.assume_constant_result
def _fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":  # Tensor cores take float16 since V100, and bfloat16 since A100.
        generation = torch.cuda.get_device_capability(device)[0]
        return {7: torch.float16}.get(
            generation, torch.bfloat16 if generation > 7 else torch.float32
        )
    onednn = device.type == "cpu" and torch.backends.mkldnn.is_available()
    if not onednn or not private.onednn_takes_bfloat16():
        return torch.float32
    # On x86, oneDNN also claims processors on which it only emulates the type, slowly.
    native = platform.machine() not in ("x86_64", "AMD64") or private.has_avx512_bfloat16()
    return torch.bfloat16 if native else torch.float32


def network_dtype(device: torch.device, precision: str, amp: bool = False) -> torch.dtype:
    """For prediction, and for training that scales its loss. `amp` insists on half precision."""
    dtype = _fastest_dtype(device) if precision == "auto" else getattr(torch, precision)
    if amp and dtype == torch.float32:
        return torch.float16 if device.type == "cuda" else torch.bfloat16
    return dtype


def autocast_to(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    enabled = dtype != torch.float32
    # A cached cast would be frozen into a CUDA graph, which would then miss every update.
    return torch.autocast(device.type, dtype if enabled else None, enabled, cache_enabled=False)


def dtype_in_use(device: torch.device, precision: str) -> torch.dtype:
    """Under "auto", a caller's own autocast decides, such as that of Detectron2's `AMPTrainer`."""
    if torch.jit.is_tracing():  # A trace cannot hold an autocast, and FLOPs are counted on one.
        return torch.float32
    if precision != "auto":
        return network_dtype(device, precision)
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    dtype = _fastest_dtype(device)
    # A caller with no autocast scales no loss, and small gradients would vanish in float16.
    unsafe = dtype == torch.float16 and torch.is_grad_enabled()
    return torch.float32 if unsafe else dtype


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return autocast_to(device, dtype_in_use(device, precision))
