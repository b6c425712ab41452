"""Attention on Triton's GPUs, with a query in each row and only the tiles at a mask's edge masked.

A block's rows are some queries of some heads that share their keys: many queries of one head for a prompt,
and a whole group of heads for decoding, where the keys are also split into parts so as to fill the device.

Tensor cores multiply only halves, so the softmax's weights enter as the sum of `terms` halves: two keep
float32's accuracy, nearly, and one is faster. With none, all is float32.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Code, Platform, Precision
from tegula.ops import gpu, summation, views
from tegula.ops.attention import paged, softmax
from tegula.ops.attention.softmax import LOG2_E, ScoreOptions
from tegula.ops.contracts import HALVES, UP_TO_FLOAT32
from tegula.ops.summation import Tiles
from tegula.ops.views import temporary
from tegula.tile.options import prefer

# Weights are 2^14 times too large, so that a small one keeps its bits in float16.
_HEADROOM = 14
_LEAST_ROWS, _LARGEST_HEAD = 16, 256
_LEAST_PART, _MOST_PARTS, _BLOCKS_A_CORE = 256, 64, 2


class _Shape(NamedTuple):
    heads: int
    queries: int
    keys: int
    size: int
    value_size: int
    page_size: int
    terms: int
    period: int
    is_scaled_late: bool
    """Whether the scores stay as the product gave them until their peak is subtracted."""
    warps: int
    stages: int


def _numbers(count: int, axis: int) -> ct.Tile:
    numbers = ct.arange(count, dtype=ct.int32)
    return numbers[None, :] if axis else numbers[:, None]


class _Block(NamedTuple):
    options: ScoreOptions
    shape: _Shape
    batch: Any
    key_head: Any
    heads: Any
    queries: ct.Tile
    """Both have one for each row. A spare row has a query past the last."""
    length: ct.Tile
    offset: ct.Tile
    """From a query's number to its position."""

    def rows_of(self, array: ct.Array, columns: ct.Tile) -> ct.Tile:
        return ct.gather(array, (self.batch, self.heads, self.queries, columns))

    def tile_of(self, array: ct.Array, size: int, number: Any, is_edge: bool) -> ct.Tile:
        """Keys or values. The length and the pages are clamped to the arrays, so nothing is checked."""
        count, table = self.shape.keys, self.options.table
        if table is None and not is_edge:
            index = self.batch, self.key_head, number, 0
            return ct.load(array, index, (1, 1, count, size), check_bounds=False).reshape((count, size))
        places, page = number * count + _numbers(count, 0), self.batch
        inside = places < self.length if is_edge else None
        if table is not None:
            page = ct.gather(
                table, (self.batch, places // self.shape.page_size), mask=inside, check_bounds=False
            )
            page, places = (
                max(0, min(page.astype(ct.int32), array.shape[0] - 1)),
                places % self.shape.page_size,
            )
        return ct.gather(
            array, (page, self.key_head, places, _numbers(size, 1)), mask=inside, check_bounds=False
        )

    def adjusted(self, scores: ct.Tile, number: Any, is_edge: bool) -> ct.Tile:
        options, places = self.options, number * self.shape.keys + _numbers(self.shape.keys, 1)
        if not self.shape.is_scaled_late:
            scores *= (options.scale * LOG2_E).astype(ct.float32)
        elif not is_edge:
            return scores
        slopes = None if options.alibi is None else ct.gather(options.alibi, self.heads)
        mask = None if options.mask is None else self.rows_of(options.mask, places)
        return softmax.adjusted(
            options, scores, places, self.queries + self.offset, self.length, slopes, mask
        )

    def add(self, state: Tiles, q: ct.Tile, k: ct.Array, v: ct.Array, number: Any, is_edge: bool) -> Tiles:
        (peak, total, weighted), shape = state, self.shape
        keys = self.tile_of(k, shape.size, number, is_edge).astype(q.dtype)
        scores = ct.mma(q, keys.transpose(), ct.zeros((q.shape[0], shape.keys), ct.float32))
        scores = self.adjusted(scores, number, is_edge)
        higher = max(peak, softmax.highest(scores, 1))
        weights, decay = self.exponentials(scores, higher, _HEADROOM), self.exponentials(peak, higher, 0)
        total, weighted = ct.fma(total, decay, ct.sum(weights, 1, keepdims=True)), weighted * decay
        values = self.tile_of(v, shape.value_size, number, is_edge).astype(q.dtype)
        for _ in ct.static_iter(range(max(shape.terms, 1))):
            term = weights.astype(q.dtype)
            weighted, weights = ct.mma(term, values, weighted), weights - term.astype(ct.float32)
        return higher, total, weighted

    @property
    def unit(self) -> Any:
        return (self.options.scale * LOG2_E).astype(ct.float32) if self.shape.is_scaled_late else 1.0

    def exponentials(self, scores: ct.Tile, peak: ct.Tile, more: int) -> ct.Tile:
        below = scores - ct.where(peak == -math.inf, 0, peak)
        return ct.exp2(ct.fma(below, self.unit, more), flush_to_zero=True)

    def attend(self, q: ct.Tile, k: ct.Array, v: ct.Array, tiles: Any, inner: Any) -> Tiles:
        """The peak and the sums over a range of tiles, of which those in `inner` need no mask."""
        (start, stop), period = tiles, self.shape.period
        first = min(max(inner[0], start), stop)
        last = max(min(inner[1], stop), first)
        totals = ct.zeros((q.shape[0], 1), ct.float32)
        state: Tiles = totals - math.inf, totals, ct.zeros((q.shape[0], self.shape.value_size), ct.float32)
        if period:
            for run in range(first, last, period):
                recent: Tiles = state[0], totals, ct.zeros(state[2].shape, ct.float32)
                for number in range(run, min(run + period, last)):
                    recent = self.add(recent, q, k, v, number, False)
                decay = self.exponentials(state[0], recent[0], 0)
                state = recent[0], ct.fma(state[1], decay, recent[1]), ct.fma(state[2], decay, recent[2])
        else:
            for number in range(first, last):
                state = self.add(state, q, k, v, number, False)
        for edge in range(start, stop - (last - first)):
            state = self.add(state, q, k, v, edge if edge < first else edge + last - first, True)
        return state


@ct.kernel
def _attend(
    out: ct.Array,
    weights: Any,
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    settings: ct.ScalarFloat64[Any],
    constants: ct.Constant[Any],
) -> None:
    """The grid is the batches and parts, the blocks of heads, and those of queries, the longest first."""
    options, shape = ScoreOptions(*settings), _Shape(*constants)
    prefer(num_warps=shape.warps, num_stages=shape.stages)
    ct.require((q.shape[3] == shape.size) & (k.shape[3] == shape.size) & (v.shape[3] == shape.value_size))
    parts, group = 1 if weights is None else weights.shape[3], q.shape[1] // max(1, k.shape[1])
    shares, teams = max(1, parts), max(1, ct.cdiv(group, shape.heads))
    batch, part, key_head, within = (
        ct.bid(0) // shares,
        ct.bid(0) % shares,
        ct.bid(1) // teams,
        ct.bid(1) % teams,
    )
    rows, first = _numbers(shape.heads * shape.queries, 0), (ct.num_blocks(2) - 1 - ct.bid(2)) * shape.queries
    members = within * shape.heads + (rows // shape.queries if shape.heads > 1 else 0)
    queries = ct.where(members < group, first + rows % shape.queries, q.shape[2])
    length = k.shape[2] * (1 if options.table is None else options.table.shape[1])
    if options.lengths is not None:
        length = max(0, min(ct.gather(options.lengths, batch).astype(length.dtype), length))
    block = _Block(
        options, shape, batch, key_head, key_head * group + members, queries, length, length - q.shape[2]
    )
    lowest, highest = first + block.offset, min(first + shape.queries, q.shape[2]) - 1 + block.offset
    start, stop = softmax.visible_tiles(options, lowest, highest, length, shape.keys)
    share = ct.cdiv(max(stop - start, 0), shares)
    inner = (
        0 if options.left is None else ct.cdiv(highest - options.left, shape.keys),
        (length if options.right is None else min(length, lowest + options.right + 1)) // shape.keys,
    )
    own = min(stop, start + part * share), min(stop, start + (part + 1) * share)
    peak, total, weighted = block.attend(block.rows_of(q, _numbers(shape.size, 1)), k, v, own, inner)
    place, columns = (batch, block.heads, queries), _numbers(shape.value_size, 1)
    if weights is None:
        sinks = None if options.sinks is None else ct.gather(options.sinks, block.heads)
        result = _finished(options, sinks, peak * block.unit, total, weighted)
        ct.scatter(out, (*place, columns), result.astype(out.dtype))
    else:
        ct.scatter(out, (*place, part, columns), weighted)
        ct.scatter(weights, (*place, part, 0), peak)
        ct.scatter(weights, (*place, part, 1), total)


def _finished(options: ScoreOptions, sinks: Any, peak: ct.Tile, total: ct.Tile, weighted: ct.Tile) -> ct.Tile:
    if sinks is not None:
        _, total, weighted = softmax.with_sinks(sinks, peak - _HEADROOM, total, weighted)
    return softmax.normalized(weighted, total, options.empty)


@ct.kernel
def _join(
    out: ct.Partition,
    sums: ct.Array,
    weights: ct.Array,
    settings: ct.ScalarFloat64[Any],
    parts: ct.Constant[int],
    is_scaled_late: ct.Constant[bool],
) -> None:
    options, row, numbers = ScoreOptions(*settings), out.index[:3], _numbers(parts, 0)
    unit = (options.scale * LOG2_E).astype(ct.float32) if is_scaled_late else 1.0
    peaks = ct.gather(weights, (*row, numbers, 0), padding_value=-math.inf)
    peak = softmax.highest(peaks, 0)
    shares = ct.exp2((peaks - ct.where(peak == -math.inf, 0, peak)) * unit, flush_to_zero=True)
    total = ct.sum(shares * ct.gather(weights, (*row, numbers, 1)), 0, keepdims=True)
    weighted = ct.sum(
        shares * ct.gather(sums, (*row, numbers, _numbers(out.tile_shape[3], 1))), 0, keepdims=True
    )
    sinks = None if options.sinks is None else ct.gather(options.sinks, row[1])
    out.store(_finished(options, sinks, peak * unit, total, weighted).astype(out.dtype))


def _run(
    q: Array,
    k: Array,
    v: Array,
    *,
    out: Array,
    heads: int,
    queries: int,
    keys: int,
    terms: int,
    parts: int = 1,
    warps: int = 4,
    stages: int = 3,
    **options: Any,
) -> None:
    settings, table = softmax.options_for(q, k, **options), options.get("table")
    chosen = ScoreOptions(*settings)
    is_late = (
        1e-30 < chosen.scale < 1e30
        and chosen.softcap is None
        and chosen.alibi is None
        and chosen.mask is None
    )
    most = k.shape[2] * (1 if table is None else table.shape[1])
    run = (summation.CHAIN, 16 * gpu.TENSOR_CORE_RUN, gpu.TENSOR_CORE_RUN // 2)[terms]
    sizes = q.shape[3], out.shape[3], 1 if table is None else k.shape[2]
    period = summation.period(keys, ct.cdiv(most, parts), run)
    shape = heads, queries, keys, *map(int, sizes), terms, period, is_late, warps, stages
    grid = (
        q.shape[0] * parts,
        k.shape[1] * ct.cdiv(q.shape[1] // k.shape[1], heads),
        ct.cdiv(q.shape[2], queries),
    )
    if parts == 1:
        ct.launch(None, grid, _attend, (out, None, q, k, v, settings, shape))
        return
    sums, weights = (temporary((*q.shape[:3], parts, size), np.float32, like=q) for size in (out.shape[3], 2))
    ct.launch(None, grid, _attend, (sums, weights, q, k, v, settings, shape))
    _join(
        ct.partition(out, (1, 1, 1, out.shape[3])),
        sums,
        weights,
        settings,
        views.power_of_two(parts),
        is_late,
    )


def _configs(terms: int, call: Call, platform: Platform) -> list[dict[str, Any]]:
    sizes, is_half = call.sizes, call.tensors["q"].itemsize == 2
    size, is_roomy = views.power_of_two(max(sizes["D"], sizes["Dv"], 16)), gpu.is_roomy(platform)
    if call.regime == "prompt":
        if size > 128 or not is_roomy:
            shapes = [(64, 64 if size <= 128 else 32, 4, 2)]
        else:
            shapes = [(128, 128 if terms == 1 and size == 128 else 64, 8, 3), (64, 64, 4, 3)]
            is_short = sizes["B"] * sizes["Hq"] * sizes["Sq"] < 128 * gpu.cores(platform) or sizes["Sq"] <= 64
            shapes = shapes[::-1] if is_short or terms == 2 else shapes
        names = ("queries", "keys", "warps", "stages")
        return [{"heads": 1, "terms": terms, **dict(zip(names, shape, strict=True))} for shape in shapes]
    queries = views.power_of_two(sizes["Sq"])
    heads = _LEAST_ROWS // queries
    blocks = sizes["B"] * sizes["Hkv"] * ct.cdiv(sizes["Hq"] // sizes["Hkv"], heads)
    wanted = _BLOCKS_A_CORE * gpu.cores(platform)
    counts = (1 << power for power in range(_MOST_PARTS.bit_length()))
    parts = max(n for n in counts if n == 1 or (blocks * n <= wanted and sizes["Sk"] >= n * _LEAST_PART))
    keys = max(16, min(128, 8192 // size // (1 if is_half else 2)))
    shared = {"heads": heads, "queries": queries, "keys": keys, "terms": terms if is_half else 0}
    return [shared | {"parts": each} for each in dict.fromkeys((parts, 1))]


def _refusal(call: Call, platform: Platform) -> tuple[str, str] | None:
    if max(call.sizes["D"], call.sizes["Dv"]) > _LARGEST_HEAD or not (call.sizes["D"] and call.sizes["Sk"]):
        return Code.DIMENSIONS, f"it takes heads of 1 to {_LARGEST_HEAD}, and at least one key"
    if call.regime == "prompt" and call.tensors["q"].itemsize > 2:
        return Code.DTYPE, "it takes a prompt only in halves"
    if platform.is_gpu and not gpu.has_tensor_cores(platform):
        return Code.PLATFORM, "it needs tensor cores"
    return None


paged.register_both(
    "tile_tensor_cores",
    efficiency=0.85,
    dtypes={"q": UP_TO_FLOAT32},
    accepts=_refusal,
    configs=functools.partial(_configs, 2),
    precision=dataclasses.replace(gpu.TENSOR_CORE_SUMS, notes="each softmax weight is a sum of two halves"),
    **gpu.TRITON_ONLY,
)(_run)
paged.register_both(
    "tile_half_weights",
    efficiency=lambda call, platform: 0.9 if platform.is_gpu else 0.01,
    dtypes={"q": HALVES},
    accepts=_refusal,
    configs=functools.partial(_configs, 1),
    precision=Precision(
        max_relative=4e-3,
        bit_stable=True,
        notes="softmax weights rounded to the inputs' dtype, for tensor cores",
    ),
    also_on={"triton": {}},
)(_run)
