"""Times candidates in turns, so that a busy moment on the machine hurts them all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from tegula.compiler.semantics import Array
from tegula.runtime import devices
from tegula.runtime.arrays import element_strides

K = TypeVar("K", bound=Hashable)

# A sample shorter than this would mostly measure the clock.
_SAMPLE_SECONDS = 3e-4
_MAX_ROUNDS = 25
_MIN_ROUNDS = 3
_RUN_OFF_SHARE = 0.4
_HOPELESS_FACTOR = 3.0


@dataclass
class Timing:
    """Seconds for one call, one figure for each turn."""

    samples: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The distance between the quartiles."""
        if len(self.samples) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return high - low


def seconds_for(run: Callable[[], object], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    if devices.opened:
        devices.synchronize()
    return (time.perf_counter() - start) / calls


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def race(candidates: Mapping[K, Callable[[], object]], budget: float) -> dict[K, Timing]:
    """Gives the candidates fastest first, after a run-off between the best two.

    They must have been run once already. Each gets one turn, even if that passes `budget` seconds.
    """
    start = time.perf_counter()
    timings = {key: Timing([seconds_for(run)]) for key, run in candidates.items()}
    calls = {key: int(_SAMPLE_SECONDS / max(timing.median, 1e-7)) + 1 for key, timing in timings.items()}

    def take_turns(keys: list[K], deadline: float) -> dict[K, Timing]:
        fresh = {key: Timing() for key in keys}
        for number in range(_MAX_ROUNDS):
            if time.perf_counter() > deadline or not keys:
                break
            for key in keys:
                fresh[key].samples.append(seconds_for(candidates[key], calls[key]))
            if number + 1 >= _MIN_ROUNDS:
                best = min(fresh[key].median for key in keys)
                keys = [key for key in keys if fresh[key].median < _HOPELESS_FACTOR * best]
        return {key: timing for key, timing in fresh.items() if timing.samples}

    def fastest_first(keys: list[K]) -> list[K]:
        return sorted(keys, key=lambda key: timings[key].median)

    timings |= take_turns(list(timings), start + budget * (1 - _RUN_OFF_SHARE))
    order = fastest_first(list(timings))
    timings |= take_turns(order[:2], start + budget)
    return {key: timings[key] for key in fastest_first(order[:2]) + order[2:]}


def private_copy(array: Array) -> Array:
    """A copy to time on. It keeps the strides, since they decide which code runs."""
    copy = strided_zeros(array.shape, array.dtype, element_strides(array))
    copy[...] = array
    return copy


def strided_zeros(shape: Sequence[int], dtype: np.dtype[Any], strides: Sequence[int]) -> Array:
    """Zeros with the given strides, in elements."""
    reach = [max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)]
    memory = np.zeros((sum(map(abs, reach)) + 1) * dtype.itemsize, np.uint8)
    start = -sum(step for step in reach if step < 0) * dtype.itemsize
    return np.ndarray(shape, dtype, memory, start, [stride * dtype.itemsize for stride in strides])
