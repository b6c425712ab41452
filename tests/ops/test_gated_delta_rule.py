import numpy as np
import pytest
from ops.recurrence_cases import assert_close, gated_delta_rule, tensors

import tegula


@pytest.fixture
def state(rng):
    return rng.standard_normal((2, 2, 8, 6), np.float32)


@pytest.mark.parametrize("form", ["torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"])
def test_the_reference_agrees_with_transformers(rng, need, state, form):
    torch, qwen = need.module("torch"), need.module("transformers.models.qwen3_next.modeling_qwen3_next")
    case = gated_delta_rule(rng, 70)
    arguments = tensors(torch, case, "q k v g beta")
    expected = getattr(qwen, form)(*arguments, initial_state=torch.tensor(state), output_final_state=True)
    assert_close(case.run(state=state, kernel="reference"), expected)


def test_a_log_decay_of_minus_infinity_starts_afresh(rng, state):
    case = gated_delta_rule(rng, 64)
    case.timed["g"][:, 21] = -np.inf
    y, last = case.run(state=state)
    assert_close((y[:, 21:], last), case.run(slice(21, None), kernel="reference"))


def test_one_key_written_in_full_again_and_again_recalls_the_last_value(rng, state):
    case = gated_delta_rule(rng, 64)
    timed = case.timed
    timed["q"][...] = timed["k"][...] = timed["k"][:, :1].copy()
    timed["g"][...], timed["beta"][...] = 0, 1
    assert_close(case.run(state=state, scale=1)[:1], [timed["v"]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"k": np.zeros((2, 5, 2, 6), np.float32)},
            r"`k` must have the shape \(2, 5, 2, 8\), got \(2, 5, 2, 6\)",
        ),
        (
            {"g": np.zeros((2, 5, 2, 1), np.float32)},
            r"`g` must have the shape \(2, 5, 2\), got \(2, 5, 2, 1\)",
        ),
        ({"beta": 0.5}, "`beta` must be an array, got a float"),
        ({"scale": np.nan}, "`scale` must be a finite number, got nan"),
    ],
)
def test_bad_arguments_are_named(rng, change, message):
    with pytest.raises(tegula.TegulaError, match=f"gated_delta_rule: {message}"):
        gated_delta_rule(rng, 5).run(**change)
