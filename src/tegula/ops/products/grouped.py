"""Multiplies each row with its own expert of a stack. Sorted by expert, rows share each weight read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.ops import gpu, views
from tegula.ops.epilogues import Output
from tegula.ops.products import mending
from tegula.ops.products.method import Arrays, Method
from tegula.ops.views import temporary
from tegula.quant import PackedWeight

COPY_WIDTH = 1024
_PAIRS_AT_ONCE, _OWNERS_AT_ONCE = 512, 4


class Grouping(NamedTuple):
    places: Array
    """`[M, top_k]`: each pair's sorted row, or -1 where its id is."""
    starts: Array
    """`[E + 1]`: the first sorted row of each expert."""


@ct.kernel
def _sort(places: ct.Array, starts: ct.Array, cursors: ct.Array, ids: ct.Array) -> None:
    """A counting sort, which keeps the tokens of one expert in order."""
    experts = cursors.shape[0]
    for expert in range(experts):
        ct.store(cursors, expert, 0)
    for token in range(ids.shape[0]):
        for choice in range(ids.shape[1]):
            own = ct.load(ids, (token, choice), ()).astype(ct.int64)
            if own != -1:
                ct.store(cursors, own, ct.load(cursors, own, ()) + 1)
    total = 0
    for expert in range(experts):
        count = ct.load(cursors, expert, ())
        ct.store(starts, expert, total)
        ct.store(cursors, expert, total)
        total += count  # type: ignore[assignment]
    ct.store(starts, experts, total)
    for token in range(ids.shape[0]):
        for choice in range(ids.shape[1]):
            own = ct.load(ids, (token, choice), ()).astype(ct.int64)
            ct.store(places, (token, choice), -1 if own == -1 else ct.load(cursors, own, ()))
            if own != -1:
                ct.store(cursors, own, ct.load(cursors, own, ()) + 1)


@ct.kernel
def _rank(places: ct.Array, starts: ct.Array, ids: ct.Unspecialized[ct.Array]) -> None:
    """`_sort` for a GPU: a block finds the pairs of one expert. The last takes those of none."""
    expert, is_last, size = ct.bid(0), ct.bid(0) == starts.shape[0] - 1, _PAIRS_AT_ONCE

    def pairs(part: Any) -> tuple[Any, ct.Tile]:
        index = divmod(part * size + ct.arange(size, dtype=ct.int32), max(1, ids.shape[1]))
        return index, ct.where(index[0] < ids.shape[0], ct.gather(ids, index).astype(ct.int32), -1)

    count, earlier = ct.cdiv(ids.shape[0] * ids.shape[1], size), ct.zeros(size, ct.int32)
    for part in range(count):
        own = pairs(part)[1]
        earlier += ((own >= 0) & (own < expert)).astype(ct.int32)
    start = ct.sum(earlier)
    ct.store(starts, expert, start)
    for part in range(count):
        index, own = pairs(part)
        is_own = own == ct.where(is_last, -1, expert)
        ct.scatter(
            places,
            index,
            ct.where(is_last, -1, start + ct.cumsum(is_own.astype(ct.int32), 0) - 1),
            mask=is_own,
        )
        start += ct.sum(is_own.astype(ct.int32))


def group(ids: Array, experts: int) -> Grouping:
    grouping = Grouping(temporary(ids.shape, np.int32, like=ids), temporary(experts + 1, np.int32, like=ids))
    if gpu.runs(ids):
        ct.launch(None, (experts + 1,), _rank, (*grouping, ids))
    else:
        ct.launch(None, (1,), _sort, (*grouping, temporary(experts, np.int32, like=ids), ids))
    return grouping


@ct.kernel
def _spread(rows: ct.Array, x: ct.Array, places: ct.Array) -> None:
    token, part = ct.bid(0), ct.bid(1)
    for choice in range(places.shape[1]):
        place = ct.load(places, (token, choice), ())
        if place >= 0:
            ct.store(rows, (place, part), ct.load(x, (token, part), (1, COPY_WIDTH)))


def sorted_rows(x: Array, grouping: Grouping) -> Array:
    """A copy of a token's row for each of its experts. Rows for the id -1 are left over at the end."""
    rows = temporary((grouping.places.size, x.shape[1]), x.dtype, like=x)
    ct.launch(None, (x.shape[0], ct.cdiv(x.shape[1], COPY_WIDTH)), _spread, (rows, x, grouping.places))
    return rows


