import numpy as np
import pytest
from ops.recurrence_cases import assert_close, causal_conv1d, tensors

import tegula
from tegula import ops


def test_the_reference_agrees_with_transformers(rng, need):
    torch, mamba = need.module("torch"), need.module("transformers.models.mamba.modeling_mamba")
    case = causal_conv1d(rng, 20)
    x, weight, bias = tensors(torch, case, "x weight bias")
    assert_close(case.run(kernel="reference"), (mamba.causal_conv1d_fn(x, weight, bias, "silu"), x[..., -3:]))


def test_a_step_of_the_reference_agrees_with_transformers(rng, need):
    torch, mamba = need.module("torch"), need.module("transformers.models.mamba.modeling_mamba")
    case, state = causal_conv1d(rng, 1), rng.standard_normal((2, 10, 3), np.float32)
    (x, weight, bias), theirs = tensors(torch, case, "x weight bias"), torch.tensor(state)
    y = mamba.causal_conv1d_update(x, theirs, weight, bias, "silu")
    assert_close(case.run(state=state, kernel="reference"), (y, theirs))


def test_an_output_may_not_be_the_state_though_their_shapes_agree(rng):
    state = np.zeros((2, 10, 3), np.float32)
    with pytest.raises(tegula.TegulaError, match=r"causal_conv1d: .*`out` overlaps `state`"):
        causal_conv1d(rng, 3).run(state=state, out=(state, state.copy()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"weight": np.zeros((10, 1, 4), np.float32)},
            r"`weight` must have 2 axes, got the shape \(10, 1, 4\)",
        ),
        ({"weight": np.zeros((9, 4), np.float32)}, r"`weight` must have the shape \(10, 4\), got \(9, 4\)"),
        ({"weight": np.zeros((10, 0), np.float32)}, "`weight` must have a last axis of 1 or more"),
        ({"bias": np.zeros(10)}, "`bias` must be float32 or .*, got float64"),
        ({"activation": "sillu"}, "`activation` cannot be 'sillu'; did you mean 'silu'"),
    ],
)
def test_bad_arguments_are_named(rng, change, message):
    with pytest.raises(tegula.TegulaError, match=f"causal_conv1d: {message}"):
        ops.causal_conv1d(**causal_conv1d(rng, 5).arguments | change)
