"""Vector exp, log and their relatives, as inline polynomials. The rare rest go to the C library."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tegula.backends.cpu.emit import F32, F64, I32, Ty, Val, concatenate

# Constants split so that the first part times a small integer is exact.
_LN2_PARTS = {32: (0.693359375, -2.1219444005469057e-4), 64: (0.6931471803691238, 1.9082149292705877e-10)}
_HALF_PI_PARTS = (1.5707963267341256, 6.077100506506192e-11)
_LARGEST_REDUCED_ANGLE = 1e6


def evaluate(kind: str, *operands: Val) -> Val:
    inline = _ANY_WIDTH.get(kind) or (_FLOAT32.get(kind) if operands[0].ty.bits == 32 else None)
    return inline(*operands) if inline else _from_library(kind, *operands)


def _from_library(name: str, *operands: Val) -> Val:
    def each_lane(*vectors: Val) -> Val:
        code, ty = vectors[0].code, vectors[0].ty
        lanes = ([vector.pick([lane]).to(F64) for vector in vectors] for lane in range(ty.lanes))
        return concatenate([code.call(name, F64, *scalars).to(ty) for scalars in lanes])

    code = operands[0].code
    alike = code.alike(*operands)
    return code.outlined(f"lanes.{name}", alike[0].ty, each_lane, *alike)


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> tuple[float, ...]:
    """Interpolation at Chebyshev points, which is within a hair of the best polynomial."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return tuple(series.convert(kind=np.polynomial.Polynomial).coef)


def _polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    total = x.code.const(coefficients[-1], x.ty)
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _layout(x: Val) -> tuple[int, int, Ty]:
    """Mantissa bits, exponent bias, and the integer type of the same size."""
    mantissa, bias = (23, 127) if x.ty.bits == 32 else (52, 1023)
    return mantissa, bias, Ty("i", x.ty.bits)


def _nearest(x: Val, factor: float) -> tuple[Val, Val]:
    """The integer nearest to `x * factor`, as a float and as an integer."""
    mantissa, _, integer = _layout(x)
    anchor = x.code.const(1.5 * 2.0**mantissa, x.ty)
    shifted = x.fma(factor, anchor)
    return shifted - anchor, shifted.view(integer) - anchor.view(integer)


def _exp_tail(r: float) -> float:
    return sum(r**k / math.factorial(k + 2) for k in range(16))


def _scaled_exp(r: Val, power: Val) -> Val:
    """exp(r) * 2**power, for small r. Two factors reach both the subnormals and infinity."""
    mantissa, bias, _ = _layout(r)
    tail = (
        _fit(_exp_tail, -0.35, 0.35, 4) if r.ty.bits == 32 else [1 / math.factorial(k) for k in range(2, 14)]
    )
    half = power >> 1
    factors = [((part + bias) << mantissa).view(r.ty) for part in (half, power - half)]
    return _polynomial(r, [1.0, 1.0, *tail]) * factors[0] * factors[1]


def _exp(x: Val) -> Val:
    reach = 105.0 if x.ty.bits == 32 else 750.0
    x = x.at_least(-reach).at_most(reach)
    whole, power = _nearest(x, 1 / math.log(2))
    high, low = _LN2_PARTS[x.ty.bits]
    return _scaled_exp(whole.fma(-low, whole.fma(-high, x)), power)


def _exp2(x: Val) -> Val:
    reach = 152.0 if x.ty.bits == 32 else 1080.0
    x = x.at_least(-reach).at_most(reach)
    whole, power = _nearest(x, 1.0)
    return _scaled_exp((x - whole) * math.log(2), power)


def _exp2_slope(r: float) -> float:
    return math.expm1(r * math.log(2)) / r


def _exp2_flush(x: Val) -> Val:
    """One factor is enough when subnormal results may be zero."""
    x = x.at_least(-127.0).at_most(128.0)
    whole = x.intrinsic("floor")
    factor = ((whole + (1.5 * 2.0**23 + 127)).view(I32) << 23).view(F32)
    return _polynomial(x - whole, [1.0, *_fit(_exp2_slope, 0.0, 1.0, 5)]) * factor


def _logarithm(x: Val, combine: Callable[[Val, Val], Val]) -> Val:
    """`combine` takes e and log(m), where x = m * 2**e and m is near 1."""
    mantissa, bias, integer = _layout(x)
    is_subnormal = x < 2.0 ** (1 - bias)
    bits = is_subnormal.select(x * 2.0**mantissa, x).view(integer)
    power = (bits - x.code.const(math.sqrt(0.5), x.ty).view(integer)) >> mantissa
    f = (bits - (power << mantissa)).view(x.ty) - 1.0
    s = f / (f + 2.0)
    series = _polynomial(s * s, [0.0, *(2 / (2 * k + 1) for k in range(1, 5 if x.ty.bits == 32 else 11))])
    exponent = is_subnormal.select(power - mantissa, power).to(I32).to(x.ty)
    result = combine(exponent, s.fma(series - f, f))
    result = (x < math.inf).select(result, x)
    return (x <= 0.0).select(x.eq(0.0).select(x.code.const(-math.inf, x.ty), math.nan), result)


