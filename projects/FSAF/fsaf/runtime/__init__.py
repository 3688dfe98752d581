"""All that depends on the device or the process: precision, fast layers, graphs, compilation."""

from .capture import is_recording_round
from .compilation import COMPILE_MODES
from .fast_path import FastPath
from .generators import own_generators, own_numpy_generator
from .layers import (
    FastGELU,
    expect_sparse_gradients,
    fix_weights,
    reads_only_neighbours,
    run_at,
    runs_eagerly_on_cpu,
    speed_up_layers,
)
from .memory import explaining_lack_of_memory, reuse_freed_memory
from .precision import PRECISIONS, autocast, autocast_to, dtype_in_use, network_dtype
from .routes import EAGER, Evidence, Route, Work, wanted_route
from .watch import ModelWatch

__all__ = [
    "COMPILE_MODES",
    "EAGER",
    "PRECISIONS",
    "Evidence",
    "FastGELU",
    "FastPath",
    "ModelWatch",
    "Route",
    "Work",
    "autocast",
    "autocast_to",
    "dtype_in_use",
    "expect_sparse_gradients",
    "explaining_lack_of_memory",
    "fix_weights",
    "is_recording_round",
    "network_dtype",
    "own_generators",
    "own_numpy_generator",
    "reads_only_neighbours",
    "reuse_freed_memory",
    "run_at",
    "runs_eagerly_on_cpu",
    "speed_up_layers",
    "wanted_route",
]
