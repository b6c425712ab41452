"""Turns a fused value and its target into a launch: the order of the loops, the tile, and each access."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tegula.graph import elementwise
from tegula.graph.fusion import Fused, Steps
from tegula.graph.ir import Shape
from tegula.graph.kernels import Access, LoopNest
from tegula.graph.layouts import IOTA, View, typical
from tegula.runtime.sizes import Extent

# Elements of a tile. A reduction keeps two tiles of partial results, best in registers.
_CPU_TILES = {"map": 8192, "scatter": 1024, "scan": 512, "reduce": 64}
_GPU_TILE = 256
_SIDES = (1, 4, 16, 64, 256, 1024, 8192)
# A row of so many elements is worth a load of its own, and an index for it alone.
_WIDE_ROW = 16
_TRANSPOSED_SIDE = 64


class Axis(NamedTuple):
    extent: Extent
    strides: tuple[Extent, ...]
    """Of the target, and then of each operand."""
    is_serial: bool


class Launch(NamedTuple):
    kernel: str
    nest: LoopNest
    extents: Shape
    target: View
    operands: tuple[View, ...]
    """Each with only the axes that its access names."""

    def __str__(self) -> str:
        combiner = f" by {self.nest.combiner}" if self.nest.combiner else ""
        return f"{self.kernel}{combiner}: {self.nest.formula}"


def plan(
    kernel: str,
    target: View,
    values: Sequence[Fused],
    on_gpu: bool,
    serial: Sequence[int] = (),
    combiner: str | None = None,
) -> Launch:
    """`values` are what to write, and then a scatter's indices. One block walks along the `serial` axes."""
    shape, steps = values[0].shape, Steps()
    results = tuple(steps.include(value, shape) for value in values)
    views: list[View] = [target.broadcast(shape), *steps.operands]
    order = values[0].order if kernel == "reduce" else views[0].order
    if kernel == "scatter":
        order = (*serial, *(axis for axis in views[0].order if axis not in serial))
    axes = _merged(
        [
            Axis(shape[axis], tuple(view.strides[axis] for view in views), axis in serial)
            for axis in order or range(len(shape))
            if shape[axis] != 1
        ],
        len(views),
    )
    accesses, arrays = [], []
    for place, view in enumerate(views):
        own = tuple(number for number, axis in enumerate(axes) if axis.strides[place] != 0)
        accesses.append(Access(own, view.buffer is IOTA))
        arrays.append(
            view.with_axes(tuple(axes[n].extent for n in own), [axes[n].strides[place] for n in own])
        )
    indices = [number for step in steps.steps if step.function == "gather" for number in step.inputs]
    picking = {
        axis for place in _operands_of(steps, [*indices, *results[1:]]) for axis in accesses[1 + place].axes
    }
    tile = _tile(kernel, axes, picking, _GPU_TILE if on_gpu else _CPU_TILES[kernel])
    walked = tuple(number for number, axis in enumerate(axes) if axis.is_serial)
    identity = combiner and elementwise.identity(combiner, target.buffer.dtype)
    nest = LoopNest(
        steps.formula, results, tile, walked, accesses[0], tuple(accesses[1:]), combiner, identity
    )
    return Launch(kernel, nest, tuple(axis.extent for axis in axes), arrays[0], tuple(arrays[1:]))


def _merged(axes: Sequence[Axis], views: int) -> list[Axis]:
    """Neighbours that step through every view as one are one loop."""
    merged: list[Axis] = []
    for axis in axes:
        across = Axis(axis.extent, tuple(stride * axis.extent for stride in axis.strides), axis.is_serial)
        if merged and merged[-1][1:] == across[1:]:
            merged[-1] = axis._replace(extent=merged[-1].extent * axis.extent)
        else:
            merged.append(axis)
    return merged or [Axis(1, (0,) * views, False)]


def _operands_of(steps: Steps, results: Sequence[int]) -> set[int]:
    needed = set(results)
    for number in reversed(range(len(steps.steps))):
        if number in needed:
            needed.update(steps.steps[number].inputs)
    return {steps.steps[n].value for n in needed if steps.steps[n].function in ("operand", "gather")}


def _tile(kernel: str, axes: Sequence[Axis], picking: set[int], elements: int) -> tuple[int, ...]:
    """Sides come from a short list, so that many shapes share a kernel. `picking` are where indices vary."""
    last = len(axes) - 1
    limits = [elements] * len(axes)
    if picking and last not in picking and typical(axes[last].extent) >= _WIDE_ROW:
        limits = [1 if number in picking else elements for number in range(len(axes))]
    # An operand that lies along another axis is read in squares, so that its cache lines are used whole.
    across = [number for number in range(last) if 1 in axes[number].strides]
    if across and kernel == "map" and any(stride not in (0, 1) for stride in axes[last].strides):
        limits[last] = min(_TRANSPOSED_SIDE, math.isqrt(elements))
    else:
        across = []
    for number, axis in enumerate(axes):
        if axis.is_serial and (kernel == "scatter" or (number != last and typical(axes[last].extent) >= 8)):
            limits[number] = 1
    tile = [1] * len(axes)
    for number in dict.fromkeys([last, *across[-1:], *reversed(range(last))]):
        side = next((side for side in _SIDES if side >= typical(axes[number].extent)), _SIDES[-1])
        tile[number] = min(side, limits[number], elements)
        elements //= tile[number]
    return tuple(tile)
