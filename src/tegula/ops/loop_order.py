"""Arranges a loop nest over strided arrays: which axes are one loop, and the tile."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

# Elements of a tile. A reduction keeps two tiles of partial results, best in registers.
CPU_TILES = {"map": 8192, "scatter": 1024, "scan": 512, "reduce": 64}
_SIDES = (1, 4, 16, 32, 64, 256, 1024, 8192)
# A row of so many elements is worth a load of its own, and an index for it alone.
WIDE_ROW = 16
_TRANSPOSED_SIDE = 64


class LoopAxis(NamedTuple):
    extent: Any
    strides: tuple[Any, ...]
    """Of the target, and then of each operand."""
    is_serial: bool


def merged(axes: Sequence[LoopAxis], views: int) -> list[LoopAxis]:
    """Neighbours that step through every view as one are one loop."""
    loops: list[LoopAxis] = []
    for axis in axes:
        across = LoopAxis(axis.extent, tuple(stride * axis.extent for stride in axis.strides), axis.is_serial)
        if loops and loops[-1][1:] == across[1:]:
            loops[-1] = axis._replace(extent=loops[-1].extent * axis.extent)
        else:
            loops.append(axis)
    return loops or [LoopAxis(1, (0,) * views, False)]


def tile(kernel: str, axes: Sequence[LoopAxis], picking: set[int], elements: int) -> tuple[int, ...]:
    """Sides come from a short list, so that many shapes share a kernel. `picking` are where indices vary."""
    last = len(axes) - 1
    limits = [elements] * len(axes)
    if picking and last not in picking and axes[last].extent >= WIDE_ROW:
        limits = [1 if number in picking else elements for number in range(len(axes))]
    # An operand that lies along another axis is read in squares, so that its cache lines are used whole.
    across = [number for number in range(last) if 1 in axes[number].strides]
    if across and kernel == "map" and any(stride not in (0, 1) for stride in axes[last].strides):
        limits[last] = min(_TRANSPOSED_SIDE, math.isqrt(elements))
    else:
        across = []
    for number, axis in enumerate(axes):
        if axis.is_serial and (kernel == "scatter" or (number != last and axes[last].extent >= 8)):
            limits[number] = 1
    sides = [1] * len(axes)
    for number in dict.fromkeys([last, *across[-1:], *reversed(range(last))]):
        side = next((side for side in _SIDES if side >= axes[number].extent), _SIDES[-1])
        sides[number] = min(side, limits[number], elements)
        elements //= sides[number]
    return tuple(sides)
