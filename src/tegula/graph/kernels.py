"""The tile kernels that run a graph's formulas in reductions, scans and scatters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tegula.tile as ct
from tegula.graph.elementwise import FUNCTIONS
from tegula.ops.loop_nests import Cursor, LoopNest, first_tile, results_at

# A sum is made of partial sums of so many tiles, so that its error hardly grows with its length.
_TILES_A_PART = 64


def _terms(cursor: Cursor, operands: Any, nest: LoopNest) -> ct.Tile:
    terms = ct.broadcast_to(results_at(cursor, operands, nest)[0], nest.tile)
    return ct.where(cursor.exists(nest.serial), terms, ct.full((), nest.identity, terms.dtype))


def _combiner(nest: LoopNest) -> Callable[..., Any]:
    return FUNCTIONS[nest.combiner].tile  # type: ignore[index]


@ct.kernel
def reduce(out: ct.Array, operands: Any, extents: Any, nest: ct.Constant[LoopNest]) -> None:
    cursor, combine = first_tile(out, operands, extents, nest), _combiner(nest)
    count, total = cursor.tiles(nest.serial), ct.full(nest.tile, nest.identity, out.dtype)
    for first in range(0, count, _TILES_A_PART):
        part = ct.full(nest.tile, nest.identity, out.dtype)
        for number in range(first, min(count, first + _TILES_A_PART)):
            part = combine(part, _terms(cursor.moved(nest.serial, number), operands, nest))
        total = combine(total, part)
    for axis in nest.serial:
        if nest.tile[axis] > 1:
            total = ct.reduce(total, axis, combine, nest.identity, keepdims=True)
    cursor.write(out, nest.target, total)


@ct.kernel
def scan(out: ct.Array, operands: Any, extents: Any, nest: ct.Constant[LoopNest]) -> None:
    start, combine, (axis,) = first_tile(out, operands, extents, nest), _combiner(nest), nest.serial
    last = tuple([nest.tile[axis] - 1 if other == axis else 0 for other in range(len(nest.tile))])
    before = ct.full(start.shape(nest.parallel), nest.identity, out.dtype)
    for number in range(start.tiles(nest.serial)):
        cursor = start.moved(nest.serial, number)
        running = combine(before, ct.scan(_terms(cursor, operands, nest), axis, combine, nest.identity))
        cursor.write(out, nest.target, running)
        before = ct.extract(running, last, before.shape)


@ct.kernel
def scatter(out: ct.Array, operands: Any, extents: Any, nest: ct.Constant[LoopNest]) -> None:
    """Updates that may collide are made by one block in order, so the result is the same on every run."""
    start = first_tile(out, operands, extents, nest)
    for number in range(start.tiles(nest.serial)):
        cursor = start.moved(nest.serial, number)
        value, *picks = results_at(cursor, operands, nest)
        if nest.combiner is None:
            cursor.check(out, picks)  # type: ignore[arg-type]
        else:
            value = _combiner(nest)(cursor.read(out, nest.target, picks), value)  # type: ignore[arg-type]
        cursor.write(out, nest.target, value, picks)  # type: ignore[arg-type]
