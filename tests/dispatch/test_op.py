import gc
import pickle
import weakref

import numpy as np
import pytest
from dispatch.toys import EXACT, ROW, X

import tegula
from tegula import Spec, TegulaError, dispatch, ops, quant
from tegula.dispatch import Problem, selection
from tegula.dispatch.samples import FAMILIES
from tegula.runtime import threads


@pytest.fixture
def selections(monkeypatch):
    made, choose = [], selection.choose
    monkeypatch.setattr(selection, "choose", lambda *a, **k: made.append(1) or choose(*a, **k))
    return made


def test_a_repeat_call_selects_nothing(toy, selections):
    toy.add("k")
    for _ in range(3):
        toy.op(X.copy())
        with dispatch.policy(max_error=0.5):
            toy.op(x=X, gain=None)
    assert len(selections) == 2


def test_shape_dtype_and_strides_each_get_their_own_plan(toy):
    toy.add("any").add("picky", priority=1, dtypes={"x": "float32"}, strided=False, traits={"M": [3]})
    xs = X, X[:2], X.astype(np.float16), np.asfortranarray(X), X
    assert [toy.runs(x) for x in xs] == ["picky", "any", "any", "any", "picky"]


def test_changing_the_registry_invalidates_plans(toy):
    assert toy.add("a").runs() == "a"
    assert toy.add("b", priority=1).runs() == "b"
    dispatch.register_oracle(toy.op, lambda call, kernel: kernel.name == "a")
    assert toy.runs() == "a"
    dispatch.unregister(toy.op, "a")
    assert toy.runs() == "b"


def test_changing_the_thread_count_invalidates_plans(toy):
    toy.add("alone", cost=dispatch.Cost(0, 0, 0.4))
    toy.add("together", cost=lambda call, platform: dispatch.Cost(0, 0, 1 / platform.threads))
    with threads.using(1):
        assert toy.runs() == "alone"
        tegula.set_num_threads(4)
        assert toy.runs() == "together"


def test_a_plan_that_was_being_made_during_a_registration_is_not_kept(toy):
    def cost(call):
        if "late" not in toy.op.definition.kernels:
            toy.add("late", band="plugin")

    toy.add("early", cost=cost)
    assert (toy.runs(), toy.runs()) == ("early", "late")


def test_plans_do_not_pile_up(toy, monkeypatch):
    monkeypatch.setattr("tegula.dispatch.lookup._MAX_PLANS", 5)
    toy.add("k")
    for rows in range(1, 20):
        toy.op(np.ones((rows, 1)))
    assert 0 < len(toy.op.definition.plans) <= 5


def test_a_plan_keeps_no_argument_alive():
    x, weight = np.ones((1, 32), np.float32), quant.quantize(np.ones((8, 32), np.float32), "q8_0")
    ops.linear(x, weight, kernel="reference")
    watched = weakref.ref(x), weakref.ref(weight)
    assert ops.linear.definition.plans
    del x, weight
    gc.collect()
    assert [each() for each in watched] == [None, None]
    assert not ops.linear.definition.plans


def test_a_missing_argument_is_a_type_error_that_names_the_op(toy):
    with pytest.raises(TypeError, match=r"double: .*'x'") as caught:
        toy.op()
    assert isinstance(caught.value, TegulaError)


def test_an_empty_result_runs_no_kernel(toy):
    assert (toy.add("k").op(X[:0]).shape, toy.ran) == ((0, 4), [])


def test_out_is_filled_and_returned(toy):
    out = np.zeros((4, 3), np.float32).T
    assert toy.add("k").op(X, out=out) is out
    np.testing.assert_array_equal(out, 2 * X)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (np.zeros((3, 5), np.float32), r"must be float32\[3, 4\], got float32\[3, 5\]"),
        (np.zeros((3, 4)), "got float64"),
        (np.frombuffer(bytes(48), np.float32).reshape(3, 4), "is read-only"),
        (np.lib.stride_tricks.as_strided(X.copy(), strides=(0, 4)), "overlaps itself"),
        ((X.copy(),), "must be one array"),
        (3, "`out` must be a NumPy array"),
    ],
)
def test_a_bad_out_is_refused_before_any_kernel_runs(toy, out, message):
    with pytest.raises(TegulaError, match=message):
        toy.add("k").op(X, out=out)
    assert toy.ran == []


