"""Attention for a few queries, which is bound by reading the keys and values.

A block takes all the query heads that share a key head, so that each key is read once. Long contexts
are split over the keys, and a second launch joins the parts. Keys and values are read in small pieces,
each with a prefetch of a later one, so that the arithmetic and the reading overlap.
"""

import math
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.dispatch import Call
from tegula.ops import activations, loading, tile_kernel
from tegula.ops.attention import paged, softmax
from tegula.ops.attention.keys import keys_and_values, piece_for
from tegula.ops.attention.softmax import LOG2_E, Options
from tegula.runtime import threads

_KEYS_WORTH_SPLITTING = 256
_MAX_PARTS = 32


def _partial(
    options: Options, q: ct.Array, k: ct.Array, v: ct.Array, index: Any, shape: Any, part: Any, parts: Any
) -> tuple[ct.Tile, ct.Tile, ct.Tile]:
    """The weighted values, peak score and total weight over one share of the keys."""
    (batch, shared, query), (group, count, piece, size, value_size) = index, shape
    ct.require(q.shape[1] % group == 0)
    working, pieces = activations.working_dtype(q.dtype), count // piece
    keys, values = keys_and_values(options, q, k, v, batch, shared, shape[2:])
    position = query + keys.length - q.shape[2]
    slopes = None if options.alibi is None else ct.load(options.alibi, shared, group)[:, None]
    rows = loading.matrix(q, (batch, shared, query, 0), (group, size), (1, 3))
    rows = loading.kept(rows.astype(working) * (options.scale * LOG2_E).astype(working))

    peak, total = ct.full((group, 1), -math.inf, working), ct.zeros((group, 1), working)
    weighted = ct.zeros((group, value_size), working)
    start, stop = softmax.visible_tiles(options, position, position, keys.length, count)
    share = ct.cdiv(max(stop - start, 0), parts)
    for turn in range(start + part * share, min(stop, start + (part + 1) * share)):
        scores = ct.zeros((group, count), working)
        for place in range(keys.pieces_in(turn, count)):
            values.prefetch_piece(turn * pieces + place)
            columns = keys.load_piece(turn * pieces + place).astype(working).transpose()
            scores = ct.insert(scores, (0, place), ct.mma(rows, columns, ct.zeros((group, piece), working)))
        mask = options.mask
        if mask is not None:
            mask = loading.matrix(mask, (batch, shared, query, turn), (group, count), (1, 3))
        places = turn * count + ct.arange(count, dtype=ct.int32)[None, :]
        scores = softmax.adjusted(options, scores, places, position, keys.length, slopes, mask)
        weights, decay, peak, total = softmax.weigh(scores, peak, total, 1)
        weighted *= decay
        for place in range(keys.pieces_in(turn, count)):
            keys.prefetch_piece((turn + 1) * pieces + place)
            own = ct.extract(weights, (0, place), (group, piece))
            weighted = ct.mma(own, values.load_piece(turn * pieces + place).astype(working), weighted)
    return weighted, peak, total


@ct.kernel
def _whole(
    out: ct.Partition,
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    settings: ct.ScalarFloat64[Any],
    shape: ct.Constant[Any],
) -> None:
    weighted, _, total = _partial(Options(*settings), q, k, v, out.index[:3], shape, 0, 1)
    out.store(softmax.normalized(weighted, total).astype(out.dtype).reshape(out.tile_shape))


@ct.kernel
def _split(
    sums: ct.Partition,
    weights: ct.Partition,
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    settings: ct.ScalarFloat64[Any],
    shape: ct.Constant[Any],
) -> None:
    weighted, peak, total = _partial(
        Options(*settings), q, k, v, sums.index[:3], shape, sums.index[3], sums.shape[3]
    )
    sums.store(weighted.reshape(sums.tile_shape))
    weights.store(ct.cat((peak, total), 1).reshape(weights.tile_shape))


@ct.kernel
def _join(out: ct.Partition, sums: ct.Array, weights: ct.Array) -> None:
    row, size = out.index[:3], out.tile_shape[3]
    peak, total = ct.full((1, 1), -math.inf, sums.dtype), ct.zeros((1, 1), sums.dtype)
    weighted = ct.zeros((1, size), sums.dtype)
    for part in range(sums.shape[3]):
        own_peak = ct.load(weights, (*row, part, 0), ()).reshape((1, 1))
        share, decay, peak, _ = softmax.weigh(own_peak, peak, total, 1)
        total = total * decay + share * ct.load(weights, (*row, part, 1), ())
        weighted = weighted * decay + share * ct.load(sums, (*row, part, 0), (1, 1, 1, 1, size)).reshape(
            (1, size)
        )
    out.store(softmax.normalized(weighted, total).astype(out.dtype))


def _configs(call: Call) -> list[dict[str, Any]]:
    """Enough parts that every thread gets the same number of blocks."""
    blocks, count = call.sizes["B"] * call.sizes["Hkv"] * call.sizes["Sq"], threads.get_num_threads()
    even = 1 if blocks >= 8 * count else count // math.gcd(blocks, count)
    parts = max(1, min(even, call.sizes["Sk"] // _KEYS_WORTH_SPLITTING, _MAX_PARTS))
    return [
        {"parts": each, "keys": 64, "piece": piece} for each in dict.fromkeys((parts, 1)) for piece in (8, 16)
    ]


@paged.register_both(
    "tile_decode",
    efficiency=lambda call, platform: 0.5 if call.regime == "decode" else 0.3,
    regimes=["decode"],
    configs=_configs,
    precision=tile_kernel.float32_rounding(invariant=False, bound=2e-5),
)
def _run(
    q: Array, k: Array, v: Array, *, out: Array, parts: int, keys: int, piece: int, **options: Any
) -> None:
    group, size = q.shape[1] // k.shape[1], out.shape[3]
    shape = group, keys, piece_for(k, options.get("table"), piece), q.shape[3], size
    inputs = q, k, v, softmax.options_for(q, k, **options), shape
    if parts == 1:
        _whole(ct.partition(out, (1, group, 1, size)), *inputs)
        return
    working = np.float64 if q.dtype == np.float64 else np.float32
    sums, weights = (np.empty((*q.shape[:3], parts, width), working) for width in (size, 2))
    _split(ct.partition(sums, (1, group, 1, 1, size)), ct.partition(weights, (1, group, 1, 1, 2)), *inputs)
    _join(ct.partition(out, (1, 1, 1, size)), sums, weights)
