import numpy as np
import pytest

from tegula import ops


@pytest.mark.parametrize("view", [np.s_[...], np.s_[1:, ::-2, 1:4], np.s_[:0], np.s_[1, 2, 3, ...]])
def test_a_view_is_updated_in_place_and_nothing_around_it(view):
    x = np.arange(105, dtype=np.float32).reshape(3, 5, 7)
    expected, part = x.copy(), x[view].T
    expected[view] = 0.5 * expected[view] - 3
    assert ops.affine_(part, 0.5, -3) is part
    np.testing.assert_array_equal(x, expected)


def test_a_torch_tensor_is_updated_in_place(need):
    torch = need.module("torch")
    x = torch.arange(4, dtype=torch.bfloat16)
    assert ops.affine_(x, 2, 1) is x
    assert x.tolist() == [1, 3, 5, 7]


def test_float64_keeps_every_bit_of_the_factors():
    assert ops.affine_(np.array([1.0, 0.0]), 0.1, 1e-300).tolist() == [0.1, 1e-300]


def test_subnormals_keep_their_meaning_in_the_kernel_and_after_it():
    smallest = np.finfo(np.float64).smallest_normal
    assert ops.affine_(np.array([smallest]), 0.5, 0)[0] == smallest / 2 != 0


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="affine_: `mul` must be a number, got '2'"):
        ops.affine_(np.ones(3), "2", 0)
    with pytest.raises(ValueError, match=r"affine_: `x` .*read-only"):
        ops.affine_(np.broadcast_to(1.0, 3), 2, 0)
