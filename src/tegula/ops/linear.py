"""A linear layer, with its bias and activation fused."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula import dispatch, quant
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Code, Cost, InvalidCall, Platform, Problem, Sampler
from tegula.dispatch.calls import kind_of
from tegula.dispatch.sharding import PARTIAL, Way
from tegula.ops import activations, contracts, epilogues, gpu, tile_kernel, views
from tegula.ops.contracts import FLOATS, UP_TO_FLOAT32
from tegula.ops.epilogues import Epilogue, Function, Operands, Output
from tegula.ops.gated import gated_backward
from tegula.ops.matmul import PROMPT_ROWS, REGIMES, matmul, regime_of
from tegula.ops.products import bfloat16, floats, integers, mending, samples, tensor_cores, tilings
from tegula.ops.products.method import Arrays, Config, Family, Method, ProductShape
from tegula.quant import PackedSpec, PackedWeight
from tegula.quant.layout import PANEL
from tegula.runtime.arrays import Spec

_BRIEF_OUTPUTS = 64


def check_weight(name: str, weight: Any, x: Any) -> None:
    """A weight is packed, or has the dtype of `x`, or is a half beside float32."""
    contracts.array("x", x, UP_TO_FLOAT32 if isinstance(weight, PackedSpec) else FLOATS, min_rank=1)
    if not isinstance(weight, PackedSpec):
        contracts.array(name, weight, UP_TO_FLOAT32 if x.dtype == np.float32 else [x.dtype.name])


@epilogues.after
def _formula(x: Array, weight: Array, bias: Array | None, *, activation: str | None) -> Any:
    return activations.formula(x @ weight.T if bias is None else x @ weight.T + bias, activation)


def _sharding(given: Mapping[str, Any], ranks: int) -> Iterator[Way]:
    last = given["x"].ndim - 1
    yield from ((axis, {"x": axis}) for axis in range(last))
    yield last, {"weight": 0, "bias": 0}
    if given["activation"] is None:
        yield PARTIAL, {"x": last, "weight": 1, "bias": PARTIAL}


def _cost(call: Call) -> Cost:
    return Cost(2 * math.prod(call.sizes.values()), call.nbytes)


def _samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    if draw.family == "long":
        depth = draw.length(256)
        formats = [samples.packed(draw, (17, depth), name) for name in ("q4_0", "q4_k", "nf4", "bf16")]
        weights = draw.weight((65, depth)), draw.weight((depth, 17)).T, *formats
        yield from ({"x": draw.rows((count, depth)), "weight": each} for count in (1, 33) for each in weights)
        return
    shapes = [((1,), 33, 320), ((2, 3), 4, 77), ((50,), 70, 600), ((), 130, 9)]
    for dtype in FLOATS:
        for (rows, columns, depth), activation in zip(shapes, activations.NAMES, strict=True):
            x, weight = draw.rows((*rows, depth), dtype), draw.weight((columns, depth), dtype, scale=0.1)
            yield {"x": x, "weight": weight, "bias": draw.normal((columns,), dtype), "activation": activation}
            if dtype in UP_TO_FLOAT32:
                yield {"x": x, "weight": quant.pack(weight)}
    yield {"x": draw.floats((90, 40)).T[::-1], "weight": draw.normal((90, 66), "bfloat16").T[::2]}
    yield {"x": draw.floats((3, 0)), "weight": draw.normal((5, 0)), "bias": draw.normal((5,))}
    for number, name in enumerate(samples.FORMATS):
        packed = samples.packed(draw, (515, 768), name)
        for place, count in enumerate((1, 3, 50)):
            yield {"x": draw.rows((count, 768), UP_TO_FLOAT32[(number + place) % 3]), "weight": packed}
    packed = PackedSpec((512, 96), "q8_0").example(draw.rng)
    yield {"x": draw.floats((96,)), "weight": packed, "bias": draw.normal((1024,))[::2]}
    packed = PackedSpec((515, 96), "q4_0").example(draw.rng)
    yield {"x": draw.floats((2, 4, 96)), "weight": packed, "bias": draw.normal((515,)), "activation": "relu"}
    for each in (packed, draw.normal((515, 96))):
        yield {"x": draw.floats((40, 96)), "weight": each} | epilogues.sample(draw, (40, 515))


@dispatch.define(
    formula=_formula,
    cost=_cost,
    samples=_samples,
    regimes=REGIMES,
    batched=("x",),
    packed=("weight",),
    sharding=_sharding,
)
def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    epilogue: Function = None,
    operands: Operands = (),
) -> Problem:
    """`activation(x @ weight.T + bias)`, in the dtype of `x`.

    `weight` is `[N, K]`: a `PackedWeight`, an array of the dtype of `x`, or a half beside float32.
    The activation is None, "relu", "silu", "gelu" or "gelu_tanh". An `epilogue` comes after it.
    """
    check_weight("weight", weight, x)
    if len(weight.shape) != 2 or weight.shape[1] != x.shape[-1]:
        raise InvalidCall(
            Code.DIMENSIONS,
            f"`weight` must have the shape (N, {x.shape[-1]}) to fit `x` {x.shape}, got {weight.shape}",
        )
    rows, (columns, depth) = math.prod(x.shape[:-1]), weight.shape
    if bias is not None:
        contracts.shaped("bias", bias, contracts.beside(x), (columns,))
    contracts.choice("activation", activation, (None, *activations.NAMES))
    regime = regime_of(rows)
    sizes, y = {"M": rows, "N": columns, "K": depth}, Spec((*x.shape[:-1], columns), x.dtype)
    return epilogues.checked(Problem(sizes, {"y": y}, regime), epilogue, operands)


@dispatch.gradient_of(linear, "x", "weight", "bias")
def _gradients(
    grad: Array,
    x: Array,
    weight: Array,
    bias: Any,
    *,
    activation: str | None,
    wanted: Collection[str],
    **_: Any,
) -> tuple[Array | None, ...]:
    if activation:
        grad = gated_backward(grad, linear(x, weight, bias), np.ones_like(grad), activation=activation)[0]
    rows, inputs = (each.reshape(math.prod(x.shape[:-1]), each.shape[-1]) for each in (grad, x))
    working = np.promote_types(f"f{x.itemsize}", np.float32)
    return (
        matmul(rows, weight.astype(x.dtype, copy=False)).reshape(x.shape) if "x" in wanted else None,
        matmul(rows.T, inputs) if "weight" in wanted else None,
        np.sum(rows, 0, working) if "bias" in wanted else None,
    )


@ct.kernel
def _linear(
    out: ct.Partition,
    rows: Arrays,
    weight: Arrays,
    bias: ct.Array | None,
    activation: str | None,
    method: ct.Constant[Method],
    epilogue: ct.Constant[Epilogue],
    operands: Operands,
) -> None:
    method.require(rows, weight)
    # A brief block would wait for its store, if another core last read those cache lines.
    if method.tile[0] > PROMPT_ROWS or math.prod(out.tile_shape) <= _BRIEF_OUTPUTS:
        epilogue.prefetch(out, operands)
    product = method.multiply(rows, weight, out.index[0], out.index[1], None)
    if bias is not None:
        width = out.tile_shape[1]
        place, shape = ((out.index[1],), (width,)) if bias.ndim == 1 else (out.index, out.tile_shape)
        product += ct.load(bias, place, shape).astype(product.dtype)
    epilogue.store(out, activations.activate(product, activation), operands)


def _packed(weight: Array, call: Call, platform: Platform) -> PackedWeight | None:
    """Fewer outputs than a panel has would be mostly padding, and tensor cores read plain rows."""
    gains = weight.dtype.name in UP_TO_FLOAT32 and weight.shape[0] >= PANEL and weight.size
    return quant.pack(weight) if gains and not gpu.is_triton(platform) else None


def _register(family: Family, gpu_efficiency: float | None = None) -> None:
    # On a GPU the order of a sum follows the tile, which follows the number of rows in all kernels but one.
    is_invariant = family is floats.PLAIN_INVARIANT

    def shape_of(call: Call) -> ProductShape:
        return ProductShape(call.sizes["M"], call.tensors["weight"])

    def efficiency(call: Call, platform: Platform) -> float:
        return (
            gpu_efficiency
            if gpu_efficiency and platform.is_gpu
            else family.efficiency(shape_of(call), platform)
        )

    def configs(call: Call, platform: Platform) -> list[Config]:
        if not platform.is_gpu:
            sizes = call.sizes["M"], call.sizes["N"], call.sizes["K"]
            return tilings.narrowed(family.configs(shape_of(call), platform), sizes, platform.threads)
        if family.only_on:
            return family.configs(shape_of(call), platform)
        if family is floats.PLAIN:
            return tilings.dense_gpu_configs(call.sizes, call.tensors["x"], call.tensors["weight"], platform)
        return tilings.gpu_configs(gpu.SIDE) if is_invariant else shape_of(call).gpu_configs()

    def accepts(call: Call, platform: Platform) -> tuple[str, str] | None:
        kinds = [kind_of(call.tensors[role]) for role in ("x", "weight")]
        if family is tensor_cores.DENSE and kinds == ["float32", "float16"]:
            return Code.DTYPE, "float16 has too little range for the terms of a float32 `x`"
        if family in (bfloat16.PLAIN, bfloat16.PACKED) and kinds[0] != "bfloat16":
            return Code.DTYPE, "it takes `x` only in bfloat16"
        return family.refusal("weight", call.tensors["weight"]) or family.objection(shape_of(call), platform)

    @tile_kernel.register(
        linear,
        family.name,
        efficiency=efficiency,
        dtypes={"weight": family.kinds},
        accepts=accepts,
        regimes=family.regimes,
        features=epilogues.FEATURES,
        prepare={"weight": _packed},
        configs=configs,
        precision=family.precision,
        on_gpus={"precision": dataclasses.replace(family.precision, invariant=is_invariant)},
        # The deterministic policy goes by this alone, and takes the coarsest rounding that it admits.
        priority=round(1e4 * (family.precision.max_relative or 0)),
        **family.placement,
    )
    def run(
        x: Array,
        weight: Any,
        bias: Array | None = None,
        *,
        activation: str | None = None,
        epilogue: Function = None,
        operands: Operands = (),
        out: Array,
        tile: tuple[int, int],
        span: int,
        folds: int = 1,
        **tuning: int,
    ) -> None:
        layout, arrays = (weight.layout, weight.fields) if type(weight) is PackedWeight else (None, (weight,))
        result, finish = Output.of(out, epilogue, operands).with_rank()
        method, arrays = family.method(x, layout, tile, span, folds, **tuning), family.operand(arrays)
        unfolded = result, bias, activation
        if folds > 1:
            # A core reads several long streams faster than one, so a single row of outputs is folded
            # into several, and each block works on all of them.
            if layout is None:
                whole = len(weight) - len(weight) % folds
                if whole < len(weight):
                    rest = weight[whole:], None if bias is None else bias[whole:]
                    last = result.view(lambda array: array[:, whole:])
                    fused: Any = {"activation": activation, "epilogue": epilogue, "operands": last.operands}
                    run(x, *rest, **fused, out=last.array, tile=tile, span=span)
                arrays = (weight[:whole].reshape(folds, whole // folds, weight.shape[1]),)
                result = result.view(lambda array: array[:, :whole])
                bias = None if bias is None else bias[:whole]
            tile = (folds, tile[1])
            result, bias = result.reshape(folds, -1), None if bias is None else bias.reshape(folds, -1)
        rows = method.rows(views.with_rank(x), arrays)
        _linear(ct.partition(result.array, tile), rows, arrays, bias, activation, method, *result.arguments)
        mending.mend(method, rows, arrays, *unfolded)
        finish()


_register(floats.PLAIN)
_register(floats.PLAIN_INVARIANT)
_register(floats.PACKED)
# GPUs have no 16-bit dot product, so there dequantizing is the cheaper of the accurate ways.
_register(floats.DEQUANTIZING, 0.6)
_register(integers.INT16, 0.3)
_register(integers.INT8_FINE, 0.7)
_register(integers.INT8, 0.8)
_register(bfloat16.PLAIN)
_register(bfloat16.PACKED)
_register(tensor_cores.DENSE)
_register(tensor_cores.QUANTIZED)
_register(tensor_cores.ROUNDED)
