"""Kernels as one writes them for a GPU in cuTile. Only the import line knows of Tegula."""

import numpy as np

import tegula.tile as ct

Size = ct.Constant[int]
ZERO = ct.PaddingMode.ZERO
LOG2_E = 1 / np.log(2)
BAND = 4


def banded(block, rows, columns):
    """Walks down bands of a few tile rows, so that neighbouring blocks share operands."""
    band, place = divmod(block, BAND * columns)
    height = min(BAND, rows - band * BAND)
    return band * BAND + place % height, place // height


@ct.kernel(num_ctas=ct.ByTarget(sm_100=2), occupancy=2)
def matmul(a, b, c, tm: Size, tn: Size, tk: Size):
    """Persistent: a grid of any size shares out the tiles."""
    rows, columns = ct.cdiv(c.shape[0], tm), ct.cdiv(c.shape[1], tn)
    operand = ct.tfloat32 if a.dtype == ct.float32 else a.dtype
    for block in range(ct.bid(0), rows * columns, ct.num_blocks(0)):
        row, column = banded(block, rows, columns)
        total = ct.full((tm, tn), 0, dtype=np.float32)
        for k in range(ct.num_tiles(a, axis=1, shape=(tm, tk))):
            left = ct.load(a, index=(row, k), shape=(tm, tk), padding_mode=ZERO, latency=3)
            right = ct.load(b, index=(k, column), shape=(tk, tn), padding_mode=ZERO, allow_tma=False)
            total = ct.mma(left.astype(operand), right.astype(operand), total)
        ct.store(c, index=(row, column), tile=ct.astype(total, c.dtype))


@ct.kernel
def transpose(x, y, tm: Size, tn: Size):
    tile = ct.load(x, index=(ct.bid(0), ct.bid(1)), shape=(tm, tn))
    ct.store(y, index=(ct.bid(1), ct.bid(0)), tile=ct.transpose(tile))


def centred(x, row, part, mean, tn):
    inside = part * tn + ct.arange(tn, dtype=ct.int32) < x.shape[1]
    return ct.where(inside, ct.load(x, (row, part), (1, tn), padding_mode=ZERO) - mean, 0)


@ct.kernel
def layer_norm(x, weight, bias, y, means, scales, eps: float, tn: Size):
    row, width, parts = ct.bid(0), x.shape[1], ct.num_tiles(x, 1, (1, tn))
    sums = squares = ct.zeros((1, tn), ct.float32)
    for part in range(parts):
        sums += ct.load(x, (row, part), (1, tn), padding_mode=ZERO)
    mean = ct.sum(sums, axis=1) / width
    for part in range(parts):
        squares += centred(x, row, part, mean, tn) ** 2
    scale = ct.rsqrt(ct.sum(squares, axis=1) / width + eps)
    ct.store(means, (row,), mean)
    ct.store(scales, (row,), scale)
    for part in range(parts):
        gain, shift = ct.load(weight, (part,), (tn,)), ct.load(bias, (part,), (tn,))
        ct.store(y, (row, part), (centred(x, row, part, mean, tn) * scale * gain + shift).astype(y.dtype))


@ct.kernel
def layer_norm_backward(grad, x, weight, means, scales, dx, dweight, dbias, lock, tn: Size):
    """Sums one gradient with atomic additions and the other under a spin lock."""
    row, width, parts = ct.bid(0), x.shape[1], ct.num_tiles(x, 1, (1, tn))
    mean, scale = ct.load(means, (row,), ()), ct.load(scales, (row,), ())

    def pieces(part):
        upstream = ct.load(grad, (row, part), (1, tn), padding_mode=ZERO)
        gain = ct.load(weight, (part,), (tn,), padding_mode=ZERO)
        return upstream, upstream * gain, centred(x, row, part, mean, tn) * scale

    along, offset = 0.0, 0.0
    for part in range(parts):
        _, gained, normed = pieces(part)
        along, offset = along + ct.sum(gained * normed) / width, offset + ct.sum(gained) / width
    for part in range(parts):
        upstream, gained, normed = pieces(part)
        ct.store(dx, (row, part), (gained - normed * along - offset) * scale)
        ct.atomic_add(dweight, part * tn + ct.arange(tn, dtype=ct.int32), (upstream * normed).reshape((tn,)))
        while ct.atomic_cas(lock, 0, 0, 1, memory_order=ct.MemoryOrder.ACQUIRE) != 0:
            pass
        ct.store(dbias, (part,), ct.load(dbias, (part,), (tn,)) + upstream.reshape((tn,)))
        ct.atomic_xchg(lock, 0, 0, memory_order=ct.MemoryOrder.RELEASE)


