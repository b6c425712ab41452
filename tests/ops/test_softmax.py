import numpy as np
import pytest
from ops.oracles import KERNELS, assert_close, with_gradients

from tegula import ops


@KERNELS
def test_softmax_and_its_gradient_match_torch(kernel, rng, need):
    x, grad = rng.standard_normal((2, 3, 2, 45))
    y, grad_x = with_gradients(need.module("torch"), lambda x: x.softmax(-1), grad, x)
    assert_close(ops.softmax(x, kernel=kernel), y)
    assert_close(ops.softmax_backward(grad, x, kernel=kernel), grad_x)
    assert_close(ops.softmax_backward(grad, np.zeros_like(x), y=y, kernel=kernel), grad_x)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_row_of_minus_infinity_but_for_one_zero_is_one_hot(dtype):
    x = np.array([-np.inf] * 8191 + [0], dtype)
    assert ops.softmax(x).tolist() == [0] * 8191 + [1]


@KERNELS
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_rows_that_are_not_finite_give_nans_as_in_torch(kernel, dtype, need):
    x = np.array([[-np.inf] * 3, [0, np.inf, 1], [0, np.nan, 1], [6e4, -6e4, 6e4]], dtype)
    assert_close(ops.softmax(x, kernel=kernel), need.module("torch").tensor(x).softmax(-1).numpy(), 0)


def test_subnormal_probabilities_survive():
    assert ops.softmax(np.float32([0, -95]))[1] == pytest.approx(np.exp(-95), rel=1e-3, abs=0)


def test_the_gradient_does_not_cancel_at_a_peak_that_holds_nearly_all():
    x, grad = np.float32([20, 0, 0]), np.float32([1, 2, 3])
    np.testing.assert_allclose(ops.softmax_backward(grad, x), np.exp(-20) * np.array([-3, 1, 2]), 1e-5)


def test_rows_without_elements_give_an_empty_result():
    assert ops.softmax(np.ones((3, 0), np.float32)).shape == (3, 0)


def test_bad_arguments_are_named():
    x = np.ones((2, 3), np.float32)
    with pytest.raises(TypeError, match=r"softmax: `x` must be float32 .* got int32"):
        ops.softmax(x.astype(np.int32))
    with pytest.raises(ValueError, match=r"softmax_backward: `y` must have the shape \(2, 3\), got \(3, 2\)"):
        ops.softmax_backward(x, x, y=x.T)
