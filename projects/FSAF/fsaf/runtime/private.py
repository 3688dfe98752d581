"""Every private name of PyTorch's and Detectron2's that we rely on. Check these at an upgrade.

Elsewhere, underscored names appear only where a subclass takes its base's place: `Trainer`,
`PreciseBN`, `HubHandler`, the backbones' `_out_features` and the reader of yaml files.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch import Tensor, nn
from torch.nn.modules import module as _module
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """The live dicts of a module's own parameters and buffers."""
    return module._parameters, module._buffers


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def hook_tables(module: nn.Module) -> Iterator[Mapping[int, Any]]:
    """The live dicts of a module's forward and backward hooks."""
    return (getattr(module, name) for name in _HOOK_TABLES)


def global_hook_tables() -> Iterator[Mapping[int, Any]]:
    return (getattr(_module, f"_global{name}") for name in _HOOK_TABLES)


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def convolve(layer: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The layer's convolution, in its padding mode, with other weights."""
    return layer._conv_forward(x, weight, bias)


def lerp_all(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    torch._foreach_lerp_(tensors, ends, weight)


def copy_all(tensors: list[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(tensors, list(sources))


def subtract_all(tensors: list[Tensor], others: Sequence[Tensor], factor: float) -> None:
    torch._foreach_sub_(tensors, list(others), alpha=factor)


def mark_dynamic(tensor: Tensor, dimensions: int | list[int]) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dimensions)


def has_triton() -> bool:
    from torch.utils import _triton

    return _triton.has_triton()


def onednn_takes_bfloat16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def has_avx512_bfloat16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())


def multiplies_bfloat16_in_vectors() -> bool:
    """As opposed to emulating it, or to AMX, whose matrix units are several times as fast."""
    return has_avx512_bfloat16() and not torch.cpu._is_amx_tile_supported()


def host_group() -> Any:
    """The gloo group of all processes, which does not wait for a GPU."""
    return comm._get_global_gloo_group()


def group_local_processes(per_machine: int) -> None:
    """What Detectron2's `launch` sets up for `comm.get_local_rank`."""
    comm._LOCAL_PROCESS_GROUP, _ = dist.new_subgroups(per_machine)


def load_model(checkpointer: Any, content: dict[str, Any]) -> Any:
    """Detectron2's loading of weights, with its report of missing and unexpected keys."""
    report = checkpointer._load_model(content)
    checkpointer._log_incompatible_keys(report)
    return report