@ct.kernel
def _list_tiles(
    tiles: ct.Array, owners: ct.Unspecialized[ct.Array], starts: ct.Array, height: ct.Tile
) -> None:
    """Each row of `tiles` gets an expert and a range of rows. Those that are left over get an empty range.

    `owners` gets each sorted row's expert, or the first where it has none.
    """
    for row in range(ct.load(starts, starts.shape[0] - 1, ()), owners.shape[0]):
        ct.store(owners, row, 0)
    count = 0
    for expert in range(starts.shape[0] - 1):
        end = ct.load(starts, expert + 1, ())
        for row in range(ct.load(starts, expert, ()), end):
            ct.store(owners, row, expert)
        for start in range(ct.load(starts, expert, ()), end, height):
            ct.store(
                tiles, (count, 0), ct.astile(((expert, start, min(start + height, end)),), dtype=ct.int32)
            )
            count += 1
    for spare in range(count, tiles.shape[0]):
        ct.store(tiles, (spare, 0), ct.zeros((1, 3), ct.int32))


@ct.kernel
def _find_tiles(
    tiles: ct.Array,
    owners: ct.Unspecialized[ct.Array],
    starts: ct.Array,
    height: ct.Tile,
    size: ct.Constant[int],
) -> None:
    """`_list_tiles` for a GPU: a block writes one tile and a few owners. `size` is at least the experts."""
    numbers, block = ct.arange(size, dtype=ct.int32), ct.bid(0)
    exists = numbers < starts.shape[0] - 1
    first, ends = ct.gather(starts, numbers, mask=exists), ct.gather(starts, numbers + 1, mask=exists)
    counts = ct.cdiv(ends - first, max(1, height))
    within = block - (ct.cumsum(counts, 0) - counts)
    is_own, start = (within >= 0) & (within < counts), first + within * height
    found = numbers, start, min(start + height, ends)
    for field in ct.static_iter(range(3)):
        ct.scatter(tiles, (block, field), ct.sum(ct.where(is_own, found[field], 0)))
    rows = block * _OWNERS_AT_ONCE + ct.arange(_OWNERS_AT_ONCE, dtype=ct.int32)
    holds = (first <= rows[:, None]) & (rows[:, None] < ends)
    ct.scatter(owners, rows, ct.sum(ct.where(holds, numbers, 0), 1))


@ct.kernel
def _multiply(
    out: ct.Array,
    rows: Arrays,
    weight: Arrays,
    tiles: ct.Array,
    experts: ct.Tile,
    method: ct.Constant[Method],
) -> None:
    method.require(rows, weight)
    expert, start, end = (ct.load(tiles, (ct.bid(0), field), ()) for field in ct.static_iter(range(3)))
    if start < end:
        own = tuple(array.slice(0, start, end) for array in rows)
        product = method.multiply(own, weight, 0, ct.bid(1), (expert, experts))
        ct.store(out.slice(0, start, end), (0, ct.bid(1)), product)


def arrays_of(stack: Any) -> Arrays:
    """As methods take them: the panels of a packed stack's matrices follow one another."""
    if not isinstance(stack, PackedWeight):
        return (stack,)
    return tuple(None if field is None else field.reshape(-1, field.shape[-1]) for field in stack.fields)


def multiply(
    rows: Array, weight: Any, grouping: Grouping, method: Method, operand: Callable[[Arrays], Arrays]
) -> Array:
    """The sorted rows times their experts, in float32 or float64."""
    (experts, columns, _), (height, width) = weight.shape, method.tile
    out = temporary(
        (rows.shape[0], columns), np.float64 if rows.dtype == np.float64 else np.float32, like=rows
    )
    tiles = temporary((min(rows.shape[0], rows.shape[0] // height + experts), 3), np.int32, like=rows)
    owners = temporary(rows.shape[0], np.int32, like=rows)
    if gpu.runs(rows):
        grid = (max(tiles.shape[0], ct.cdiv(rows.shape[0], _OWNERS_AT_ONCE)),)
        ct.launch(
            None, grid, _find_tiles, (tiles, owners, grouping.starts, height, views.power_of_two(experts))
        )
    else:
        ct.launch(None, (1,), _list_tiles, (tiles, owners, grouping.starts, height))
    arrays = operand(arrays_of(weight))
    prepared, blocks = method.rows(rows, arrays, owners), (tiles.shape[0], ct.cdiv(columns, width))
    ct.launch(None, blocks, _multiply, (out, prepared, arrays, tiles, experts, method))
    mending.mend(method, prepared, arrays, Output(out), owners=owners, end=grouping.starts[-1:])
    return out
