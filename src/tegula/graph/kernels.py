"""The tile kernels that run a graph's formulas (map, reduce, scan and scatter), and its sort."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import tegula.tile as ct
from tegula.graph.elementwise import FUNCTIONS, Formula

BAD_INDEX = "an index lies outside its axis"
# A sum is made of partial sums of so many tiles, so that its error hardly grows with its length.
_TILES_A_PART = 64


class Access(NamedTuple):
    """How a loop nest reaches one array."""

    axes: tuple[int, ...]
    """Those of the nest along which it varies. It has just these, after any that indices pick from."""
    is_iota: bool = False
    """No array, but the numbers `(first, *strides)`."""


@dataclass(frozen=True)
class LoopNest:
    formula: Formula
    results: tuple[int, ...]
    """The steps that give the value, and then a scatter's indices."""
    tile: tuple[int, ...]
    serial: tuple[int, ...]
    """The axes that one block walks along. The others are shared out among the blocks."""
    target: Access
    operands: tuple[Access, ...]
    combiner: str | None = None
    identity: Any = None

    @property
    def parallel(self) -> tuple[int, ...]:
        return tuple([axis for axis in range(len(self.tile)) if axis not in self.serial])


class Cursor(NamedTuple):
    """One tile of a loop nest."""

    tile: tuple[int, ...]
    extents: tuple[ct.Tile, ...]
    place: tuple[Any, ...]
    """Counted in tiles."""

    def tiles(self, axes: tuple[int, ...]) -> Any:
        total = 1
        for axis in axes:
            total = total * ct.cdiv(self.extents[axis], self.tile[axis])
        return total

    def moved(self, axes: tuple[int, ...], number: Any) -> Cursor:
        """To the tile of this number, counting along these axes."""
        index = self.place
        for axis in axes[::-1]:
            count = self.tiles((axis,))
            place = number if axis == axes[0] else number % count
            index, number = (*index[:axis], place, *index[axis + 1 :]), number // count
        return Cursor(self.tile, self.extents, index)

    def shape(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple([self.tile[axis] if axis in axes else 1 for axis in range(len(self.tile))])

    def positions(self, axis: int) -> Any:
        steps = ct.arange(self.tile[axis], dtype=self.extents[axis].dtype)
        return (self.place[axis] * self.tile[axis] + steps).reshape(self.shape((axis,)))

    def exists(self, axes: tuple[int, ...]) -> Any:
        """Which elements are no padding along these axes."""
        found = True
        for axis in axes:
            if self.tile[axis] > 1:
                found = found & (self.positions(axis) < self.extents[axis])
        return found

    def window(self, axes: tuple[int, ...], picks: tuple[ct.Tile, ...]) -> tuple[Any, ...]:
        index = (*[pick.reshape(()) for pick in picks], *[self.place[axis] for axis in axes])
        sizes = (*[1 for _ in picks], *[self.tile[axis] for axis in axes])
        return (index, sizes) if index else ((0,), (1,))

    def require(self, array: ct.Array, axes: tuple[int, ...]) -> None:
        for place in ct.static_iter(range(len(axes))):
            ct.require(array.shape[array.ndim - len(axes) + place] == self.extents[axes[place]])

    def check(self, array: ct.Array, picks: tuple[ct.Tile, ...]) -> None:
        for place in ct.static_iter(range(len(picks))):
            pick = picks[place]
            exists = self.exists(tuple([axis for axis in range(pick.ndim) if pick.shape[axis] > 1]))
            ct.assert_(ct.where(exists, (pick >= 0) & (pick < array.shape[place]), True), BAD_INDEX)

    def read(self, source: Any, access: Access, picks: tuple[ct.Tile, ...] = ()) -> Any:
        if access.is_iota:
            total = source[0].astype(ct.int64)
            for place in ct.static_iter(range(len(access.axes))):
                total = total + self.positions(access.axes[place]).astype(ct.int64) * source[place + 1]
            return total
        self.check(source, picks)
        if not _are_uniform(picks):
            return ct.gather(source, (*picks, *[self.positions(axis) for axis in access.axes]))
        return ct.load(source, *self.window(access.axes, picks)).reshape(self.shape(access.axes))

    def write(self, target: ct.Array, access: Access, value: Any, picks: tuple[ct.Tile, ...] = ()) -> None:
        value = ct.broadcast_to(value, self.shape(access.axes))
        if _are_uniform(picks):
            index, sizes = self.window(access.axes, picks)
            ct.store(target, index, value.reshape(sizes))
        else:
            ct.scatter(target, (*picks, *[self.positions(axis) for axis in access.axes]), value)


def _are_uniform(picks: tuple[ct.Tile, ...]) -> bool:
    return all(size == 1 for pick in picks for size in pick.shape)


def _start(out: ct.Array, operands: Any, extents: Any, nest: LoopNest) -> Cursor:
    cursor = Cursor(nest.tile, extents, (0,) * len(extents))
    cursor.require(out, nest.target.axes)
    for number in ct.static_iter(range(len(operands))):
        if not nest.operands[number].is_iota:
            cursor.require(operands[number], nest.operands[number].axes)
    return cursor.moved(nest.parallel, ct.bid(0))


def _results(cursor: Cursor, operands: Any, nest: LoopNest) -> list[ct.Tile]:
    values = nest.formula.values(lambda n, *picks: cursor.read(operands[n], nest.operands[n], picks))
    return [values[step] for step in nest.results]


def _terms(cursor: Cursor, operands: Any, nest: LoopNest) -> ct.Tile:
    terms = ct.broadcast_to(_results(cursor, operands, nest)[0], nest.tile)
    return ct.where(cursor.exists(nest.serial), terms, ct.full((), nest.identity, terms.dtype))


def _combiner(nest: LoopNest) -> Callable[..., Any]:
    return FUNCTIONS[nest.combiner].tile  # type: ignore[index]


@ct.kernel
def map_(out: ct.Array, operands: Any, extents: Any, nest: ct.Constant[LoopNest]) -> None:
    cursor = _start(out, operands, extents, nest)
    cursor.write(out, nest.target, _results(cursor, operands, nest)[0])


@ct.kernel
def reduce(out: ct.Array, operands: Any, extents: Any, nest: ct.Constant[LoopNest]) -> None:
    cursor, combine = _start(out, operands, extents, nest), _combiner(nest)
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
    start, combine, (axis,) = _start(out, operands, extents, nest), _combiner(nest), nest.serial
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
    start = _start(out, operands, extents, nest)
    for number in range(start.tiles(nest.serial)):
        cursor = start.moved(nest.serial, number)
        value, *picks = _results(cursor, operands, nest)
        if nest.combiner is None:
            cursor.check(out, picks)  # type: ignore[arg-type]
        else:
            value = _combiner(nest)(cursor.read(out, nest.target, picks), value)  # type: ignore[arg-type]
        cursor.write(out, nest.target, value, picks)  # type: ignore[arg-type]


@ct.kernel
def merge(
    keys_out: ct.Array,
    order_out: ct.Array,
    keys: ct.Array,
    order: ct.Array,
    run: Any,
    tile: ct.Constant[tuple[int, int]],
) -> None:
    """Merges neighbouring sorted runs of each row. A key finds its place by a search in the other run."""
    cursor = Cursor(tile, keys.shape, (0, 0)).moved((0, 1), ct.bid(0))
    row, column, key = cursor.positions(0), cursor.positions(1), ct.load(keys, cursor.place, tile)
    is_second, start = (column & run) != 0, (column & -run) ^ run
    length = min(max(keys.shape[1] - start, 0), run)
    before, step = ct.zeros(tile, column.dtype), run
    while step > 0:
        other = ct.gather(keys, (row, start + before + step - 1))
        precedes = (before + step <= length) & ct.where(is_second, other <= key, other < key)
        before, step = ct.where(precedes, before + step, before), step // 2
    place, exists = (column & ~run) + before, cursor.exists((0, 1))
    origin = ct.where(run == 1, column.astype(ct.int64), ct.load(order, cursor.place, tile))
    ct.scatter(keys_out, (row, place), key, mask=exists)
    ct.scatter(order_out, (row, place), origin, mask=exists)