def test_out_may_be_an_argument_but_not_part_of_one_even_on_a_repeat_call(toy):
    x = np.ones((4, 4), np.float32)
    toy.add("k").op(x[:3], out=x[:3])
    assert x[:, 0].tolist() == [2, 2, 2, 1]
    with pytest.raises(TegulaError, match="`out` overlaps `x`"):
        toy.op(x[:3], out=x[1:])


@pytest.fixture
def totals():
    """It has a 0-d output, and one that may be absent."""

    def reference(x, by_row=False):
        return x.sum(dtype=np.float64), x.sum(1, np.float64) if by_row else None

    @dispatch.define(
        reference=reference, samples=lambda draw: [{"x": draw.floats((3, 4)), "by_row": b} for b in (0, 1)]
    )
    def totals(x, by_row=False):
        return Problem({}, {"all": Spec((), x.dtype), "rows": Spec(x.shape[:1], x.dtype) if by_row else None})

    @dispatch.register(totals, name="k", precision=EXACT)
    def kernel(x, by_row=False, *, out):
        for target, result in zip(out, reference(x, by_row), strict=True):
            if target is not None:
                target[...] = result

    return totals


@pytest.mark.parametrize("kernel", ["k", "reference"])
def test_outputs_may_be_absent_or_have_no_axes(totals, kernel):
    total, rows = totals(X, kernel=kernel)
    assert (total.shape, total, rows) == ((), 66, None)
    assert totals(X, True, kernel=kernel)[1].tolist() == [6, 22, 38]
    assert [(each.cases, each.failures) for each in dispatch.verify(totals, kernel=kernel)] == [
        (2 * len(FAMILIES), [])
    ]


def test_out_has_none_exactly_where_an_output_is_absent(totals):
    total, rows = np.zeros((), np.float32), np.zeros(3, np.float32)
    assert totals(X, out=(total, None))[0] is total
    with pytest.raises(TegulaError, match="has no rows"):
        totals(X, out=(total, rows))
    with pytest.raises(TegulaError, match="`out` overlaps `out`"):
        totals(X, True, out=(rows[0, ...], rows))


def test_an_output_is_laid_out_as_its_spec_says():
    @dispatch.define(reference=lambda x: x)
    def by_columns(x):
        return Problem({}, {"y": Spec(x.shape, x.dtype, (1, x.shape[0]))})

    y = by_columns(X, kernel="reference")
    assert (y.flags.f_contiguous, y.tolist()) == (True, X.tolist())


@pytest.fixture
def add_():
    @dispatch.define(
        reference=lambda x, y: x + y.astype(np.float64),
        samples=lambda draw: [{"x": draw.floats((3, 4)), "y": draw.floats((3, 4))}],
        mutates=("x",),
        batched=("x", "y"),
    )
    def add_(x, y):
        return Problem({}, {"x": x})

    @dispatch.register(add_, name="k", precision=EXACT)
    def kernel(x, y):
        x += y

    return add_


@pytest.mark.parametrize("kernel", ["k", "reference"])
@pytest.mark.parametrize("strategy", ["predict", "autotune"])
def test_an_op_that_works_in_place_applies_once_and_returns_its_argument(add_, own_cache, kernel, strategy):
    x = np.zeros_like(X)
    with dispatch.policy(strategy=strategy, tuning_budget=0.01):
        dispatch.warmup([(add_, x, X)])
        assert add_(y=X, x=x, kernel=kernel) is x
    np.testing.assert_array_equal(x, X)
    assert [(each.cases, each.failures) for each in dispatch.verify(add_, kernel=kernel)] == [
        (len(FAMILIES), [])
    ]


