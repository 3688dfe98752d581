"""How the plain code is made fast. Nothing here knows the method."""

from .capture import GraphCache
from .compilation import COMPILE_MODES, compile_for_any_size, should_compile
from .layers import fix_weights, speed_up_layers
from .memory import explaining_lack_of_memory, reuse_freed_memory
from .precision import PRECISIONS, autocast, network_dtype

__all__ = [
    "COMPILE_MODES",
    "PRECISIONS",
    "GraphCache",
    "autocast",
    "compile_for_any_size",
    "explaining_lack_of_memory",
    "fix_weights",
    "network_dtype",
    "reuse_freed_memory",
    "should_compile",
    "speed_up_layers",
]
