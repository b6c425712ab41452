import json
import threading
from pathlib import Path

import numpy as np
import pytest
from dispatch.toys import X, seconds

import tegula
from tegula import Spec, TegulaError, TegulaWarning, dispatch
from tegula.dispatch import NoKernelError, platforms, registry
from tegula.runtime import compilation, threads

STORED = Path(__file__).parent / "stored/tuning-v1.json"


def autotune(**settings):
    return dispatch.policy(strategy="autotune", **settings)


@pytest.fixture
def toy(toy):
    """The prediction and the band both favour the slower kernel."""
    return toy.add("hyped", cost=seconds(0), takes=2e-3).add("modest", band="portable", takes=1e-3)


def outcomes(toy, x=X):
    return {trial.kernel.name: trial.dropped for trial in dispatch.tune(toy.op, x)}


def test_a_measurement_replaces_the_prediction_and_is_then_used_by_default(toy):
    assert toy.runs() == "hyped"
    with autotune():
        assert toy.runs() == "modest"
    assert toy.runs() == "modest"
    assert [(each.name, each.diagnostic) for each in toy.explain().candidates[:2]] == [
        ("modest", "it measured fastest when this shape was tuned"),
        ("hyped", "it lost when this shape was tuned"),
    ]
    for settings in ({"strategy": "predict"}, {"deterministic": True}):
        with dispatch.policy(**settings):
            assert toy.runs() == "hyped"
    dispatch.clear_tuning()
    assert toy.runs() == "hyped"


def test_autotuning_may_be_asked_for_one_op(toy):
    with autotune(op="linear"):
        assert toy.runs() == "hyped"
    with autotune(op="double"):
        assert toy.runs() == "modest"


def test_explain_tunes_nothing(toy):
    with autotune():
        assert (toy.explain().selected, toy.ran) == ("hyped", [])


def test_configurations_compete_and_select_keeps_the_winning_one(toy):
    toy.add("tiled", configs=lambda call: [{"takes": 5e-3}, {"takes": 5e-4}, {"takes": 3e-3}])
    with autotune():
        chosen = dispatch.select(toy.op, Spec(X.shape, X.dtype))
        toy.now = 0
        chosen(X)
    assert (chosen.name, chosen.receipt.config, toy.now) == ("tiled", {"takes": 5e-4}, 5e-4)


def test_an_override_or_an_oracle_still_holds(toy):
    with autotune():
        assert toy.runs(kernel="hyped") == "hyped"
        dispatch.register_oracle(toy.op, lambda call, kernel: kernel.name == "hyped")
        assert toy.runs() == "hyped"


def test_tuning_works_on_copies_that_no_rival_can_spoil(toy):
    toy.add("scribbles", band="plugin", takes=1, result=lambda x: np.multiply(x, 2, out=x))
    x = X.copy()
    with dispatch.policy(tuning_budget=9):
        assert outcomes(toy, x) == {"modest": None, "hyped": None, "scribbles": None}
    np.testing.assert_array_equal(x, X)


def test_a_kernel_that_is_wrong_or_outside_the_policy_is_dropped(toy, caplog):
    toy.add("wrong", takes=1e-4, result=lambda x: x).add("raises", takes=0, result=lambda x: x.nothing)
    toy.add("boasts", takes=5e-4, result=lambda x: 2.002 * x)
    found = outcomes(toy)
    assert next(iter(found)) == "modest"
    assert found["wrong"] == "its relative error was 0.5, above 0.0001"
    assert found["boasts"] == "its relative error was 0.001, above 0.0001"
    assert "AttributeError" in found["raises"]
    assert "dropped wrong" in caplog.text


def test_a_winner_under_a_loose_policy_is_not_reused_under_a_tight_one(toy):
    toy.add("boasts", band="portable", takes=5e-4, result=lambda x: 2.002 * x)
    with autotune(max_error=1e-2):
        assert toy.runs() == "boasts"
    with autotune():
        assert toy.runs() == "modest"


def test_if_every_kernel_is_dropped_the_reference_runs_with_a_warning_unless_strict(toy):
    x = np.full((2, 2), 3, np.float32)
    dispatch.unregister(toy.op, "modest")
    dispatch.unregister(toy.op, "hyped")
    toy.add("wrong", result=lambda x: x)
    with autotune(strict=True), pytest.raises(NoKernelError, match="dropped every kernel"):
        toy.op(x)
    with autotune(), pytest.warns(TegulaWarning, match="dropped every kernel"):
        assert toy.op(x)[0, 0] == 6


def test_the_budget_bounds_the_time_and_defaults_go_first(toy):
    toy.add("many", band="plugin", configs=lambda call: [{"takes": 0.01 + n * 1e-4} for n in range(50)])
    with dispatch.policy(tuning_budget=0.05):
        trials = dispatch.tune(toy.op, X)
    assert toy.now < 0.15
    assert (trials[0].kernel.name, trials[-1].dropped) == ("modest", "the time budget ran out")


