import numpy as np
import pytest
from ops.oracles import assert_close, with_gradients

import tegula
from tegula import dispatch, ops

KERNELS = pytest.mark.parametrize("kernel", ["reference", "tile"])


def assert_matches_torch(torch, rng, logits, target, kernel, **options):
    grad = rng.standard_normal(target.shape if options["reduction"] == "none" else ())

    def loss(logits):
        return torch.nn.functional.cross_entropy(logits.movedim(-1, 1), torch.tensor(target), **options)

    y, grad_logits = with_gradients(torch, loss, grad, logits)
    assert_close(ops.cross_entropy(logits, target, kernel=kernel, **options), y)
    assert_close(ops.cross_entropy_backward(grad, logits, target, kernel=kernel, **options), grad_logits)


@KERNELS
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignored", [-100, 0])
def test_the_loss_and_its_gradient_match_torch(kernel, reduction, ignored, rng, need):
    logits, target = rng.standard_normal((3, 23, 45)) * 300, rng.integers(0, 44, (3, 23))
    target[1, ::2], logits[0, :, 44] = ignored, -np.inf
    options = {"reduction": reduction, "ignore_index": ignored}
    assert_matches_torch(need.module("torch"), rng, logits, target, kernel, **options)


@KERNELS
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("count", [0, 3])
def test_a_batch_with_no_counted_row_matches_torch(kernel, reduction, count, rng, need):
    logits, target = rng.standard_normal((count, 45)), np.full(count, -100)
    assert_matches_torch(need.module("torch"), rng, logits, target, kernel, reduction=reduction)


def test_an_ignored_row_may_hold_nans():
    logits, target = np.float32([[np.nan] * 3, [0, 0, 0]]), np.array([-100, 1])
    assert ops.cross_entropy(logits, target) == pytest.approx(np.log(3))
    assert_close(ops.cross_entropy_backward(3, logits, target), np.array([[0, 0, 0], [1, -2, 1]]), 1e-6)


def test_a_float64_policy_keeps_a_loss_that_float32_rounds_away():
    logits, target = np.float32([[20, 0, 0]]), np.array([0])
    with dispatch.policy(accumulate="float64"):
        assert dispatch.select(ops.cross_entropy, logits, target).name == "tile_float64"
        np.testing.assert_allclose(ops.cross_entropy(logits, target), 2 * np.exp(-20), 1e-6)
        np.testing.assert_allclose(
            ops.cross_entropy_backward(1, logits, target)[0, 0], -2 * np.exp(-20), 1e-6
        )


def test_a_rows_loss_has_the_same_bits_alone(rng):
    logits, target = rng.standard_normal((9, 333), np.float32), rng.integers(0, 333, 9)
    together = ops.cross_entropy(logits, target, reduction="none")
    assert together[-1] == ops.cross_entropy(logits[-1:], target[-1:], reduction="none")[0]


@pytest.mark.parametrize("bad", [-1, 3, 2**32])
def test_a_target_that_is_no_class_raises_before_any_write(bad):
    logits, target = np.ones((2, 3), np.float32), np.array([0, bad])
    with pytest.raises(IndexError, match=f"cross_entropy: `target` must lie from 0 to 2, but holds {bad}"):
        ops.cross_entropy(logits, target)
    with pytest.raises(IndexError, match="cross_entropy_backward: `target`"):
        ops.cross_entropy_backward(1.0, logits, target, out=logits)
    assert (logits == 1).all()


def test_a_target_that_turns_bad_after_capture_raises_on_replay():
    logits, target = np.ones((2, 3), np.float32), np.array([0, 1])
    with tegula.capture() as graph:
        ops.cross_entropy(logits, target)
    target[1] = 2**32
    with pytest.raises(IndexError):
        graph.replay()


def test_bad_arguments_are_named():
    logits, target = np.ones((2, 3), np.float32), np.array([0, 1])
    with pytest.raises(TypeError, match=r"cross_entropy: `target` must be int32 .* got float32"):
        ops.cross_entropy(logits, logits[:, 0])
    with pytest.raises(ValueError, match="`ignore_index` must be a 64-bit integer, got None"):
        ops.cross_entropy(logits, target, ignore_index=None)
    with pytest.raises(
        ValueError, match=r"cross_entropy_backward: `grad` must have the shape \(\), got \(2,\)"
    ):
        ops.cross_entropy_backward(logits[:, 0], logits, target)
