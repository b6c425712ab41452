"""exp, log and their relatives within 4 ULP, in float32 and float64.

WGSL's own have looser bounds or none. These do not count on a fused multiply-add, which it does not promise.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
from numpy.polynomial import polynomial

from tegula.backends.wgpu import terms
from tegula.backends.wgpu.code import ShaderWriter
from tegula.backends.wgpu.terms import Term, Variable, copy_sign
from tegula.compiler import dtypes
from tegula.compiler.dtypes import DType

# The first part times a small integer is exact.
_LN2_PARTS = {32: (0.693359375, -2.1219444005469057e-4), 64: (0.6931471803691238, 1.9082149292705877e-10)}

Pair = tuple[Term, Term]
"""A number of twice the precision, as a sum."""


def evaluate(kind: str, *operands: Term) -> Term:
    outer, dtype = operands[0].code, operands[0].dtype
    name, type_name = f"{kind}_{dtype}", terms.type_name(dtype)
    if name not in outer.definitions:
        code = ShaderWriter(outer.target, outer.definitions)
        params = [Term(code, letter, dtype) for letter in "ab"[: len(operands)]]
        code.line(f"return {_FUNCTIONS[kind](*params)};")
        header = f"fn {name}({', '.join(f'{param}: {type_name}' for param in params)}) -> {type_name} {{"
        outer.definitions[name] = "\n".join([header, *code.lines, "}"])
    return operands[0].made(f"{name}({', '.join(map(str, operands))})")


def _by_width(x: Term, single: int, double: int) -> int:
    return single if x.dtype is dtypes.float32 else double


def _layout(x: Term) -> tuple[int, int, DType]:
    """Mantissa bits, exponent bias, and the integer type of the same size."""
    return (23, 127, dtypes.int32) if x.dtype is dtypes.float32 else (52, 1023, dtypes.int64)


def _polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    code, (highest, *rest) = x.code, (x.like(float(number)) for number in reversed(coefficients))
    if x.dtype is dtypes.float32:
        text = functools.reduce(lambda total, number: f"fma({total}, {x}, {number})", rest, highest.text)
        return x.made(f"kept({text})")
    total, table = Variable(highest), code.var(f"array({', '.join(map(str, rest))})")
    with code.count(f"{len(rest)}u + hidden_zero") as place:
        total.set(terms.apply("fma", total.get(), x, x.made(f"{table}[{place}]")))
    return total.get()


def _inverse_factorials(start: int, stop: int, step: int = 1) -> list[float]:
    return [1 / math.factorial(k) for k in range(start, stop, step)]


def _power_of_two(power: Term, model: Term) -> Term:
    mantissa, bias, integer = _layout(model)
    bits: Term = (power + bias).to(integer) << mantissa
    return bits.view(model.dtype)


def _scaled(x: Term, power: Term) -> Term:
    """x * 2**power, for x near 1. Subnormal results are built from bits, since adapters flush them."""
    mantissa, bias, integer = _layout(x)
    half = power >> 1
    normal: Term = x * _power_of_two(half, x) * _power_of_two(power - half, x)
    units = x * _power_of_two((power + (bias - 1 + mantissa)).at_least(-3).at_most(mantissa + 3), x)
    subnormal = terms.apply("rint", units).to(integer).view(x.dtype)
    return normal.where(units < 2.0**mantissa, subnormal)


def _split(x: Term) -> tuple[Term, Term]:
    """m and e, where a positive x is m * 2**e, with m from sqrt(1/2) to sqrt(2)."""
    mantissa, bias, integer = _layout(x)
    is_subnormal = x.view(integer) < 1 << mantissa
    bits = x.where(is_subnormal, x.view(integer).to(x.dtype)).view(integer)
    power = (bits - x.like(math.sqrt(0.5)).view(integer)) >> mantissa
    exponent = power.to(dtypes.int32)
    return (bits - (power << mantissa)).view(x.dtype), exponent.where(
        is_subnormal, exponent - (bias - 1 + mantissa)
    )


def _small_exp(r: Term) -> Term:
    return _polynomial(r, _inverse_factorials(0, _by_width(r, 8, 14)))


def _exp_parts(x: Term, correction: Term | None = None) -> tuple[Term, Term]:
    reach, (high, low) = _by_width(x, 105, 750), _LN2_PARTS[x.dtype.bitwidth]
    x = x.at_least(-reach).at_most(reach)
    whole = terms.apply("rint", x * (1 / math.log(2)))
    rest = whole * -low if correction is None else correction - whole * low
    return _small_exp(x - whole * high + rest), whole.to(dtypes.int32)


def _exp(x: Term) -> Term:
    return _scaled(*_exp_parts(x)).where(x.ne(x), x)


def _exp2(x: Term) -> Term:
    reach = _by_width(x, 152, 1080)
    near = x.at_least(-reach).at_most(reach)
    whole = terms.apply("rint", near)
    return _scaled(_small_exp((near - whole) * math.log(2)), whole.to(dtypes.int32)).where(x.ne(x), x)


def _exp2_flush(x: Term) -> Term:
    return _exp2(x).where(x < -126, 0)


def _logarithm(x: Term, combine: Callable[[Term, Term], Term]) -> Term:
    """`combine` takes e and log(m), where x = m * 2**e and m is near 1."""
    m, exponent = _split(x)
    f = m - 1
    s = f / (f + 2)
    series = _polynomial(s * s, [0, *(2 / (2 * k + 1) for k in range(1, _by_width(x, 5, 11)))])
    result = combine(exponent.to(x.dtype), s * (series - f) + f)
    return result.where(~(x < math.inf), x).where(x < 0, math.nan).where(x.eq(0), -math.inf)


def _log(x: Term) -> Term:
    high, low = _LN2_PARTS[x.dtype.bitwidth]
    return _logarithm(x, lambda exponent, rest: exponent * high + (exponent * low + rest))


def _log2(x: Term) -> Term:
    return _logarithm(x, lambda exponent, rest: rest * (1 / math.log(2)) + exponent)


def _odd_series(x: Term, tail: Sequence[float]) -> Term:
    """x + tail[0] * x**3 + ..., which is x itself, even if subnormal, where the rest is too small to see."""
    square = x * x
    total: Term = x + x * square * _polynomial(square, tail)
    return total.where(square < 1e-30, x)


def _half_exp(x: Term) -> Term:
    size, power = _exp_parts(abs(x))
    return _scaled(size, power - 1).where(x.ne(x), x)


def _sinh(x: Term) -> Term:
    half, near = _half_exp(x), _odd_series(x, _inverse_factorials(3, _by_width(x, 13, 21), 2))
    return copy_sign(half - 0.25 / half, x).where(abs(x) < 1, near)


def _cosh(x: Term) -> Term:
    half = _half_exp(x)
    total: Term = half + 0.25 / half
    return total


@functools.cache
def _tanh_series(count: int) -> list[float]:
    """The odd coefficients after the first, from tanh' = 1 - tanh**2."""
    series = [Fraction(1)]
    for k in range(1, count + 1):
        series.append(-sum((series[j] * series[k - 1 - j] for j in range(k)), Fraction()) / (2 * k + 1))
    return [float(number) for number in series[1:]]


