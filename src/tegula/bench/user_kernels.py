"""Kernels as a cuTile user would write them, with no knowledge of the back end."""

import math

import tegula.tile as ct


@ct.kernel
def add(a: ct.Array, b: ct.Array, c: ct.Array, size: ct.Constant[int]) -> None:
    block = ct.bid(0)
    ct.store(c, block, ct.load(a, block, size) + ct.load(b, block, size))


@ct.kernel
def matmul(
    a: ct.Array,
    b: ct.Array,
    c: ct.Array,
    tile: ct.Constant[tuple[int, int, int]],
    checked: ct.Constant[bool] = True,
) -> None:
    (height, width, depth), row, column = tile, ct.bid(0), ct.bid(1)
    total = ct.zeros((height, width), ct.float32)
    for turn in range(ct.num_tiles(a, 1, (height, depth))):
        left = ct.load(a, (row, turn), (height, depth), check_bounds=checked)
        right = ct.load(b, (turn, column), (depth, width), check_bounds=checked)
        total = ct.mma(left, right, total)
    ct.store(c, (row, column), total, check_bounds=checked)


@ct.kernel
def attention(
    q: ct.Array, k: ct.Array, v: ct.Array, out: ct.Array, size: ct.Constant[int], checked: ct.Constant[bool]
) -> None:
    """Causal, for `[heads, tokens, size]` in tiles of 64 tokens."""
    head, block = ct.bid(0), ct.bid(1)

    def rows(array: ct.Array, place: ct.Tile | int) -> ct.Tile:
        return ct.load(array, (head, place, 0), (1, 64, size), check_bounds=checked).reshape((64, size))

    queries, places = rows(q, block) * size**-0.5, ct.arange(64, dtype=ct.int32)
    peak, total = ct.full((64, 1), -math.inf, ct.float32), ct.zeros((64, 1), ct.float32)
    weighted = ct.zeros((64, size), ct.float32)
    for turn in range(block + 1):
        scores = queries @ rows(k, turn).transpose()
        scores = ct.where(block * 64 + places[:, None] >= turn * 64 + places[None, :], scores, -math.inf)
        higher = max(peak, ct.max(scores, 1, keepdims=True))
        weights, decay = ct.exp(scores - higher), ct.exp(peak - higher)
        total, peak = total * decay + ct.sum(weights, 1, keepdims=True), higher
        weighted = ct.mma(weights, rows(v, turn), weighted * decay)
    ct.store(out, (head, block, 0), (weighted / total)[None], check_bounds=checked)
