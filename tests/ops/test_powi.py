import numpy as np
import pytest
from ops.oracles import KERNELS, assert_close, with_gradients

import tegula
from tegula import ops


@KERNELS
@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, 5, 32, 33, -1, -2, -7, 4097])
def test_the_gradient_matches_torch_at_zeros_and_infinities_too(kernel, exponent, rng, need):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.7, -1.1])
    grad = rng.standard_normal(x.shape)
    _, expected = with_gradients(need.module("torch"), lambda x: x**exponent, grad, x)
    assert_close(ops.powi_backward(grad, x, exponent, kernel=kernel), expected)


def test_a_sweep_of_exponents_compiles_little():
    x, before = np.ones(3, np.float32), tegula.cache.stats().compiles
    assert [ops.powi_backward(x, x, exponent)[0] for exponent in range(-99, 99)] == list(range(-99, 99))
    assert tegula.cache.stats().compiles - before <= 6


@pytest.mark.parametrize("exponent", [2.5, 2**31, None])
def test_a_bad_exponent_is_named(exponent):
    with pytest.raises(ValueError, match=f"powi_backward: `exponent` must be an integer .* got {exponent}"):
        ops.powi_backward(np.ones(3), np.ones(3), exponent)