def _tanh(x: Term) -> Term:
    far = copy_sign(1 - 2 / (_exp(abs(x + x)) + 1), x)
    return far.where(abs(x) < 0.55, _odd_series(x, _tanh_series(_by_width(x, 8, 18))))


@functools.cache
def _erfc_fit(degree: int) -> list[float]:
    """erfc(x) * exp(x**2) from 1 to 6, as a polynomial in 5.6 / (x + 1) - 1.8."""
    u = np.cos(np.linspace(0, np.pi, 1000))
    wanted = np.array([math.erfc(x) * math.exp(x * x) for x in 5.6 / (u + 1.8) - 1])
    # The second pass fits the first one's rounding errors.
    first = polynomial.polyfit(u, wanted, degree)
    return list(first + polynomial.polyfit(u, wanted - polynomial.polyval(u, first), degree))


def _erf(x: Term) -> Term:
    slope, count = 2 / math.sqrt(math.pi), _by_width(x, 11, 19)
    series = [slope * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(1, count)]
    near = x + x * _polynomial(x * x, [slope - 1, *series])
    mantissa, exponent = _split(abs(x))
    tiny = copy_sign(_scaled(mantissa * slope, exponent).where(x.eq(0), 0), x)
    near, size = near.where(abs(x) < 1e-20, tiny), abs(x).at_most(6)
    rest = _exp(-(size * size)) * _polynomial(5.6 / (size + 1) - 1.8, _erfc_fit(_by_width(x, 7, 17)))
    return copy_sign(1 - rest, x).where(~(abs(x) >= 1), near)


def _circular(name: str, x: Term) -> Term:
    size, width = abs(x), "float" if x.dtype is dtypes.float32 else "double"
    angle = x.code.let(f"reduced_angle({size.at_least(0.5).to(dtypes.float64)})")
    is_small = size < math.pi / 4
    r = x.made(f"{width}_nearest({angle}.size, {angle}.exponent, {angle}.sign)").where(is_small, size)
    quarter = x.made(f"{angle}.quarter", dtypes.uint32).where(is_small, 0) + int(name == "cos")
    count = _by_width(x, 6, 10)
    sine = _odd_series(r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, count)])
    cosine = _polynomial(r * r, [(-1) ** k / math.factorial(2 * k) for k in range(count)])
    is_odd = (quarter & 1).ne(0)
    if name == "tan":
        result = (sine.where(is_odd, -cosine) / cosine.where(is_odd, sine)).where(size < 1e-10, size)
    else:
        result = sine.where(is_odd, cosine)
        result = result.where((quarter & 2).ne(0), -result)
    if name != "cos":
        result = result.where(x.view(_layout(x)[2]) < 0, -result)
    finished: Term = result.where(~(size < math.inf), math.nan)
    return finished


