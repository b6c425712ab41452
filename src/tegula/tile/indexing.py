"""Reading and writing single elements that tiles of indices name."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tegula.compiler import dtypes
from tegula.compiler.builder import current
from tegula.compiler.errors import BoundsError, TileTypeError
from tegula.compiler.frontend.values import STATIC
from tegula.compiler.ir import Type
from tegula.compiler.passes.division import all_true
from tegula.tile import core, windows
from tegula.tile.arrays import Array, as_array
from tegula.tile.core import Index, Operand, Tile
from tegula.tile.factories import arange
from tegula.tile.options import PaddingMode
from tegula.tile.windows import Places


@dataclass(frozen=True)
class Slice:
    """`length` neighbours from `start` on, for advanced indexing. The length is a constant."""

    start: Any
    length: int = field(metadata=STATIC)


def integers(index: Any) -> Tile:
    tile = Tile(core.value_of(index))
    if not tile.dtype.is_integer:
        raise TileTypeError(f"indices must be integers, got {tile!r}")
    return tile


def chosen_lanes(mask: Operand | None) -> Tile:
    return Tile(core.fitted(True if mask is None else mask, dtypes.bool_, "the mask"))


def places_at(array: Array, indices: Index, mask: Operand | None, check_bounds: bool) -> Places:
    builder, array = current(), as_array(array)
    tiles = [integers(index) for index in core.as_tuple(indices)]
    if len(tiles) != array.ndim:
        raise TileTypeError(
            f"`{array.name}` has {array.ndim} axes, so it needs {array.ndim} indices; got {len(tiles)}"
        )
    shape = core.common_shape(*(tile.shape for tile in tiles))
    offsets, inside = Tile(array.offset), chosen_lanes(None)
    for tile, extent, step in zip(tiles, array.extents, array.steps, strict=True):
        # As an unsigned number a negative index is huge, so one comparison checks both ends.
        is_narrow = tile.dtype.limits[1] < 2**31 and extent.dtype is dtypes.int32
        unsigned = dtypes.uint32 if is_narrow else dtypes.uint64
        inside &= tile.astype(unsigned) < Tile(extent).astype(unsigned)
        offsets += tile.astype(dtypes.int64) * Tile(step)
    chosen = Tile(core.spread(chosen_lanes(mask).value, shape))
    if not check_bounds:
        message = f"check_bounds=False, but an index is outside `{array.name}`"
        windows.assume(all_true(builder, (inside | ~chosen).value), BoundsError, lambda: message)
    return Places(
        array.memory, core.spread(offsets.value, shape), (chosen & inside if check_bounds else chosen).value
    )


def read(places: Places, padding: Operand) -> Tile:
    dtype, shape = places.memory.dtype, places.offsets.shape
    is_zero = core.is_loose(padding) and padding == 0
    filler = core.spread(
        core.converted(padding, dtype) if is_zero else core.fitted(padding, dtype, "the padding value"), shape
    )
    return Tile(current().append("gather", [*places, filler], [Type(dtype, shape)]).result)


def write(places: Places, value: Operand) -> None:
    stored = core.fitted(value, places.memory.dtype, "the stored tile")
    current().append("scatter", [*places, core.spread(stored, places.offsets.shape)])


def gather(
    array: Array,
    indices: Index,
    /,
    *,
    mask: Operand | None = None,
    padding_value: Operand = 0,
    check_bounds: bool = True,
    latency: int | None = None,
) -> Tile:
    """Reads the elements that `indices` name: one integer tile for each axis, broadcast together.

    An index that is negative, past the end or masked off gives `padding_value`.

    >>> ct.gather(vector, ct.astile((7, -1, 2), dtype=ct.int32), padding_value=99)
    [7, 99, 2]
    """
    return read(places_at(array, indices, mask, check_bounds), padding_value)


def scatter(
    array: Array,
    indices: Index,
    value: Operand,
    /,
    *,
    mask: Operand | None = None,
    check_bounds: bool = True,
    latency: int | None = None,
) -> None:
    """Writes the elements that `indices` name, skipping those outside the array or masked off.

    >>> ct.scatter(vector, ct.astile((1, 50), dtype=ct.int32), -1)
    >>> ct.load(vector, 0, 3)
    [0, -1, 2]
    """
    write(places_at(array, indices, mask, check_bounds), value)


def _advanced_places(array: Array, indices: Sequence[Tile | Slice]) -> Places:
    entries = core.as_tuple(indices)
    sparse = [entry for entry in entries if not isinstance(entry, Slice)]
    if len(sparse) != 1 or integers(sparse[0]).ndim != 1:
        raise TileTypeError(
            "advanced indexing takes exactly one 1-D integer tile, and a ct.Slice for each other axis"
        )
    lines = []
    for axis, entry in enumerate(entries):
        if isinstance(entry, Slice):
            start = Tile(core.integer_scalar(entry.start, "a slice's start"))
            entry = arange(
                entry.length,
                dtype=dtypes.int32 if start.dtype.limits[1] < 2**31 else dtypes.int64,
                start=start,
            )
        lines.append(entry.reshape([-1 if other == axis else 1 for other in range(len(entries))]))
    return places_at(array, lines, None, True)


def load_advanced_indexing(
    array: Array,
    indices: Sequence[Tile | Slice],
    /,
    *,
    padding_mode: PaddingMode = PaddingMode.UNDETERMINED,
    latency: int | None = None,
    allow_tma: bool | None = None,
) -> Tile:
    """Reads chosen places along one axis, and a `Slice` along each of the others.

    >>> ct.load_advanced_indexing(matrix, (ct.astile((3, 0), dtype=ct.int32), ct.Slice(2, 3)))
    [[14, 15, 0], [2, 3, 0]]
    """
    return read(_advanced_places(array, indices), windows.padding_for(padding_mode, as_array(array).dtype))


def store_advanced_indexing(
    array: Array,
    indices: Sequence[Tile | Slice],
    tile: Operand,
    /,
    *,
    latency: int | None = None,
    allow_tma: bool | None = None,
) -> None:
    """Writes where `load_advanced_indexing` would read.

    >>> ct.store_advanced_indexing(matrix, (ct.Slice(0, 1), ct.astile((0, 3), dtype=ct.int32)), 9)
    >>> ct.load(matrix, (0, 0), (1, 4))
    [[9, 1, 2, 9]]
    """
    write(_advanced_places(array, indices), tile)