def test_an_argument_that_is_updated_must_be_writable_and_apart(add_):
    x = X.copy()
    for arguments, named, message in [
        ((np.broadcast_to(x, x.shape), X), {}, "`x` is read-only"),
        ((x[1:], x[:2]), {}, "`x` overlaps `y`"),
        ((x, X), {"out": x}, "takes no `out`"),
    ]:
        with pytest.raises(TegulaError, match=message):
            add_(*arguments, **named)
    np.testing.assert_array_equal(x, X)


def test_an_op_may_update_two_arguments_and_return_nothing():
    @dispatch.define(reference=lambda a, b: (b.copy(), a.copy()), mutates=("a", "b"))
    def swap(a, b):
        return Problem({}, {})

    a, b = np.zeros(2), np.ones(2)
    assert swap(a, b, kernel="reference") is None
    assert (a.tolist(), b.tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_torch_tensors_go_in_without_a_copy_and_come_back(toy, need, dtype):
    torch, seen = need.module("torch"), []
    toy.add("k", result=lambda x: seen.append(x.ctypes.data) or 2 * x)
    x = torch.nn.Parameter(torch.from_numpy(X).to(getattr(torch, dtype)).T)
    out = torch.empty_like(x)
    assert torch.equal(toy.op(x), 2 * x)
    assert toy.op(x.detach(), out=out) is out
    assert torch.equal(out, 2 * x)
    assert seen == [x.data_ptr()] * 2
    toy.op(x).sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 2))
    assert isinstance(toy.op(X.T.astype(dtype)), np.ndarray)


def test_torch_gets_absent_outputs_and_learns_of_updates(totals, add_, need):
    torch = need.module("torch")
    total, rows = totals(torch.from_numpy(X))
    assert (total.shape, total.item(), rows) == (torch.Size(), 66, None)
    x = torch.ones(2)
    loss = (torch.ones(2, requires_grad=True) * x).sum()
    assert add_(x, torch.ones(2)) is x
    assert x.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_torch_s_inference_tensors_can_be_written_and_its_negated_views_are_refused(toy, need):
    torch = need.module("torch")
    toy.add("k")
    with torch.inference_mode():
        assert toy.op(torch.ones(1, 2), out=torch.zeros(1, 2)).tolist() == [[2, 2]]
    numbers = torch.full((2, 2), 1j)
    assert toy.op(numbers.imag)[0, 0] == 2
    with pytest.raises(TegulaError, match="negated"):
        toy.op(numbers.conj().imag)


class Foreign:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __array_namespace__(self):
        return type("Namespace", (), {"from_dlpack": Foreign})


def test_any_dlpack_producer_gets_its_own_kind_back(toy, add_):
    toy.add("k", features=["gain"])
    assert toy.op(gain=np.float32(1), x=Foreign(ROW)).array.tolist() == (2 * ROW).tolist()
    assert isinstance(toy.op(ROW, np.float32(1)), np.ndarray)
    x = Foreign(np.zeros_like(X))
    assert add_(x, X) is x
    np.testing.assert_array_equal(x.array, X)


def test_a_numpy_kernel_cannot_be_captured(toy):
    with pytest.raises(TegulaError, match="the kernel k of double cannot be captured"), tegula.capture():
        toy.add("k").op(X)


def test_several_outputs_are_a_named_tuple_that_serves_as_the_next_out(totals, need):
    first = totals(X, True)
    assert (first.all, first.rows.tolist()) == (66, [6, 22, 38]) and totals(X).rows is None
    assert pickle.loads(pickle.dumps(first)).all == 66
    counts = set()
    for _ in range(3):
        results = totals(X, True)
        assert totals(2 * X, True, out=results) is results and results.all == 132
        counts.add(len(totals.definition.plans))
    assert len(counts) == 1
    x = need.module("torch").ones(2, 3, requires_grad=True)
    totals(x).all.backward()
    assert x.grad.tolist() == [[1] * 3] * 2
