import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from backends.guarded import launch_on

import tegula.tile as ct

INTEGERS = (ct.int8, ct.uint8, ct.int16, ct.uint16, ct.int32, ct.uint32, ct.int64, ct.uint64)
NARROW_FLOATS = [
    ct.float16,
    ct.bfloat16,
    ct.float8_e4m3fn,
    ct.float8_e5m2,
    ct.float8_e8m0fnu,
    ct.float4_e2m1fn,
]
if hasattr(ml_dtypes, "float8_e5m3fnu"):
    NARROW_FLOATS.append(ct.float8_e5m3fnu)
REFERENCES = {
    name: getattr(np, name)
    for name in ("exp", "exp2", "log", "log2", "sin", "cos", "tan", "sinh", "cosh", "tanh")
} | {"erf": np.vectorize(math.erf)}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def apply(function, *inputs, dtype=None, backend="cpu"):
    @ct.kernel
    def kernel(out: ct.Partition, arrays):
        out.store(function(*[ct.load(x, out.index, out.tile_shape) for x in ct.static_iter(arrays)]))

    out = np.zeros(len(inputs[0]), dtype or inputs[0].dtype)
    launch_on(backend, kernel, (ct.partition(out, (1024,)), inputs), None)
    return out


def special_floats(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 2.5, 3, 1e10, info.max, np.inf, np.nan]
    return np.array([*sizes, *(-size for size in sizes)], dtype)


def floats_of_every_size(rng, dtype, count=40_000):
    anything = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    moderate = [rng.uniform(-reach, reach, count) for reach in (2, 12, 160, 1100)]
    near_zeros = np.arange(1, 3000) * (np.pi / 2)
    return np.concatenate([anything, *moderate, near_zeros, special_floats(dtype)], dtype=dtype)


def assert_within_4_ulp(found, exact):
    rounded = exact.astype(found.dtype)
    np.testing.assert_array_equal(np.isnan(found), np.isnan(exact))
    np.testing.assert_array_equal(np.signbit(found)[~np.isnan(exact)], np.signbit(exact)[~np.isnan(exact)])
    np.testing.assert_array_equal(found[np.isinf(rounded)], rounded[np.isinf(rounded)])
    finite = np.isfinite(rounded)
    ulps = abs(found - exact) / np.spacing(np.minimum(abs(rounded), np.finfo(found.dtype).max * 0.75))
    assert ulps[finite].max() <= 4


def assert_same_floats(found, expected):
    """Any NaN equals any other, but zeros differ by their signs."""
    found, expected = (np.where(np.isnan(x), np.nan, x.astype(np.float64)) for x in (found, expected))
    np.testing.assert_array_equal(found.view(np.uint64), expected.view(np.uint64))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", REFERENCES)
