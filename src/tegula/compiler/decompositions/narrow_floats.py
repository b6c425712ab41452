"""Converts between float32 and narrower floats with integer ops, rounding to nearest even."""

import math
from typing import NamedTuple

from tegula.compiler import dtypes
from tegula.compiler.decompositions.element import E
from tegula.compiler.dtypes import DType, float32, int32, uint32


class _Format(NamedTuple):
    mantissa_bits: int
    bias: int
    largest: int
    """The code of the largest finite magnitude."""
    overflow: int
    nan: int
    sign: int

    @property
    def has_infinity(self) -> bool:
        return self.overflow not in (self.largest, self.nan)


_FORMATS = {
    dtypes.float16: _Format(10, 15, 0x7BFF, 0x7C00, 0x7E00, 0x8000),
    dtypes.float8_e5m2: _Format(2, 15, 0x7B, 0x7C, 0x7E, 0x80),
    dtypes.float8_e4m3fn: _Format(3, 7, 0x7E, 0x7F, 0x7F, 0x80),
    dtypes.float8_e5m3fnu: _Format(3, 15, 0xFE, 0xFF, 0xFF, 0),
    dtypes.float4_e2m1fn: _Format(1, 1, 0x7, 0x7, 0x0, 0x8),
}


def cast(x: E, dtype: DType) -> E:
    """One of the two types is float32."""
    if dtype is float32:
        return _widened(x.view(dtypes.unsigned_like(x.dtype)).to(uint32), x.dtype)
    return _narrowed(x, dtype).to(dtypes.unsigned_like(dtype)).view(dtype)


def _widened(code: E, dtype: DType) -> E:
    if dtype in (dtypes.bfloat16, dtypes.tfloat32):
        return (code << 32 - dtype.bitwidth).view(float32)
    if dtype is dtypes.float8_e8m0fnu:
        power = (code << 23).view(float32)
        power = power.like(2.0**-127).where(power > 2.0**-127, power)
        # The last code shifts to infinity, which the product makes the NaN that it stands for.
        return power.where(code.eq(255), math.nan) if code.flushes_subnormals else power.fma(0, power)
    form = _FORMATS[dtype]
    magnitude = code & (form.sign - 1)
    normal = ((magnitude << 23 - form.mantissa_bits) + (127 - form.bias << 23)).view(float32)
    subnormal = magnitude.to(int32).to(float32) * 2.0 ** (1 - form.bias - form.mantissa_bits)
    value = normal.where(magnitude < 1 << form.mantissa_bits, subnormal)
    value = value.where(magnitude > form.largest, math.nan)
    if form.has_infinity:
        value = value.where(magnitude.eq(form.overflow), math.inf)
    return value.where((code & form.sign).ne(0), -value)


def _narrowed(x: E, dtype: DType) -> E:
    bits = x.view(uint32)
    if dtype is dtypes.bfloat16:
        return _rounded(bits, 16).where(x.ne(x), 0x7FC0)
    if dtype is dtypes.tfloat32:
        return (_rounded(bits, 13) << 13).where(x.ne(x), 0x7FC00000)
    if dtype is dtypes.float8_e8m0fnu:
        exponent = ((bits + (1 << 22)) >> 23).where(bits < 3 << 21, 0)
        return bits.like(255).where(x > 0, exponent.at_most(255))
    form, magnitude = _FORMATS[dtype], x.abs()
    normal = _rounded(magnitude.view(uint32), 23 - form.mantissa_bits) - (
        127 - form.bias << form.mantissa_bits
    )
    # Adding a number whose last place is the smallest subnormal makes the hardware round.
    anchor = x.like(2.0 ** (24 - form.bias - form.mantissa_bits))
    subnormal = (magnitude + anchor).view(uint32) - anchor.view(uint32)
    code = normal.where(magnitude < 2.0 ** (1 - form.bias), subnormal).at_most(form.overflow)
    code = code.where(x.ne(x), form.nan)
    return code.where(x.view(int32) < 0, code | form.sign) if form.sign else code.where(x < 0, form.nan)


def _rounded(bits: E, dropped: int) -> E:
    return (bits + ((bits >> dropped & 1) + ((1 << dropped - 1) - 1))) >> dropped
