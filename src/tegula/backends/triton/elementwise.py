"""Elementwise ops as Triton expressions, with the meaning that `compiler.semantics` gives them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tegula.backends.triton.tiles import Tile, TritonWriter, constant, held_dtype, type_name
from tegula.compiler import dtypes, semantics
from tegula.compiler.dtypes import DType

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_FUNCTIONS = {
    "min": "tl.minimum",
    "max": "tl.maximum",
    "floor": "tl.floor",
    "ceil": "tl.ceil",
    "fma": "tl.fma",
    "select": "tl.where",
    "rint": "libdevice.nearbyint",
    # Triton's own exp, sin and so on are the hardware's approximations.
    **{name: f"libdevice.{name}" for name in semantics.TRANSCENDENTALS if name != "exp2_flush"},
}
# The bits of the mantissa and the bias; then the codes of overflow, NaN and the sign.
_ENCODINGS = {
    dtypes.float8_e5m2: (2, 15, 0x7C, 0x7E, 0x80),
    dtypes.float8_e4m3fn: (3, 7, 0x7F, 0x7F, 0x80),
    dtypes.float8_e5m3fnu: (3, 15, 0xFF, 0xFF, 0),
    dtypes.float4_e2m1fn: (1, 1, 0x7, 0x0, 0x8),
}
# The same two; then the codes of the largest number, infinity and the sign.
_DECODINGS = {
    dtypes.float8_e5m2: (2, 15, 0x7B, 0x7C, 0x80),
    dtypes.float8_e4m3fn: (3, 7, 0x7E, -1, 0x80),
    dtypes.float8_e5m3fnu: (3, 15, 0xFE, -1, 0),
    dtypes.float4_e2m1fn: (1, 1, 0x7, -1, 0x8),
}


def combine(code: TritonWriter, text: str, dtype: DType, *operands: Tile) -> Tile:
    """Names an expression of `operands`, which Triton broadcasts against each other."""
    shape = max((x.shape for x in operands), key=len)
    return Tile(code.let(text), dtype, shape, np.broadcast_shapes(*(x.actual for x in operands)))


def apply(code: TritonWriter, kind: str, *operands: Tile | int, dtype: DType | None = None) -> Tile:
    """A Python integer takes the type of the last tile among the operands."""
    model = next(x for x in reversed(operands) if isinstance(x, Tile))
    tiles = [x if isinstance(x, Tile) else constant(x, model.dtype) for x in operands]
    dtype = dtype or (dtypes.bool_ if kind in _COMPARISONS else model.dtype)
    if kind == "exp2_flush" and dtype is dtypes.float32 and code.vendor == "nvidia":
        return combine(code, f"hardware_exp2({model})", dtype, model)
    return combine(code, _expression(kind, tiles, dtype), dtype, *tiles)


def cast(code: TritonWriter, x: Tile, dtype: DType) -> Tile:
    return x if x.dtype is dtype else apply(code, "cast", x, dtype=dtype)


def bitcast(code: TritonWriter, x: Tile, dtype: DType) -> Tile:
    return x if x.dtype is dtype else apply(code, "bitcast", x, dtype=dtype)


def _bare(x: Tile, other: Tile) -> str:
    """A literal adopts the other operand's type, which for these types changes no value."""
    if x.number is None or other.number is not None:
        return x.text
    is_plain = x.dtype is dtypes.float32 and math.isfinite(x.number) and abs(x.number) > 1e-30
    return repr(x.number) if is_plain or x.dtype in (dtypes.int32, dtypes.int64) else x.text


def _expression(kind: str, operands: Sequence[Tile], dtype: DType) -> str:
    x, y = operands[0], operands[-1]
    if kind == "mul" and dtype is dtypes.float32 and len(x.actual) == 3 and 1 in x.actual and 1 in y.actual:
        # Triton turns a sum of such outer products into a dot in tfloat32.
        return f"tl.fma({x}, {y}, {constant(-0.0, dtype)})"
    if symbol := _OPERATORS.get(kind) or _COMPARISONS.get(kind):
        return f"{_bare(x, y)} {symbol} {_bare(y, x)}"
    if kind in _FUNCTIONS:
        return f"{_FUNCTIONS[kind]}({', '.join(map(str, operands))})"
    match kind:
        case "cast":
            return _cast(x, dtype)
        case "bitcast":
            return f"{x}.to({type_name(dtype)}, bitcast={dtypes.bool_ not in (x.dtype, dtype)})"
        case "neg":
            return f"{x} * -1.0" if dtype.is_float else f"-{x}"
        case "abs":
            return f"tl.abs({x})"
        case "div":
            return f"tl.div_rn({x}, {y})" if dtype is dtypes.float32 else f"{x} / {y}"
        case "sqrt":
            return f"tl.sqrt_rn({x})" if dtype is dtypes.float32 else f"tl.sqrt({x})"
        case "exp2_flush":
            return f"tl.where({x} < -126, 0.0, libdevice.exp2({x}))"
        case "mod" if dtype.is_float:
            return f"float_remainder({x}, {y})"
        case "shl" | "shr":
            return _shift(kind, x, y)
    quotient, remainder = _divide(x, y)
    rounded_up = f"({quotient}) + (({remainder}) != 0).to({type_name(dtype)})"
    return {"floordiv": quotient, "mod": remainder, "ceildiv": rounded_up}[kind]


def _cast(x: Tile, dtype: DType) -> str:
    if dtype is dtypes.tfloat32:
        return f"to_tfloat32({x})"
    if dtypes.float8_e8m0fnu in (x.dtype, dtype):
        return f"from_exponent({x})" if dtype is dtypes.float32 else f"to_exponent({x})"
    if dtype in _ENCODINGS:
        return f"to_small_float({x}, {', '.join(map(str, _ENCODINGS[dtype]))})"
    if x.dtype in _DECODINGS:
        return f"from_small_float({x}, {', '.join(map(str, _DECODINGS[x.dtype]))})"
    if x.dtype.is_float and dtype.is_integer:
        return f"saturate({x}, {type_name(dtype)}, {dtype.limits[0]}, {dtype.limits[1]})"
    return x.text if held_dtype(x.dtype) is dtype else f"{x}.to({type_name(dtype)})"


def _shift(kind: str, x: Tile, count: Tile) -> str:
    symbol, width = "<<" if kind == "shl" else ">>", x.dtype.bitwidth
    if count.number is not None and 0 <= count.number < width:
        return f"{x} {symbol} {_bare(count, x)}"
    inside = f"{count}.to({type_name(dtypes.unsigned_like(x.dtype))}) < {width}"
    if kind == "shr" and x.dtype.kind == "int":
        return f"{x} >> tl.where({inside}, {count}, {width - 1})"
    return f"tl.where({inside}, {x} {symbol} {count}, 0)"


def _divide(x: Tile, y: Tile) -> tuple[str, str]:
    known = y.number
    if known is not None and known > 0 and known & (known - 1) == 0:
        places, low_bits = (constant(number, x.dtype) for number in (known.bit_length() - 1, known - 1))
        return f"{x} >> {_bare(places, x)}", f"{x} & {_bare(low_bits, x)}"
    if known is not None and known > 0 and x.dtype.kind == "int":
        quotient = f"divide_by_positive({x}, {y})"
        return quotient, f"{x} - {quotient} * {_bare(y, x)}"
    family = "floor" if x.dtype.kind == "int" else "unsigned"
    return f"{family}_divide({x}, {y})", f"{family}_remainder({x}, {y})"
