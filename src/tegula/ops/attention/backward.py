"""The gradients of `attention`.

A block takes one head, a tile of queries at a time. A first pass over the keys finds the softmax's
statistics, and keeps that tile's two products in a strip of scratch memory. A second pass uses them. So it
takes the same five matrix products as it would with results saved from the forward, and needs none.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import tegula.tile as ct
from tegula import dispatch
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Cost, Platform, Problem, Sampler
from tegula.dispatch.formulas import in_float64
from tegula.ops import contracts, gpu, loading, packing, summation, tile_kernel
from tegula.ops.attention import contract, softmax
from tegula.ops.attention.contract import FEATURES, Window, attention
from tegula.ops.attention.softmax import LOG2_E, ScoreOptions
from tegula.ops.contracts import FLOATS
from tegula.ops.summation import Tiles
from tegula.ops.views import temporary
from tegula.runtime.arrays import Spec

# Fewer heads are split over their queries. The thread count has no say, since the split decides the bits.
_LEAST_BLOCKS = 8
_SUMMED_ROWS, _RUNS_A_SHARE = 64, 8


def _formula(grad: Array, q: Array, k: Array, v: Array, **options: Any) -> tuple[Array, Array, Array]:
    def summed(x: Array) -> Any:
        return np.sum(x.reshape(*k.shape[:2], q.shape[1] // k.shape[1], *x.shape[2:]), 2)

    keys, values = (contract.for_each_query_head(q, x, options["lengths"]) for x in (k, v))
    (weights, slopes), pulls = contract.weights_of(q, k, **options), grad @ values.mT
    changes = weights * (pulls - np.sum(weights * pulls, -1, keepdims=True)) * slopes
    return changes @ keys, summed(changes.mT @ q), summed(weights.mT @ grad)


def _reference(grad: Array, q: Array, k: Array, v: Array, **options: Any) -> tuple[Array, Array, Array]:
    dq, dk, dv = (np.zeros(x.shape) for x in (q, k, v))
    for queries, keys, own in contract.heads_of(q, k, options):
        found = _formula(*map(in_float64, (grad[queries], q[queries], k[keys], v[keys])), **own)
        for total, place, part in zip((dq, dk, dv), (queries, keys, keys), found, strict=True):
            total[place] += part
    return dq, dk, dv


def _check_lengths(
    grad: Array, q: Array, k: Array, v: Array, *, lengths: Array | None = None, **_: Any
) -> None:
    if lengths is not None:
        contracts.values_within("attention_backward", "lengths", lengths, 0, k.shape[2])


def _samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    def inputs(dtype: str, heads: int, shared: int, queries: int, keys: int, size: int) -> dict[str, Any]:
        k, v = draw.normal((2, shared, keys, size), dtype), draw.floats((2, shared, keys, size), dtype)
        q, grad = draw.floats((2, 2, queries, heads, size), dtype).swapaxes(2, 3)
        return {"grad": grad, "q": q, "k": k, "v": v}

    if draw.family == "long":
        # Values that follow their keys give long sums of one sign. Equal ones would give gradients of zero.
        for lengths in ((3, draw.length(90)), (draw.length(3), 20)):
            sample = inputs("float32", 1, 1, *lengths, 16)
            yield sample | {"v": sample["v"] * (sample["k"] > 0)}
        return
    for dtype in FLOATS:
        yield inputs(dtype, 4, 2, 70, 150, 32) | {"causal": True}
    keep = draw.rng.random((2, 1, 45, 200)) < 0.7
    keep[:, :, -1] = False
    yield inputs("float32", 8, 8, 45, 200, 20) | {
        "mask": keep,
        "window": (30, 2),
        "lengths": np.array([0, 170]),
    }
    yield inputs("float32", 2, 1, 3, 90, 16) | {
        "mask": draw.normal((1, 2, 1, 90)),
        "scale": 0.3,
        "softcap": 5.0,
        "alibi": draw.normal((2,), scale=0.1),
        "sinks": draw.normal((2,), scale=3),
    }


@dispatch.gradient_of(attention, "q", "k", "v")
@dispatch.define(
    formula=_formula,
    reference=_reference,
    outputs=("dq", "dk", "dv"),
    sharding=contract.sharding,
    cost=lambda call: Cost(2.5 * contract.cost(call).flops, call.nbytes),
    samples=_samples,
    check_values=_check_lengths,
    batched=("grad", "q", "k", "v", "mask", "lengths"),
)
def attention_backward(
    grad: Any,
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
    alibi: Any = None,
    lengths: Any = None,
    sinks: Any = None,
    nan_if_empty: bool = False,
) -> Problem:
    """The gradients of `q`, `k` and `v`, given `grad`, that of `attention`'s result with the same options."""
    scoring = {"scale": scale, "window": window, "softcap": softcap, "alibi": alibi, "sinks": sinks}
    scoring["nan_if_empty"] = nan_if_empty
    forward = attention.definition.contract(q, k, v, mask=mask, causal=causal, lengths=lengths, **scoring)
    contracts.shaped("grad", grad, [q.dtype.name], (*q.shape[:3], v.shape[3]))
    outputs = {name: Spec(x.shape, x.dtype) for name, x in (("dq", q), ("dk", k), ("dv", v))}
    return dataclasses.replace(forward, outputs=outputs, regime="default")


