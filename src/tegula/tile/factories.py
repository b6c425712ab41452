"""Tiles made from nothing, and where a block stands in the grid."""

from typing import Any

import numpy as np

from tegula.compiler import dtypes, ir, semantics
from tegula.compiler.builder import current
from tegula.compiler.errors import TileTypeError, TileValueError
from tegula.compiler.frontend.values import describe
from tegula.tile.core import Operand, Shape, Tile, converted, is_loose, static_int, static_shape, value_of


def _grid_axis(axis: int) -> int:
    if static_int(axis, "a grid axis") not in (0, 1, 2):
        raise TileValueError(f"a grid axis is 0, 1 or 2, not {axis}")
    return int(axis)


def block_index(axis: int) -> ir.Value:
    return current().pure("bid", (), ir.Type(dtypes.int32), axis=axis)


def bid(axis: int) -> Tile:
    """This block's place along an axis of the grid, as int32.

    >>> ct.bid(0)
    0
    """
    return Tile(block_index(_grid_axis(axis)))


def num_blocks(axis: int) -> Any:
    """The grid's size along an axis. It is a constant in a kernel with `constant_grid=True`.

    >>> ct.num_blocks(2)
    1
    """
    builder, axis = current(), _grid_axis(axis)
    return (
        builder.grid[axis]
        if builder.grid
        else Tile(builder.pure("num_blocks", (), ir.Type(dtypes.int32), axis=axis))
    )


def _scalar(operand: Operand, dtype: dtypes.DType, role: str) -> ir.Value:
    if not is_loose(operand) and value_of(operand).size != 1:
        raise TileTypeError(f"{role} must be a scalar, got {describe(operand)}")
    return current().reshape(converted(operand, dtype), ())


def full(shape: Shape, fill_value: Operand, dtype: Any) -> Tile:
    """A tile with one value everywhere.

    >>> ct.full((2, 3), 7, ct.int8)
    [[7, 7, 7], [7, 7, 7]]
    """
    element = _scalar(fill_value, dtypes.as_dtype(dtype), "the fill value")
    return Tile(current().broadcast(element, static_shape(shape)))


def zeros(shape: Shape, dtype: Any) -> Tile:
    """A tile of zeros.

    >>> ct.zeros(3, ct.int32)
    [0, 0, 0]
    """
    return full(shape, 0, dtype)


def ones(shape: Shape, dtype: Any) -> Tile:
    """A tile of ones.

    >>> ct.ones((1, 2), ct.float16)
    [[1.000000, 1.000000]]
    """
    return full(shape, 1, dtype)


def arange(size: int, /, *, dtype: Any, start: Operand = 0, step: Operand = 1) -> Tile:
    """`size` values from `start` on, `step` apart.

    >>> ct.arange(3, dtype=ct.int32, start=10, step=-5)
    [10, 5, 0]
    """
    result = dtypes.as_dtype(dtype)
    working = dtypes.float32 if result.is_narrow_float else dtypes.int32 if result is dtypes.bool_ else result
    places = Tile(current().iota(static_shape((size,)), 0, working))
    first, stride = Tile(_scalar(start, working, "start")), Tile(_scalar(step, working, "step"))
    return Tile(converted(places * stride + first, result))


def astile(value: Any, /, *, dtype: Any) -> Tile:
    """A tile from a scalar, or from nested tuples of scalars.

    >>> ct.astile(((1, 2), (3, ct.bid(0))), dtype=ct.int16)
    [[1, 2], [3, 0]]
    """
    builder, result = current(), dtypes.as_dtype(dtype)
    if not isinstance(value, tuple | list):
        return Tile(_scalar(value, result, "each element"))
    if value and all(map(is_loose, value)):
        return Tile(builder.array(np.stack([semantics.literal(number, result) for number in value]), result))
    parts = [astile(part, dtype=result).value for part in value]
    if len({part.shape for part in parts}) != 1:
        raise TileTypeError(
            "the tuples of a tile must not be empty, and those side by side must be equally long"
        )
    if all(part.kind == "const" for part in parts):
        return Tile(builder.array(np.stack([part.attrs["value"] for part in parts]), result))
    rows = [builder.reshape(part, (1, *part.shape)) for part in parts]
    return Tile(builder.pure("cat", rows, ir.Type(result, (len(rows), *parts[0].shape)), axis=0))