def test_functions_are_within_4_ulp(name, dtype, rng):
    x = floats_of_every_size(rng, dtype)
    assert_within_4_ulp(apply(getattr(ct, name), x), REFERENCES[name](x.astype(np.float64)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("function", "reference"), [(ct.pow, np.power), (ct.atan2, np.arctan2)])
def test_functions_of_two_numbers_are_within_4_ulp(function, reference, dtype, rng):
    x, y = floats_of_every_size(rng, dtype), rng.permutation(floats_of_every_size(rng, dtype))
    y[::3] = np.rint(y[::3])
    pairs = np.array(list(itertools.product(special_floats(dtype), repeat=2))).T
    x, y = np.concatenate([[x, y], [x, np.roll(x, 1)], pairs], 1) + dtype(-0.0)
    assert_within_4_ulp(apply(function, x, y), reference(x.astype(np.float64), y.astype(np.float64)))


def test_exp2_can_flush_subnormal_results(rng):
    x = floats_of_every_size(rng, np.float32)
    exact = np.where(x < -126, 0, np.exp2(x.astype(np.float64)))
    assert_within_4_ulp(apply(lambda t: ct.exp2(t, flush_to_zero=True), x), exact)


def every_code(dtype):
    return np.arange(1 << dtype.bitwidth).astype(f"u{dtype.itemsize}")


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_every_narrow_float_widens_exactly(dtype):
    codes = every_code(dtype).view(dtype.numpy)
    found = apply(lambda t: t.astype(ct.float32), codes, dtype=np.float32)
    assert_same_floats(found, codes.astype(np.float32))


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_narrowing_rounds_as_ml_dtypes_does_around_every_tie(dtype, rng):
    values = np.unique(every_code(dtype).view(dtype.numpy).astype(np.float64))
    values = values[np.isfinite(values)]
    values = np.concatenate([[2 * values[0] - values[1]], values, [2 * values[-1] - values[-2]]])
    ties = np.concatenate([values, (values[1:] + values[:-1]) / 2], dtype=np.float32)
    beside = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    x = np.concatenate([ties, *beside, floats_of_every_size(rng, np.float32)])
    x = x[~np.isnan(x)] if dtype is ct.float4_e2m1fn else x
    if dtype is ct.float8_e8m0fnu:
        # ml_dtypes 0.6 rounds these away from the nearest value; the next test covers them.
        x = x[~((x > 2.0**-127) & (x < 1.5 * 2.0**-127))]
    found = apply(lambda t: t.astype(dtype), x, dtype=dtype.numpy)
    assert_same_floats(found.astype(np.float32), x.astype(dtype.numpy).astype(np.float32))


def test_the_smallest_e8m0_scales_round_to_nearest():
    x, dtype = np.float32([1.01, 1.49, 1.51]) * 2.0**-127, ct.float8_e8m0fnu
    assert apply(lambda t: t.astype(dtype), x, dtype=dtype.numpy).view(np.uint8).tolist() == [0, 0, 1]


def test_tfloat32_keeps_ten_bits_of_mantissa(backend):
    x = np.float32([1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-11 + 2**-23, 3.4028e38, np.nan, -0.0])
    found = apply(lambda t: t.astype(ct.tfloat32).astype(ct.float32), x, backend=backend)
    assert_same_floats(found, np.float32([1, 1 + 2**-9, 1 + 2**-10, np.inf, np.nan, -0.0]))


INTEGER_OPS = {
    "floordiv": (ct.floordiv, lambda x, y, bits: x // y),
    "mod": (ct.mod, lambda x, y, bits: x % y),
    "cdiv": (ct.cdiv, lambda x, y, bits: -(-x // y)),
    "mul": (ct.mul, lambda x, y, bits: x * y),
    "lshift": (ct.bitwise_lshift, lambda x, y, bits: x << (y if 0 <= y < bits else bits)),
    "rshift": (ct.bitwise_rshift, lambda x, y, bits: x >> (y if 0 <= y < bits else bits)),
    "minimum": (ct.minimum, lambda x, y, bits: min(x, y)),
}


@pytest.mark.sampled(20)
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize("name", INTEGER_OPS)
def test_integers_follow_python_and_wrap(name, dtype):
    (function, reference), (low, high), bits = INTEGER_OPS[name], dtype.limits, dtype.bitwidth
    values = [x for x in (low, low + 1, -7, -1, 0, 1, 2, 3, bits - 1, bits, high - 1, high) if x >= low]
    pairs = [(x, y) for x in values for y in values if y]
    expected = [(reference(x, y, bits) - low) % 2**bits + low for x, y in pairs]
    x, y = np.array(pairs, dtype.numpy).T.copy()
    for backend in ("cpu", "interpreter"):
        assert apply(function, x, y, backend=backend).tolist() == expected


@pytest.mark.sampled(6)
@pytest.mark.parametrize("source", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_floats_saturate_as_they_become_integers(dtype, source):
    low, high = dtype.limits
    ends = np.array([low, high, high + 1], source)
    x = np.concatenate([special_floats(source), ends, np.nextafter(ends, 0), np.nextafter(ends, 2 * ends)])
    expected = [0 if math.isnan(each) else int(max(low, min(high, each))) for each in x.tolist()]
    for backend in ("cpu", "interpreter"):
        assert apply(lambda t: t.astype(dtype), x, dtype=dtype.numpy, backend=backend).tolist() == expected


@pytest.mark.parametrize(
    ("function", "reference"), [(ct.mod, np.mod), (ct.minimum, np.fmin), (ct.maximum, np.fmax)]
)
def test_special_floats_keep_their_meaning(function, reference):
    x, y = np.array(list(itertools.product(special_floats(np.float32), repeat=2))).T.copy()
    np.testing.assert_array_equal(apply(function, x, y), reference(x, y))
