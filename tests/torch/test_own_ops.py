"""Ops that are defined after torch was imported, as a user's or a plugin's are."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import tegula.tile as ct
import tegula.torch
from tegula import Spec, dispatch, ops, quant
from tegula.dispatch import Precision, Problem, registry
from tegula.errors import ArgumentError
from tegula.runtime import sizes
from tegula.runtime.tracing import Replayer

pytestmark = pytest.mark.filterwarnings("ignore:falling back to the slow reference")


@pytest.fixture(autouse=True)
def forgetting():
    before = set(registry.all_definitions())
    yield
    for name in registry.definitions.keys() - before:
        del registry.definitions[name]


def like(x):
    return Problem({"N": x.size}, {"y": Spec(x.shape, x.dtype)})


@pytest.fixture
def soft_cap():
    @dispatch.define(formula=lambda x, limit: limit * np.tanh(x / limit))
    def soft_cap(x, limit: float = 2.0):
        return like(x)

    @ct.kernel
    def cap(out, x, limit):
        out.store(limit * ct.tanh(ct.load(x, out.index, out.tile_shape) / limit))

    @dispatch.register(soft_cap, name="tile", capturable=True, precision=Precision(max_relative=1e-5))
    def run(x, limit, *, out):
        cap(ct.partition(out, (1, 16)), x, limit)

    return soft_cap


def test_an_op_that_is_defined_in_one_place_works_everywhere(soft_cap, compiler, rng):
    def expected(x):
        return 3 * torch.tanh(x / 3)

    x = rng.standard_normal((3, 20), np.float32)
    np.testing.assert_allclose(soft_cap(x, 3.0, expect="tile"), expected(torch.from_numpy(x)), atol=1e-6)
    assert soft_cap.definition.reference(x).dtype == np.float64

    compiled = compiler(lambda x: soft_cap(x + 0, 3.0), dynamic=True)
    for rows, stance in ((3, "default"), (50, "fail_on_recompile")):
        x = torch.randn(rows, 20, requires_grad=True)
        with torch.compiler.set_stance(stance), tegula.profile() as profile:
            results = soft_cap(x, 3.0), torch.ops.tegula.soft_cap(x, 3.0), compiled(x)
        assert [record.kernel for record in profile.records] == ["tile"] * 3
        for y in results:
            torch.testing.assert_close(y, expected(x))
            torch.testing.assert_close(*(torch.autograd.grad(z.square().sum(), x) for z in (y, expected(x))))

    def twice(x, out):
        soft_cap(soft_cap(x, 3.0), 3.0, out=out)

    replayer = Replayer(twice, dict.fromkeys((0, 1), (sizes.variable("rows"), 20)))
    for rows in (3, 50):
        replayer(x := torch.randn(rows, 20), out := torch.empty(rows, 20))
        torch.testing.assert_close(out, expected(expected(x)))
    assert [len(program.launches) for program in replayer.programs] == [2]


def test_a_reference_alone_gives_gradients_and_settings_need_no_annotations(compiler):
    @dispatch.define(reference=lambda x, gain, axis=-1: gain * np.cumsum(x, axis=axis, dtype=np.float64))
    def running_sum(x, gain, *, axis=-1):
        return like(x)

    x, gain = torch.randn(3, 4, requires_grad=True), torch.randn(4, requires_grad=True)
    for given in (2.5, gain):
        for run in (running_sum, compiler(lambda x, gain, axis: running_sum(x, gain, axis=axis))):
            found, expected = run(x, given, axis=0), given * x.cumsum(0)
            torch.testing.assert_close(found, expected)
            torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (found, expected)))


@pytest.mark.parametrize(
    "reference",
    [
        lambda x: 2 * np.asarray(x, np.float64),
        lambda x: np.array([2 * row for row in x]),
        lambda x: np.array(x.tolist()) * 2,
        lambda x: np.add(x, x, out=np.empty(x.shape)),
    ],
)
def test_a_formula_that_leaves_torch_s_sight_raises_in_the_backward_pass(reference):
    double = dispatch.define(reference=reference, name="double")(like)
    y = double(torch.ones(2, 3, requires_grad=True))
    assert y.tolist() == [[2] * 3] * 2
    with pytest.raises(ArgumentError, match=r"double: .* torch cannot follow the op's formula"):
        y.sum().backward()


def test_an_op_without_a_derivative_or_symbolic_sizes_still_compiles(compiler):
    @dispatch.define(reference=lambda x: 2 * np.asarray(x, np.float64))
    def double(x):
        return like(x) if x.shape[0] in {2, 3} else None

    compiled = compiler(lambda x: double(x.sin()), dynamic=True)
    y = compiled(x := torch.ones(2, 3, requires_grad=True))
    torch.testing.assert_close(y, 2 * x.sin())
    with pytest.raises(ArgumentError, match="torch cannot follow the op's formula"):
        y.sum().backward()


def test_a_registered_gradient_is_preferred_and_may_call_ops():
    @dispatch.define(formula=lambda x, shift: np.round(x) + shift)
    def rounded(x, shift):
        return like(x)

    @dispatch.gradient_of(rounded, "x")
    def straight_through(grad, x, shift):
        return grad * ops.softmax(np.zeros_like(x))

    x, shift = torch.randn(4, requires_grad=True), torch.zeros(4, requires_grad=True)
    assert torch.autograd.grad(rounded(x, shift.detach()).sum(), x)[0].tolist() == [0.25] * 4
    found = torch.autograd.grad(rounded(x, shift).sum(), (x, shift))
    assert [each.tolist() for each in found] == [[0.25] * 4, [1] * 4]


def test_the_manual_s_op_has_the_gradient_that_it_claims():
    text = (Path(__file__).parents[2] / "docs" / "dispatch.md").read_text()
    names = {"np": np, "dispatch": dispatch, "Spec": Spec, "x": np.ones((1, 256), np.float32)}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        if "running_sum" in block:
            exec(block, names)
    x = torch.randn(3, 5, requires_grad=True)
    found, expected = (y.square().sum() for y in (names["running_sum"](x), x.cumsum(-1)))
    torch.testing.assert_close(torch.autograd.grad(found, x), torch.autograd.grad(expected, x))


def test_tuples_of_tensors_and_several_outputs(compiler):
    def formula(parts):
        return np.concatenate(parts), sum(np.sum(part**2) for part in parts)

    def joined(parts: tuple[Spec, ...]):
        length, dtype = sum(part.size for part in parts), parts[0].dtype
        return Problem({}, {"y": Spec(length, dtype), "energy": Spec((), dtype)})

    named = dispatch.define(formula=formula, outputs=("y", "energy"))(joined)
    a, b = torch.randn(2), torch.randn(3, requires_grad=True)
    for run in (named, torch.ops.tegula.joined, compiler(lambda parts: named(parts))):
        y, energy = run((a, b))
        torch.testing.assert_close(y, torch.cat([a, b]))
        torch.testing.assert_close(torch.autograd.grad(energy + y.sum(), b)[0], 2 * b + 1)
    for run in (lambda parts: named(parts).energy, compiler(lambda parts: named(parts).energy)):
        torch.testing.assert_close(run((a, b)), torch.cat([a, b]).square().sum())
    unnamed = dispatch.define(formula=formula, name="unnamed")(joined)
    assert len(unnamed((a, b))) == 2
    with pytest.raises(ArgumentError, match=r"unnamed gives 2 results.*`outputs="):
        make_fx(lambda a: unnamed((a, a)))(a)


def test_an_op_that_is_defined_again_replaces_its_operator():
    for factor in (2, 3):
        dispatch.define(formula=lambda x, factor=factor: factor * x, name="scaled")(like)
        assert torch.ops.tegula.scaled(torch.ones(1)).item() == factor
        del registry.definitions["scaled"]


def test_a_packed_argument_reaches_the_kernel_packed(rng):
    @dispatch.define(formula=lambda table: np.sum(table, 0), packed=["table"])
    def column_sums(table):
        return Problem({}, {"y": Spec(table.shape[1:], np.float32)})

    weight = quant.quantize(rng.standard_normal((16, 64)), "q8_0")
    with tegula.profile() as profile:
        found = column_sums(tegula.torch.PackedTensor(weight))
    assert [record.arguments["table"] for record in profile.records] == [weight.spec]
    np.testing.assert_allclose(found, weight.dequantize().sum(0), atol=1e-5)
