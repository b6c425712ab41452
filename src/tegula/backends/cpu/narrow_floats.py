"""Converts between float32 and the bits of narrower floats, rounding to nearest even."""

import math
from typing import NamedTuple

from tegula.backends.cpu.emit import F16, F32, I32, U16, U32, Val
from tegula.backends.cpu.memory import register_type
from tegula.backends.cpu.target import Target
from tegula.compiler import dtypes
from tegula.compiler.dtypes import DType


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


def widen(bits: Val, dtype: DType, target: Target) -> Val:
    if dtype is dtypes.float16 and target.converts_float16:
        return bits.view(F16).to(F32)
    wide = bits.to(U32)
    if dtype in (dtypes.bfloat16, dtypes.tfloat32):
        return (wide << 32 - bits.ty.bits).view(F32)
    if dtype is dtypes.float8_e8m0fnu:
        power = (wide << 23).view(F32)
        power = (power > 2.0**-127).select(power, 2.0**-127)
        # The last code shifts to infinity, which this makes the NaN that it stands for.
        return power.fma(bits.code.const(0, power.ty), power)
    form = _FORMATS[dtype]
    magnitude = wide & (form.sign - 1)
    normal = ((magnitude << 23 - form.mantissa_bits) + (127 - form.bias << 23)).view(F32)
    subnormal = magnitude.to(I32).to(F32) * 2.0 ** (1 - form.bias - form.mantissa_bits)
    value = (magnitude < 1 << form.mantissa_bits).select(subnormal, normal)
    value = (magnitude > form.largest).select(math.nan, value)
    if form.has_infinity:
        value = magnitude.eq(form.overflow).select(math.inf, value)
    return (wide & form.sign).ne(0).select(-value, value)


def narrow(value: Val, dtype: DType, target: Target) -> Val:
    if dtype is dtypes.float16 and target.converts_float16:
        return value.to(F16).view(U16)
    bits, is_nan = value.view(U32), value.ne(value)
    if dtype is dtypes.bfloat16:
        code = is_nan.select(0x7FC0, _rounded(bits, 16))
    elif dtype is dtypes.tfloat32:
        code = is_nan.select(0x7FC00000, _rounded(bits, 13) << 13)
    elif dtype is dtypes.float8_e8m0fnu:
        exponent = (bits < 3 << 21).select(0, (bits + (1 << 22)) >> 23)
        code = (value > 0.0).select(exponent.at_most(255), 255)
    else:
        code = _encoded(value, _FORMATS[dtype])
    return code.to(register_type(dtype))


def _rounded(bits: Val, dropped: int) -> Val:
    return (bits + ((bits >> dropped & 1) + ((1 << dropped - 1) - 1))) >> dropped


def _encoded(value: Val, form: _Format) -> Val:
    magnitude = value.intrinsic("fabs")
    normal = _rounded(magnitude.view(U32), 23 - form.mantissa_bits) - (127 - form.bias << form.mantissa_bits)
    # Adding a number whose last place is the smallest subnormal makes the hardware round.
    anchor = value.code.const(2.0 ** (24 - form.bias - form.mantissa_bits), F32)
    subnormal = (magnitude + anchor).view(U32) - anchor.view(U32)
    code = (magnitude < 2.0 ** (1 - form.bias)).select(subnormal, normal).at_most(form.overflow)
    code = value.ne(value).select(form.nan, code)
    if not form.sign:
        return (value < 0.0).select(form.nan, code)
    return (value.view(I32) < 0).select(code | form.sign, code)
