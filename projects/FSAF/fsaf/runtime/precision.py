"""The number type in which the network runs. Losses, selection and decoding stay in float32."""

import platform

import torch

PRECISIONS = ("auto", "bfloat16", "float32")


@torch.compiler.assume_constant_result
def _runs_bfloat16_natively(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return False
    # On x86, oneDNN also claims processors on which it only emulates the type, slowly.
    return platform.machine() not in ("x86_64", "AMD64") or torch.cpu._is_avx512_bf16_supported()


def network_dtype(device: torch.device, precision: str) -> torch.dtype:
    if precision == "bfloat16" or (precision == "auto" and _runs_bfloat16_natively(device)):
        return torch.bfloat16
    return torch.float32


def autocast(device: torch.device, precision: str) -> torch.autocast:
    enabled = network_dtype(device, precision) == torch.bfloat16
    # A cached cast would be frozen into a CUDA graph, which would then miss every update.
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)
