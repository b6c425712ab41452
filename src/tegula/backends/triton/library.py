"""Triton functions whose text is copied into the kernels that call them. Python never calls them here."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import triton.language as tl
    from triton.language.extra import libdevice


def add_up(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


def greater(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


def lesser(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b)


def merge_bits(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


def floor_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Triton's // truncates, and is undefined for zero and for the least number over -1."""
    is_special = (y == 0) | (y == -1)
    divisor = tl.where(is_special, tl.full((), 1, y.dtype), y)
    remainder = x % divisor
    rounded_up = (remainder != 0) & ((remainder ^ y) < 0)
    return tl.where(is_special, x * y, x // divisor - rounded_up.to(x.dtype))


def floor_remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    remainder = x % tl.where((y == 0) | (y == -1), tl.full((), 1, y.dtype), y)
    return tl.where((remainder != 0) & ((remainder ^ y) < 0), remainder + y, remainder)


def divide_by_positive(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Triton's // never sees a negative x, for which it would wrongly take neighbours' quotients as equal."""
    sign = x >> (x.dtype.primitive_bitwidth - 1)
    return ((x ^ sign) // y) ^ sign


def unsigned_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(y == 0, y, x // tl.maximum(y, tl.full((), 1, y.dtype)))


def unsigned_remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x % tl.maximum(y, tl.full((), 1, y.dtype))


def float_remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """It has the sign of y, as in Python."""
    remainder = libdevice.fmod(x, y)
    adjusted = tl.where((remainder < 0) != (y < 0), remainder + y, remainder)
    return tl.where(remainder == 0, libdevice.copysign(remainder, y), adjusted)


def hardware_exp2(x: tl.tensor) -> tl.tensor:
    """NVIDIA's instruction, which is within 2 ULP and gives zero in place of a subnormal."""
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


def saturate(x: tl.tensor, dtype: tl.constexpr, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    """A float as an integer, with NaN as zero."""
    is_high = x >= tl.full((), high + 1.0, x.dtype)
    inside = tl.where(is_high | (x != x), 0.0, tl.maximum(x, tl.full((), low + 0.0, x.dtype)))
    return tl.where(is_high, tl.full((), high, dtype), inside.to(dtype))


def drop_bits(bits: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """Shifts right, rounding to nearest even."""
    return (bits + ((bits >> count) & 1) + ((1 << (count - 1)) - 1)) >> count


def to_tfloat32(x: tl.tensor) -> tl.tensor:
    rounded = drop_bits(x.to(tl.uint32, bitcast=True), 13) << 13
    return tl.where(x != x, float("nan"), rounded.to(tl.float32, bitcast=True))


def to_exponent(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.uint32, bitcast=True)
    exponent = tl.where(bits < (3 << 21), 0, (bits + (1 << 22)) >> 23)
    return tl.where((x > 0) & (exponent < 255), exponent, 255).to(tl.uint8)


def from_exponent(code: tl.tensor) -> tl.tensor:
    bits = tl.maximum(code.to(tl.int32) << 23, 1 << 22)
    return tl.where(code == 255, float("nan"), bits.to(tl.float32, bitcast=True))


def to_small_float(
    x: tl.tensor,
    mantissa: tl.constexpr,
    bias: tl.constexpr,
    overflow: tl.constexpr,
    nan: tl.constexpr,
    sign: tl.constexpr,
) -> tl.tensor:
    magnitude = tl.abs(x)
    normal = drop_bits(magnitude.to(tl.int32, bitcast=True), 23 - mantissa) - ((127 - bias) << mantissa)
    # Adding a number whose last place is the smallest subnormal makes the hardware round.
    anchor = tl.full((), (151 - bias - mantissa) << 23, tl.int32)
    subnormal = (magnitude + anchor.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - anchor
    code = tl.minimum(tl.where(magnitude < 2.0 / (1 << bias), subnormal, normal), overflow)
    code = tl.where(x != x, nan, code)
    code = tl.where(x.to(tl.int32, bitcast=True) < 0, code | sign, code)
    if sign == 0:
        code = tl.where(x < 0, nan, code)
    return code.to(tl.uint8)


def from_small_float(
    code: tl.tensor,
    mantissa: tl.constexpr,
    bias: tl.constexpr,
    largest: tl.constexpr,
    infinity: tl.constexpr,
    sign: tl.constexpr,
) -> tl.tensor:
    magnitude = code.to(tl.int32) & (sign - 1)
    normal = ((magnitude << (23 - mantissa)) + ((127 - bias) << 23)).to(tl.float32, bitcast=True)
    subnormal = magnitude.to(tl.float32) * (2.0 / (1 << (bias + mantissa)))
    value = tl.where(magnitude < (1 << mantissa), subnormal, normal)
    value = tl.where(magnitude == infinity, float("inf"), tl.where(magnitude > largest, float("nan"), value))
    return tl.where((code & sign) != 0, value * -1.0, value)


def count_turns(start: tl.tensor, stop: tl.tensor, step: tl.tensor) -> tl.tensor:
    """The length of a range, where no step of the sum can overflow."""
    first, last, stride = start.to(tl.int64), stop.to(tl.int64), step.to(tl.int64)
    distance = tl.where(step > 0, last - first, first - last).to(tl.uint64)
    size = tl.where(step > 0, stride, -stride).to(tl.uint64)
    is_running = ((step > 0) & (start < stop)) | ((step < 0) & (stop < start))
    return tl.where(is_running, (unsigned_divide(distance - 1, size) + 1).to(tl.int64), 0)


def in_bands(block: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Visits each matrix of blocks in bands of 8 rows, so that blocks that run together share operands."""
    place = block % (rows * columns)
    top = place // columns // 8 * 8
    height, along = tl.minimum(rows - top, 8), place - top * columns
    return block - place + (top + along % height) * columns + along // height


def report(word: tl.tensor, block: tl.tensor, part: tl.tensor) -> None:
    """The block's number is the high half of every word, so the first block wins them all without a lock."""
    tl.atomic_min(word, (block.to(tl.int64) << 32) | part.to(tl.uint32).to(tl.int64), sem="relaxed")