def _log(x: Val) -> Val:
    high, low = _LN2_PARTS[x.ty.bits]
    return _logarithm(x, lambda exponent, rest: exponent.fma(high, exponent.fma(low, rest)))


def _log2(x: Val) -> Val:
    return _logarithm(x, lambda exponent, rest: rest.fma(1 / math.log(2), exponent))


def _tanh_tail(square: float) -> float:
    return (math.tanh(math.sqrt(square)) / math.sqrt(square) - 1) / square


def _tanh(x: Val) -> Val:
    size, square = x.intrinsic("fabs"), x * x
    near = (size * square).fma(_polynomial(square, _fit(_tanh_tail, 0.0, 0.4, 5)), size)
    far = 1.0 - 2.0 / (_exp(size + size) + 1.0)
    return (square < 0.4).select(near, far).intrinsic("copysign", x)


def _erf_tail(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square) - 1


def _log_erfc(past_one: float) -> float:
    return math.log(math.erfc(past_one + 1))


def _erf(x: Val) -> Val:
    size, square = x.intrinsic("fabs"), x * x
    near = size.fma(_polynomial(square, _fit(_erf_tail, 0.0, 1.0, 6)), size)
    far = 1.0 - _exp(_polynomial(size.at_most(4.0) - 1.0, _fit(_log_erfc, 0.0, 3.0, 8)))
    return (size < 1.0).select(near, far).intrinsic("copysign", x)


def _circular(name: str, x: Val) -> Val:
    def reduced() -> Val:
        wide = x.to(F64)
        whole, turns = _nearest(wide, 2 / math.pi)
        r = whole.fma(-_HALF_PI_PARTS[1], whole.fma(-_HALF_PI_PARTS[0], wide)).to(F32)
        quarter, square = turns.to(I32) + (name == "cos"), r * r
        sine = r * _polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in range(5)])
        cosine = _polynomial(square, [(-1) ** k / math.factorial(2 * k) for k in range(6)])
        odd = (quarter & 1).ne(0)
        if name == "tan":
            return odd.select(-cosine, sine) / odd.select(sine, cosine)
        value = odd.select(cosine, sine)
        return (quarter & 2).ne(0).select(-value, value)

    moderate = x.intrinsic("fabs") < _LARGEST_REDUCED_ANGLE
    result = reduced()
    return x.code.either(
        moderate.all(), lambda: result, lambda: moderate.select(result, _from_library(name, x)), likely=True
    )


def _sinh(x: Val) -> Val:
    growth = _exp(x.to(F64))
    return (x.intrinsic("fabs") < 1e-4).select(x, ((growth - 1.0 / growth) * 0.5).to(F32))


def _cosh(x: Val) -> Val:
    growth = _exp(x.to(F64))
    return ((growth + 1.0 / growth) * 0.5).to(F32)


def _pow(x: Val, y: Val) -> Val:
    size = x.intrinsic("fabs")
    result = (size.eq(1.0) & y.eq(y)).select(1.0, _exp(_log(size.to(F64)) * y.to(F64)).to(F32))
    is_whole = y.intrinsic("floor").eq(y)
    is_odd = is_whole & (y * 0.5).intrinsic("floor").ne(y * 0.5)
    result = is_odd.select(result.intrinsic("copysign", x), result)
    result = ((x < 0.0) & (x > -math.inf) & ~is_whole).select(math.nan, result)
    return (y.eq(0.0) | x.eq(1.0)).select(1.0, result)


def _atan_ratio(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def _atan2(y: Val, x: Val) -> Val:
    rise, run = y.intrinsic("fabs"), x.intrinsic("fabs")
    is_steep = rise > run
    ratio = is_steep.select(run, rise) / is_steep.select(rise, run)
    ratio = rise.eq(run).select(rise.ne(0.0).to(F32), ratio)
    angle = ratio * _polynomial(ratio * ratio, _fit(_atan_ratio, 0.0, 1.0, 9))
    angle = is_steep.select(math.pi / 2 - angle, angle)
    return (x.view(I32) < 0).select(math.pi - angle, angle).intrinsic("copysign", y)


_ANY_WIDTH: dict[str, Callable[..., Val]] = {"exp": _exp, "exp2": _exp2, "log": _log, "log2": _log2}
_FLOAT32: dict[str, Callable[..., Val]] = {
    "exp2_flush": _exp2_flush,
    "tanh": _tanh,
    "erf": _erf,
    "sinh": _sinh,
    "cosh": _cosh,
    "pow": _pow,
    "atan2": _atan2,
    **{name: functools.partial(_circular, name) for name in ("sin", "cos", "tan")},
}
