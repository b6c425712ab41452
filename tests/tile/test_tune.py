import time
from types import SimpleNamespace

import numpy as np
import pytest

import tegula
import tegula.tile as ct
from tegula import TegulaError
from tegula.runtime import compilation, timing


@ct.kernel
def add_one(data, width: ct.Constant[int]):
    ct.store(data, ct.bid(0), ct.load(data, ct.bid(0), width) + 1)


@ct.kernel
def add_into(out: ct.Partition, arrays):
    out.store(out.load() + ct.load(arrays[0], out.index, out.tile_shape))


def search(data, widths, **options):
    grid = lambda width: (ct.cdiv(len(data), max(width, 1)),)  # noqa: E731
    options = {"quiet": True, "budget_sec": 0.01} | options
    return ct.tune.exhaustive_search(widths, None, grid, add_one, lambda width: (data, width), **options)


def test_tuning_a_kernel_that_adds_one_in_place_leaves_ones_after_one_launch(backend):
    data = np.zeros(100, np.float32)
    best = search(data, [16, 64]).best.config
    ct.launch(None, (ct.cdiv(100, best),), add_one, (data, best))
    assert data.tolist() == [1] * 100


def test_partitions_and_arrays_inside_tuples_are_copied_too():
    out, x = np.zeros(64, np.float32), np.ones(64, np.float32)
    arguments = lambda width: (ct.partition(out, (width,)), (x,))  # noqa: E731
    result = ct.tune.exhaustive_search([8, 32], None, None, add_into, arguments, quiet=True, budget_sec=0.01)
    assert (len(result.successes), out.any()) == (2, False)


def test_the_fastest_configuration_is_best(monkeypatch, capsys):
    monkeypatch.setattr(timing, "seconds_for", lambda run, calls=1: abs(run.args[1][1] - 60) * 1e-3)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: 0.0))
    result = search(np.zeros(100, np.float32), [16, 64, 32], quiet=False)
    assert [each.config for each in result.successes] == [64, 32, 16]
    assert (result.best.mean_us, result.best.num_samples) == (pytest.approx(4000), 25)
    assert "3 configurations ran, 0 failed" in capsys.readouterr().err


def test_a_configuration_that_does_not_compile_is_listed_as_a_failure():
    result = search(np.zeros(100, np.float32), [-1, 16])
    [(config, kind, message)] = result.failures
    assert (result.best.config, config, issubclass(kind, TegulaError)) == (16, -1, True)
    assert f"failed: -1: {message.splitlines()[0]}" in str(result)


@pytest.mark.parametrize(
    ("widths", "options", "message"),
    [([], {}, "empty"), ([-1], {}, "first failure"), ([16], {"single_run_timeout_sec": 1e-12}, "more than")],
)
def test_it_is_an_error_if_no_configuration_runs(widths, options, message):
    with pytest.raises(TegulaError, match=message):
        search(np.zeros(100, np.float32), widths, **options)


def test_work_that_is_queued_on_the_stream_finishes_first():
    data, seen, stream = np.zeros(16, np.float32), [], tegula.Stream()
    stream.submit(lambda: time.sleep(0.05) or data.fill(5))
    arguments = lambda width: seen.append(data[0]) or (data, width)  # noqa: E731
    ct.tune.exhaustive_search([16], stream, lambda _: (1,), add_one, arguments, quiet=True, budget_sec=0)
    assert seen == [5]


@pytest.mark.parametrize("block", [compilation.forbid_compiles, tegula.capture])
def test_tuning_is_refused_where_compiles_are_and_during_a_capture(block):
    with pytest.raises(TegulaError, match="tun"), block():
        search(np.zeros(16, np.float32), [16])
