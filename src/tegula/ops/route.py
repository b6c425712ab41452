"""Picks each token's experts."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula import dispatch
from tegula.compiler.semantics import Array
from tegula.dispatch import Code, Cost, InvalidCall, Problem, Sampler
from tegula.ops import activations, contracts, tile_kernel, views
from tegula.ops.contracts import FLOATS
from tegula.ops.softmax import normalized
from tegula.runtime.arrays import Spec


def _formula(logits: Array, top_k: int, *, normalize: bool) -> tuple[Array, Array]:
    ids = np.argsort(-logits, -1, kind="stable")[..., :top_k]
    chosen = np.take_along_axis(normalized(logits, -1), ids, -1)
    return chosen / np.sum(chosen, -1, keepdims=True) if normalize else chosen, ids


def _samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    for dtype in FLOATS:
        yield {"logits": draw.floats((2, 9, 60), dtype), "top_k": 4}
    yield {"logits": draw.floats((5, 7)).T, "top_k": 5, "normalize": False}


@dispatch.define(
    formula=_formula,
    outputs=("weights", "ids"),
    cost=lambda call: Cost(call.sizes["M"] * call.sizes["E"] * (20 + 3 * call.sizes["top_k"]), call.nbytes),
    samples=_samples,
    batched=("logits",),
)
def route(logits: Any, top_k: int, *, normalize: bool = True) -> Problem:
    """The `top_k` largest of the softmax of `logits [..., E]`: their weights and int64 ids, best first.

    With `normalize` the chosen weights sum to 1. Of equal logits, the first wins.
    """
    logits = contracts.array("logits", logits, FLOATS, min_rank=1)
    *rows, experts = logits.shape
    if type(top_k) is not int or top_k < 1 or contracts.below(experts, top_k):
        raise InvalidCall(
            Code.ARGUMENT, f"`top_k` must be from 1 to the {experts} experts of `logits`, got {top_k!r}"
        )
    contracts.flag("normalize", normalize)
    outputs = {"weights": Spec((*rows, top_k), logits.dtype), "ids": Spec((*rows, top_k), np.int64)}
    return Problem({"M": math.prod(rows), "E": experts, "top_k": top_k}, outputs)


@ct.kernel
def _route(
    weights: ct.Partition,
    ids: ct.Partition,
    logits: ct.Array,
    width: ct.Constant[int],
    normalize: ct.Constant[bool],
) -> None:
    working, top_k = activations.working_dtype(logits.dtype), weights.tile_shape[1]
    row = ct.load(logits, (ids.index[0], 0), (1, width), padding_mode=ct.PaddingMode.NEG_INF).astype(working)
    odds = ct.exp(row - ct.max(row, propagate_nan=True))
    places = ct.arange(width, dtype=ct.int32)[None, :]
    chosen_odds, chosen = ct.zeros((1, top_k), working), ct.zeros((1, top_k), ct.int64)
    is_left = places < logits.shape[1]
    for rank in range(top_k):
        # A NaN comes after every number.
        is_number = is_left & (row == row)
        peak = ct.max(ct.where(is_number, row, -math.inf))
        best = (
            ct.min(ct.where(is_number & (row == peak), places, ct.where(is_left, places + width, 2 * width)))
            % width
        )
        chosen_odds = chosen_odds.insert((0, rank), odds.extract((0, best), ()))
        chosen = chosen.insert((0, rank), best.astype(ct.int64))
        is_left &= places != best
    weights.store((chosen_odds / ct.sum(chosen_odds if normalize else odds)).astype(weights.dtype))
    ids.store(chosen)


@tile_kernel.register(route, "tile", efficiency=0.3, precision=tile_kernel.float32_rounding(invariant=True))
def _run(logits: Array, top_k: int, *, normalize: bool = True, out: tuple[Array, Array]) -> None:
    (weights, finish_weights), (ids, finish_ids) = map(views.output_with_rank, out)
    width = views.power_of_two(logits.shape[-1], 8)
    _route(
        ct.partition(weights, (1, top_k)),
        ct.partition(ids, (1, top_k)),
        views.with_rank(logits),
        width,
        bool(normalize),
    )
    finish_weights()
    finish_ids()
