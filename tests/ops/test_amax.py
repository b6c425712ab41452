import itertools

import numpy as np
import pytest
from ops.oracles import KERNELS, assert_close, with_gradients

from tegula import ops

SHAPE = (2, 3, 4, 5, 7)
EVERY_CHOICE_OF_AXES = [axes for count in range(1, 6) for axes in itertools.combinations(range(5), count)]


def assert_matches_torch(torch, rng, x, axes, kernel="tile"):
    grad = rng.standard_normal([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    _, expected = with_gradients(torch, lambda x: x.amax(axes, keepdim=True), grad, x)
    assert_close(ops.amax_backward(grad, x, kernel=kernel), expected)


@pytest.mark.sampled(20)
@KERNELS
@pytest.mark.parametrize("axes", EVERY_CHOICE_OF_AXES, ids=str)
def test_ties_share_the_gradient_as_in_torch(kernel, axes, rng, need):
    assert_matches_torch(need.module("torch"), rng, rng.integers(-3, 0, SHAPE).astype(float), axes, kernel)


@KERNELS
@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)], ids=str)
def test_nans_and_infinities_act_as_in_torch(kernel, axes, rng, need):
    x = np.array([[-np.inf] * 4, [-np.inf, np.inf, np.inf, 1], [-np.inf, 0, np.nan, 2], [-np.inf, 5, 1, 2]])
    assert_matches_torch(need.module("torch"), rng, x, axes, kernel)


@pytest.mark.parametrize(("shape", "axes"), [((300001,), (0,)), ((70001, 3), (0,)), ((3, 150001), (1,))])
def test_ties_are_counted_across_the_parts_of_a_long_axis(shape, axes, rng, need):
    assert_matches_torch(need.module("torch"), rng, rng.integers(0, 9999, shape).astype(float), axes)


def test_missing_leading_axes_count_as_reduced():
    assert ops.amax_backward(np.array([4.0, 6.0]), np.array([[1.0, 2], [1, 3]])).tolist() == [[2, 0], [2, 6]]


@pytest.mark.parametrize("shape", [(), (1, 1), (3, 5)])
def test_without_a_reduced_axis_the_gradient_passes_through(shape, rng):
    grad, x = rng.standard_normal(shape), rng.standard_normal(shape)
    assert_close(ops.amax_backward(grad, x), grad)


def test_a_gradient_that_does_not_broadcast_is_named():
    with pytest.raises(ValueError, match=r"amax_backward: `grad` must broadcast to \(2, 3\), got .*\(2,\)"):
        ops.amax_backward(np.ones(2), np.ones((2, 3)))


@pytest.mark.parametrize(("shape", "axes"), [((2, 301, 35), (1,)), ((5000, 1030), (0,))])
def test_a_lone_maximum_of_each_column_gets_its_whole_gradient(shape, axes, rng, need):
    assert_matches_torch(need.module("torch"), rng, rng.standard_normal(shape), axes)


def test_the_gradient_of_columns_may_replace_x():
    x = np.array([[1.0, 2, 5], [1, 3, 4]])
    assert ops.amax_backward(np.array([4.0, 6, 8]), x, out=x).tolist() == [[2, 0, 8], [2, 6, 0]]
