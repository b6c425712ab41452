"""What kernels ask about GPUs. No efficiency that one declares for a GPU has been measured."""

from typing import Any

import numpy as np

from tegula.dispatch import Platform
from tegula.dispatch.calls import kind_of
from tegula.runtime import devices

SIDE, SPAN = 64, 32
"""An output tile, and a depth along K, that every GPU has room for."""


def runs(array: Any) -> bool:
    """Whether launches on this array run on a GPU."""
    return devices.executor(array.device) != devices.HOST


def widest_float(array: Any) -> np.dtype[Any]:
    """What long sums beside this array are kept in: float64, unless its device has none."""
    name = devices.executor(array.device)
    has_float64 = name == devices.HOST or "float64" in devices.queue_of(name).adapter.features
    return np.dtype(np.float64 if has_float64 else np.float32)


def is_triton(platform: Platform) -> bool:
    return devices.canonical(platform.device) == "triton"


def are_halves(*tensors: Any) -> bool:
    """Whether tensor cores can multiply them as they are."""
    kinds = set(map(kind_of, tensors))
    return kinds <= {"float16", "f16"} or kinds <= {"bfloat16", "bf16"}
