"""Root-mean-square normalization over the last axis, alone or after a residual add."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula import dispatch
from tegula.compiler.builder import MAX_TILE_ELEMENTS
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Cost, Problem, Sampler
from tegula.ops import activations, contracts, tile_kernel, views
from tegula.ops.contracts import FLOATS
from tegula.runtime.arrays import Spec


def _reference(x: Array, weight: Array | None = None, eps: float = 1e-6) -> Array:
    x = x.astype(np.float64)
    normed = x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) / max(1, x.shape[-1]) + eps)
    return np.asarray(normed if weight is None else normed * weight.astype(np.float64))


def _added_reference(
    x: Array, residual: Array, weight: Array | None = None, eps: float = 1e-6
) -> tuple[Array, Array]:
    total = x.astype(np.float64) + residual.astype(np.float64)
    return _reference(total.astype(x.dtype), weight, eps), total


def _cost(call: Call) -> Cost:
    return Cost(4 * call.sizes["M"] * call.sizes["D"], call.nbytes)


def _samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    for dtype in FLOATS:
        yield {"x": draw.floats((5, 576), dtype), "weight": draw.normal((576,), dtype)}
        yield {"x": draw.floats((2, 3, 33), dtype), "eps": 1e-2}
    yield {"x": draw.floats((70, 4, 3)).T, "weight": draw.normal((70,), "bfloat16")}


def _added_samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    return (
        sample | {"residual": draw.normal(sample["x"].shape, sample["x"].dtype)} for sample in _samples(draw)
    )


def _sizes(x: Any, weight: Any, eps: Any) -> dict[str, int]:
    x = contracts.array("x", x, FLOATS, min_rank=1)
    if weight is not None:
        contracts.shaped("weight", weight, contracts.beside(x), x.shape[-1:])
    contracts.number("eps", eps)
    return {"M": x.size // max(1, x.shape[-1]), "D": x.shape[-1]}


@dispatch.define(reference=_reference, cost=_cost, samples=_samples, in_place=("x",), batched=("x",))
def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6) -> Problem:
    """`x / sqrt(mean(x**2) + eps) * weight`, over the last axis."""
    return Problem(_sizes(x, weight, eps), {"y": Spec(x.shape, x.dtype)})


@dispatch.define(
    reference=_added_reference,
    cost=_cost,
    samples=_added_samples,
    in_place=("x", "residual"),
    batched=("x", "residual"),
)
def add_rms_norm(x: Any, residual: Any, weight: Any = None, eps: float = 1e-6) -> Problem:
    """Gives `rms_norm(x + residual, weight, eps)` and `x + residual`."""
    sizes = _sizes(x, weight, eps)
    contracts.shaped("residual", residual, [x.dtype.name], x.shape)
    return Problem(sizes, dict.fromkeys(("y", "total"), Spec(x.shape, x.dtype)))


def _normalized(row: ct.Tile, length: ct.Tile, weight: ct.Array | None, eps: ct.Tile) -> ct.Tile:
    working = activations.working_dtype(row.dtype)
    wide = row.astype(working)
    wide *= ct.rsqrt(ct.sum(wide * wide) / length.astype(working) + eps.astype(working))
    if weight is not None:
        wide *= ct.load(weight, 0, row.shape[1]).astype(working)
    return wide.astype(row.dtype)


@ct.kernel
def _rms_norm(
    out: ct.Partition, x: ct.Array, weight: ct.Array | None, eps: ct.ScalarFloat64[ct.Tile]
) -> None:
    out.store(_normalized(ct.load(x, out.index, out.tile_shape), x.shape[1], weight, eps))


@ct.kernel
def _add_rms_norm(
    out: ct.Partition,
    total: ct.Partition,
    x: ct.Array,
    residual: ct.Array,
    weight: ct.Array | None,
    eps: ct.ScalarFloat64[ct.Tile],
) -> None:
    total.store(ct.load(x, out.index, out.tile_shape) + ct.load(residual, out.index, out.tile_shape))
    out.store(_normalized(total.load(), x.shape[1], weight, eps))


_DECLARED: dict[str, Any] = {
    "efficiency": 0.8,
    "precision": tile_kernel.float32_rounding(invariant=True),
    "traits": {"D": range(MAX_TILE_ELEMENTS + 1)},
    "configs": lambda call: [{"tile": (1, views.power_of_two(call.sizes["D"], 64))}],
}


@tile_kernel.register(rms_norm, "tile", **_DECLARED)
def _run(
    x: Array, weight: Array | None = None, eps: float = 1e-6, *, out: Array, tile: tuple[int, int]
) -> None:
    rows, finish = views.output_with_rank(out)
    _rms_norm(ct.partition(rows, tile), views.with_rank(x), weight, float(eps))
    finish()


@tile_kernel.register(add_rms_norm, "tile", **_DECLARED)
def _run_added(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    eps: float = 1e-6,
    *,
    out: tuple[Array, Array],
    tile: tuple[int, int],
) -> None:
    (rows, finish), (totals, finish_totals) = map(views.output_with_rank, out)
    inputs = views.with_rank(x), views.with_rank(residual)
    _add_rms_norm(ct.partition(rows, tile), ct.partition(totals, tile), *inputs, weight, float(eps))
    finish()
    finish_totals()
