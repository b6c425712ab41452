"""What holds for every recurrence."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from ops import growth, recurrence_cases
from ops.recurrence_cases import assert_close

import tegula
from tegula import dispatch


@pytest.fixture(params=["causal_conv1d", "selective_scan", "ssd_scan", "gated_delta_rule"])
def make(request, rng):
    return lambda *sizes: getattr(recurrence_cases, request.param)(rng, *sizes)


@pytest.mark.parametrize("ends", [(64, 128, 192, 256), (64, 65, 67, 256)])
def test_a_scan_in_pieces_gives_the_outputs_and_state_of_the_whole(make, ends):
    case, pieces = make(256), []
    expected = case.run(kernel="reference")
    state = np.zeros_like(expected[1])
    for start, end in zip((0, *ends), ends, strict=False):
        y, state = case.run(slice(start, end), state=state)
        pieces.append(y)
    assert_close((np.concatenate(pieces, case.axis), state), expected)


def test_a_state_changes_only_when_it_is_also_an_output(make):
    case = make(2)
    state = case.run(kernel="reference")[1]
    before = state.copy()
    y, new = case.run(state=state)
    assert_array_equal(state, before)
    assert_close(case.run(state=state, out=(np.empty_like(y), state)), (y, new), tolerance=0)
    assert (state != before).any()


def test_no_steps_keep_the_state_and_no_batch_gives_nothing(make):
    case = make(8)
    state = case.run(kernel="reference")[1]
    y, new = case.run(slice(0), state=state)
    assert y.shape[case.axis] == 0
    assert_array_equal(new, state)
    assert [len(result) for result in make(8, 0).run()] == [0, 0]


@pytest.mark.sampled(2)
def test_a_replay_advances_the_state_in_place(make):
    case = make(1)
    out = y, state = case.run(kernel="reference")
    twice = case.run(state=case.run(state=state, kernel="reference")[1], kernel="reference")
    with tegula.capture() as graph:
        case.run(state=state, out=out)
    graph.replay()
    assert_close((y, state), twice)


def test_only_the_float64_policy_selects_the_float64_state(make):
    case = make(64)
    chosen = []
    for settings in ({}, {"deterministic": True}, {"accumulate": "float64"}):
        with dispatch.policy(**settings):
            chosen.append(dispatch.select(case.op, **case.arguments).name)
    assert chosen == ["tile_float32", "tile_float32", "tile_float64"]


@pytest.mark.sampled(2)
def test_a_float64_state_keeps_its_precision_between_calls(make):
    case = make(64)
    state = case.run(kernel="reference")[1].astype(np.float64) / 3
    y, new = case.run(state=state)
    assert (y.dtype, new.dtype) == (np.float32, np.float64)
    assert_close([new], [case.run(state=state, kernel="reference")[1]], tolerance=1e-12)


@pytest.mark.sampled(2)
def test_a_sweep_of_lengths_needs_few_compiles(make):
    case = make(48)
    state, before = case.run(kernel="reference")[1], tegula.cache.stats().compiles
    for length in range(1, 49):
        case.run(slice(length), state=state)
    assert tegula.cache.stats().compiles - before <= 8


def test_ten_times_the_length_takes_ten_times_the_memory(make):
    short, long = make(1024), make(10240)
    state = short.run(kernel="reference")[1]
    ratio = growth.peak_bytes(lambda: long.run(state=state)) / growth.peak_bytes(
        lambda: short.run(state=state)
    )
    assert 5 < ratio < 11


def test_ten_times_the_length_takes_ten_times_the_operations(make):
    length = 512 if make(1).op.name == "causal_conv1d" else 32
    assert 8 < growth.operations(make(10 * length, 1).run) / growth.operations(make(length, 1).run) < 11


def test_a_state_of_the_wrong_shape_or_kind_is_refused_before_any_write(make):
    case = make(8)
    out = tuple(map(np.ones_like, case.run(kernel="reference")))
    with pytest.raises(ValueError, match=rf"{case.op.name}: `state` must have the shape \(2, .*, got \(1, "):
        case.run(state=out[1][:1].copy(), out=out)
    with pytest.raises(TypeError, match=f"{case.op.name}: `state` must be float32 or .*, got int32"):
        case.run(state=out[1].astype(np.int32), out=out)
    assert all((each == 1).all() for each in out)
