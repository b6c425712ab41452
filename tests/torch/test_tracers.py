"""Whatever watches torch's operators sees an op as one, or the call is refused."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from tegula import ops, quant
from tegula.errors import ArgumentError

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


TRACERS = {
    "make_fx": lambda f, x: make_fx(f)(x),
    "symbolic": lambda f, x: make_fx(f, tracing_mode="symbolic")(x),
    "pre_dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "jit": lambda f, x: torch.jit.trace(f, x),
    "export": lambda f, x: torch.export.export(Calling(f), (x,)).module(),
}


def ours(x):
    y, total = ops.add_rms_norm(ops.softmax(x), x)
    return ops.affine_(ops.softmax(y, out=torch.empty_like(y)), 2.0, 1.0) + total


def theirs(x):
    total = x.softmax(-1) + x
    return functional.rms_norm(total, [8], eps=1e-6).softmax(-1) * 2 + 1 + total


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_holds_the_ops(tracer):
    x, other = torch.randn(2, 3, 8)
    for _ in range(4):  # A repeated call takes a shorter way.
        ours(x)
    traced = TRACERS[tracer](ours, x)
    assert "tegula.softmax" in traced.code
    torch.testing.assert_close(traced(other), theirs(other))


@pytest.mark.parametrize("tracer", ["make_fx", "jit", "export"])
def test_what_no_graph_can_hold_is_refused(tracer, rng):
    packed = quant.quantize(rng.standard_normal((16, 32)), "q8_0")
    calls = {
        "`weight` is neither": lambda x: ops.linear(x, packed),
        "`x` is neither": lambda x: ops.rms_norm(np.ones(32, np.float32), x[0]),
        "`epilogue` is neither": lambda x: ops.linear(x, x, epilogue=lambda y: y + 1),
        "a graph holds no `kernel=`": lambda x: ops.softmax(x, kernel="tile"),
    }
    for cause, call in calls.items():
        with pytest.raises(ArgumentError, match=f"torch cannot record this call, because {cause}"):
            TRACERS[tracer](call, torch.ones(2, 32))


def test_an_export_keeps_its_sizes_open_across_regimes():
    def block(x):
        heads = ops.linear(x, x.new_ones(8, 8) / 8)[None, None]
        return ops.matmul(ops.attention(heads, heads, heads, causal=True), x.T)

    sizes = {"x": {0: torch.export.Dim("rows", min=2, max=1000)}}
    module = torch.export.export(Calling(block), (torch.ones(3, 8),), dynamic_shapes=sizes).module()
    assert module(torch.ones(40, 8, device="meta")).shape == (1, 1, 40, 40)


def test_dynamo_holds_a_call_with_out_and_steps_around_one_with_kernel(compiler):
    x, out = torch.randn(3, 8), torch.empty(3, 8)
    compiler(lambda: ops.softmax(x, out=out), dynamic=True)()
    torch.testing.assert_close(out, x.softmax(-1))
    stepping = torch.compile(lambda: ops.softmax(x + 1, kernel="reference") * 2, backend="eager")
    torch.testing.assert_close(stepping(), 2 * out)
    with pytest.raises(Exception, match="a graph holds only op calls on tensors"):
        compiler(lambda: ops.softmax(x, kernel="reference"))()


def test_fake_tensors_give_fake_results_and_the_contract_s_errors():
    ops.softmax(torch.ones(3, 8))
    with FakeTensorMode():
        x = torch.ones(3, 8)
        inside = ops.softmax(x)
        with pytest.raises(ArgumentError, match=r"rms_norm: `weight` must have the shape \(8,\)"):
            ops.rms_norm(x, torch.ones(7))
    for y in (inside, ops.softmax(x)):
        assert (type(y), y.shape) == (type(x), x.shape)


def test_a_dispatch_mode_sees_an_op_and_its_gradient():
    seen = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), named=None):
            seen.append(str(op))
            return op(*arguments, **named or {})

    x = torch.randn(3, 8, requires_grad=True)
    with Watching():
        (found,) = torch.autograd.grad(ops.softmax(x).square().sum(), x)
        assert isinstance(ops.softmax(np.ones((3, 8), np.float32)), np.ndarray)
    assert [x for x in seen if "tegula" in x] == ["tegula.softmax.default", "tegula.softmax_backward.default"]
    torch.testing.assert_close(found, torch.autograd.grad(x.softmax(-1).square().sum(), x)[0])


TRANSFORMS = {
    "functionalize": lambda f, x: make_fx(torch.func.functionalize(f))(x)(-x),
    "vmap": lambda f, x: torch.vmap(f)(x),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).square().sum())(x),
    "vmap_grad": lambda f, x: torch.vmap(torch.func.grad(lambda x: f(x).square().sum()))(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "hessian": lambda f, x: torch.func.hessian(lambda x: f(x).square().sum())(x[0]),
    "backward_of_vmap": lambda f, x: torch.autograd.grad(torch.vmap(f)(x.requires_grad_()).square().sum(), x),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_torch_func_transforms_ops(transform):
    x, run = torch.randn(2, 3, 8), TRANSFORMS[transform]
    found = run(lambda x: ops.softmax(ops.add_rms_norm(x, x.sin())[0]), x)
    expected = run(lambda x: functional.rms_norm(x + x.sin(), [8], eps=1e-6).softmax(-1), x)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_autograd_needs_no_import_of_the_torch_package():
    code = """if True:
        import sys, torch
        from tegula import ops
        x = torch.zeros(1, 2, requires_grad=True)
        ops.softmax(x)[0, 0].backward()
        print(x.grad.tolist(), "tegula.torch" in sys.modules)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "[[0.25, -0.25]] False\n", done.stderr
