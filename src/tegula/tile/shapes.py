"""Rearranging a tile's elements."""

import math
from collections.abc import Sequence

from tegula.compiler import dtypes, ir
from tegula.compiler.builder import current
from tegula.compiler.errors import TileTypeError
from tegula.compiler.ir import Type, Value
from tegula.tile import core
from tegula.tile.core import (
    Index,
    Operand,
    Shape,
    Tile,
    as_tuple,
    static_axis,
    static_int,
    static_shape,
    value_of,
)


def reshape(x: Operand, /, shape: Shape) -> Tile:
    """The same elements, in row-major order, under another shape. One size may be -1.

    >>> ct.reshape(ct.arange(6, dtype=ct.int32), (-1, 3))
    [[0, 1, 2], [3, 4, 5]]
    """
    value, sizes = value_of(x), [static_int(size, "a tile's size") for size in as_tuple(shape)]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = max(1, value.size // -math.prod(sizes))
    if math.prod(static_shape(sizes)) != value.size:
        raise TileTypeError(f"a tile of shape {value.shape} cannot be reshaped to {shape}")
    return Tile(current().reshape(value, tuple(sizes)))


def expand_dims(x: Operand, /, axis: int) -> Tile:
    """Adds an axis of size 1, as `x[:, None]` does.

    >>> ct.expand_dims(ct.arange(2, dtype=ct.int32), -1)
    [[0], [1]]
    """
    shape = value_of(x).shape
    place = static_axis(axis, len(shape) + 1)
    return reshape(x, (*shape[:place], 1, *shape[place:]))


def broadcast_to(x: Operand, /, shape: Shape) -> Tile:
    """Repeats a tile along new axes and axes of size 1, as NumPy does.

    >>> ct.broadcast_to(ct.arange(2, dtype=ct.int32), (3, 2))
    [[0, 1], [0, 1], [0, 1]]
    """
    return Tile(core.spread(value_of(x), static_shape(shape)))


def permutation(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    order = tuple(static_axis(axis, rank) for axis in as_tuple(axes))
    if sorted(order) != list(range(rank)):
        raise TileTypeError(f"expected each of {rank} axes once, got {axes}")
    return order


def permute(x: Tile, /, axes: Sequence[int]) -> Tile:
    """Reorders the axes: axis `i` of the result is axis `axes[i]` of `x`.

    >>> ct.permute(ct.arange(6, dtype=ct.int32).reshape((1, 2, 3)), (2, 0, 1))
    [[[0, 3]], [[1, 4]], [[2, 5]]]
    """
    value = value_of(x)
    order = permutation(axes, len(value.shape))
    shape = tuple(value.shape[axis] for axis in order)
    moved = [axis for axis in order if value.shape[axis] > 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return Tile(current().pure("permute", [value], Type(value.dtype, shape), axes=order))


def transpose(x: Tile, /, axis0: int | None = None, axis1: int | None = None) -> Tile:
    """Swaps two axes, which a matrix need not name.

    >>> ct.transpose(ct.load(matrix, (0, 0), (2, 3)))
    [[0, 4], [1, 5], [2, 6]]
    """
    rank = len(value_of(x).shape)
    if axis0 is None or axis1 is None:
        if rank != 2 or axis0 is not axis1:
            raise TileTypeError(f"transpose needs both axes, unless the tile is a matrix; got {x!r}")
        axis0, axis1 = 0, 1
    first, second = static_axis(axis0, rank), static_axis(axis1, rank)
    return permute(x, [{first: second, second: first}.get(axis, axis) for axis in range(rank)])


def cat(tiles: Sequence[Tile], /, axis: int) -> Tile:
    """Joins tiles that agree on every other axis.

    >>> ct.cat((ct.zeros(2, ct.int32), ct.ones(3, ct.int32)), 0)
    [0, 0, 1, 1, 1]
    """
    if not isinstance(tiles, tuple | list) or not tiles:
        raise TileTypeError("cat takes a tuple of tiles")
    parts = [value_of(tile) for tile in tiles]
    shape = parts[0].shape
    place = static_axis(axis, len(shape))
    kinds = {(part.dtype, len(part.shape), part.shape[:place], part.shape[place + 1 :]) for part in parts}
    if len(kinds) != 1:
        raise TileTypeError(f"cat needs one dtype, and shapes that differ only on axis {place}; got {tiles}")
    joined = (*shape[:place], sum(part.shape[place] for part in parts), *shape[place + 1 :])
    return Tile(current().pure("cat", parts, Type(parts[0].dtype, joined), axis=place))


def materialize(x: Tile, /) -> Tile:
    """The same tile, computed once and held densely. Otherwise a cheap tile is made anew wherever it is used.

    >>> ct.materialize(ct.arange(3, dtype=ct.int32) * 2)
    [0, 2, 4]
    """
    value = value_of(x)
    return Tile(current().pure("materialize", [value], value.type) if value.shape else value)


def _places(whole: ir.Shape, part: ir.Shape, index: Index) -> list[Value]:
    builder, indices = current(), as_tuple(index)
    if not len(whole) == len(part) == len(indices) or any(
        size % length for size, length in zip(whole, part, strict=True)
    ):
        raise TileTypeError(
            f"a part of shape {part}, with {len(indices)} indices, does not divide a tile of shape {whole}"
        )
    places = []
    for axis, (operand, size, length) in enumerate(zip(indices, whole, part, strict=True)):
        place, count = core.integer_scalar(operand, "an index"), size // length
        message = f"part {{}} on axis {axis} is outside the tile, which has {{}} parts there"
        if place.constant is None:
            core.check_index(place, builder.constant(count, dtypes.int32), message.format)
        elif not 0 <= place.constant < count:
            raise TileTypeError(message.format(place.constant, count))
        places.append(builder.cast(place, dtypes.int64))
    return places


def extract(x: Tile, /, index: Index, shape: Shape) -> Tile:
    """Cuts `x` into parts of `shape`, and gives the part at `index`. The shape () gives one element.

    >>> ct.extract(ct.arange(6, dtype=ct.int32), (2,), (2,))
    [4, 5]
    """
    value, sizes = value_of(x), static_shape(shape)
    part = sizes or (1,) * len(value.shape)
    places = _places(value.shape, part, index)
    if part != value.shape:
        value = current().pure("extract", [value, *places], Type(value.dtype, part))
    return Tile(current().reshape(value, sizes))


def insert(x: Tile, /, index: Index, value: Operand) -> Tile:
    """A copy of `x` with the part at `index` replaced; the inverse of `extract`.

    >>> ct.insert(ct.zeros(6, ct.int32), (1,), ct.ones(2, ct.int32))
    [0, 0, 1, 1, 0, 0]
    """
    builder, whole = current(), value_of(x)
    part = core.fitted(value, whole.dtype, "the inserted tile")
    part = builder.reshape(part, part.shape or (1,) * len(whole.shape))
    places = _places(whole.shape, part.shape, index)
    return Tile(
        part if part.shape == whole.shape else builder.pure("insert", [whole, part, *places], whole.type)
    )
