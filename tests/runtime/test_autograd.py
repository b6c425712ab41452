"""Launches and ops beside torch's autograd, tracers and storages."""

import contextlib
import sys

import numpy as np
import pytest

import tegula
import tegula.tile as ct
from tegula import ops


@ct.kernel
def times_six(out: ct.Partition, x):
    out.store((ct.load(x, out.index, out.tile_shape) * 6).astype(out.dtype))


@ct.kernel
def times_six_of_first(out: ct.Partition, xs):
    out.store((ct.load(xs[0], out.index, out.tile_shape) * 6).astype(out.dtype))


def on_a_stream(out, x):
    with tegula.Stream() as stream:
        ct.launch(stream, None, times_six, (ct.partition(out, (8,)), x))


LAUNCHES = {
    "native": lambda out, x: times_six(ct.partition(out, (8,)), x),
    "through Python": lambda out, x: times_six_of_first(ct.partition(out, (8,)), [x]),
    "on a stream": on_a_stream,
}


@pytest.fixture(params=LAUNCHES)
def launch(request, torch):
    """Writes `6 * x` to `out`, and gives `out`. The kernel has run before."""

    def run(out, x):
        LAUNCHES[request.param](out, x)
        return out

    for _ in range(2):
        run(torch.empty(8), torch.ones(8))
    return run


def test_overwriting_a_saved_tensor_gives_torchs_error(launch, torch):
    a, saved, read = torch.ones(8, requires_grad=True), torch.ones(16), torch.ones(8)
    spoilt, sound = (a * saved[8:]).sum(), (a * read).sum()
    launch(saved[8:], read)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spoilt.backward()
    sound.backward()
    assert a.grad.tolist() == [1] * 8


@pytest.mark.parametrize("target", ["fresh", "view", "in place"])
def test_a_gradient_through_a_launch_raises_in_the_backward_pass(launch, target, torch):
    a = torch.ones(8, requires_grad=True)
    out = {"fresh": torch.empty(8), "view": torch.zeros(16)[:8], "in place": a * 1}[target]
    total = (launch(out, out if target == "in place" else a) + a).sum()
    assert total.item() == 56
    with pytest.raises(tegula.TegulaError, match=r"`times_six\w*` has no derivative"):
        total.backward()


def test_repeated_launches_add_to_the_graph_only_for_new_arguments(launch, torch):
    a, b, out = torch.ones(8, requires_grad=True), torch.ones(8, requires_grad=True), torch.empty(8)
    node = launch(out, a).grad_fn
    assert launch(out, a).grad_fn is node
    with pytest.raises(tegula.TegulaError, match="no derivative"):
        torch.autograd.grad((launch(out, b) + b).sum(), b)


def function_of(launch, torch):
    class TimesSix(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return launch(torch.empty_like(x), x)

        @staticmethod
        def backward(context, gradient):
            return launch(torch.empty(8), gradient.contiguous())

    return TimesSix.apply


def test_a_function_around_a_launch_gives_its_gradient(launch, torch):
    a = torch.ones(8, requires_grad=True)
    (function_of(launch, torch)(a) + a).sum().backward()
    assert a.grad.tolist() == [7] * 8


def test_launches_that_lose_no_gradient_leave_no_trace(launch, torch):
    a = torch.ones(8, requires_grad=True)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not launch(torch.empty(8), a).requires_grad
    assert not launch(torch.empty(8), a.detach()).requires_grad
    assert launch(torch.empty(8, dtype=torch.int32), a).tolist() == [6] * 8
    assert launch(a, torch.ones(8)).is_leaf and a.tolist() == [6] * 8


def test_a_tangent_is_not_dropped(launch, torch):
    forward = torch.autograd.forward_ad
    with forward.dual_level(), pytest.raises(tegula.TegulaError, match="no derivative"):
        launch(torch.empty(8), forward.make_dual(torch.ones(8), torch.ones(8)))


@pytest.fixture(params=["make_fx", "pre_dispatch", "jit.trace"])
def trace(request, torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    if request.param == "jit.trace":
        return lambda function: torch.jit.trace(function, torch.ones(8), check_trace=False)
    return lambda function: make_fx(function, pre_dispatch=request.param == "pre_dispatch")(torch.ones(8))


@pytest.mark.parametrize("mode", ["enable_grad", "no_grad"])
def test_a_tracer_never_leaves_a_launch_out(launch, trace, mode, torch):
    with getattr(torch, mode)(), pytest.raises(ct.LaunchError, match=r"torch is tracing.*custom_op"):
        trace(lambda x: launch(torch.empty_like(x), x))


def test_a_custom_op_around_a_launch_is_traced(launch, trace, torch):
    op = torch.library.custom_op(
        "tegula_tests::times_six",
        lambda x: launch(torch.empty_like(x), x),
        mutates_args=(),
        schema="(Tensor x) -> Tensor",
    )
    assert trace(lambda x: op(x))(torch.full((8,), 2.0)).tolist() == [12] * 8


def test_jit_trace_records_a_function_around_a_launch(torch):
    function = function_of(lambda out, x: LAUNCHES["native"](out, x) or out, torch)
    traced = torch.jit.trace(lambda x: function(x), torch.ones(8), check_trace=False)
    assert traced(torch.full((8,), 2.0)).tolist() == [12] * 8


def test_a_launch_that_autograd_has_no_part_in_runs_no_python(torch):
    out, x, a = ct.partition(torch.empty(8), (8,)), torch.ones(8), torch.ones(8, requires_grad=True)
    times_six(out, x)
    called = []
    for argument, has_gradients in ((x, True), (a, False), (a, True)):
        with torch.set_grad_enabled(has_gradients):
            sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_name))
            times_six(out, argument)
            sys.setprofile(None)
        assert ("before_launch" in called) == (argument is a and has_gradients)


def test_modes_that_record_nothing_keep_a_launch_native(torch, python_launches):
    from torch.utils.flop_counter import FlopCounterMode

    out, x = torch.empty(8), torch.ones(8)
    LAUNCHES["native"](out, x)
    python_launches.clear()
    for mode in (contextlib.nullcontext(), torch.device("cpu"), FlopCounterMode(display=False)):
        with mode:
            LAUNCHES["native"](out.zero_(), x)
        assert out.tolist() == [6] * 8
    assert not python_launches


@pytest.mark.parametrize(("rows", "dtype"), [(3, "float32"), (3, "bfloat16"), (1 << 17, "float32")])
def test_an_ops_arguments_and_results_can_still_be_resized(rows, dtype, torch):
    x = torch.zeros(rows, 8, dtype=getattr(torch, dtype))
    given = torch.empty_like(x)
    ops.softmax(x, out=given)
    for tensor, value in ((ops.softmax(x), 0.125), (given, 0.125), (x, 0)):
        assert np.all(tensor.resize_(2 * rows, 8)[:rows].float().numpy() == value)
    assert torch.equal(ops.softmax(x.fill_(1)), torch.full_like(x, 0.125))
