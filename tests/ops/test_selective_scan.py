import numpy as np
import pytest
from ops.recurrence_cases import assert_close, selective_scan, tensors

import tegula


def test_the_reference_agrees_with_transformers(rng, need):
    torch, mamba = need.module("torch"), need.module("transformers.models.mamba.modeling_mamba")
    case = selective_scan(rng, 50)
    u, delta, a, b, c, d, z, bias = tensors(torch, case, "u delta a b c d z delta_bias")
    y, state = mamba.mamba_selective_scan(
        u.mT, delta.mT, a, b.mT, c.mT, d, z.mT, bias, delta_softplus=True, return_last_state=True
    )
    assert_close(case.run(kernel="reference"), (y.mT, state))


@pytest.mark.parametrize("bias", [-20.0, 200.0])
def test_the_softplus_is_accurate_far_from_zero(rng, bias):
    case = selective_scan(rng, 64)
    options = {"delta_bias": np.full(10, bias, np.float32), "state": np.zeros((2, 10, 4), np.float32)}
    state, expected = case.run(**options)[1], case.run(**options, kernel="reference")[1]
    assert np.linalg.norm(state - expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": np.zeros((4, 10), np.float32)}, r"`a` must have the shape \(10, 10\), got \(4, 10\)"),
        ({"c": np.zeros((2, 4, 5), np.float32)}, r"`c` must have the shape \(2, 5, 4\), got \(2, 4, 5\)"),
        ({"z": np.zeros((2, 5, 10))}, "`z` must be float32 or .*, got float64"),
        ({"softplus": "yes"}, "`softplus` must be True or False, got 'yes'"),
    ],
)
def test_bad_arguments_are_named(rng, change, message):
    with pytest.raises(tegula.TegulaError, match=f"selective_scan: {message}"):
        selective_scan(rng, 5).run(**change)
