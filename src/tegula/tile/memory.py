"""Loading and storing whole tiles."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from tegula.compiler.builder import current
from tegula.compiler.errors import TileTypeError
from tegula.tile import arithmetic, core, shapes, windows
from tegula.tile.arrays import Array, Partition, as_array
from tegula.tile.core import Index, Operand, Shape, Tile
from tegula.tile.options import MemoryOrder, MemoryScope, PaddingMode

Order = str | Sequence[int]


def _axes(order: Order, rank: int) -> Sequence[int]:
    if not isinstance(order, str):
        return shapes.permutation(order, rank)
    if order not in ("C", "F"):
        raise TileTypeError(f"order is 'C', 'F' or a tuple of axes, not {order!r}")
    return range(rank)[:: 1 if order == "C" else -1]


@contextlib.contextmanager
def ordered(memory_order: MemoryOrder, *refused: MemoryOrder) -> Iterator[None]:
    if not isinstance(memory_order, MemoryOrder) or memory_order in refused:
        raise TileTypeError(f"{memory_order!r} is not a memory order for this access")
    if memory_order is MemoryOrder.WEAK:
        yield
        return
    current().append("fence", ())
    yield
    current().append("fence", ())


def num_tiles(array: Array | Partition, /, axis: int, shape: Shape, order: Order = "C") -> Any:
    """How many tiles of `shape` cover the array along an axis.

    >>> ct.num_tiles(matrix, 1, (2, 3))
    2
    """
    array = array._array if isinstance(array, Partition) else as_array(array)
    place, sizes = core.static_axis(axis, array.ndim), windows.sizes_for(array, core.static_shape(shape))
    return arithmetic.cdiv(array.shape[_axes(order, array.ndim)[place]], sizes[place])


def load(
    array: Array,
    /,
    index: Index,
    shape: Shape,
    *,
    order: Order = "C",
    padding_mode: PaddingMode = PaddingMode.UNDETERMINED,
    check_bounds: bool = True,
    latency: int | None = None,
    allow_tma: bool | None = None,
    memory_order: MemoryOrder = MemoryOrder.WEAK,
    memory_scope: MemoryScope = MemoryScope.NONE,
) -> Tile:
    """Cuts the array into tiles of `shape` and reads the one at `index`, which counts tiles.

    `order` permutes the array's axes first. A partial tile is padded; one wholly outside is an error.
    `check_bounds=False` promises that the tile is wholly inside. The shape () reads one element.

    >>> ct.load(vector, (2,), (3,))
    [6, 7, 0]
    >>> ct.load(matrix, (1, 0), (1, 4), order="F")
    [[1, 5, 9, 13]]
    """
    array, sizes = as_array(array), core.static_shape(shape)
    axes = _axes(order, array.ndim)
    window = windows.tile_window(
        array, index, windows.sizes_for(array, sizes), order=axes, check_bounds=bool(check_bounds)
    )
    with ordered(memory_order, MemoryOrder.RELEASE, MemoryOrder.ACQ_REL):
        return windows.load(window, sizes, padding_mode)


def store(
    array: Array,
    /,
    index: Index,
    tile: Operand,
    *,
    order: Order = "C",
    check_bounds: bool = True,
    latency: int | None = None,
    allow_tma: bool | None = None,
    memory_order: MemoryOrder = MemoryOrder.WEAK,
    memory_scope: MemoryScope = MemoryScope.NONE,
) -> None:
    """Writes a tile where `load` would read one of its shape. A partial tile is clipped.

    >>> ct.store(vector, (1,), ct.full(6, -1, ct.int32))
    >>> ct.load(vector, 0, 8)
    [0, 1, 2, 3, 4, 5, -1, -1]
    """
    array, sizes = as_array(array), core.value_of(tile).shape
    axes = _axes(order, array.ndim)
    window = windows.tile_window(
        array, index, windows.sizes_for(array, sizes), order=axes, check_bounds=bool(check_bounds)
    )
    with ordered(memory_order, MemoryOrder.ACQUIRE, MemoryOrder.ACQ_REL):
        windows.store(window, tile, sizes)


def prefetch(array: Array, /, index: Index, shape: Shape) -> None:
    """Starts to bring a tile into the cache. The index may lie outside the array, and no result changes.

    >>> ct.prefetch(vector, (100,), (8,))
    """
    array = as_array(array)
    sizes = windows.sizes_for(array, core.static_shape(shape))
    current().append(
        "prefetch", windows.tile_window(array, index, sizes, check_bounds=None).operands, shape=sizes
    )
