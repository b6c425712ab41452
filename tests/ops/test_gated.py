import numpy as np
import pytest
from ops.oracles import KERNELS, assert_close, with_gradients

from tegula import ops
from tegula.ops.activations import NAMES


@KERNELS
@pytest.mark.parametrize("activation", NAMES)
def test_gated_and_its_gradients_match_torch(kernel, activation, rng, need):
    torch, (gate, up, grad) = need.module("torch"), rng.standard_normal((3, 3, 45)) * 3
    gate[0, :3] = 0, -800, 800
    name, _, approximate = activation.partition("_")
    options = {"approximate": approximate} if approximate else {}
    y, *gradients = with_gradients(
        torch, lambda gate, up: getattr(torch.nn.functional, name)(gate, **options) * up, grad, gate, up
    )
    assert_close(ops.gated(gate, up, activation=activation, kernel=kernel), y)
    assert_close(ops.gated_backward(grad, gate, up, activation=activation, kernel=kernel), tuple(gradients))


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_gelu_saturates(activation):
    gate, ones = np.float32([10.5, -13.24, np.inf]), np.ones(3, np.float32)
    assert_close(ops.gated(gate, ones, activation=activation), np.array([10.5, 0, np.inf]), 1e-7)
    slopes = ops.gated_backward(ones, gate, ones, activation=activation)[0]
    assert_close(slopes[:2], np.array([1, 0]), 1e-7)


def test_both_gradients_may_replace_the_inputs(rng):
    grad, gate, up = rng.standard_normal((3, 3, 75), np.float32)
    expected = ops.gated_backward(grad, gate, up)
    assert_close(ops.gated_backward(grad, gate, up, out=(gate, up)), expected, 0)


def test_bad_arguments_are_named():
    x = np.ones((2, 3), np.float32)
    with pytest.raises(ValueError, match="gated: `activation` cannot be 'sliu'; did you mean 'silu'"):
        ops.gated(x, x, activation="sliu")
    with pytest.raises(ValueError, match=r"gated_backward: `up` must have the shape \(2, 3\), got \(3,\)"):
        ops.gated_backward(x, x, x[0])
