"""Attention for many queries. The score matrix exists only one tile at a time.

Everything is transposed, with a query in each lane. Keys and values are then the left operands, which
are read where they lie, and the softmax runs down columns with no sums across lanes.
"""

import math
from typing import Any

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.ops import activations, tile_kernel
from tegula.ops.attention import softmax
from tegula.ops.attention.contract import FEATURES, attention
from tegula.ops.attention.softmax import LOG2_E, Options

_TRANSPOSED = (0, 1, 3, 2)


@ct.kernel
def _attend(
    out: ct.Partition,
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    settings: ct.ScalarFloat64[Any],
    size: ct.Constant[int],
    keys: ct.Constant[int],
) -> None:
    options, working = Options(*settings), activations.working_dtype(out.dtype)
    (batch, head, block, _), (_, _, queries, value_size) = out.index, out.tile_shape
    ct.require((q.shape[3] == size) & (k.shape[3] == size) & (v.shape[3] == value_size))
    shared = head // (q.shape[1] // k.shape[1])
    length = softmax.valid_length(options, k, batch)
    k, v = k.slice(2, 0, length), v.slice(2, 0, length)
    first = block * queries + length - q.shape[2]
    positions = first + ct.arange(queries, dtype=ct.int32)[None, :]
    slope = None if options.alibi is None else ct.load(options.alibi, head, ())
    columns = ct.load(q, (batch, head, 0, block), (1, 1, size, queries), order=_TRANSPOSED).reshape(
        (size, queries)
    )
    columns = columns.astype(working) * (options.scale * LOG2_E).astype(working)

    peak, total = ct.full((1, queries), -math.inf, working), ct.zeros((1, queries), working)
    weighted = ct.zeros((value_size, queries), working)
    start, stop = softmax.visible_tiles(options, first, first + queries - 1, length, keys)
    for turn in range(start, stop):
        rows = ct.load(k, (batch, shared, turn, 0), (1, 1, keys, size)).reshape((keys, size))
        scores = ct.mma(rows.astype(working), columns, ct.zeros((keys, queries), working))
        mask = None
        if options.mask is not None:
            mask = ct.load(options.mask, (batch, head, turn, block), (1, 1, keys, queries), order=_TRANSPOSED)
            mask = mask.reshape((keys, queries))
        places = turn * keys + ct.arange(keys, dtype=ct.int32)[:, None]
        scores = softmax.adjusted(options, scores, places, positions, length, slope, mask)
        weights, decay, peak, total = softmax.weigh(scores, peak, total, 0)
        values = ct.load(v, (batch, shared, turn, 0), (1, 1, keys, value_size)).reshape((keys, value_size))
        weighted = ct.mma(values.astype(working).transpose(), weights, weighted * decay)
    out.store(softmax.normalized(weighted, total).astype(out.dtype).transpose())


@tile_kernel.register(
    attention,
    "tile_prompt",
    efficiency=lambda call, platform: 0.75 * min(1, max(1, call.sizes["Sq"]) / 32),
    features=FEATURES,
    regimes=["prompt"],
    configs=lambda call: [
        {"queries": 32, "keys": 96},
        {"queries": 64, "keys": 96},
        {"queries": 16, "keys": 96},
    ],
    precision=tile_kernel.float32_rounding(invariant=True, bound=2e-5),
)
def _run(q: Array, k: Array, v: Array, *, out: Array, queries: int, keys: int, **options: Any) -> None:
    _attend(
        ct.partition(out, (1, 1, queries, out.shape[3])),
        q,
        k,
        v,
        softmax.options_for(q, k, **options),
        q.shape[3],
        keys,
    )
