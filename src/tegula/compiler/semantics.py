"""What each elementwise op means, in NumPy. Constant folding and the interpreter share it.

Every op is total: integers wrap, division by zero gives zero (a separate check reports it),
shifts past the width shift everything out, and casts to integers saturate, with NaN as zero.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tegula.compiler import dtypes
from tegula.compiler.dtypes import DType

Array = NDArray[Any]

CHAINED_DEPTH = 32
"""On the host a deeper `mma` sums from zero, and so rounds its accumulator only once."""


def _in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *xs: np.asarray(function(*(x.astype(np.float64) for x in xs))).astype(xs[0].dtype)


def _ceildiv(x: Array, y: Array) -> Any:
    return x // y + (x % y != 0).astype(x.dtype)


COMPARISONS: dict[str, Callable[..., Any]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
}
TRANSCENDENTALS: dict[str, Callable[..., Any]] = {
    "exp": np.exp,
    "exp2": np.exp2,
    "exp2_flush": lambda x: np.where(x < -126, 0, np.exp2(x)),
    "log": np.log,
    "log2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "pow": np.power,
    "atan2": np.arctan2,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "ceildiv": _ceildiv,
    "mod": np.mod,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "rint": np.rint,
    "fma": _in_float64(lambda x, y, z: x * y + z),
    "select": np.where,
    **COMPARISONS,
    **{name: _in_float64(function) for name, function in TRANSCENDENTALS.items()},
}
ELEMENTWISE = frozenset({*_FUNCTIONS, "cast", "bitcast"})


def evaluate(kind: str, operands: list[Array], dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        if kind == "cast":
            return convert(operands[0], dtype)
        if kind == "bitcast":
            return operands[0].view(dtype.numpy)
        return np.asarray(_FUNCTIONS[kind](*operands))


def convert(x: Array, dtype: DType) -> Array:
    if dtype is dtypes.tfloat32:
        wide = x.astype(np.float32)
        bits = wide.view(np.uint32).astype(np.uint64)
        rounded = np.asarray((bits + 0xFFF + (bits >> 13 & 1)) >> 13 << 13).astype(np.uint32)
        return np.where(np.isnan(wide), np.float32("nan"), rounded.view(np.float32))
    if dtype.is_integer and x.dtype.kind == "f":
        low, high = dtype.limits
        too_high = x >= float(high + 1)
        inside = np.where(too_high | np.isnan(x), 0, np.maximum(x, low)).astype(dtype.numpy)
        return np.where(too_high, dtype.numpy.type(high), inside)
    return x.astype(dtype.numpy)


def literal(number: Any, dtype: DType) -> Array:
    """A Python number as an element of `dtype`. Integers wrap."""
    if dtype.is_integer and isinstance(number, int):
        return np.array(number % (1 << 64), np.uint64).astype(dtype.numpy)
    with np.errstate(all="ignore"):
        return convert(np.array(number, np.float64), dtype)