def _exact_sum(x: Term, y: Term) -> Pair:
    total = x + y
    part = total - x
    return total, (x - (total - part)) + (y - part)


def _exact_product(x: Term, y: Term) -> Pair:
    """By Dekker's method: products of halves are exact."""

    def halves(whole: Term) -> Pair:
        mantissa, _, integer = _layout(whole)
        high = (whole.view(integer) & -(1 << (mantissa + 2) // 2)).view(whole.dtype)
        return high, whole - high

    (a, b), (c, d), product = halves(x), halves(y), x * y
    return product, a * c - product + a * d + b * c + b * d


def _times(x: Pair, y: Pair) -> Pair:
    product, error = _exact_product(x[0], y[0])
    return product, error + (x[0] * y[1] + x[1] * y[0])


def _long_log(x: Term) -> Pair:
    """log(m) is 2s + 2s**3/3 + ..., where s = (m - 1) / (m + 1)."""
    (m, exponent), (high, low) = _split(x), _LN2_PARTS[x.dtype.bitwidth]
    bottom, whole = _exact_sum(m, x.like(1)), exponent.to(x.dtype)
    first = (m - 1) / bottom[0]
    product, error = _exact_product(first, bottom[0])
    s = first, ((m - 1) - product - error - first * bottom[1]) / bottom[0]
    square = _times(s, s)
    tail = _polynomial(square[0], [0, *(2 / (2 * k + 1) for k in range(2, _by_width(x, 7, 14)))])
    two_thirds = Fraction(float(x.dtype.numpy.type(2 / 3)))
    factor = _exact_sum(x.like(2 / 3), tail + float(Fraction(2, 3) - two_thirds))
    cubic = _times(_times(square, s), factor)
    series, small = _exact_sum(first + first, cubic[0])
    total, smaller = _exact_sum(whole * high, series)
    extra = _exact_product(whole, x.like(low))
    total, smallest = _exact_sum(total, extra[0])
    lost = whole * (low - float(x.dtype.numpy.type(low)))
    return _exact_sum(total, small + smaller + smallest + (s[1] + s[1]) + cubic[1] + extra[1] + lost)


def _pow(x: Term, y: Term) -> Term:
    size, bounded = abs(x), y.at_least(-(2.0**70)).at_most(2.0**70)
    product, error = _times(_long_log(size), (bounded, x.like(0)))
    result = _scaled(*_exp_parts(product, error.where(abs(product) > 1000, 0)))
    extreme = x.like(0).where((size > 1).eq(y > 0), math.inf)
    result = result.where(size.eq(0) | size.eq(math.inf), extreme)
    is_whole = terms.apply("floor", y).eq(y)
    is_odd = is_whole & terms.apply("floor", y * 0.5).ne(y * 0.5)
    is_nan = ((x < 0) & (size < math.inf) & ~is_whole) | x.ne(x) | y.ne(y)
    return result.where(is_odd, copy_sign(result, x)).where(is_nan, math.nan).where(y.eq(0) | x.eq(1), 1)


def _atan2(y: Term, x: Term) -> Term:
    is_steep = abs(y) > abs(x)
    least, most = abs(y).where(is_steep, abs(x)), abs(x).where(is_steep, abs(y))
    (top, up), (bottom, down) = _split(least), _split(most)
    ratio = _scaled(top / bottom, (up - down).at_least(-_layout(x)[1] - 60))
    ratio = ratio.where(most.eq(math.inf), 0).where(least.eq(most), 1).where(least.eq(0), 0)
    is_far = ratio > 0.5
    series = [(-1) ** k / (2 * k + 1) for k in range(1, _by_width(x, 12, 26))]
    angle = _odd_series(ratio.where(is_far, (ratio - 1) / (ratio + 1)), series)
    angle = angle.where(is_far, angle + math.pi / 4)
    angle = angle.where(is_steep, math.pi / 2 - angle)
    angle = angle.where(x.view(_layout(x)[2]) < 0, math.pi - angle)
    return copy_sign(angle, y).where(x.ne(x) | y.ne(y), math.nan)


_FUNCTIONS: dict[str, Callable[..., Term]] = {
    "exp": _exp,
    "exp2": _exp2,
    "exp2_flush": _exp2_flush,
    "log": _log,
    "log2": _log2,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "erf": _erf,
    "pow": _pow,
    "atan2": _atan2,
    **{name: functools.partial(_circular, name) for name in ("sin", "cos", "tan")},
}
