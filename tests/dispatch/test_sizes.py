"""A plan serves every size for which selection would have chosen as it did."""

import numpy as np
import pytest
from runtime.samples import adder

import tegula
import tegula.tile as ct
from tegula import Spec, dispatch, ops, quant
from tegula.dispatch import Cost, MultipleOf, selection


@pytest.fixture
def selections(monkeypatch):
    made, choose = [], selection.choose
    monkeypatch.setattr(selection, "choose", lambda *a, **k: made.append(1) or choose(*a, **k))
    return made


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


CALLS = {
    "softmax": lambda n: (normal(n, 8),),
    "rms_norm": lambda n: (normal(2, n, 24)[:, :, :16], normal(16)),
    "linear": lambda n: (normal(n, 64), quant.quantize(normal(32, 64), "q8_0")),
    "matmul": lambda n: (normal(n, 16), normal(16, 32)),
    "attention": lambda n: (normal(1, 2, 1, 16), normal(1, 2, n, 16), normal(1, 2, n, 16)),
    "embedding": lambda n: (np.arange(n) % 7, normal(7, 16)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_new_sizes_are_not_selected_for_and_give_the_bits_of_a_first_call(name, selections):
    op, counts = getattr(ops, name), range(225, 256)
    op.definition.invalidate()
    calls = [CALLS[name](n) for n in counts]  # A plan lasts only as long as its packed weight.
    results = [op(*arguments) for arguments in calls]
    assert len(selections) <= 3
    assert list(op.definition.plans.values())[-1].replayer.programs
    for n, result in zip(counts, results, strict=True):
        op.definition.invalidate()
        np.testing.assert_array_equal(result, op(*CALLS[name](n)), strict=True)


DECLARATIONS = {
    "a range": {"traits": {"M": range(10, 50)}},
    "a multiple": {"traits": {"M": MultipleOf(3)}},
    "a set": {"traits": {"M": {20, 41}}},
    "a filter": {"accepts": lambda call: ("bad_dimensions", "no") if call.sizes["M"] ** 0.5 > 6 else None},
    "a filter of types": {
        "accepts": lambda call: (
            None if isinstance(m := call.sizes["M"], int) and m < 30 else ("bad_dimensions", "no")
        )
    },
    "a cost": {"cost": lambda call: Cost(0, 0, overhead=call.sizes["M"] / 43.5)},
}


@pytest.mark.parametrize("declared", DECLARATIONS.values(), ids=DECLARATIONS)
def test_the_kernel_that_runs_is_the_one_that_explain_names(declared, scratch):
    op = scratch
    options = {"precision": dispatch.Precision(max_relative=0), "cost": Cost(0, 0, overhead=0.01)}
    dispatch.register(op, name="some", **options | declared)(lambda x: x)
    dispatch.register(op, name="any", **options | {"cost": Cost(0, 0, overhead=1)})(lambda x: x)
    inputs = [np.ones((n, 4), np.float32) for n in np.random.default_rng(0).permutation(range(1, 80))]
    with tegula.profile() as profile:
        list(map(op, inputs))
    assert [record.kernel for record in profile.records] == [dispatch.explain(op, x).selected for x in inputs]
    assert [record.arguments["x"].shape for record in profile.records] == [x.shape for x in inputs]
    assert {record.kernel for record in profile.records} == {"some", "any"}


@pytest.fixture
def scratch():
    @dispatch.define(reference=lambda x: x + 1)
    def scratch(x):
        return dispatch.Problem({"M": x.shape[0]}, {"y": Spec(x.shape, x.dtype)})

    yield scratch
    dispatch.registry.definitions.pop("scratch", None)


def test_a_plugins_kernel_is_replayed_at_a_new_size(scratch):
    add_one, calls = adder(1), []

    @dispatch.register(scratch, name="tile", capturable=True, precision=dispatch.Precision(max_relative=0))
    def run(x, *, out):
        calls.append(1)
        add_one(ct.partition(out, (64,)), x)

    for count in range(16, 1600, 16):
        np.testing.assert_array_equal(scratch(np.arange(count, dtype=np.int32)), np.arange(count) + 1)
    assert len(calls) < 12


def test_a_bad_size_is_refused_as_at_first():
    for n in range(20, 40):
        ops.softmax(normal(n, 8), out=np.empty((n, 8), np.float32))
        ops.rms_norm(normal(2, n), normal(n))
    with pytest.raises(ValueError, match=r"`out` must be float32\[41, 8\]"):
        ops.softmax(normal(41, 8), out=np.empty((40, 8), np.float32))
    with pytest.raises(ValueError, match="overlaps itself"):
        ops.softmax(normal(41, 8), out=np.lib.stride_tricks.as_strided(normal(99), (41, 8), (4, 4)))
    with pytest.raises(ValueError, match="`weight` must have the shape"):
        ops.rms_norm(normal(2, 41), normal(40))
    assert ops.softmax(normal(0, 8)).shape == (0, 8)


def test_select_is_remembered_until_its_circumstances_change(selections):
    ops.linear.definition.invalidate()

    def selected():
        return dispatch.select(ops.linear, Spec((4, 64), "float32"), quant.PackedSpec((32, 64), "q8_0")).name

    assert [selected(), selected(), len(selections)] == ["tile_int16", "tile_int16", 1]
    with dispatch.override("linear", "reference"):
        assert selected() == "reference"


GAIN, OFFSET = 2, 0


@ct.kernel
def scaled(out: ct.Partition, x, offset):
    out.store(ct.load(x, out.index, out.tile_shape) * GAIN + offset)


@pytest.mark.parametrize(("name", "expected"), [("GAIN", 5), ("OFFSET", 7)])
def test_a_repeated_call_sees_a_changed_global(name, expected, scratch, monkeypatch):
    @dispatch.register(scratch, name="tile", capturable=True, precision=dispatch.Precision(max_relative=0))
    def run(x, *, out):
        scaled(ct.partition(out, (64,)), x, OFFSET)

    x = np.ones(16, np.int32)
    assert [scratch(x)[0] for _ in range(20)] == [2] * 20
    assert all(plan.replayer.programs for plan in scratch.definition.plans.values())
    monkeypatch.setitem(globals(), name, 5)
    assert [scratch(x)[0] for _ in range(20)] == [expected] * 20