class _Queries(NamedTuple):
    """Tile number `block` of one head's queries, `width` of them in the lanes, beside tiles of `keys`."""

    options: ScoreOptions
    q: ct.Array
    batch: Any
    head: Any
    block: Any
    length: ct.Tile
    keys: int
    width: int

    @property
    def first(self) -> Any:
        return self.block * self.width + self.length - self.q.shape[2]

    def rows_of(self, array: ct.Array, size: int, dtype: ct.DType) -> ct.Tile:
        return loading.matrix(
            array, (self.batch, self.head, self.block, 0), (self.width, size), (2, 3)
        ).astype(dtype)

    def adjusted(self, scores: ct.Tile, turn: Any) -> ct.Tile:
        options, mask = self.options, self.options.mask
        if mask is not None:
            index = self.batch, self.head, self.block, turn
            mask = loading.matrix(mask, index, (self.width, self.keys), (2, 3)).transpose()
        slope = None if options.alibi is None else ct.load(options.alibi, self.head, ())
        places = turn * self.keys + ct.arange(self.keys, dtype=ct.int32)[:, None]
        positions = self.first + ct.arange(self.width, dtype=ct.int32)[None, :]
        return softmax.adjusted(options, scores, places, positions, self.length, slope, mask)


def _add_product(total: ct.Array, index: tuple[Any, ...], x: ct.Tile, y: ct.Tile) -> None:
    before = loading.matrix(total, index, (x.shape[0], y.shape[1]), (3, 4))
    ct.store(total, index, ct.mma(x, y, before)[None, None, None])


@ct.kernel
def _gradients(
    dq: ct.Array,
    dk: ct.Array,
    dv: ct.Array,
    strips: ct.Array,
    grad: ct.Array,
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    settings: ct.ScalarFloat64[Any],
    shape: ct.Constant[Any],
) -> None:
    """`dk` and `dv` are `[B, Hq, parts, Sk, size]`: each block adds up its own share."""
    options, working, (period, width, count, size, value_size) = ScoreOptions(*settings), dk.dtype, shape
    batch, head, part = own = ct.bid(0), ct.bid(1), ct.bid(2)
    ct.require((dk.shape[4] == size) & (dv.shape[4] == value_size) & (grad.shape[3] == value_size))
    ct.require((strips.shape[4] == width) & (strips.shape[3] % count == 0))
    ct.require((q.shape[3] == size) & (k.shape[3] == size) & (v.shape[3] == value_size))
    length = k.shape[2] if options.lengths is None else packing.entry(options.lengths, batch)
    shared = head // (q.shape[1] // k.shape[1])

    def cached(array: ct.Array, turn: Any, size: int) -> ct.Tile:
        return loading.matrix(
            array.slice(2, 0, length), (batch, shared, turn, 0), (count, size), (2, 3)
        ).astype(working)

    for turn in range(ct.cdiv(dk.shape[3], count)):
        ct.store(dk, (*own, turn, 0), ct.zeros((1, 1, 1, count, size), working))
        ct.store(dv, (*own, turn, 0), ct.zeros((1, 1, 1, count, value_size), working))

    def one_block(block: Any) -> None:
        queries = _Queries(options, q, batch, head, block, length, count, width)
        start, stop = softmax.visible_tiles(options, queries.first, queries.first + width - 1, length, count)
        columns = queries.rows_of(q, size, working).transpose() * (options.scale * LOG2_E).astype(working)
        columns, grad_rows = (
            ct.materialize(columns),
            ct.materialize(queries.rows_of(grad, value_size, working)),
        )
        grad_columns, zeros = ct.materialize(grad_rows.transpose()), ct.zeros((count, width), working)

        def weigh(peak: ct.Tile, sums: Tiles, turn: Any) -> tuple[ct.Tile, Tiles]:
            scores = ct.mma(cached(k, turn, size), columns, zeros)
            pulls = ct.mma(cached(v, turn, value_size), grad_columns, zeros)
            ct.store(strips, (*own, 2 * turn, 0), scores[None, None, None])
            ct.store(strips, (*own, 2 * turn + 1, 0), pulls[None, None, None])
            weights, decay, peak, total = softmax.weigh(queries.adjusted(scores, turn), peak, sums[0], 0)
            return peak, (total, sums[1] * decay + ct.sum(weights * pulls, 0, keepdims=True))

        peak, (total, mean_pull) = softmax.online(
            (start, stop), period, (ct.zeros((1, width), working),) * 2, weigh
        )
        if options.sinks is not None:
            peak, total, mean_pull = softmax.with_sinks(
                ct.load(options.sinks, head, ()), peak, total, mean_pull
            )
        share = ct.materialize(softmax.normalized(ct.ones((1, width), working), total, options.empty))
        mean_pull = ct.materialize(mean_pull * share)
        rows = ct.materialize(queries.rows_of(q, size, working) * options.scale.astype(working))

        def weighed(turn: Any) -> tuple[ct.Tile, ct.Tile, ct.Tile]:
            scores = loading.matrix(strips, (*own, 2 * turn, 0), (count, width), (3, 4))
            pulls = loading.matrix(strips, (*own, 2 * turn + 1, 0), (count, width), (3, 4))
            weights = ct.materialize(softmax.exponentials(queries.adjusted(scores, turn), peak) * share)
            return scores, weights, pulls - mean_pull

        residue = None
        if options.sinks is not None:
            # Where the pulls are alike, the mean's rounding would drown a light sink's share of it.
            sink = ct.load(options.sinks, head, ()).astype(working) * LOG2_E
            residue = -mean_pull * softmax.exponentials(ct.broadcast_to(sink, peak.shape), peak) * share
            for turn in range(start, stop):
                _, weights, excess = weighed(turn)
                residue += ct.sum(weights * excess, 0, keepdims=True)

        def add(sums: Tiles, turn: Any) -> Tiles:
            scores, weights, excess = weighed(turn)
            changes = weights * (excess if residue is None else excess - residue)
            if options.softcap is not None:
                ratio = softmax.capped(options, scores) * (1 / (options.softcap * LOG2_E)).astype(working)
                changes *= 1 - ratio * ratio
            changes = ct.materialize(changes)
            _add_product(dv, (*own, turn, 0), weights, grad_rows)
            _add_product(dk, (*own, turn, 0), changes, rows)
            return (ct.mma(cached(k, turn, size).transpose(), changes, sums[0]),)

        (moved,) = summation.sums(start, stop, period, (ct.zeros((size, width), working),), add)
        moved *= options.scale.astype(working)
        ct.store(dq, (batch, head, block, 0), moved.astype(dq.dtype).transpose()[None, None])

    for block in range(part, ct.cdiv(q.shape[2], width), dk.shape[2]):
        one_block(block)


