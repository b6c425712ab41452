"""A linear layer for each entry of a batch, such as each head's own projection."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula import dispatch
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Code, Cost, InvalidCall, Platform, Problem, Sampler
from tegula.ops import contracts, gpu, tile_kernel, views
from tegula.ops.contracts import FLOATS
from tegula.ops.epilogues import Output
from tegula.ops.linear import check_weight
from tegula.ops.matmul import REGIMES, regime_of
from tegula.ops.products import floats, grouped, integers, mending, samples
from tegula.ops.products.method import Arrays, Config, Family, Method, ProductShape
from tegula.ops.views import temporary
from tegula.runtime.arrays import Spec

_OWNERS_WIDTH = 256


def _formula(x: Array, weight: Array, bias: Array | None) -> Any:
    y = x @ np.swapaxes(weight, 1, 2)
    return y if bias is None else y + bias[:, None]


def _samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    depth = draw.length(256)
    for number, dtype in enumerate(FLOATS[: 1 if draw.family == "long" else None]):
        x, weight = (
            draw.rows((3, (1, 40)[number % 2], depth), dtype),
            draw.weight((3, 35, depth), dtype, scale=0.1),
        )
        yield {"x": x, "weight": weight, "bias": draw.normal((3, 35), dtype)}
    for rows, format in ((1, "q4_0"), (40, "q4_k"), (3, "bf16"), (5, "gptq4+order"), (2, "fp8")):
        x = draw.rows((rows, 2, depth)).swapaxes(0, 1)
        yield {
            "x": x,
            "weight": samples.packed(draw, (2, 17 if draw.family == "long" else 259, depth), format),
        }


@dispatch.define(
    formula=_formula,
    cost=lambda call: Cost(2 * math.prod(call.sizes.values()), call.nbytes),
    samples=_samples,
    regimes=REGIMES,
    packed=("weight",),
)
def batched_linear(x: Any, weight: Any, bias: Any = None) -> Problem:
    """`y[b] = x[b] @ weight[b].T + bias[b]`, for `x [B, M, K]`, `weight [B, N, K]` and `bias [B, N]`.

    `weight` is a packed stack, an array of the dtype of `x`, or a half beside float32.
    """
    check_weight("weight", weight, x)
    batch, rows, depth = contracts.array("x", x, FLOATS, rank=3).shape
    if len(weight.shape) != 3 or weight.shape[0] != batch or weight.shape[2] != depth:
        raise InvalidCall(
            Code.DIMENSIONS,
            f"`weight` must have the shape ({batch}, N, {depth}) to fit `x` {x.shape}, got {weight.shape}",
        )
    if bias is not None:
        contracts.shaped("bias", bias, contracts.beside(x), tuple(weight.shape[:2]))
    sizes = {"B": batch, "M": rows, "N": weight.shape[1], "K": depth}
    return Problem(sizes, {"y": Spec((batch, rows, weight.shape[1]), x.dtype)}, regime_of(rows))


@ct.kernel
def _number_rows(owners: ct.Partition, count: ct.Tile) -> None:
    owners.store((owners.index[0] * _OWNERS_WIDTH + ct.arange(_OWNERS_WIDTH, dtype=ct.int32)) // count)


@ct.kernel
def _batched_linear(
    out: ct.Array, rows: Arrays, weight: Arrays, bias: ct.Array | None, method: ct.Constant[Method]
) -> None:
    method.require(rows, weight)
    entry, column, row = ct.bid(0), ct.bid(1), ct.bid(2)
    own = tuple(array.slice(0, entry * out.shape[1], (entry + 1) * out.shape[1]) for array in rows)
    product = method.multiply(own, weight, row, column, (entry, out.shape[0]))
    if bias is not None:
        product += ct.load(bias, (entry, column), (1, product.shape[1])).astype(product.dtype)
    ct.store(out, (entry, row, column), product.astype(out.dtype)[None])


def _register(family: Family) -> None:
    is_fixed_on_gpus = family is floats.PLAIN_INVARIANT

    def shape_of(call: Call) -> ProductShape:
        return ProductShape(call.sizes["M"], call.tensors["weight"])

    def configs(call: Call, platform: Platform) -> list[Config]:
        if not platform.is_gpu:
            return family.configs(shape_of(call), platform)
        return (
            ProductShape(gpu.SIDE, call.tensors["weight"]) if is_fixed_on_gpus else shape_of(call)
        ).gpu_configs()

    @tile_kernel.register(
        batched_linear,
        family.name,
        efficiency=lambda call, platform: family.efficiency(shape_of(call), platform),
        dtypes={"weight": family.kinds},
        accepts=lambda call: family.refusal("weight", call.tensors["weight"]),
        regimes=family.regimes,
        configs=configs,
        precision=family.precision,
        on_gpus={"precision": dataclasses.replace(family.precision, invariant=is_fixed_on_gpus)},
        priority=round(1e4 * (family.precision.max_relative or 0)),
    )
    def run(x: Array, weight: Any, bias: Array | None = None, *, out: Array, **config: Any) -> None:
        layout, arrays, owners = getattr(weight, "layout", None), grouped.arrays_of(weight), None
        flat = views.with_rank(x)
        if layout:
            owners = temporary(flat.shape[0], np.int32, like=x)
            _number_rows(ct.partition(owners, _OWNERS_WIDTH), max(1, x.shape[1]))
        method = family.method(flat, layout, **config)
        grid = x.shape[0], ct.cdiv(out.shape[2], method.tile[1]), ct.cdiv(x.shape[1], method.tile[0])
        rows, (result, finish) = method.rows(flat, arrays, owners), views.output_with_rank(out)
        ct.launch(None, grid, _batched_linear, (result.reshape(out.shape), rows, arrays, bias, method))
        mending.mend(method, rows, arrays, Output(result), bias, owners=owners)
        finish()


for _family in (
    floats.PLAIN,
    floats.PLAIN_INVARIANT,
    floats.PACKED,
    floats.DEQUANTIZING,
    integers.INT16,
    integers.INT8,
):
    _register(_family)
