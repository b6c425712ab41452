"""Float sums whose error does not grow with their length.

A chain of n additions can be off by n roundings, and is when its terms are alike. So a long sum is cut into
runs. After each, what has been summed moves to a second total, and what that rounds away starts the next.
"""

import math
from collections.abc import Callable
from typing import Any

import tegula.tile as ct
from tegula.compiler.semantics import CHAINED_DEPTH
from tegula.runtime import devices

Tiles = tuple[ct.Tile, ...]

# So many roundings are off by 5e-6 at worst.
CHAIN = 256
_MMAS_A_RUN = 64
_TENSOR_CORE_DEPTH = 16


def run_length(depth: int, x: Any) -> int:
    """How many terms make a run, where each `mma` on the array `x` adds `depth` of them."""
    device = devices.kind(devices.executor(x.device))
    if device == "triton" and x.itemsize == 2:
        return CHAIN * _TENSOR_CORE_DEPTH
    return depth * _MMAS_A_RUN if device == devices.HOST and depth > CHAINED_DEPTH else CHAIN


def period(span: int, length: int, run: int) -> int:
    """The iterations of `span` terms in a run, or 0 if `length` terms are but one run."""
    return max(1, run // span) if length > run else 0


def moved(settled: Tiles, recent: Tiles) -> tuple[Tiles, Tiles]:
    """Their rounded sums, and exactly what the rounding lost (Knuth's two-sum)."""

    def lost(a: ct.Tile, b: ct.Tile) -> ct.Tile:
        total = a + b
        share = total - a
        return ct.where(abs(total) < math.inf, (a - (total - share)) + (b - share), 0)

    pairs = tuple(zip(settled, recent, strict=True))
    return tuple([a + b for a, b in pairs]), tuple([lost(a, b) for a, b in pairs])


def runs(start: Any, stop: Any, period: int) -> tuple[Any, Any]:
    """Runs begin at multiples of `period`, so that a sum's bits do not depend on where its zeros begin."""
    return start // period, ct.cdiv(stop, period)


def sums(
    start: Any,
    stop: Any,
    period: int,
    zeros: Tiles,
    add: Callable[[Tiles, Any], Tiles],
    first: Tiles | None = None,
) -> Tiles:
    """`totals = add(totals, index)` for each index from `start` to `stop`. A `period` of 0 is one run.

    The totals begin as `first`, or as zeros.
    """
    recent = zeros if first is None else first
    if not period:
        for index in range(start, stop):
            recent = add(recent, index)
        return recent
    settled = zeros
    if period == 1:  # In one plain loop, the bounds checks can move to the launch.
        for index in range(start, stop):
            settled, recent = moved(settled, add(recent, index))
        return tuple([a + b for a, b in zip(settled, recent, strict=True)])
    earliest, last = runs(start, stop, period)
    for run in range(earliest, last):
        if run > earliest:
            settled, recent = moved(settled, recent)
        for index in range(max(start, run * period), min(stop, (run + 1) * period)):
            recent = add(recent, index)
    return tuple([a + b for a, b in zip(settled, recent, strict=True)])


def total(count: Any, period: int, zeros: ct.Tile, add: Callable[[ct.Tile, Any], ct.Tile]) -> ct.Tile:
    """`sums`, for one sum of `count` iterations."""
    return sums(0, count, period, (zeros,), lambda totals, index: (add(totals[0], index),))[0]
