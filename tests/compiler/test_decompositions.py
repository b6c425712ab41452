"""The decompositions in NumPy, on the least that hardware promises: no fused multiply-add, no subnormals."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pytest
from backends.cpu.test_elementwise import (
    NARROW_FLOATS,
    REFERENCES,
    assert_same_floats,
    assert_within_4_ulp,
    every_code,
    floats_of_every_size,
    special_floats,
)

from tegula.compiler import dtypes, semantics
from tegula.compiler.decompositions import narrow_floats, transcendental
from tegula.compiler.decompositions.element import Element

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@dataclass(frozen=True, eq=False)
class Unfused(Element):
    array: np.ndarray
    dtype: dtypes.DType

    def apply(self, kind, *others):
        if kind == "fma":
            return self * others[0] + others[1]
        dtype = dtypes.bool_ if kind in semantics.COMPARISONS else (self, *others)[-1].dtype
        is_rounded = self.dtype.is_float and kind in ("add", "sub", "mul", "div", "floor", "rint")
        treat = self.flushed if is_rounded else np.asarray
        result = semantics.evaluate(kind, [treat(x.array) for x in (self, *others)], dtype)
        return replace(self, array=treat(result), dtype=dtype)

    def flushed(self, array):
        is_lost = self.flushes_subnormals & (abs(array) < np.finfo(array.dtype).tiny)
        return np.where(is_lost, array * 0, array)

    def constant(self, number):
        return replace(self, array=semantics.literal(number, self.dtype))

    def to(self, dtype):
        return replace(self, array=semantics.convert(self.array, dtype), dtype=dtype)

    def view(self, dtype):
        return replace(self, array=self.array.view(dtype.numpy), dtype=dtype)


class Flushing(Unfused):
    flushes_subnormals, has_fast_float64 = True, False


@pytest.fixture(params=[Unfused, Flushing])
def element(request):
    return lambda array: request.param(array, dtypes.as_dtype(array.dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", [name for name in REFERENCES if name not in transcendental.CIRCULAR])
def test_functions_are_within_4_ulp(name, dtype, element, rng):
    x = floats_of_every_size(rng, dtype, 4000)
    assert_within_4_ulp(
        transcendental.evaluate(name, element(x)).array, REFERENCES[name](x.astype(np.float64))
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "reference"), [("pow", np.power), ("atan2", np.arctan2)])
def test_functions_of_two_numbers_are_within_4_ulp(name, reference, dtype, element, rng):
    x, y = floats_of_every_size(rng, dtype, 2000), rng.permutation(floats_of_every_size(rng, dtype, 2000))
    y[::3] = np.rint(y[::3])
    pairs = np.array(list(itertools.product(special_floats(dtype), repeat=2))).T
    x, y = np.concatenate([[x, y], [x, np.roll(x, 1)], pairs], 1) + dtype(-0.0)
    found = transcendental.evaluate(name, element(x), element(y)).array
    assert_within_4_ulp(found, reference(x.astype(np.float64), y.astype(np.float64)))


@pytest.mark.parametrize("name", transcendental.CIRCULAR)
def test_circular_functions_are_within_4_ulp_in_every_quadrant(name, rng):
    x = rng.uniform(-1000, 1000, 50_000).astype(np.float32)
    found = transcendental.moderate_circular(name, Unfused(x, dtypes.float32)).array
    assert_within_4_ulp(found, REFERENCES[name](x.astype(np.float64)))


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_every_narrow_float_widens_exactly_and_comes_back(dtype, element):
    codes = every_code(dtype).view(dtype.numpy)
    wide = narrow_floats.cast(element(codes), dtypes.float32)
    assert_same_floats(wide.array, codes.astype(np.float32))
    assert_same_floats(narrow_floats.cast(wide, dtype).array.astype(np.float32), wide.array)