@ct.kernel
def _add_shares(out: ct.Partition, shares: ct.Array) -> None:
    batch, shared, block, _ = out.index
    group = shares.shape[1] // out.shape[1]

    def add(total: ct.Tile, number: Any) -> ct.Tile:
        head, part = divmod(number, shares.shape[2])
        return total + loading.matrix(
            shares, (batch, shared * group + head, part, block, 0), total.shape, (3, 4)
        )

    zeros = ct.zeros(out.tile_shape[2:], shares.dtype)
    total = summation.total(group * shares.shape[2], summation.CHAIN, zeros, add)
    out.store(total.astype(out.dtype))


def _configs(call: Call, platform: Platform) -> list[dict[str, int]]:
    if platform.is_gpu:
        return [{"queries": side, "keys": side} for side in (32, 16)]
    return [{"queries": 64, "keys": 64}, {"queries": 32, "keys": 96}]


@tile_kernel.register(
    attention_backward,
    "tile",
    efficiency=0.7,
    features=FEATURES,
    configs=_configs,
    precision=tile_kernel.float32_rounding(invariant=True, bound=5e-5),
)
def _run(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    *,
    out: tuple[Array, ...],
    queries: int,
    keys: int,
    **options: Any,
) -> None:
    (batches, heads, count, size), (dq, *totals) = q.shape, out
    working = np.float64 if q.dtype == np.float64 else np.float32
    # A block's sum over its queries is one chain, which the looser claim allows to be several runs long.
    least = ct.cdiv(count, _RUNS_A_SHARE * summation.run_length(queries, q))
    grid = batches, heads, max(1, least, min(_LEAST_BLOCKS // max(heads, 1), count // queries))
    is_direct = grid[1:] == (k.shape[1], 1) and k.dtype == working
    shares = [
        x[:, :, None] if is_direct else temporary((*grid, *x.shape[2:]), working, like=q) for x in totals
    ]
    strips = temporary((*grid, -(-k.shape[2] // keys) * 2 * keys, queries), working, like=q)
    # On a CPU all lengths share a kernel.
    period = summation.period(keys, k.shape[2] if gpu.runs(k) else 2**30, summation.run_length(keys, k))
    settings, shape = softmax.options_for(q, k, **options), (period, queries, keys, size, v.shape[3])
    ct.launch(None, grid, _gradients, (dq, *shares, strips, grad, q, k, v, settings, shape))
    for total, own in zip(totals, () if is_direct else shares, strict=False):
        _add_shares(ct.partition(total, (1, 1, _SUMMED_ROWS, total.shape[3])), own)
