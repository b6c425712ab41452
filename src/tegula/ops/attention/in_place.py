"""The two products of a few queries with a block that is read where it lies, as memory delivers it.

Each element is one chain of multiply-adds from zero, in the order of the features or of the keys. So it has
the bits that a product with a copy of the block has.

A core tracks only some twenty cache misses at once, and reads several streams faster than one. So a product
goes in short steps, and each step asks for a little of every piece of the next block's keys and values.
"""

import math
from typing import Any, NamedTuple

import tegula.tile as ct
from tegula.ops import loading
from tegula.ops.attention.blocks import KeyBlocks

STEP = 4
"""The features or keys in a step."""
LANES = 16
_MOST_DOT_PRODUCT_ROWS, _STEP_BYTES, _TRANSPOSED_KEYS = 4, 1024, 8


class NextBlock(NamedTuple):
    """The block that is read next, as the page and the index of each piece.

    Interleaved heads fetch theirs together, in the order of memory. Each takes its `turn`.
    """

    blocks: KeyBlocks
    places: list[Any]
    turn: Any

    def _share(self, array: ct.Array, size: int, share: Any, shares: int) -> None:
        piece, heads = (
            self.blocks.shape.piece,
            self.blocks.shape.neighbours if self.blocks.shape.is_interleaved else 1,
        )
        down = math.gcd(piece, heads * shares)
        across = math.gcd(heads, heads * shares // down)
        cuts = heads * shares // down // across
        row, column = divmod(self.turn * shares + share, across * cuts)
        head = self.blocks.head // (heads // across) + column // cuts
        for page, index in self.places:
            place = page, index * down + row, head, column % cuts
            ct.prefetch(array, place, (1, piece // down, heads // across, -(-size // cuts)))

    def advance(self, half: int, step: Any, steps: int) -> None:
        """Each product asks for one half."""
        (k, v, *_, shape), share = self.blocks, half * steps + step.astype(ct.int64)
        if shape.is_transposed:
            features = -(-shape.size // (2 * steps))
            part = share * -(-shape.size // features) // (2 * steps)
            for page, index in self.places:
                ct.prefetch(k, (page, index, self.blocks.head, part), (1, shape.piece, 1, features))
        else:
            self._share(k, shape.size, share, 2 * steps)
        self._share(v, shape.value_size, share, 2 * steps)


def lookahead(blocks: KeyBlocks, block: Any, turn: Any) -> NextBlock:
    places = [(page, index.astype(ct.int64)) for page, index, _ in blocks.places(block)]
    for scales in [x for x in (blocks.k_scale, blocks.v_scale) if x is not None]:
        for page, index in places:
            ct.prefetch(scales, (page, index, blocks.head), (1, blocks.shape.piece, 1))
    return NextBlock(blocks, places, turn)


def _strip_width(height: int, size: int, registers: int) -> int:
    """So many of each row's `size` sums stay in registers."""
    most = max(LANES, registers // min(height, 8))
    return max([each for each in range(LANES, most + 1, LANES) if size % each == 0] or [size])


def scores(blocks: KeyBlocks, queries: ct.Tile, block: Any, soon: NextBlock) -> ct.Tile:
    """The scores of keys that do not exist are anything."""
    shape, height = blocks.shape, queries.shape[0]
    if not shape.is_transposed:
        return _scores_of_rows(blocks, queries, block, soon)
    width = _strip_width(height, shape.keys, shape.registers)
    count, steps = min(width, shape.piece), shape.size // STEP

    def added(total: ct.Tile, place: Any, step: Any) -> ct.Tile:
        keys = loading.matrix(blocks.k, (*place[:2], blocks.head, step), (count, STEP), (1, 3))
        own = ct.extract(queries, (0, step), (height, STEP))
        return ct.mma(own, keys.astype(total.dtype).transpose(), total)

    whole = ct.zeros((height, shape.keys), queries.dtype)
    for strip in range(shape.keys // width):
        first = block * shape.keys + strip * width
        places = [blocks.place(first + at, count) for at in range(0, width, count)]
        sums = [ct.zeros((height, count), queries.dtype) for _ in places]
        for step in range(steps):
            sums = [added(total, place, step) for total, place in zip(sums, places, strict=True)]
            soon.advance(0, strip * steps + step, shape.keys // width * steps)
        whole = ct.insert(whole, (0, strip), ct.cat(sums, 1) if len(sums) > 1 else sums[0])
    return whole


def _scores_of_rows(blocks: KeyBlocks, queries: ct.Tile, block: Any, soon: NextBlock) -> ct.Tile:
    """Dot products sum across lanes, which is another order. Else the keys are transposed first."""
    shape, height, start = blocks.shape, queries.shape[0], block * blocks.shape.keys
    is_dot = not shape.is_invariant and height <= _MOST_DOT_PRODUCT_ROWS
    fitting = max(2, _STEP_BYTES // (shape.size * blocks.k.dtype.itemsize))
    count = min(1 << fitting.bit_length() - 1, _TRANSPOSED_KEYS) if is_dot else _TRANSPOSED_KEYS
    whole, steps = (
        ct.zeros((height if is_dot else shape.size, shape.keys), queries.dtype),
        shape.piece // count,
    )
    for at in range(min(shape.keys // shape.piece, ct.cdiv(blocks.length - start, shape.piece))):
        page, index, existing = blocks.place(start + at * shape.piece, shape.piece)
        for step in range(min(steps, ct.cdiv(existing, count) - index * steps)):
            rows = loading.matrix(
                blocks.k, (page, index * steps + step, blocks.head, 0), (count, shape.size), (1, 3)
            )
            part = rows.astype(queries.dtype).transpose()
            part = ct.mma(queries, part, ct.zeros((height, count), queries.dtype)) if is_dot else part
            whole = ct.insert(whole, (0, at * steps + step), part)
            soon.advance(0, at * steps + step, shape.keys // count)
    return whole if is_dot else ct.mma(queries, whole, ct.zeros((height, shape.keys), queries.dtype))


def weighted(blocks: KeyBlocks, weights: ct.Tile, block: Any, soon: NextBlock) -> ct.Tile:
    shape, height, start = blocks.shape, weights.shape[0], block * blocks.shape.keys
    width = _strip_width(height, shape.value_size, shape.registers)
    pieces, strips, steps = shape.keys // shape.piece, shape.value_size // width, shape.piece // STEP
    whole = ct.zeros((height, shape.value_size), weights.dtype)

    def added(total: ct.Tile, array: ct.Array, at: Any, strip: Any, step: Any, is_whole: bool) -> ct.Tile:
        index, zero = (0, step, 0, strip), ct.PaddingMode.ZERO
        values = ct.load(array, index, (1, STEP, 1, width), padding_mode=zero, check_bounds=not is_whole)
        own = ct.extract(weights, (0, at * steps + step), (height, STEP))
        return ct.mma(own, values.reshape((STEP, width)).astype(total.dtype), total)

    for at in range(min(pieces, ct.cdiv(blocks.length - start, shape.piece))):
        page, index, existing = blocks.place(start + at * shape.piece, shape.piece)
        own = blocks.v.slice(0, page, page + 1).slice(2, blocks.head, blocks.head + 1)
        own = own.slice(1, index * shape.piece, min(existing, (index + 1) * shape.piece))
        for strip in range(strips):
            total = ct.extract(whole, (0, strip), (height, width)) + 0  # A copy can stay in registers.
            for step in range(own.shape[1].astype(ct.int64) // STEP):
                total = added(total, own, at, strip, step, True)
                soon.advance(1, (at * strips + strip) * steps + step, pieces * strips * steps)
            if own.shape[1] % STEP:
                total = added(total, own, at, strip, own.shape[1] // STEP, False)
            whole = ct.insert(whole, (0, strip), total)
    return whole
