"""Lets the blocks of a product in small tiles share work, as the rows of one large tile would.

A thread keeps the right operands that it has packed, one for each iteration of the loop, and packs one again
only if it differs. Blocks run in bands of rows, column by column, so that it seldom does.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from tegula.backends.cpu.emit import I64, U8, U64, Slot, Val
from tegula.backends.cpu.memory import CACHE_LINE
from tegula.backends.cpu.plan import StoragePlan
from tegula.compiler import effects, ir
from tegula.compiler.ir import Op, Value

if TYPE_CHECKING:
    from tegula.backends.cpu.tiles import Tiles

_FEWEST_ROWS, _MOST_ROWS, _BAND_ROWS = 16, 64, 256
_KEPT_BYTES, _LARGEST_TILE_BYTES = 512 << 10, 32 << 10
_KEY_WORDS = 16
_PATIENCE = 2


def reusable_loads(plan: StoragePlan) -> dict[Op, Op]:
    """The small products in loops whose right operands are read from memory that the kernel leaves alone."""
    kernel, found = plan.kernel, {}
    for op in plan.ops:
        if (
            op.kind != "mma"
            or len(op.result.shape) != 2
            or not op.result.dtype.is_float
            or kernel.overlapping
        ):
            continue
        loop, y = plan.owners.get(plan.blocks[op]), op.y
        while y.kind in ("cast", "permute", "reshape") and plan.is_fused(y):
            y = y.source
        is_small = _FEWEST_ROWS <= op.result.shape[0] <= _MOST_ROWS and _bytes(op.y) <= _LARGEST_TILE_BYTES
        if is_small and loop and loop.kind == "for" and y.op and y.kind == "load" and plan.is_fused(y):
            is_constant = not effects.origins(kernel, y.memory) & plan.written
            if is_constant and 2 * len(y.shape) + 3 <= _KEY_WORDS:
                found[op] = y.op
    return found


def _bytes(tile: Value) -> int:
    return tile.size * tile.dtype.itemsize


class PanelCache:
    """It lasts for one range of blocks."""

    def __init__(self, tiles: Tiles, product: Op, load: Op, share: int) -> None:
        self._tiles, self._load, code = tiles, load, tiles.code
        self._slots = max(2, _KEPT_BYTES // share // _bytes(product.y))
        # A panel is staggered by a line, and the last one may be partly empty.
        self.capacity = 2 * _bytes(product.y) + CACHE_LINE * product.y.shape[-1]
        self._memory = tiles.allocate(U8, (self._slots * self.capacity,)).pointer
        self._keys = tiles.allocate(I64, (max(self._slots, 16) * _KEY_WORDS,)).pointer
        self._misses = Slot(code, I64, code.const(0))
        with code.counting(0, self._slots) as slot:
            self._keys.offset(slot * _KEY_WORDS, I64).store(code.const(-1))

    def find(self, nbytes: int, needs: list[Val | None]) -> tuple[Val, Val]:
        """This iteration's memory, and whether it must be filled. `needs` say how much of it would be."""
        assert nbytes <= self.capacity
        window, number = self._tiles.arrays[self._load], self._tiles.iterations[-1].number
        words = [window.pointer, *window.strides, *window.extents, *needs]
        key = [word.to(I64) for word in words if isinstance(word, Val)]
        # Where the first tile keeps changing, the others share one slot, which stays in the nearest cache.
        has_own = number.eq(0) | (self._misses.get() <= _PATIENCE)
        slot = has_own.select(number.at_most(self._slots - 1), self._slots - 1)
        places = [self._keys.offset(slot * _KEY_WORDS + place, I64) for place in range(len(key))]
        differences = (place.load(I64).ne(word) for place, word in zip(places, key, strict=True))
        is_missing = functools.reduce(operator.or_, differences)
        for place, word in zip(places, key, strict=True):
            place.store(word)
        misses = self._misses.get()
        self._misses.set(number.eq(0).select(is_missing.select(misses + 1, 0), misses))
        return self._memory.offset(slot * nbytes), is_missing


class Bands(NamedTuple):
    """The axes of the grid that choose a product's rows and its columns, and a band's height in blocks."""

    rows: int
    columns: int
    height: int

    def reordered(self, index: Callable[[int], Val], grid: list[Val], axis: int) -> Val:
        """A block's index on an axis, given those that it would have in row-major order."""
        if axis not in (self.rows, self.columns):
            return index(axis)
        slow, fast = sorted((self.rows, self.columns))
        number, size = index(slow) * grid[fast] + index(fast), grid[self.columns].to(U64) * self.height
        top, within = number / size * self.height, number % size
        height = (grid[self.rows].to(U64) - top).at_most(self.height)
        return top + within % height if axis == self.rows else within / height


def bands_for(plan: StoragePlan, loads: dict[Op, Op]) -> Bands | None:
    # Blocks that wait for each other, or print, count on starting in order.
    if any(op.kind in ("atomic", "fence", "while", "print") for op in plan.ops):
        return None
    for product, load in loads.items():
        left, right = _grid_axes(product.x), _grid_axes(load.result)
        if left - right and right - left:
            return Bands(max(left - right), max(right - left), _BAND_ROWS // product.result.shape[0])
    return None


def _grid_axes(value: Value) -> set[int]:
    return {each.attrs["axis"] for each in ir.ancestors(value) if each.kind == "bid"}
