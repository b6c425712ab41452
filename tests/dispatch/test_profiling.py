import json
import math
import threading
from pathlib import Path

import numpy as np
import pytest
from dispatch.toys import EXACT, ROW, X

import tegula
import tegula.tile as ct
from tegula import Spec, TegulaError, dispatch, ops
from tegula.dispatch import Precision, Profile, registry
from tegula.quant import PackedSpec
from tegula.runtime import compilation

STORED = Path(__file__).parent / "stored/profile-v1.json"


def test_a_profile_records_the_calls_inside_its_block_from_any_thread(toy):
    toy.add("k", capturable=True).op(X)
    with tegula.profile() as outer:
        toy.op(X)
        with tegula.profile() as inner:
            thread = threading.Thread(target=toy.op, args=(ROW,))
            thread.start()
            thread.join()
    toy.op(X)
    assert [(each.kernel, each.call, each.thread) for each in outer.records] == [
        ("k", "double(x=float32[3, 4])", threading.get_ident()),
        ("k", "double(x=float32[1, 4])", thread.ident),
    ]
    assert inner.records == outer.records[1:]
    assert outer.records[0].seconds > 0


def test_a_summary_adds_up_equal_calls_and_puts_the_costliest_first():
    assert [line.split()[:4] for line in Profile.load(STORED).summary().splitlines()[1:]] == [
        ["4.000", "2", "2000.0", "k,"],
        ["3.000", "1", "3000.0", "tile_int8,"],
    ]


def test_a_chrome_trace_has_one_complete_event_for_each_call_in_microseconds(tmp_path):
    Profile.load(STORED).export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(x["name"], x["ph"], x["ts"], x["dur"], x["args"]["kernel"]) for x in events] == [
        ("linear", "X", 1e6, 3000, "tile_int8"),
        ("double", "X", 2e6, 2000, "k"),
        ("double", "X", 3e6, 2000, "k"),
    ]


def test_a_stored_version_1_profile_loads_and_is_written_the_same(tmp_path):
    profile = Profile.load(STORED)
    assert profile.records[0].arguments["weight"] == PackedSpec((8, 64), "q4_0")
    assert profile.records[1].arguments["x"] == Spec((4, 3), "float32", (1, 4))
    profile.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(STORED.read_text())


@pytest.mark.parametrize("damage", [('"records"', '"rows"'), ('"array"', '"other"'), ('"thread"', '"task"')])
def test_a_damaged_profile_is_an_error_that_names_the_file(tmp_path, damage):
    (tmp_path / "bad.json").write_text(STORED.read_text().replace(*damage))
    with pytest.raises(TegulaError, match=r"bad\.json"):
        Profile.load(tmp_path / "bad.json")


def test_warm_up_repeats_each_distinct_call_of_a_profile_under_its_policy(toy, tmp_path):
    toy.add("fine").add("rough", precision=Precision(max_relative=0.01), priority=1)
    with tegula.profile() as profile:
        for bound in (None, None, math.inf):
            with dispatch.policy(max_error=bound):
                toy.op(X)
    profile.save(tmp_path / "profile.json")
    toy.ran.clear()
    assert dispatch.warmup(Profile.load(tmp_path / "profile.json")) == 2
    assert toy.ran == ["fine", "rough"]
    with dispatch.policy(strategy="autotune"):
        dispatch.warmup(profile)
    assert "tuned" in toy.explain().reason


def test_after_warm_up_from_specs_a_call_compiles_nothing(toy):
    @ct.kernel
    def twice(out: ct.Partition, x):
        out.store(2 * ct.load(x, out.index, out.tile_shape))

    @dispatch.register(toy.op, name="tiled", precision=EXACT, features=["gain"])
    def tiled(x, gain=None, *, out):
        twice(ct.partition(out, (1, 4)), x)

    with compilation.forbid_compiles(), pytest.raises(TegulaError, match="forbidden"):
        toy.op(X)
    dispatch.warmup([("double", Spec(X.shape, X.dtype), {"gain": 1})])
    with compilation.forbid_compiles():
        np.testing.assert_array_equal(toy.op(X), 2 * X)


def test_warm_up_without_a_list_runs_one_sample_of_each_op(toy, monkeypatch):
    monkeypatch.setattr(registry, "all_definitions", lambda: {"double": toy.add("k").op.definition})
    assert (dispatch.warmup(), toy.ran) == (1, ["k"])


def test_warm_up_refuses_a_bad_spec():
    with pytest.raises(dispatch.InvalidCall, match="got 7"):
        dispatch.warmup([(ops.linear, Spec((1, 64), "float32"), PackedSpec((8, 64), "affine", bits=7))])