def test_a_sweep_of_row_counts_tunes_once_for_each_power_of_two(toy, own_cache):
    tunings = 0
    with autotune():
        for rows in range(1, 129):
            assert toy.runs(np.ones((rows, 2))) == "modest"
            tunings += len(toy.ran) > 1
    assert tunings == len(list(own_cache.glob("tuning/record-*"))) == 8


def test_threads_that_meet_one_shape_together_tune_it_once(toy, monkeypatch):
    kept, keep = [], dispatch.records.keep
    monkeypatch.setattr(dispatch.records, "keep", lambda *parts: kept.append(1) or keep(*parts))
    barrier = threading.Barrier(4)

    def call():
        with autotune():
            barrier.wait()
            toy.op(X)

    workers = [threading.Thread(target=call) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, workers))
    assert kept == [1]


def test_a_record_holds_only_for_its_dtype_thread_count_and_back_end(toy, monkeypatch):
    with threads.using(2):
        outcomes(toy)
        assert (toy.explain().selected, toy.explain(X.astype(np.float16)).selected) == ("modest", "hyped")
        with threads.using(3):
            assert toy.explain().selected == "hyped"
        monkeypatch.setenv("TEGULA_BACKEND", "interpreter")
        assert toy.explain().selected == "hyped"


@pytest.mark.parametrize("damage", [b"", b"[1]", b'{"schema_version": 1, "kernel": "modest"}', b"\xff"])
def test_a_damaged_record_is_ignored(toy, own_cache, damage):
    outcomes(toy)
    next(own_cache.glob("tuning/record-*")).write_bytes(damage)
    assert toy.explain().selected == "hyped"


def test_a_stale_record_that_cannot_be_replaced_costs_one_tuning(toy, own_cache, monkeypatch):
    toy.add("odd", takes=1e-4, configs=lambda call: [{"dtype": np.dtype("f4"), "tile": (1, 2)}])
    outcomes(toy)
    path = next(own_cache.glob("tuning/record-*"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"revisions": {}}))
    monkeypatch.setenv("TEGULA_CACHE_READONLY", "1")
    with autotune():
        assert toy.runs() == "odd" and len(toy.ran) > 1
        registry.invalidate()
        toy.runs()
    assert toy.ran == ["odd"]


def test_tuning_is_refused_where_compiles_are_and_during_a_capture(toy):
    for block, message in [(compilation.forbid_compiles, "is not tuned"), (tegula.capture, "captured")]:
        with autotune(), pytest.raises(TegulaError, match=message), block():
            toy.op(X)
    assert toy.ran == []


def test_records_can_be_exported_and_imported(toy, tmp_path):
    outcomes(toy)
    assert dispatch.export_tuning(tmp_path / "tuning.json") == 1
    dispatch.clear_tuning()
    assert toy.runs() == "hyped"
    assert dispatch.import_tuning(tmp_path / "tuning.json") == 1
    assert toy.runs() == "modest"


def test_a_stored_version_1_file_applies_on_its_own_machine_only(toy, monkeypatch):
    monkeypatch.setattr(registry, "revision_of", lambda *roots: "0123456789abcdef")
    dispatch.import_tuning(STORED)
    assert toy.explain().selected == "hyped"
    monkeypatch.setattr(platforms, "fingerprint", lambda platform: "fedcba9876543210")
    assert toy.explain().selected == "modest"


@pytest.mark.parametrize(
    "damage", [('"schema_version": 1', '"schema_version": 2'), ('"max_ulp"', '"x"'), ("}", "")]
)
def test_a_bad_file_is_not_imported(own_cache, tmp_path, damage):
    (tmp_path / "bad.json").write_text(STORED.read_text().replace(*damage))
    with pytest.raises(TegulaError, match=r"bad\.json"):
        dispatch.import_tuning(tmp_path / "bad.json")
    assert not list(own_cache.glob("tuning/record-*"))


PROGRAM = """
import numpy as np
from tegula import dispatch, ops

calls = []

@dispatch.register(ops.gated, name="mine", solution="own", precision=dispatch.Precision(max_relative=1e-6))
def mine(gate, up, *, activation):
    calls.append(%d)
    return np.maximum(gate, 0) * up

with dispatch.policy(strategy="autotune", tuning_budget=0.01):
    ops.gated(np.ones(4), np.ones(4), activation="relu", kernel="own")
print("tuned" if len(calls) > 1 else "reused")
"""


def test_a_later_process_reuses_a_winner_until_the_kernel_s_code_changes(own_cache, python):
    assert [python(PROGRAM % edit).strip() for edit in (1, 1, 2)] == ["tuned", "reused", "tuned"]
