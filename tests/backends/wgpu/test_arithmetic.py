"""What shader compilers get wrong unless they are stopped, and what WGSL lacks."""

import functools
import itertools

import numpy as np
import pytest
from backends.cpu import test_elementwise
from backends.cpu.test_elementwise import INTEGERS, assert_same_floats, floats_of_every_size, special_floats

import tegula.tile as ct

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

apply = functools.partial(test_elementwise.apply, backend="wgpu")

ROUNDED = {
    "add": (ct.add, np.add),
    "sub": (ct.sub, np.subtract),
    "mul": (ct.mul, np.multiply),
    "div": (ct.truediv, np.divide),
    "sqrt": (lambda x, y: ct.sqrt(x), lambda x, y: np.sqrt(x)),
    "mod": (ct.mod, np.mod),
    "floor": (lambda x, y: ct.floor(x), lambda x, y: np.floor(x)),
    "ceil": (lambda x, y: ct.ceil(x), lambda x, y: np.ceil(x)),
}


def pairs_of(rng, dtype):
    x = floats_of_every_size(rng, dtype, 2000)
    close = -x * (1 + rng.integers(-9, 9, x.size) * np.finfo(dtype).eps).astype(dtype)
    specials = np.array(list(itertools.product(special_floats(dtype), repeat=2))).T
    return np.concatenate([[x, rng.permutation(x)], [x, close], specials], 1)


def is_subnormal(x):
    return (x != 0) & (abs(x) < np.finfo(x.dtype).tiny)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ROUNDED)
def test_float64_in_software_is_exact_down_to_the_subnormals(name, limited, rng):
    limited(float64=False)
    (function, reference), (x, y) = ROUNDED[name], pairs_of(rng, np.float64)
    assert_same_floats(apply(function, x, y), reference(x, y))


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ROUNDED)
def test_arithmetic_is_within_1_ulp_unless_a_number_is_subnormal(name, dtype, wgpu, rng):
    (function, reference), (x, y) = ROUNDED[name], pairs_of(rng, dtype)
    found, expected = apply(function, x, y), reference(x, y)
    is_promised = ~(is_subnormal(x) | is_subnormal(y) | is_subnormal(expected))
    is_promised &= ~is_subnormal(np.fmod(x, y)) | (name != "mod")
    is_special = ~np.isfinite(expected) | (expected == 0)
    assert_same_floats(found[is_promised & is_special], expected[is_promised & is_special])
    np.testing.assert_array_max_ulp(found[is_promised & ~is_special], expected[is_promised & ~is_special], 1)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_comparisons_and_extremes_see_nan_and_subnormals(dtype, wgpu, rng):
    def facts(x, y):
        return (x < y) * 1 + (x <= y) * 2 + (x == y) * 4 + (x != y) * 8 + ~(x > y) * 16

    x, y = pairs_of(rng, dtype)
    np.testing.assert_array_equal(apply(facts, x, y, dtype=np.int32), facts(x, y))
    np.testing.assert_array_equal(apply(ct.minimum, x, y), np.fmin(x, y))
    np.testing.assert_array_equal(apply(lambda x, y: ct.maximum(-x, abs(y)), x, y), np.fmax(-x, abs(y)))


REWRITTEN = {
    "x - x": lambda x: x - x,
    "x + -x": lambda x: x + -x,
    "x * 0": lambda x: x * 0.0,
    "x + 0": lambda x: x + 0.0,
    "x / x": lambda x: x / x,
    "x / 3": lambda x: x / 3,
    "an anchor": lambda x: x + 12582912.0 - 12582912.0,
    "a sum's error": lambda x: x * x + x - x * x,
    "two factors": lambda x: x * 1e30 * 1e-30,
    "a flag as a factor": lambda x: x * (x < 0),
}


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", REWRITTEN)
def test_the_shader_compiler_cannot_rewrite_floats(name, dtype, wgpu):
    x = np.array([0, -0.0, 0.3, 5, 7, 1e-7, 1 + 2**-12, 1e9, -1e20, np.inf, -np.inf, np.nan], dtype)
    assert_same_floats(apply(REWRITTEN[name], x), REWRITTEN[name](x))


def integers_of_every_size(rng, dtype, count=4000):
    anything = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype.numpy)
    return anything >> rng.integers(0, dtype.bitwidth, count).astype(dtype.numpy)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", [ct.int64, ct.uint64], ids=str)
def test_long_division_rounds_as_python_does(dtype, wgpu, rng):
    x, y = integers_of_every_size(rng, dtype), integers_of_every_size(rng, dtype)
    y = np.where(y == 0, 3, y)
    np.testing.assert_array_equal(apply(ct.floordiv, x, y), x // y)
    np.testing.assert_array_equal(apply(ct.mod, x, y), x % y)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("result", [ct.float32, ct.float64], ids=str)
@pytest.mark.parametrize("source", [*INTEGERS[4:], ct.float32, ct.float64], ids=str)
def test_casts_to_wide_floats_round_to_nearest(source, result, wgpu, rng):
    x = (
        floats_of_every_size(rng, source.numpy.type, 2000)
        if source.is_float
        else integers_of_every_size(rng, source)
    )
    assert_same_floats(apply(lambda t: t.astype(result), x, dtype=result.numpy), x.astype(result.numpy))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [ct.float16, ct.bfloat16, ct.float32, ct.float64], ids=str)
def test_a_copy_keeps_every_bit_even_of_a_nan(dtype, backend, rng):
    x = np.frombuffer(rng.bytes(1 << 17), dtype.numpy)
    assert apply(lambda t: t, x).tobytes() == x.tobytes()
