"""The transcendentals within 4 ULP, in float32 and float64, with or without a fused multiply-add."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.polynomial import polynomial

from tegula.compiler.decompositions import exponentials
from tegula.compiler.decompositions.element import E
from tegula.compiler.decompositions.exponentials import (
    by_width,
    can_widen,
    exp,
    fit,
    float_layout,
    nearest,
    scaled,
    split,
)
from tegula.compiler.dtypes import float32, float64, int32

CIRCULAR = ("sin", "cos", "tan")
LARGEST_MODERATE_ANGLE = 1e6
_HALF_PI_PARTS = (1.5707963267341256, 6.077100506506192e-11)


def evaluate(kind: str, *operands: E) -> E:
    """Any but the `CIRCULAR` ones. Each back end has its own way to reduce a large angle."""
    result: E = _FUNCTIONS[kind](*operands)
    return result


def _odd_series(x: E, square: E, tail: Sequence[float]) -> E:
    """x + tail[0] * x**3 + ..., which is x itself, even if subnormal, where the rest is too small to see."""
    total = (x * square).fma(square.polynomial(tail), x)
    return total.where(square < 1e-30, x) if x.flushes_subnormals else total


def _sinh(x: E) -> E:
    if can_widen(x):
        growth = exp(x.to(float64))
        return ((growth - 1 / growth) * 0.5).to(float32).where(x.abs() < 1e-4, x)
    half, series = (
        exp(x.abs(), halved=True),
        [1 / math.factorial(k) for k in range(3, by_width(x, 13, 21), 2)],
    )
    return (half - 0.25 / half).where(x.abs() < 1, _odd_series(x.abs(), x * x, series)).copy_sign(x)


def _cosh(x: E) -> E:
    if can_widen(x):
        growth = exp(x.to(float64))
        return ((growth + 1 / growth) * 0.5).to(float32)
    half = exp(x.abs(), halved=True)
    return half + 0.25 / half


def _tanh_tail(square: float) -> float:
    return (math.tanh(math.sqrt(square)) / math.sqrt(square) - 1) / square


@functools.cache
def _tanh_series(count: int) -> list[float]:
    """The odd coefficients after the first, from tanh' = 1 - tanh**2."""
    series = [Fraction(1)]
    for k in range(1, count + 1):
        series.append(-sum((series[j] * series[k - 1 - j] for j in range(k)), Fraction()) / (2 * k + 1))
    return [float(number) for number in series[1:]]


def _tanh(x: E) -> E:
    size, square = x.abs(), x * x
    near = _odd_series(size, square, fit(_tanh_tail, 0.0, 0.4, 5) if x.dtype is float32 else _tanh_series(21))
    return (1 - 2 / (exp(size + size) + 1)).where(square < 0.4, near).copy_sign(x)


def _erf_tail(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square) - 1


@functools.cache
def _log2_erfc_fit() -> list[float]:
    """From 1 to 4, as a polynomial in x - 1. An error counts less where there is little to take from 1."""
    past_one = np.linspace(0, 3, 1000)
    rest = np.array([math.erfc(1 + x) for x in past_one])
    return list(polynomial.polyfit(past_one, np.log2(rest), 6, w=rest))


@functools.cache
def _erfc_fit() -> list[float]:
    """erfc(x) * exp(x**2) from 1 to 6, as a polynomial in 5.6 / (x + 1) - 1.8."""
    u = np.cos(np.linspace(0, np.pi, 1000))
    wanted = np.array([math.erfc(x) * math.exp(x * x) for x in 5.6 / (u + 1.8) - 1])
    # The second pass fits the first one's rounding errors.
    first = polynomial.polyfit(u, wanted, 17)
    return list(first + polynomial.polyfit(u, wanted - polynomial.polyval(u, first), 17))


def _erf(x: E) -> E:
    size, square, slope = x.abs(), x * x, 2 / math.sqrt(math.pi)
    if x.dtype is float32:
        near = size.fma(square.polynomial(fit(_erf_tail, 0.0, 1.0, 6)), size)
        rest = exponentials.exp2_flush((size.at_most(4) - 1).polynomial(_log2_erfc_fit()))
    else:
        series = (slope * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(1, 19))
        near = size.fma(square.polynomial([slope - 1, *series]), size)
        rest = exp(-square) * (5.6 / (size.at_most(6) + 1) - 1.8).polynomial(_erfc_fit())
    if x.flushes_subnormals:
        mantissa, exponent = split(size)
        near = near.where((size < 1e-20) & x.ne(0), scaled(mantissa * slope, exponent))
    return (1 - rest).where(size < 1, near).copy_sign(x)


def circular(kind: str, r: E, quadrant: E) -> E:
    """Of the angle `quadrant * pi / 2 + r`, where r is at most pi / 4 in size."""
    quadrant, square = quadrant + int(kind == "cos"), r * r
    series = [(-1) ** (k // 2) / math.factorial(k) for k in range(by_width(r, 11, 19))]
    sine, cosine = r * square.polynomial(series[1::2]), square.polynomial(series[::2])
    is_odd = (quadrant & 1).ne(0)
    if kind == "tan":
        return sine.where(is_odd, -cosine) / cosine.where(is_odd, sine)
    value = sine.where(is_odd, cosine)
    return value.where((quadrant & 2).ne(0), -value)


def moderate_circular(kind: str, x: E) -> E:
    """Of a float32 below `LARGEST_MODERATE_ANGLE` in size, which float64 reduces well enough."""
    wide = x.to(float64)
    whole, quadrant = nearest(wide, 2 / math.pi)
    r = whole.fma(-_HALF_PI_PARTS[1], whole.fma(-_HALF_PI_PARTS[0], wide))
    return circular(kind, r.to(float32), quadrant.to(int32))


def _atan_ratio(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def _atan(x: E) -> E:
    """From 0 to 1."""
    if x.dtype is float32:
        angle = x * (x * x).polynomial(fit(_atan_ratio, 0.0, 1.0, 9))
        return angle.where(x < 1e-15, x) if x.flushes_subnormals else angle
    near = x.where(x > 0.5, (x - 1) / (x + 1))
    angle = _odd_series(near, near * near, [(-1) ** k / (2 * k + 1) for k in range(1, 26)])
    return angle.where(x > 0.5, angle + math.pi / 4)


def _atan2(y: E, x: E) -> E:
    rise, run, (_, bias, integer) = y.abs(), x.abs(), float_layout(x)
    is_steep = rise > run
    least, most = rise.where(is_steep, run), run.where(is_steep, rise)
    if x.flushes_subnormals:
        (top, up), (bottom, down) = split(least), split(most)
        ratio = scaled(top / bottom, (up - down).at_least(-bias - 60))
        ratio = ratio.where(most.eq(math.inf) | least.eq(0), 0).where(x.ne(x) | y.ne(y), math.nan)
    else:
        ratio = least / most
    angle = _atan(ratio.where(rise.eq(run), rise.ne(0).to(x.dtype)))
    angle = angle.where(is_steep, math.pi / 2 - angle)
    return angle.where(x.view(integer) < 0, math.pi - angle).copy_sign(y)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "exp": exp,
    "exp2": exponentials.exp2,
    "exp2_flush": exponentials.exp2_flush,
    "log": exponentials.log,
    "log2": exponentials.log2,
    "pow": exponentials.power,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "erf": _erf,
    "atan2": _atan2,
}
