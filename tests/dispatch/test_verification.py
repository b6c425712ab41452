import itertools

import numpy as np
import pytest

import tegula
from tegula import dispatch
from tegula.dispatch import Precision, Requirement, Sampler, accuracy


def nudged(x, condition):
    return np.nextafter(2 * x, np.float32(np.inf)) if condition else 2 * x


TURNS = itertools.cycle([False, True])


@pytest.mark.parametrize(
    ("claim", "result", "failure"),
    [
        (Precision(max_relative=1e-5), lambda x: 2.002 * x, "relative error was 0.001, above 1e-05"),
        (Precision(max_ulp=0.5), lambda x: nudged(x, True), "error in ULPs was 1, above 0.5"),
        (Precision(max_absolute=0.001), lambda x: 2 * x + 0.002, "absolute error was 0.002, above 0.001"),
        (Precision(audited=False), lambda x: x, "relative error was 0.5"),
        (Precision(), lambda x: np.where(x > 0, 2 * x, np.nan), "relative error was inf"),
        (Precision(max_relative=1e-3), lambda x: 2 * x.clip(-12, 12), "on outliers inputs"),
        (Precision(bit_stable=True), lambda x: nudged(x, next(TURNS)), "two runs gave different bits"),
        (Precision(invariant=True), lambda x: nudged(x, tegula.get_num_threads() == 1), "threads"),
        (Precision(invariant=True), lambda x: nudged(x, len(x) == 1), "when it ran alone"),
        (Precision(), lambda x: np.multiply(x, 2, out=x), "changed its argument `x`"),
        (Precision(), lambda x: x.nothing, "raised AttributeError"),
    ],
)
def test_a_planted_false_claim_is_caught(toy, claim, result, failure):
    honest, planted = dispatch.verify(toy.add("honest").add("planted", precision=claim, result=result).op)
    assert (honest.passed, honest.cases, planted.passed) == (True, 9, False)
    assert any(failure in each for each in planted.failures), planted.failures


def test_an_output_that_is_left_unwritten_is_caught(toy):
    dispatch.register(toy.op, name="lazy")(lambda x, *, out: np.multiply(x[:, 1:], 2, out=out[:, 1:]))
    assert "was inf" in dispatch.verify(toy.op)[0].failures[0]


def test_other_configurations_are_tried_on_request(toy):
    configs = [{"factor": 2}, {"factor": 3}]
    dispatch.register(toy.op, name="k", configs=lambda call: configs)(lambda x, *, factor: factor * x)
    assert dispatch.verify(toy.op)[0].passed
    assert "{'factor': 3}" in dispatch.verify(toy.op, all_configs=True)[0].failures[0]


def test_a_limit_counts_the_samples_that_each_kernel_can_run(toy):
    toy.add("one", traits={"M": [1]}).add("nine", traits={"M": [9]}).add(
        "gpu", platform=Requirement(device="cuda")
    )
    assert [each.cases for each in dispatch.verify(toy.op, limit=1)] == [3, 3, 0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_rounding_the_output_is_not_counted_as_relative_error(dtype, rng):
    truth = np.append(rng.standard_normal(500), [np.inf, np.nan, 0, 1e-41])
    measured = accuracy.errors([truth.astype(dtype)], [truth])
    assert measured["max_relative"] < 1e-9 and 0.4 < measured["max_ulp"] <= 0.501


def test_the_families_differ_as_they_are_named(rng):
    normal, wide, outliers = (
        np.abs(Sampler(rng, name).floats((9999,))) for name in ("normal", "wide", "outliers")
    )
    assert normal.max() < 6 < 30 < outliers.max()
    assert np.quantile(wide, 0.25) < 0.01 < np.quantile(outliers, 0.25)
