import numpy as np
import pytest
from ops.oracles import KERNELS, assert_close, with_gradients

from tegula import ops


@KERNELS
@pytest.mark.parametrize("has_weight", [True, False])
def test_rms_norm_and_its_gradients_match_torch(kernel, has_weight, rng, need):
    torch, (x, grad) = need.module("torch"), rng.standard_normal((2, 5, 7, 45))
    weight = rng.standard_normal(45) if has_weight else None
    y, *gradients = with_gradients(
        torch, lambda x, weight: torch.nn.functional.rms_norm(x, (45,), weight, 1e-3), grad, x, weight
    )
    assert_close(ops.rms_norm(x, weight, 1e-3, kernel=kernel), y)
    assert_close(ops.rms_norm_backward(grad, x, weight, 1e-3, kernel=kernel), tuple(gradients))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_fused_add_has_the_bits_of_adding_and_then_normalizing(dtype, rng):
    x, residual = rng.standard_normal((2, 3, 75)).astype(dtype)
    expected = ops.rms_norm(x + residual, x[0]), x + residual
    assert_close(ops.add_rms_norm(x, residual, x[0]), tuple(part.astype(float) for part in expected), 0)


@pytest.mark.parametrize("order", [1, -1])
def test_both_results_may_replace_the_inputs(order, rng):
    x, residual = rng.standard_normal((2, 3, 75), np.float32)
    expected = ops.add_rms_norm(x, residual)
    assert_close(ops.add_rms_norm(x, residual, out=(x, residual)[::order]), expected, 0)


def test_squares_of_halves_do_not_overflow():
    assert ops.rms_norm(np.full(1024, 6e4, np.float16)).tolist() == [1] * 1024


def test_bad_arguments_are_named():
    x = np.ones((2, 3), np.float32)
    with pytest.raises(ValueError, match="rms_norm: `eps` must be a finite number, got nan"):
        ops.rms_norm(x, eps=np.nan)
    with pytest.raises(
        ValueError, match=r"add_rms_norm: `residual` must have the shape \(2, 3\), got \(3,\)"
    ):
        ops.add_rms_norm(x, x[0])
