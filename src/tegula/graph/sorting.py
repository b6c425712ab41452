"""Sorts rows of integers stably: the first few places by selection, or all of them by merging."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.ops import views
from tegula.ops.loop_nests import Cursor
from tegula.runtime.sizes import Extent

_MERGE_TILE = 256
# Selection finds one place after another, for which a GPU is slow.
_MOST_SELECTED, _MOST_SELECTED_ON_GPUS = 1024, 64
_NO_COLUMN = 2**31 - 1


def selects(count: Extent, on_gpu: bool) -> bool:
    return isinstance(count, int) and count <= (_MOST_SELECTED_ON_GPUS if on_gpu else _MOST_SELECTED)


def select(order: Array, keys: Array, usual_length: int) -> None:
    """Writes as many places as `order` has."""
    width = 8 if usual_length <= 64 else 32 if usual_length <= 4096 else 256
    shape = keys.shape[0], ct.cdiv(ct.cdiv(keys.shape[1], width), width) * width
    heads = np.empty(shape, keys.dtype, like=order), np.empty(shape, np.int32, like=order)
    ct.launch(None, (shape[0],), _select, (order, keys, *heads, width))


@ct.kernel
def _select(
    order: ct.Array,
    keys: ct.Array,
    head_keys: ct.Array,
    head_columns: ct.Array,
    width: ct.Constant[int],
) -> None:
    """Each piece of a row has a head, its least key that is not yet taken. The least head is the next."""
    row, lanes, shape = ct.bid(0), ct.arange(width, dtype=ct.int32)[None], (1, width)
    nothing = ct.full(shape, keys.dtype.limits[1], keys.dtype), ct.full(shape, _NO_COLUMN, ct.int32)

    def precedes(one: Sequence[Any], other: Sequence[Any]) -> Any:
        """Each is a key and its column."""
        return (one[0] < other[0]) | ((one[0] == other[0]) & (one[1] < other[1]))

    def least(candidates: ct.Tile, columns: ct.Tile) -> tuple[ct.Tile, ct.Tile]:
        key = ct.min(candidates)
        return key, ct.min(ct.where(candidates == key, columns, _NO_COLUMN))

    def renew(piece: Any, *taken: ct.Tile) -> None:
        own, columns = ct.load(keys, (row, piece), shape), piece * width + lanes
        is_left = columns < keys.shape[1]
        if len(taken):
            is_left &= precedes(taken, (own, columns))
        key, column = least(ct.where(is_left, own, nothing[0]), ct.where(is_left, columns, nothing[1]))
        ct.store(head_keys, (row, piece), key)
        ct.store(head_columns, (row, piece), column)

    groups = head_keys.shape[1] // width
    ct.store(head_keys, (row, groups - 1), nothing[0])
    ct.store(head_columns, (row, groups - 1), nothing[1])
    for piece in range(ct.cdiv(keys.shape[1], width)):
        renew(piece)
    for place in range(order.shape[1]):
        best = nothing
        for group in range(groups):
            heads = [ct.load(x, (row, group), shape, check_bounds=False) for x in (head_keys, head_columns)]
            wins = precedes(heads, best)
            best = ct.where(wins, heads[0], best[0]), ct.where(wins, heads[1], best[1])
        key, column = least(*best)
        ct.store(order, (row, place), column.astype(order.dtype))
        renew(column // width, key, column)


def merge_sort(final: Array, keys: Array, usual_length: int) -> None:
    width = min(_MERGE_TILE, views.power_of_two(usual_length, 16))
    tile, order, run = (_MERGE_TILE // width, width), np.empty(final.shape, final.dtype, like=final), 1
    blocks = math.prod(map(ct.cdiv, keys.shape, tile))
    while order is not final:
        merged = np.empty(keys.shape, keys.dtype, like=final)
        places = final if 2 * run >= keys.shape[1] else np.empty(final.shape, final.dtype, like=final)
        ct.launch(None, (blocks,), _merge, (merged, places, keys, order, run, tile))
        keys, order, run = merged, places, 2 * run


@ct.kernel
def _merge(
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
