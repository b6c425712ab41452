"""Attention, in an order of operations that is fixed by each key's position alone.

Keys come in blocks, with one in each lane, and blocks in segments. Each segment has an online softmax of its
own, and the segments are merged from first to last. A block or a segment that a query cannot see leaves its
sums exactly as they were. So nothing depends on which other queries share its tile, or on which thread takes
which segment: for a short tile each segment's sums are stored, and a second launch merges them.

Queries and results are `[B, S, H, size]`. A packed batch is one row of that.
"""

import math
from typing import Any, NamedTuple

import tegula.tile as ct
from tegula.ops import activations, loading, packing, summation
from tegula.ops.attention import in_place, softmax
from tegula.ops.attention.blocks import AttentionShape, KeyBlocks
from tegula.ops.attention.contract import DECODE_QUERIES
from tegula.ops.attention.softmax import LOG2_E, ScoreOptions
from tegula.ops.summation import Tiles

_PLAIN_SEGMENTS = 64


class Sums(NamedTuple):
    """The total weight and the weighted values, relative to `peak`."""

    peak: ct.Tile
    total: ct.Tile
    weighted: ct.Tile
    lost_total: ct.Tile
    lost_weighted: ct.Tile
    """What rounding has taken from those."""

    def merged(self, segment: Any, peak: ct.Tile, *sums: ct.Tile) -> "Sums":
        """Keeping what is lost takes several passes, and the first segments are too few to need it."""
        settled: tuple[ct.Tile, ...]
        lost: tuple[ct.Tile, ...]
        higher, settled, lost = max(self.peak, peak), self[1:3], self[3:]
        old, new = (ct.materialize(softmax.exponentials(each, higher)) for each in (self.peak, peak))
        if segment < _PLAIN_SEGMENTS:
            settled = tuple([ct.fma(x, new, before * old) for x, before in zip(sums, settled, strict=True)])
        if segment >= _PLAIN_SEGMENTS:
            recent = tuple([ct.fma(x, new, before * old) for x, before in zip(sums, lost, strict=True)])
            settled, lost = summation.moved(tuple([x * old for x in settled]), recent)
        return Sums(higher, *settled, *lost)


def _no_sums(rows: tuple[int, ...], size: int, dtype: ct.DType) -> Sums:
    zeros = ct.zeros((*rows, 1), dtype), ct.zeros((*rows, size), dtype)
    return Sums(ct.full((*rows, 1), -math.inf, dtype), *zeros, *zeros)


def _of_unit(whole: ct.Tile, unit: Any) -> ct.Tile:
    """Where a tile has several units, they are its first axis."""
    if whole.ndim == 2:
        return whole
    return ct.extract(whole, (unit, 0, 0), (1, *whole.shape[1:])).reshape(whole.shape[1:])


def _with_unit(whole: ct.Tile, unit: Any, part: ct.Tile) -> ct.Tile:
    return part if whole.ndim == 2 else ct.insert(whole, (unit, 0, 0), part[None])


