import numpy as np
import pytest
from ops.recurrence_cases import assert_close, ssd_scan, tensors

import tegula


@pytest.fixture
def state(rng):
    return rng.standard_normal((2, 4, 6, 8), np.float32)


def test_the_reference_agrees_with_transformers(rng, need, state):
    torch, mamba2 = need.module("torch"), need.module("transformers.models.mamba2.modeling_mamba2")
    case = ssd_scan(rng, 50)
    *arguments, d = tensors(torch, case, "x dt a b c d")
    expected = mamba2.mamba2_chunk_scan(
        *arguments, 16, d, initial_states=torch.tensor(state), return_final_states=True
    )
    assert_close(case.run(state=state, kernel="reference"), expected)


@pytest.mark.parametrize("chunk_size", [1, 256])
def test_the_chunk_size_changes_only_the_rounding(rng, state, chunk_size):
    case = ssd_scan(rng, 50)
    assert_close(case.run(state=state, chunk_size=chunk_size), case.run(state=state, kernel="reference"))


def test_a_strong_decay_does_not_blur_the_weak_ones_after_it(rng, state):
    case = ssd_scan(rng, 64)
    case.timed["dt"][:, 3], case.timed["x"][:, 3] = 1e7, 0
    assert_close(case.run(state=state), case.run(state=state, kernel="reference"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            dict.fromkeys("bc", np.zeros((2, 5, 3, 8), np.float32)),
            "the 3 groups of `b` must divide the 4 heads",
        ),
        ({"b": np.zeros((2, 5, 8), np.float32)}, r"`b` must have 4 axes, got the shape \(2, 5, 8\)"),
        ({"dt": np.zeros((2, 4, 5), np.float32)}, r"`dt` must have the shape \(2, 5, 4\), got \(2, 4, 5\)"),
        ({"chunk_size": 0}, "`chunk_size` must be an integer above 0, got 0"),
    ],
)
def test_bad_arguments_are_named(rng, change, message):
    with pytest.raises(tegula.TegulaError, match=f"ssd_scan: {message}"):
        ssd_scan(rng, 5).run(**change)