@ct.kernel(occupancy=2)
def attention(q, k, v, out, scale: float, depth: Size, tm: Size, tn: Size, causal: ct.Constant[bool]):
    block, head, batch = ct.bid(0), ct.bid(1), ct.bid(2)
    shared_head, keys = head // (q.shape[1] // k.shape[1]), k.shape[2]
    queries = ct.load(q, (batch, head, block, 0), (1, 1, tm, depth)).reshape((tm, depth))
    rows = block * tm + ct.arange(tm, dtype=np.int32)[:, None]
    peak, mass = ct.full((tm, 1), -np.inf, np.float32), ct.zeros((tm, 1), np.float32)
    total = ct.zeros((tm, depth), np.float32)
    for step in range(ct.cdiv(min(keys, (block + 1) * tm) if causal else keys, tn)):
        across = ct.load(k, (batch, shared_head, 0, step), (1, 1, depth, tn), order=(0, 1, 3, 2), latency=2)
        scores = ct.mma(queries, across.reshape((depth, tn)), ct.zeros((tm, tn), np.float32)) * (
            scale * LOG2_E
        )
        if (step + 1) * tn > keys or (causal and (step + 1) * tn > block * tm):
            columns = step * tn + ct.arange(tn, dtype=np.int32)[None, :]
            seen = (columns < keys) & (columns <= rows) if causal else columns < keys
            scores += ct.where(seen, 0.0, -np.inf)
        raised = max(peak, ct.max(scores, axis=-1, keepdims=True))
        weights, decay = ct.exp2(scores - raised, flush_to_zero=True), ct.exp2(peak - raised)
        values = ct.load(v, (batch, shared_head, step, 0), (1, 1, tn, depth)).reshape((tn, depth))
        total = ct.mma(weights.astype(v.dtype), values, total * decay)
        peak, mass = raised, mass * decay + ct.sum(weights, axis=-1, keepdims=True)
    total = ct.truediv(total, mass, flush_to_zero=True, rounding_mode=ct.RoundingMode.APPROX)
    ct.store(out, (batch, head, block, 0), total.reshape((1, 1, tm, depth)).astype(out.dtype))


@ct.kernel
def mix_experts(x, experts, gates, slots, owners, y, top_k: int, tm: Size, tn: Size, tk: Size):
    """`slots` lists (token, choice) pairs in tiles that each belong to one expert; -1 pads a tile."""
    chosen = ct.load(slots, (ct.bid(0),), (tm,))
    tokens, expert = (chosen // top_k)[:, None], ct.load(owners, (ct.bid(0),), (1,)).item()
    total = ct.zeros((tm, tn), ct.float32)
    for k in range(ct.cdiv(x.shape[1], tk)):
        inputs = ct.gather(x, (tokens, k * tk + ct.arange(tk, dtype=ct.int32)[None, :]))
        weights = ct.load(experts, (expert, k, ct.bid(1)), (1, tk, tn), order=(0, 2, 1), padding_mode=ZERO)
        total = ct.mma(inputs, weights.reshape((tk, tn)), total)
    columns = ct.bid(1) * tn + ct.arange(tn, dtype=ct.int32)
    ct.atomic_add(y, (tokens, columns[None, :]), total * ct.gather(gates, chosen)[:, None])


@ct.kernel
def complex_transform(x, matrix, y, batch: Size, n: Size):
    """Multiplies rows of interleaved complex numbers by a complex matrix, as a stage of an FFT does."""

    def split(tile, shape):
        return tuple(
            ct.extract(tile, (0, 0, side), (*tile.shape[:2], 1)).reshape(shape)
            for side in ct.static_iter((0, 1))
        )

    real, imaginary = split(ct.load(x, (ct.bid(0), 0, 0), (batch, n, 2)), (batch, n, 1))
    cosines, sines = split(ct.load(matrix, (0, 0, 0), (n, n, 2)), (1, n, n))
    parts = (cosines @ real - sines @ imaginary, ct.matmul(sines, real) + ct.matmul(cosines, imaginary))
    ct.store(y, (ct.bid(0), 0, 0), ct.cat(parts, axis=-1))
