"""Directed rounding and flushing, built from round-to-nearest so that the host's mode is never touched.

The nearest result is computed with the sign of its error, and then moved by one place if need be.
"""

from tegula.compiler import dtypes
from tegula.compiler.builder import current
from tegula.compiler.dtypes import DType
from tegula.compiler.errors import TileTypeError
from tegula.compiler.ir import Value
from tegula.tile.core import Tile, converted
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
    elif kind == "mul":
        excess = _product_error(x, y, nearest)
    else:
        factor = nearest if kind == "sqrt" else y
        back = nearest * factor
        excess = (x - back - _product_error(nearest, factor, back)) * (factor / abs(factor))
    is_finite = (abs(x) < float("inf")) & (abs(y) < float("inf")) & ((y != 0) | (kind != "div"))
    overflowed = is_finite & (abs(nearest) == float("inf"))
    is_negative = nearest < 0
    too_small = (is_negative & (excess < 0)) | (~is_negative & (excess > 0))
    too_large = (is_negative & (excess > 0)) | (~is_negative & (excess < 0)) | overflowed
    wide = _directed(nearest.value, is_negative, too_small & ~overflowed, too_large, mode)
    return wide if dtype is dtypes.float64 else narrowed(wide, dtype, mode)
