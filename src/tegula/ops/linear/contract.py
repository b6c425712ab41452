"""What `linear` means and costs."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula import dispatch, quant
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Code, Cost, InvalidCall, Problem, Sampler
from tegula.ops import activations, contracts
from tegula.ops.contracts import FLOATS, UP_TO_FLOAT32
from tegula.quant import PackedSpec, PackedWeight
from tegula.runtime.arrays import Spec

REGIMES = ("decode", "few_rows", "prompt")
PROMPT_ROWS = 32


def _reference(
    x: Array, weight: Array | PackedWeight, bias: Array | None = None, *, activation: str | None = None
) -> Array:
    dense = weight.dequantize() if isinstance(weight, PackedWeight) else weight
    y = x.astype(np.float64) @ dense.astype(np.float64).T
    return activations.reference(y if bias is None else y + bias.astype(np.float64), activation)


def _cost(call: Call) -> Cost:
    return Cost(2 * math.prod(call.sizes.values()), call.nbytes)


def _samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    shapes = [((1,), 33, 320), ((2, 3), 4, 77), ((50,), 70, 600), ((), 130, 9)]
    for dtype in FLOATS:
        for (rows, columns, depth), activation in zip(shapes, activations.NAMES, strict=True):
            x, weight = draw.floats((*rows, depth), dtype), draw.normal((columns, depth), dtype, scale=0.1)
            yield {"x": x, "weight": weight, "bias": draw.normal((columns,), dtype), "activation": activation}
            if dtype in UP_TO_FLOAT32:
                yield {"x": x, "weight": quant.pack(weight)}
    yield {"x": draw.floats((90, 40)).T[::-1], "weight": draw.normal((90, 66), "bfloat16").T[::2]}
    yield {"x": draw.floats((3, 0)), "weight": draw.normal((5, 0)), "bias": draw.normal((5,))}
    for number, name in enumerate(quant.FORMATS):
        weight = PackedSpec((515, 768), name).example(draw.rng)
        for place, rows in enumerate((1, 3, 50)):
            yield {"x": draw.floats((rows, 768), UP_TO_FLOAT32[(number + place) % 3]), "weight": weight}
    weight = PackedSpec((33, 96), "q4_0").example(draw.rng)
    yield {"x": draw.floats((2, 4, 96)), "weight": weight, "bias": draw.normal((33,)), "activation": "relu"}


@dispatch.define(reference=_reference, cost=_cost, samples=_samples, regimes=REGIMES, batched=("x",))
def linear(x: Any, weight: Any, bias: Any = None, *, activation: str | None = None) -> Problem:
    """`activation(x @ weight.T + bias)`, in the dtype of `x`.

    `weight` is `[N, K]`: a `PackedWeight`, an array of the dtype of `x`, or a half beside float32.
    The activation is None, "relu", "silu", "gelu" or "gelu_tanh".
    """
    x = contracts.array("x", x, UP_TO_FLOAT32 if isinstance(weight, PackedSpec) else FLOATS, min_rank=1)
    if not isinstance(weight, PackedSpec):
        contracts.array("weight", weight, UP_TO_FLOAT32 if x.dtype == np.float32 else [x.dtype.name])
    if len(weight.shape) != 2 or weight.shape[1] != x.shape[-1]:
        raise InvalidCall(
            Code.DIMENSIONS,
            f"`weight` must have the shape (N, {x.shape[-1]}) to fit `x` {x.shape}, got {weight.shape}",
        )
    rows, (columns, depth) = math.prod(x.shape[:-1]), weight.shape
    if bias is not None:
        contracts.shaped("bias", bias, contracts.beside(x), (columns,))
    contracts.choice("activation", activation, (None, *activations.NAMES))
    regime = REGIMES[(rows > 1) + (rows >= PROMPT_ROWS)]
    return Problem(
        {"M": rows, "N": columns, "K": depth}, {"y": Spec((*x.shape[:-1], columns), x.dtype)}, regime
    )


def store_result(out: ct.Partition, product: ct.Tile, bias: ct.Array | None, activation: str | None) -> None:
    """The epilogue of every kernel."""
    if bias is not None:
        product += ct.load(bias, out.index[1], out.tile_shape[1]).astype(product.dtype)
    out.store(activations.activate(product, activation).astype(out.dtype))
