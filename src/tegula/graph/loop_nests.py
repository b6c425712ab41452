"""Turns a fused value and its target into a launch: the order of the loops, the tile, and each access."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tegula.graph import elementwise
from tegula.graph.fusion import Fused, Steps
from tegula.graph.ir import Shape
from tegula.graph.layouts import IOTA, View, typical
from tegula.ops import loop_order
from tegula.ops.loop_nests import Access, LoopNest
from tegula.ops.loop_order import LoopAxis

_GPU_TILE, _FEW_TERMS = 256, 8


class NestLaunch(NamedTuple):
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
) -> NestLaunch:
    """`values` are what to write, and then a scatter's indices. One block walks along the `serial` axes."""
    shape, steps = values[0].shape, Steps()
    results = tuple(steps.include(value, shape) for value in values)
    views: list[View] = [target.broadcast(shape), *steps.operands]
    order = values[0].order if kernel == "reduce" else views[0].order
    if kernel == "scatter":
        order = (*serial, *(axis for axis in views[0].order if axis not in serial))
    axes = loop_order.merged(
        [
            LoopAxis(shape[axis], tuple(view.strides[axis] for view in views), axis in serial)
            for axis in order or range(len(shape))
            if shape[axis] != 1
        ],
        len(views),
    )
    axes = _with_long_rows(axes) if kernel == "reduce" else axes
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
    usual = [axis._replace(extent=typical(axis.extent)) for axis in axes]
    tile = loop_order.tile(kernel, usual, picking, _GPU_TILE if on_gpu else loop_order.CPU_TILES[kernel])
    walked = tuple(number for number, axis in enumerate(axes) if axis.is_serial)
    identity = combiner and elementwise.identity(combiner, target.buffer.dtype)
    nest = LoopNest(
        steps.formula, results, tile, walked, accesses[0], tuple(accesses[1:]), combiner, identity
    )
    return NestLaunch(kernel, nest, tuple(axis.extent for axis in axes), arrays[0], tuple(arrays[1:]))


def _with_long_rows(axes: list[LoopAxis]) -> list[LoopAxis]:
    """A pooling's few taps would leave most lanes idle, so the lanes go along its results."""
    results = [number for number, axis in enumerate(axes) if not axis.is_serial]
    if results and typical(axes[-1].extent) < _FEW_TERMS <= typical(axes[results[-1]].extent):
        return [*axes[: results[-1]], *axes[results[-1] + 1 :], axes[results[-1]]]
    return axes


def _operands_of(steps: Steps, results: Sequence[int]) -> set[int]:
    needed = set(results)
    for number in reversed(range(len(steps.steps))):
        if number in needed:
            needed.update(steps.steps[number].inputs)
    return {steps.steps[n].value for n in needed if steps.steps[n].function in ("operand", "gather")}
