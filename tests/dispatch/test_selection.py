import logging
import warnings

import numpy as np
import pytest
from dispatch.toys import ROW, X, seconds

from tegula import Spec, TegulaWarning, dispatch
from tegula.dispatch import Cost, NoKernelError, Precision, Requirement


def test_band_outranks_time_which_outranks_priority(toy):
    toy.add("portable", band="portable", cost=seconds(1e-9), priority=9)
    toy.add("slow", cost=seconds(2), priority=9)
    toy.add("fast", cost=seconds(1)).add("fast_preferred", cost=seconds(1), priority=1)
    toy.add("specialized", band="specialized", cost=seconds(8)).add("plugin", band="plugin")
    assert [(each.name, each.diagnostic) for each in toy.explain().candidates][:2] == [
        ("plugin", "it beats specialized on band"),
        ("specialized", "it is in a lower band"),
    ]
    assert toy.order() == ["plugin", "specialized", "fast_preferred", "fast", "slow", "portable", "reference"]


def test_each_loser_is_told_the_key_on_which_it_lost(toy):
    toy.add("best", cost=seconds(1), priority=1).add("twin", cost=seconds(1), priority=1)
    toy.add("humble", cost=seconds(1)).add("slow", cost=seconds(2)).add("vague")
    assert [each.diagnostic for each in toy.explain().candidates[1:5]] == [
        "it ties, and its name comes later",
        "it has a lower priority",
        "it is predicted to be slower",
        "its cost is unknown",
    ]


def test_an_oracle_outranks_the_objective_but_not_the_filters(toy):
    toy.add("quick", cost=seconds(1e-9)).add("liked", band="portable").add("loved", dtypes={"x": "float16"})
    scores = {"liked": np.float32(1), "loved": 2, "quick": float("nan")}
    dispatch.register_oracle(toy.op, lambda call, k: scores.get(k.name) if call.sizes["M"] > 1 else None)
    with dispatch.policy(objective="latency"):
        assert (toy.runs(X), toy.runs(ROW)) == ("liked", "quick")
    dispatch.register_oracle(toy.op, None)
    assert toy.runs(X) == "quick"


@pytest.mark.parametrize("objective", dispatch.policies.OBJECTIVES)
def test_each_objective_has_its_own_favourite(toy, objective):
    loose = {"precision": Precision(max_relative=0)}
    toy.add(
        "for_default",
        band="plugin",
        cost=Cost(99, 0, overhead=1),
        platform=Requirement(min_version=1),
        precision=Precision(max_relative=0, bit_stable=True),
    )
    toy.add("for_latency", cost=Cost(5, 0, overhead=0), **loose)
    toy.add("for_throughput", cost=Cost(1, 0, overhead=1), **loose)
    toy.add("for_portability", band="portable", **loose).add("for_determinism")
    with dispatch.policy(objective=objective), warnings.catch_warnings(action="error"):
        assert toy.runs() == ("reference" if objective == "debug" else f"for_{objective}")


def test_a_deterministic_choice_does_not_depend_on_the_batch(toy):
    toy.add("a", cost=lambda call: seconds(call.sizes["M"])).add("b", cost=seconds(2))
    assert (toy.runs(ROW), toy.runs(X)) == ("a", "b")
    with dispatch.policy(deterministic=True):
        assert toy.runs(ROW) == toy.runs(X)


def test_a_receipt_says_whether_the_route_is_specialized(toy):
    toy.add("k", solution="mine", regimes=["row"])
    receipts = toy.explain(ROW), toy.explain(X), toy.explain(X, regime="row")
    assert [(each.route, each.specialized) for each in receipts] == [
        ("mine/k/row", True),
        ("mine/k/rows", False),
        ("mine/k/row", True),
    ]
    assert "not specialized for rows" in str(receipts[1])
    assert toy.ran == []


def test_select_gives_a_callable_that_keeps_its_kernel_and_policy(toy, monkeypatch):
    toy.add("rough", precision=Precision(max_relative=1e-2), priority=1).add("fine")
    with dispatch.policy(max_error=1e-2):
        chosen = dispatch.select(toy.op, Spec(X.shape, "float32"))
    toy.add("newer", band="plugin")
    monkeypatch.setenv("TEGULA_OVERRIDE_DOUBLE", "fine")
    np.testing.assert_array_equal(chosen(X), 2 * X)
    assert (chosen.name, toy.ran) == ("rough", ["rough"])


def test_a_selected_kernel_still_refuses_what_it_cannot_run(toy):
    chosen = dispatch.select(toy.add("k", dtypes={"x": "float32"}).op, X)
    with pytest.raises(NoKernelError, match="float64"):
        chosen(X.astype(np.float64))


def test_each_new_selection_is_logged_once(toy, caplog):
    toy.add("k")
    with caplog.at_level(logging.INFO, "tegula.dispatch"):
        for x in (X, X.copy(), ROW):
            toy.op(x)
    assert caplog.messages == [
        f"double(x=float32[{rows}, 4]) runs k: it beats reference on band" for rows in (3, 1)
    ]


def test_a_call_warns_each_time_that_another_kernel_than_expected_runs(toy):
    toy.add("first", priority=1, solution="mine").add("second")
    with warnings.catch_warnings(action="error"):
        toy.op(X, expect="first")
        toy.op(X, expect="mine")
    for _ in range(2):
        with pytest.warns(TegulaWarning, match=r"(?s)expected second.*lower priority") as caught:
            toy.op(X, expect="second")
        assert caught[0].filename == __file__
    with pytest.warns(TegulaWarning, match="did you mean 'first'"):
        toy.op(X, expect="frist")


def test_falling_back_to_the_reference_warns_once_with_the_reason(toy):
    toy.add("k", dtypes={"x": "float16"})
    with pytest.warns(TegulaWarning, match="`x` is float32, but it takes float16") as caught:
        for x in (X, X, ROW):
            np.testing.assert_array_equal(toy.op(x), 2 * x)
    assert [each.filename for each in caught] == [__file__]


def test_a_strict_policy_forbids_the_fallback_and_lists_every_reason(toy):
    toy.add("k", dtypes={"x": "float16"})
    with dispatch.policy(strict=True):
        with pytest.raises(NoKernelError, match=r"(?s)reference_forbidden.*k: refused \[unsupported_dtype\]"):
            toy.op(X)
        assert toy.runs(kernel="reference") == "reference"


@pytest.mark.parametrize("objective", ["latency", "throughput", "portability", "determinism"])
def test_a_tag_steers_the_objective_of_its_name(toy, objective):
    toy.add("usual", cost=seconds(0)).add("tagged", tags=[objective], priority=-1, cost=seconds(1))
    toy.add("other", tags=["new"], priority=-2, cost=seconds(1))
    assert (toy.runs(), toy.runs(kernel=objective)) == ("usual", "tagged")
    assert toy.candidate("usual", kernel=objective).diagnostic == "another is tagged for the objective"


def test_an_oracle_may_look_at_the_platform(toy):
    toy.add("arm").add("others", priority=1)
    dispatch.register_oracle(toy.op, lambda call, kernel, platform: kernel.name == platform.vendor)
    chosen = (
        toy.explain(platform=dispatch.Platform.of_cpu(cpu)).selected for cpu in ("neoverse-n1", "znver3")
    )
    assert list(chosen) == ["arm", "others"]
