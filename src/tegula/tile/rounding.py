"""Directed rounding and flushing, built from round-to-nearest so that the host's mode is never touched.

The nearest result is computed with the sign of its error, and then moved by one place if need be.
"""

from tegula.compiler import dtypes
from tegula.compiler.builder import current
from tegula.compiler.dtypes import DType
from tegula.compiler.errors import TileTypeError
from tegula.compiler.ir import Value
from tegula.tile.core import Operand, Tile, aligned, converted
from tegula.tile.options import RoundingMode

DIRECTED = (RoundingMode.RZ, RoundingMode.RM, RoundingMode.RP)


def check_options(dtype: DType, mode: RoundingMode | None, flush_to_zero: bool) -> None:
    if mode is not None and not (isinstance(mode, RoundingMode) and dtype.is_float):
        raise TileTypeError(f"rounding_mode takes a RoundingMode and needs floats, got {mode!r} for {dtype}")
    if mode in (RoundingMode.RA, RoundingMode.RZI):
        raise TileTypeError(f"{mode} applies only to astype")
    if flush_to_zero and dtype is not dtypes.float32:
        raise TileTypeError(f"flush_to_zero needs float32, got {dtype}")


def flushed(value: Value) -> Value:
    builder, x = current(), Tile(value)
    return builder.map("select", (abs(x) < 2.0**-126).value, (x * 0.0).value, value)


def _moved(nearest: Value, outwards: Tile, inwards: Tile) -> Value:
    """A float's bits count its places from zero."""
    builder, bits_type = current(), dtypes.unsigned_like(nearest.dtype)
    place = 1 << 13 if nearest.dtype is dtypes.tfloat32 else 1
    bits = Tile(builder.map("bitcast", nearest, dtype=bits_type))
    bits += outwards.astype(bits_type) * place - inwards.astype(bits_type) * place
    return builder.map("bitcast", bits.value, dtype=nearest.dtype)


def _directed(
    nearest: Value, is_negative: Tile, too_small: Tile, too_large: Tile, mode: RoundingMode
) -> Value:
    """`too_small` and `too_large` compare the magnitude of `nearest` with that of the exact result."""
    rounds_away = {RoundingMode.RM: is_negative, RoundingMode.RP: ~is_negative}.get(mode, is_negative & False)
    return _moved(nearest, rounds_away & too_small, ~rounds_away & too_large)


def narrowed(value: Value, dtype: DType, mode: RoundingMode | None) -> Value:
    """Converts a float32 or float64 to a narrower float."""
    builder, x = current(), Tile(value)
    if value.dtype is dtypes.float64 and dtype is not dtypes.float32:
        # Rounding to odd on the way keeps the second rounding from seeing a false tie.
        truncated = narrowed(value, dtypes.float32, RoundingMode.RZ)
        bits = Tile(builder.map("bitcast", truncated, dtype=dtypes.uint32))
        odd = bits | (abs(Tile(truncated)) < abs(x)).astype(dtypes.uint32)
        return narrowed(builder.map("bitcast", odd.value, dtype=dtypes.float32), dtype, mode)
    nearest = builder.cast(value, dtype)
    if mode not in (*DIRECTED, RoundingMode.RA):
        return nearest
    size, exact = abs(Tile(converted(nearest, value.dtype))), abs(x)
    if mode is RoundingMode.RA:
        further = abs(Tile(converted(_moved(nearest, size < exact, exact < 0), value.dtype)))
        return _moved(nearest, (size < exact) & (exact - size == further - exact), exact < 0)
    return _directed(nearest, x < 0, size < exact, ~(size <= exact) & (exact == exact), mode)


def _product_error(x: Tile, y: Tile, product: Tile) -> Tile:
    """x * y - product, by Dekker's splitting into halves whose products are exact."""

    def halves(whole: Tile) -> tuple[Tile, Tile]:
        scaled = whole * (2.0**27 + 1)
        high = scaled - (scaled - whole)
        return high, whole - high

    (a, b), (c, d) = halves(x), halves(y)
    return a * c - product + a * d + b * c + b * d


def _where(condition: Tile, chosen: Operand, otherwise: Operand) -> Tile:
    operands = [condition.value, *(converted(side, dtypes.float64) for side in (chosen, otherwise))]
    return Tile(current().map("select", *aligned(operands)))


def _scaled_excess(kind: str, x: Tile, y: Tile, nearest: Tile) -> Tile:
    """A number with the sign of the exact result less `nearest`.

    Powers of two first bring the operands to where no partial product overflows or underflows.
    """
    big, small = 2.0**300, 2.0**-300
    for_x, for_y = (_where(abs(side) > big, small, _where(abs(side) < small, big, 1.0)) for side in (x, y))
    x, y = x * for_x * for_x, y * for_y * for_y
    if kind == "mul":
        return x * y - nearest * (for_x * for_y) * (for_x * for_y) + _product_error(x, y, x * y)
    if kind == "sqrt":
        nearest = y = nearest * for_x
    else:
        nearest = nearest * (for_x / for_y) * (for_x / for_y)
    return (x - nearest * y - _product_error(nearest, y, nearest * y)) * (y / abs(y))


def directed_arithmetic(kind: str, operands: list[Value], dtype: DType, mode: RoundingMode) -> Value:
    """Rounding twice in one direction equals rounding once, so every type goes through float64."""
    builder = current()
    x, y = (Tile(converted(operand, dtypes.float64)) for operand in (operands[0], operands[-1]))
    if kind == "sub":
        kind, y = "add", -y
    nearest = Tile(builder.map(kind, *(x.value, y.value)[: len(operands)]))
    if kind == "add":
        part = nearest - x
        excess = (x - (nearest - part)) + (y - part)
        if mode is RoundingMode.RM:
            nearest = -(-x - y)  # An exact zero sum is negative in this mode alone.
    else:
        excess = _scaled_excess(kind, x, y, nearest)
    is_finite = (abs(x) < float("inf")) & (abs(y) < float("inf")) & ((y != 0) | (kind != "div"))
    overflowed = is_finite & (abs(nearest) == float("inf"))
    is_negative = Tile(builder.map("bitcast", nearest.value, dtype=dtypes.int64)) < 0
    too_small = (is_negative & (excess < 0)) | (~is_negative & (excess > 0))
    too_large = (is_negative & (excess > 0)) | (~is_negative & (excess < 0)) | overflowed
    wide = _directed(nearest.value, is_negative, too_small & ~overflowed, too_large, mode)
    return wide if dtype is dtypes.float64 else narrowed(wide, dtype, mode)


def from_long_integer(x: Tile, dtype: DType, mode: RoundingMode) -> Value:
    """Converts 64-bit integers, which float64 holds exactly only as the sum of two halves."""
    high, low = (Tile(converted(half, dtypes.float64)) for half in (x >> 32 << 32, x & 0xFFFFFFFF))
    below, above = (
        Tile(directed_arithmetic("add", [high.value, low.value], dtypes.float64, direction))
        for direction in (RoundingMode.RM, RoundingMode.RP)
    )
    if dtype is not dtypes.float64:
        is_odd = Tile(current().map("bitcast", below.value, dtype=dtypes.int64)) & 1 == 1
        return narrowed(_where(is_odd, below, above).value, dtype, mode)
    inner, outer = _where(high < 0, above, below), _where(high < 0, below, above)
    away = _where(2 * (high - below + low) == above - below, outer, high + low)
    choices = {RoundingMode.RM: below, RoundingMode.RP: above, RoundingMode.RZ: inner, RoundingMode.RA: away}
    return choices.get(mode, high + low).value
