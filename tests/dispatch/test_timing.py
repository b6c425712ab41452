import itertools

import numpy as np
import pytest

from tegula.runtime import timing


def racers(toy, **durations):
    def racer(name, each):
        def run():
            toy.ran.append(name)
            toy.now += next(each)

        return run

    return {
        name: racer(name, iter(x) if isinstance(x, list) else itertools.repeat(x))
        for name, x in durations.items()
    }


def test_candidates_take_turns_and_the_best_two_have_a_run_off(toy):
    found = timing.race(racers(toy, c=0.014, a=0.010, b=0.012), budget=1.0)
    assert list(found) == ["a", "b", "c"]
    assert "".join(toy.ran).startswith("cab" * 10) and "".join(toy.ran).endswith("ab" * 10)
    assert (found["c"].median, toy.now) == (pytest.approx(0.014), pytest.approx(1.0, abs=0.03))


def test_the_run_off_overturns_an_early_lead(toy):
    found = timing.race(racers(toy, lucky=[0.010] * 26 + [0.020] * 25, steady=0.012), budget=99)
    assert list(found) == ["steady", "lucky"]


def test_a_hopeless_candidate_stops_taking_turns(toy):
    timing.race(racers(toy, a=0.01, b=0.01, slow=0.1), budget=99)
    assert toy.ran.count("slow") == 4


def test_without_a_budget_each_candidate_still_runs_once(toy):
    assert list(timing.race(racers(toy, b=2, a=1), budget=0)) == toy.ran[::-1] == ["a", "b"]


def test_the_spread_is_the_distance_between_the_quartiles():
    assert (timing.Timing([1, 2, 3, 4, 99]).spread, timing.Timing([1]).spread) == (2, 0)


@pytest.mark.parametrize(
    "view",
    [np.transpose, lambda x: x[::-1, ::2], lambda x: np.broadcast_to(x[0], (5, 4)), lambda x: x[0, 0, ...]],
)
def test_a_private_copy_keeps_the_strides(view):
    array = view(np.arange(12.0).reshape(3, 4))
    copy = timing.private_copy(array)
    assert (copy.strides, copy.tolist(), np.shares_memory(copy, array)) == (
        array.strides,
        array.tolist(),
        False,
    )