class QueryTile(NamedTuple):
    """The tokens `begin:end` of a row of the batch, which belong to one sequence, for one group of heads."""

    batch: Any
    sequence: Any
    group: Any
    begin: Any
    end: Any
    position: Any
    """That of the first."""
    length: Any

    def part(self, number: Any, tokens: int) -> "QueryTile":
        skipped = number * tokens
        begin = self.begin + skipped
        return QueryTile(
            *self[:3], begin, min(begin + tokens, self.end), self.position + skipped, self.length
        )

    def with_group(self, group: Any) -> "QueryTile":
        return QueryTile(self.batch, self.sequence, group, self.begin, self.end, self.position, self.length)

    def visible(self, options: ScoreOptions, keys: int) -> tuple[Any, Any]:
        last = self.position + self.end - self.begin - 1
        return softmax.visible_tiles(options, self.position, last, self.length, keys)

    def sees_all(self, options: ScoreOptions, start: Any, stop: Any) -> Any:
        """Whether every query sees all of those keys."""
        end = self.length if options.right is None else min(self.length, self.position + options.right + 1)
        last = self.position + self.end - self.begin - 1
        return stop <= end if options.left is None else (stop <= end) & (start >= last - options.left)

    def by_head(self, array: ct.Array, height: int, heads: int) -> ct.Tile:
        """A number for each head, as one for each row."""
        return ct.broadcast_to(ct.load(array, self.group, heads)[None], (height // heads, heads)).reshape(
            (height, 1)
        )

    def store(self, array: ct.Array, rows: ct.Tile, heads: int, batch: Any, column: int = 0) -> None:
        shape, own = (1, rows.shape[0] // heads, heads, rows.shape[1]), array.slice(1, self.begin, self.end)
        ct.store(own, (batch, 0, self.group, column), rows.astype(array.dtype).reshape(shape))


class SegmentSums(NamedTuple):
    """The sums of each segment for each row of the batch, where a tile is split into `parts`."""

    weighted: ct.Array
    """`[segments * B, S, H, size]`"""
    weights: ct.Array
    """Likewise, with the peak and the total."""
    segments: Any
    parts: Any
    blocks: Any
    """So many for each tile keep the device busy."""

    def splits(self, tile: QueryTile, shape: AttentionShape) -> Any:
        segments = ct.cdiv(tile.length, shape.keys * shape.period)
        is_short = tile.end - tile.begin <= max(shape.tokens, DECODE_QUERIES)
        return is_short & (self.parts > 1) & (segments > 1) & (segments <= self.segments)

    def keep(
        self, unit: QueryTile, rows: Any, heads: int, peak: ct.Tile, total: ct.Tile, weighted: ct.Tile
    ) -> None:
        unit.store(self.weighted, weighted, heads, rows + unit.batch)
        for column, each in enumerate((peak, total)):
            unit.store(self.weights, each, heads, rows + unit.batch, column)


class Share(NamedTuple):
    """What a block takes of its tile: one of the `parts` of the segments, for so many groups of heads."""

    stored: Any = None
    is_split: Any = False
    part: Any = 0
    parts: Any = 1
    heads: Any = 1


def _own_share(
    stored: SegmentSums, options: ScoreOptions, tile: QueryTile, groups: Any, shape: AttentionShape
) -> tuple[Any, Share]:
    """Gives the first group too. It is -1 for a spare block, and those are spread evenly over the grid."""
    is_split, (first, last) = stored.splits(tile, shape), tile.visible(options, shape.keys * shape.period)
    parts = ct.where(is_split, max(1, min(stored.parts, last - first)), 1)
    # A second token finds one head's segment still in the cache.
    heads = ct.where(tile.end - tile.begin <= (shape.few if shape.is_interleaved else 1), shape.neighbours, 1)
    if shape.neighbours > 1 and not shape.is_interleaved:
        while heads > 1 and (groups % heads > 0 or parts * groups < stored.blocks * heads):
            heads -= 1
    busy = groups // heads * parts
    number, rest = divmod(ct.bid(1).astype(ct.int64) * busy, ct.num_blocks(1))
    group, part = divmod(number.astype(ct.int32), parts)
    return ct.where(rest < busy, group * heads, -1), Share(stored, is_split, part, parts, heads)


def _own_tile(y: ct.Array, starts: Any, lengths: Any, keys: Any, tokens: Any) -> QueryTile:
    """Packed, sequence b's tiles are numbered from `starts[b] // tokens + b`. Some numbers stay empty."""
    if starts is None:
        batch, number = divmod(ct.bid(0), ct.cdiv(y.shape[1], tokens))
        sequence, begin, stop = batch, number * tokens, y.shape[1]
    else:
        batch, sequence, high = 0, ct.zeros((), ct.int32), lengths.shape[0]
        while high - sequence > 1:
            middle = (sequence + high) // 2
            if packing.entry(starts, middle) // tokens + middle <= ct.bid(0):
                sequence = middle
            else:
                high = middle
        start, stop = packing.entry(starts, sequence), packing.entry(starts, sequence + 1)
        begin = start + (ct.bid(0) - start // tokens - sequence) * tokens
    length = keys if lengths is None else packing.entry(lengths, sequence)
    return QueryTile(
        batch, sequence, ct.bid(1), begin, min(begin + tokens, stop), length - stop + begin, length
    )


def _finish(outputs: Any, options: ScoreOptions, tile: QueryTile, sums: Tiles, heads: int) -> None:
    (y, lse), (peak, total, weighted) = outputs, sums[:3]
    if options.sinks is not None:
        sinks = tile.by_head(options.sinks, peak.shape[0], heads)
        peak, total, weighted = softmax.with_sinks(sinks, peak, total, weighted)
    tile.store(y, softmax.normalized(weighted, total, options.empty), heads, tile.batch)
    if lse is not None and lse.shape[1] > 0:
        tile.store(lse, (peak + ct.log2(total)) * math.log(2), heads, tile.batch)


def _mask_of(mask: ct.Array, tile: QueryTile, block: Any, height: int, shape: AttentionShape) -> ct.Tile:
    heads, tokens = (1, 1) if shape.has_one_mask else (shape.heads, height // shape.heads)
    own, index = mask.slice(2, tile.begin, tile.end), (tile.batch, tile.group, 0, block)
    part = ct.load(own, index, (1, heads, tokens, shape.keys), padding_mode=ct.PaddingMode.ZERO)
    return part.permute((0, 2, 1, 3)).reshape((tokens * heads, shape.keys))


def _adjusted(
    options: ScoreOptions, scores: ct.Tile, tile: QueryTile, block: Any, shape: AttentionShape
) -> ct.Tile:
    (height, count), mask, slopes = scores.shape, options.mask, options.alibi

    def keys_and_positions() -> Tiles:
        tokens = ct.arange(height, dtype=ct.int32)[:, None] // shape.heads
        return block * count + ct.arange(count, dtype=ct.int32)[None, :], tile.position + tokens

    mask = None if mask is None else _mask_of(mask, tile, block, height, shape)
    keys, positions = keys_and_positions()
    slopes = None if slopes is None else tile.by_head(slopes, height, shape.heads)
    scores = softmax.biased(options, scores, keys - positions, slopes, mask)
    if not tile.sees_all(options, block * count, (block + 1) * count):
        keys, positions = keys_and_positions()
        scores = softmax.masked(options, scores, keys, positions, tile.length)
    return scores


def _queries(
    q: ct.Array, options: ScoreOptions, unit: QueryTile, tokens: int, shape: AttentionShape, part: Any = 0
) -> ct.Tile:
    own, extents = q.slice(1, unit.begin, unit.end), (1, tokens, shape.heads, shape.span)
    rows = ct.load(own, (unit.batch, 0, unit.group, part), extents, padding_mode=ct.PaddingMode.ZERO)
    working = activations.working_dtype(q.dtype)
    rows = rows if shape.terms else rows.astype(working) * (options.scale * LOG2_E).astype(working)
    return rows.reshape((tokens * shape.heads, shape.span))


def _weigh(
    blocks: KeyBlocks, options: ScoreOptions, unit: QueryTile, block: Any, scores: ct.Tile, sums: Tiles
) -> tuple[ct.Tile, ct.Tile, ct.Tile, ct.Tile]:
    """Gives the weights of the values, the new peak and total, and what is left of the weighted values.

    A new sum is materialized. Were it still to be read from all units' sums, inserting it would copy those.
    """
    if blocks.k_scale is not None:
        scores *= blocks.copy(blocks.k_scale, block, 1, scores.dtype, 1)
    scores = _adjusted(options, scores, unit, block, blocks.shape)
    weights, decay, peak, total = softmax.weigh(scores, sums[0], sums[1], 1)
    if blocks.v_scale is not None:
        weights = ct.materialize(weights * blocks.copy(blocks.v_scale, block, 1, scores.dtype, 1))
    return weights, ct.materialize(peak), ct.materialize(total), sums[2] * decay


def _attend_tile(
    outputs: Any,
    share: Share,
    q: ct.Array,
    blocks: KeyBlocks,
    options: ScoreOptions,
    tile: QueryTile,
    tokens: int,
) -> None:
    """Its units are runs of `tokens`, or for one token in place the neighbouring heads."""
    shape, working = blocks.shape, activations.working_dtype(q.dtype)
    is_in_place, height = tokens == 1 and shape.registers > 0, tokens * shape.heads
    most = shape.neighbours if is_in_place else shape.units if tokens > 1 else 1
    count = share.heads if is_in_place else ct.cdiv(tile.end - tile.begin, tokens)
    rows, count = ((most, height), count.astype(ct.int64)) if most > 1 else ((height,), 1)
    held, (start, stop) = q.dtype if shape.terms else working, tile.visible(options, shape.keys)

    def unit_at(number: Any) -> QueryTile:
        number = number.astype(ct.int32)
        return tile.with_group(tile.group + number) if is_in_place else tile.part(number, tokens)

    queries = ct.zeros((*rows, shape.span), held)
    for number in range(count):
        queries = _with_unit(queries, number, _queries(q, options, unit_at(number), tokens, shape))

    def following(head: Any, block: Any) -> tuple[KeyBlocks, Any]:
        """After a head's last block comes the next head's first."""
        is_last, after = block + 1 == stop, min(head + (count if is_in_place else 1), blocks.k.shape[2] - 1)
        return blocks.with_head(ct.where(is_last, after.astype(ct.int32), head)), ct.where(
            is_last, start, block + 1
        )

    def added_in_place(sums: Tiles, number: Any, block: Any) -> Tiles:
        own, (later, later_block) = blocks.with_head(blocks.head + number), following(blocks.head, block)
        if not shape.is_interleaved and number + 1 < count:
            later, later_block = blocks.with_head((own.head + 1).astype(ct.int32)), block
        soon = in_place.lookahead(later, later_block, number if shape.is_interleaved else 0)
        scores = in_place.scores(own, _of_unit(queries, number), block, soon)
        weights, peak, total, weighted = _weigh(own, options, unit_at(number), block, scores, sums)
        # So does a product as deep as a block: it sums from zero, and adds that last.
        return peak, total, ct.materialize(weighted + in_place.weighted(own, weights, block, soon))

    def added_from_copies(sums: Tiles, number: Any, block: Any, columns: Any, values: Any) -> Tiles:
        columns = blocks.copy(blocks.k, block, shape.span, held, 1) if columns is None else columns
        scores = ct.mma(_of_unit(queries, number), columns, ct.zeros((height, shape.keys), working))
        if shape.span < shape.size:
            for part in range(1, ct.cdiv(shape.size, shape.span)):
                columns = blocks.copy(blocks.k, block, shape.span, held, 1, part)
                scores = ct.mma(
                    ct.materialize(_queries(q, options, tile, tokens, shape, part)), columns, scores
                )
        scores = scores * (options.scale * LOG2_E).astype(working) if shape.terms else scores
        weights, peak, total, weighted = _weigh(blocks, options, unit_at(number), block, scores, sums)
        values = blocks.copy(blocks.v, block, shape.value_size, held, 0) if values is None else values
        for _ in ct.static_iter(range(max(shape.terms, 1))):
            term = weights.astype(held)
            weighted, weights = ct.mma(term, values, weighted), weights - term.astype(working)
        return peak, total, weighted

    def sees(unit: QueryTile, block: Any) -> Any:
        first, last = unit.visible(options, shape.keys)
        return (is_in_place or most == 1 or first <= block < last) and (
            not shape.skips_masked or ct.any(_mask_of(options.mask, unit, block, height, shape))
        )

    def sums_of(first: Any, last: Any) -> Tiles:
        """The peak, the total and the weighted values over some blocks."""
        sums: Tiles = _no_sums(rows, shape.value_size, working)[:3]
        for block in range(first, last):
            columns = values = None
            if most > 1 and not is_in_place:
                columns = blocks.copy(blocks.k, block, shape.span, held, 1)
                values = blocks.copy(blocks.v, block, shape.value_size, held, 0)
                blocks.prefetch(block + 1)
            for number in range(count):
                if sees(unit_at(number), block):
                    own = tuple([_of_unit(each, number) for each in sums])
                    if is_in_place:
                        own = added_in_place(own, number, block)
                    else:
                        own = added_from_copies(own, number, block, columns, values)
                    sums = tuple([_with_unit(x, number, part) for x, part in zip(sums, own, strict=True)])
        return sums

    if shape.is_short:
        sums = sums_of(start, stop)
    else:
        sums, (first, last) = (
            _no_sums(rows, shape.value_size, working),
            summation.runs(start, stop, shape.period),
        )
        bounds = [first + (share.part + at) * max(last - first, 0) // share.parts for at in range(2)]
        for segment in range(*bounds):
            own = sums_of(max(start, segment * shape.period), min(stop, (segment + 1) * shape.period))
            if share.is_split:
                for number in range(count):
                    parts = [_of_unit(each, number) for each in own]
                    share.stored.keep(unit_at(number), segment * q.shape[0], shape.heads, *parts)
            else:
                sums = sums.merged(segment, *own)
    if not share.is_split:
        for number in range(count):
            _finish(
                outputs, options, unit_at(number), tuple([_of_unit(x, number) for x in sums[:3]]), shape.heads
            )


def _require_results(outputs: Any, scratch: Any, shape: AttentionShape) -> None:
    y = outputs[0]
    ct.require(y.shape[2] % shape.heads == 0)
    if shape.value_size > in_place.LANES or shape.registers:
        ct.require(y.shape[3] == shape.value_size)
    if outputs[1] is not None:
        ct.require(outputs[1].shape[2] == y.shape[2])
    if scratch is not None:
        for array, width in zip(scratch[:2], (shape.value_size, 2), strict=True):
            ct.require((array.shape[2] == y.shape[2]) & (array.shape[3] == width))


@ct.kernel
def attend(
    outputs: Any,
    scratch: Any,
    q: ct.Array,
    cache: Any,
    starts: ct.Unspecialized[ct.Array | None],
    key_starts: ct.Unspecialized[ct.Array | None],
    tokens: ct.Tile,
    settings: ct.Unspecialized[ct.ScalarFloat64[Any]],
    constants: ct.Constant[Any],
) -> None:
    """The grid is tiles of `tokens`, then their parts and groups of heads."""
    options, shape, (k, v, _, _) = ScoreOptions(*settings), AttentionShape(*constants), cache
    _require_results(outputs, scratch, shape)
    ct.require((q.shape[2] == outputs[0].shape[2]) & (q.shape[3] == shape.size) & (k.shape[3] == shape.size))
    if shape.value_size > in_place.LANES or shape.registers:
        ct.require(v.shape[3] == shape.value_size)
    if options.table is not None:
        ct.require((k.shape[1] % shape.piece == 0) & (v.shape[1] == k.shape[1]))
    if shape.has_mask_rows:
        ct.require(ct.Tile(options.mask.steps[3]) == 1)
    if shape.page:
        known = k.shape[1], ct.Tile(k.steps[3 if shape.is_transposed else 1]), ct.Tile(v.steps[1])
        for size, constant in zip(known, shape.page, strict=True):
            ct.require(size == constant)
    tile, share = _own_tile(outputs[0], starts, options.lengths, k.shape[1], tokens), Share()
    if tile.begin >= tile.end:
        return
    if scratch is not None:
        group, share = _own_share(SegmentSums(*scratch), options, tile, q.shape[2] // shape.heads, shape)
        if group < 0:
            return
        tile = tile.with_group(group)
    sequence = tile.sequence
    if key_starts is not None:
        offset, sequence = packing.entry(key_starts, sequence), 0
        cache = [None if x is None else x.slice(1, offset, offset + tile.length) for x in cache]
    head = tile.group * shape.heads // (q.shape[2] // k.shape[2])
    first = 0 if options.left is None else max(tile.position - options.left, 0)
    fields: list[Any] = [*cache, options.table, sequence, head, first, tile.length, shape]
    if shape.tokens == 1 or (shape.few and tile.end - tile.begin <= shape.few):
        for number in range(tile.end - tile.begin):
            _attend_tile(outputs, share, q, KeyBlocks(*fields), options, tile.part(number, 1), 1)
    else:
        _attend_tile(outputs, share, q, KeyBlocks(*fields), options, tile, shape.tokens)


@ct.kernel
def merge(
    outputs: Any,
    scratch: Any,
    starts: ct.Unspecialized[ct.Array | None],
    sizes: tuple[ct.Tile, ct.Tile],
    settings: ct.Unspecialized[ct.ScalarFloat64[Any]],
    constants: ct.Constant[Any],
) -> None:
    """`sizes` is the keys of a sequence that has no length, and the tokens of a tile."""
    options, stored, shape = ScoreOptions(*settings), SegmentSums(*scratch), AttentionShape(*constants)
    _require_results(outputs, scratch, shape)
    tile = _own_tile(outputs[0], starts, options.lengths, *sizes)
    if stored.splits(tile, shape):
        for number in range(tile.end - tile.begin):
            token, sums = (
                tile.part(number, 1),
                _no_sums((shape.heads,), shape.value_size, stored.weights.dtype),
            )
            for segment in range(*token.visible(options, shape.keys * shape.period)):
                place = segment * outputs[0].shape[0] + tile.batch, token.begin, tile.group
                parts = (stored.weights, 0, 1), (stored.weights, 1, 1), (stored.weighted, 0, shape.value_size)
                sums = sums.merged(
                    segment,
                    *[
                        loading.matrix(x, (*place, at), (shape.heads, width), (2, 3))
                        for x, at, width in parts
                    ],
                )
            _finish(outputs, options, token, sums, shape.heads)
