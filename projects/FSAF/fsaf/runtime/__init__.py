"""All that depends on the device or the process: precision, fast layers, graphs, compilation."""

from .capture import is_recording_round
from .compilation import COMPILE_MODES
from .fast_path import FastPath
from .generators import own_generators, own_numpy_generator
from .layers import fix_weights, speed_up_layers
from .memory import explaining_lack_of_memory, reuse_freed_memory
from .precision import PRECISIONS, autocast, autocast_to, dtype_in_use, network_dtype
from .routes import EAGER, Evidence, Route, Work, wanted_route

__all__ = [
    "COMPILE_MODES",
    "EAGER",
    "PRECISIONS",
    "Evidence",
    "FastPath",
    "Route",
    "Work",
    "autocast",
    "autocast_to",
    "dtype_in_use",
    "explaining_lack_of_memory",
    "fix_weights",
    "is_recording_round",
    "network_dtype",
    "own_generators",
    "own_numpy_generator",
    "reuse_freed_memory",
    "speed_up_layers",
    "wanted_route",
]
