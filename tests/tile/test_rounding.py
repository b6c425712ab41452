"""Rounding modes, against exact fractions."""

import bisect
import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from tile.sources import kernel_from

import tegula.tile as ct

COUNT = 128
OPERATIONS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "truediv": operator.truediv}


def applied(expression, dtype, x, y=None):
    body = f"a, b = ct.load(x, 0, {len(x)}), ct.load(y, 0, {len(x)})\nout.store({expression})"
    out = np.zeros(len(x), dtype)
    kernel_from("out, x, y", body)(ct.partition(out, len(x)), x, x if y is None else y)
    return out.astype(np.float64).tolist()


def to_whole(exact, mode):
    below = math.floor(exact)
    away = math.floor(abs(exact) + Fraction(1, 2)) * (1 if exact > 0 else -1)
    return {"RM": below, "RP": math.ceil(exact), "RZ": int(exact), "RN": round(exact), "RA": away}[mode]


def to_float(exact, digits, least_exponent, largest, mode):
    """`exact` rounded to a binary format with subnormals and infinities."""
    if exact == 0:
        return 0.0
    exponent = abs(exact).numerator.bit_length() - exact.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > abs(exact)
    place = Fraction(2) ** (max(exponent, least_exponent) - digits)
    whole = to_whole(exact / place, mode)
    if abs(whole * place) <= largest:
        return float(whole * place)
    stays_finite = mode in ("RZ", "RM" if exact > 0 else "RP")
    return (float(largest) if stays_finite else math.inf) * (1 if exact > 0 else -1)


def rounded(exact, dtype, mode):
    info = ml_dtypes.finfo(dtype)
    return to_float(exact, info.nmant, info.minexp, Fraction(float(info.max)), mode)


def numbers(rng, dtype, low, high):
    exponents = np.where(rng.random(COUNT) < 0.5, rng.integers(low, high, COUNT), rng.integers(-3, 3, COUNT))
    return np.ldexp(rng.uniform(1, 1.9, COUNT) * rng.choice([-1, 1], COUNT), exponents).astype(dtype)


@pytest.mark.sampled(32)
@pytest.mark.parametrize("mode", ["RN", "RZ", "RM", "RP"])
@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_arithmetic_rounds_the_exact_result(dtype, name, mode, backend, rng):
    info = ml_dtypes.finfo(dtype)
    x, y = (numbers(rng, dtype, info.minexp - 3, info.maxexp) for _ in "xy")
    exact = [OPERATIONS[name](Fraction(float(a)), Fraction(float(b))) for a, b in zip(x, y, strict=True)]
    found = applied(f"ct.{name}(a, b, rounding_mode=ct.RoundingMode.{mode})", dtype, x, y)
    assert found == [rounded(number, dtype, mode) for number in exact]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_directed_square_roots_are_neighbours_around_the_true_one(dtype, backend, rng):
    info = np.finfo(dtype)
    x = np.append(abs(numbers(rng, dtype, info.minexp - 9, info.maxexp)), dtype([0, 4, info.max]))
    lows, highs = (applied(f"ct.sqrt(a, rounding_mode=ct.RoundingMode.{m})", dtype, x) for m in ("RM", "RP"))
    for square, low, high in zip(x.tolist(), lows, highs, strict=True):
        is_exact = Fraction(low) ** 2 == square
        assert Fraction(low) ** 2 <= square <= Fraction(high) ** 2
        assert high == (low if is_exact else np.nextafter(dtype(low), dtype("inf")))


@pytest.mark.sampled(24)
@pytest.mark.parametrize("mode", ["RN", "RZ", "RM", "RP", "RA"])
@pytest.mark.parametrize("target", ["float16", "bfloat16", "float8_e5m2", "float32"])
@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_a_narrowing_cast_rounds_once(source, target, mode, backend, rng):
    dtype = getattr(ct, target).numpy
    info = ml_dtypes.finfo(dtype)
    tie = 1 + 2.0 ** -(info.nmant + 1)
    near_ties = source([tie, -tie, tie + 2**-40, tie - 2**-40, tie + 2.0**-info.nmant])
    x = np.append(numbers(rng, source, info.minexp - 12, min(info.maxexp + 2, 127)), near_ties)
    found = applied(f"a.astype(ct.{target}, rounding_mode=ct.RoundingMode.{mode})", dtype, x)
    assert found == [rounded(Fraction(number), dtype, mode) for number in x.tolist()]


@pytest.mark.parametrize("target", ["float8_e4m3fn", "float4_e2m1fn"])
def test_directed_casts_to_tiny_floats_give_the_neighbours_in_their_table(target, backend, rng):
    dtype = getattr(ct, target)
    codes = np.arange(1 << dtype.bitwidth, dtype=np.uint8).view(dtype.numpy).astype(np.float32)
    table = sorted(set(codes[~np.isnan(codes)].tolist()))
    x = (rng.uniform(-1, 1, COUNT) ** 5 * table[-1]).astype(np.float32)
    cast = f"a.astype(ct.{target}, rounding_mode=ct.RoundingMode.%s).astype(ct.float32)"
    assert applied(cast % "RM", np.float32, x) == [
        table[bisect.bisect_right(table, n) - 1] for n in x.tolist()
    ]
    assert applied(cast % "RP", np.float32, x) == [table[bisect.bisect_left(table, n)] for n in x.tolist()]


def test_tfloat32_keeps_ten_bits(backend, rng):
    x = numbers(rng, np.float32, -100, 100)
    expected = [to_float(Fraction(number), 10, -126, 2**128, "RN") for number in x.tolist()]
    assert applied("a.astype(ct.tfloat32).astype(ct.float32)", np.float32, x) == expected


@pytest.mark.parametrize("mode", ["RN", "RZ", "RM", "RP", "RA"])
def test_a_cast_to_an_integer_rounds_and_saturates(mode, backend):
    x = np.float32([-200, -2.5, -1.5, -0.5, -0.2, 0.49999997, 0.5, 1.5, 2.5, 2.7, 126.6, 1e20])
    expected = [min(max(to_whole(Fraction(number), mode), -128), 127) for number in x.tolist()]
    assert applied(f"a.astype(ct.int8, rounding_mode=ct.RoundingMode.{mode})", np.int8, x) == expected


@pytest.mark.parametrize("mode", ["RN", "RZ", "RM", "RP", "RA"])
@pytest.mark.parametrize(
    ("source", "target"),
    [("int32", "float32"), ("int64", "float32"), ("int64", "float64"), ("uint64", "float64")],
)
def test_an_integer_rounds_once_to_a_float(source, target, mode, backend):
    limits = np.iinfo(source)
    near_tie = 2 ** (limits.bits - 2) + 2 ** (limits.bits - 26) + 1
    whole = [0, 3, 2**24 + 1, near_tie, limits.max // 1024 + 2, limits.max, limits.min, limits.min + 1]
    found = applied(
        f"a.astype(ct.{target}, rounding_mode=ct.RoundingMode.{mode})", target, np.array(whole, source)
    )
    assert found == [rounded(Fraction(number), target, mode) for number in whole]


def test_flushing_zeroes_subnormal_operands_and_results(backend):
    x, y = np.float32([2**-130, 2**-100, 3]), np.float32([2**20, 2**-30, 2])
    assert applied("ct.mul(a, b, flush_to_zero=True)", np.float32, x, y) == [0, 0, 6]
    assert applied("a * b", np.float32, x, y) == [2**-110, 2**-130, 6]
