"""Converting elements, and reinterpreting their bits."""

from typing import Any

from tegula.compiler import dtypes
from tegula.compiler.builder import current
from tegula.compiler.errors import TileTypeError, TileValueError
from tegula.compiler.frontend.values import is_python_float
from tegula.compiler.ir import Type
from tegula.tile import arithmetic, mathematics, rounding, shapes
from tegula.tile.core import Operand, Tile, converted, is_loose, static_axis, static_int, value_of
from tegula.tile.factories import arange
from tegula.tile.options import RoundingMode

_TO_WHOLE = {
    RoundingMode.RN: mathematics.rint,
    RoundingMode.RM: mathematics.floor,
    RoundingMode.RP: mathematics.ceil,
}


def astype(
    x: Operand, dtype: Any, /, *, rounding_mode: RoundingMode | None = None, saturate: bool = False
) -> Tile:
    """Converts to another dtype.

    Floats round to nearest even. They become integers by truncation, unless a mode says otherwise,
    and saturate, with NaN as zero. Integers wrap, unless `saturate` is set.

    >>> ct.astype(ct.astile((1.5, -2.7, 900), dtype=ct.float32), ct.int8, rounding_mode=ct.RoundingMode.RN)
    [2, -3, 127]
    """
    result = dtypes.as_dtype(dtype)
    if rounding_mode is not None and not isinstance(rounding_mode, RoundingMode):
        raise TileTypeError(f"rounding_mode takes a RoundingMode, got {rounding_mode!r}")
    if result is dtypes.float64 and is_python_float(x):
        return Tile(converted(x, result))
    if is_loose(x) and rounding_mode is None and not saturate:
        return Tile(converted(x, result))
    tile = Tile(value_of(x))
    if tile.dtype is result:
        return tile
    if rounding_mode is not None and result.is_float and tile.dtype in (dtypes.int64, dtypes.uint64):
        return Tile(rounding.from_long_integer(tile, result, rounding_mode))
    if tile.dtype.is_narrow_float or (
        rounding_mode is not None and result.is_float and not tile.dtype.is_float
    ):
        tile = Tile(converted(tile, dtypes.float32 if tile.dtype.is_float else dtypes.float64))
    if tile.dtype.is_float and result.is_float and result not in (tile.dtype, dtypes.float64):
        return Tile(rounding.narrowed(tile.value, result, rounding_mode))
    if tile.dtype.is_float and result.is_integer and rounding_mode is RoundingMode.RA:
        below = mathematics.floor(abs(tile))
        size = below + (abs(tile) - below >= 0.5).astype(tile.dtype)
        tile = arithmetic.where(tile < 0, -size, size)
    elif tile.dtype.is_float and result.is_integer and rounding_mode in _TO_WHOLE:
        tile = _TO_WHOLE[rounding_mode](tile)
    elif saturate and tile.dtype.is_integer and result.is_integer:
        (own_low, own_high), (low, high) = tile.dtype.limits, result.limits
        tile = arithmetic.minimum(arithmetic.maximum(tile, max(low, own_low)), min(high, own_high))
    return Tile(converted(tile, result))


def bitcast(x: Operand, /, dtype: Any) -> Tile:
    """The same bits as another dtype of the same width.

    >>> f"{ct.bitcast(-2.0, ct.uint32):#x}"
    0xc0000000
    """
    value, result = value_of(x), dtypes.as_dtype(dtype)
    if value.dtype.bitwidth != result.bitwidth:
        raise TileTypeError(f"bitcast needs equal widths, but {value.dtype} and {result} differ")
    return Tile(value if value.dtype is result else current().map("bitcast", value, dtype=result))


def pack_to_bytes(x: Operand, /) -> Tile:
    """The bytes of a tile in row-major order, low byte or nibble first, as a 1-D uint8 tile.

    >>> ct.pack_to_bytes(ct.astile((0x0102, 0x0304), dtype=ct.uint16))
    [2, 1, 4, 3]
    """
    builder, flat = current(), shapes.reshape(x, -1)
    (count,), width = flat.shape, flat.dtype.bitwidth
    if count * width % 8:
        raise TileTypeError(f"{count} elements of {flat.dtype} do not fill whole bytes")
    if width > 8:
        return Tile(builder.pure("repack", [flat.value], Type(dtypes.uint8, (count * width // 8,))))
    codes = Tile(builder.map("bitcast", flat.value, dtype=dtypes.uint8))
    if width == 8:
        return codes
    low, high = (codes.reshape((-1, 2)).extract((0, side), (count // 2, 1)) for side in (0, 1))
    return (low | high << 4).reshape(-1)


def unpack_from_bytes(x: Tile, /, dtype: Any) -> Tile:
    """Reads a 1-D uint8 tile as elements of `dtype`; the inverse of `pack_to_bytes`.

    >>> ct.unpack_from_bytes(ct.astile((0, 0x3C), dtype=ct.uint8), ct.float16)
    [1.000000]
    """
    builder, value, result = current(), value_of(x), dtypes.as_dtype(dtype)
    if value.dtype is not dtypes.uint8 or len(value.shape) != 1 or 8 * value.size % result.bitwidth:
        raise TileTypeError(f"expected a 1-D uint8 tile that holds whole elements of {result}, got {x!r}")
    if result.bitwidth > 8:
        return Tile(builder.pure("repack", [value], Type(result, (value.size // result.itemsize,))))
    codes = x if result.bitwidth == 8 else bit_fields(x, 4, axis=1).reshape(-1)
    return Tile(builder.map("bitcast", codes.value, dtype=result))


def bit_fields(x: Tile, /, bits: int, axis: int) -> Tile:
    """Splits unsigned integers into fields of `bits`, lowest first, along a new axis.

    >>> ct.bit_fields(ct.astile((0x21, 0x43), dtype=ct.uint8), 4, axis=0)
    [[1, 3], [2, 4]]
    """
    dtype, width = value_of(x).dtype, static_int(bits, "bits")
    if dtype.kind != "uint" or width < 1 or dtype.bitwidth % width:
        raise TileValueError(f"bit_fields needs unsigned integers whose width {width} divides, got {dtype}")
    place = static_axis(axis, x.ndim + 1)
    shifts = arange(dtype.bitwidth // width, dtype=dtype, step=width)
    upright = shifts.reshape([-1 if other == place else 1 for other in range(x.ndim + 1)])
    return shapes.expand_dims(x, place) >> upright & (1 << width) - 1


def lookup(table: Tile, codes: Tile, /) -> Tile:
    """`table[codes % 16]`, for a table of 16 elements. It compiles to register shuffles.

    >>> ct.lookup(ct.arange(16, step=-2, dtype=ct.int8), ct.astile((1, 15), dtype=ct.uint8))
    [-2, -30]
    """
    entries, places = value_of(table), value_of(codes)
    if entries.shape != (16,) or not places.dtype.is_integer:
        raise TileTypeError(
            f"lookup needs a table of shape (16,) and integer codes, got {table!r} and {codes!r}"
        )
    return Tile(current().pure("lookup", [entries, places], Type(entries.dtype, places.shape)))
