"""A few checks against NumPy that reach each part of the runtime, quick enough for an emulator.

    python -m backends.short_suite [CHECK...]

At the end it prints the CPU features that were used.
"""

import itertools
import math
import sys

import ml_dtypes
import numpy as np
from backends.products import matmul

import tegula
import tegula.tile as ct
from tegula import dispatch, ops, quant
from tegula.backends.cpu.target import host
from tegula.runtime import native

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def assert_close(found, expected, tolerance):
    error = np.linalg.norm(found.astype(np.float64) - expected) / np.linalg.norm(expected)
    assert error <= tolerance, f"the relative error is {error}, above {tolerance}"


@ct.kernel
def _count(out: ct.Partition, total, x):
    tile = ct.load(x, out.index, out.tile_shape)
    out.store(out.load() + tile)
    ct.atomic_add(total, 0, ct.sum(tile))


def launches():
    """The second launch is native, and both are large enough for the pool."""
    tegula.set_num_threads(3)
    x = rng.integers(0, 9, 200_003, np.int32)
    out, total = np.zeros_like(x), np.zeros(1, np.int32)
    _count(ct.partition(out, (1024,)), total, x)
    with tegula.capture() as graph:
        _count(ct.partition(out, (1024,)), total, x)
    graph.replay()
    _count(ct.partition(out, (1024,)), total, x)
    assert total[0] == 4 * x.sum()
    np.testing.assert_array_equal(out, 4 * x)
    assert native.runtime().state[native.state.WORKERS_STARTED] == 2


def floats():
    x, y, out = normal(19, 70), normal(70, 85), np.empty((19, 85), np.float32)
    matmul(ct.partition(out, (12, 64)), x, y, 32)
    assert_close(out, x.astype(np.float64) @ y, 1e-6)


def integers():
    """The ends of the range show a saturating instruction, or a wrong sign."""
    x, y = rng.choice([-128, 127, -1, 3], (3, 8)), rng.choice([-128, 127, -1, 5], (8, 20))
    for kinds in (*itertools.product((np.int8, np.uint8), repeat=2), (np.int16, np.int8)):
        left, right, out = x.astype(kinds[0]), y.astype(kinds[1]), np.empty((3, 20), np.int32)
        matmul(ct.partition(out, (2, 4)), left, right, 8)
        np.testing.assert_array_equal(out, left.astype(np.int32) @ right)


def _packed(kind, rows, max_error):
    x, weight = normal(rows, 256), quant.PackedSpec((48, 256), kind).example(rng)
    with dispatch.policy(max_error=max_error):
        found = ops.linear(x, weight, kernel="tile_int8" if max_error > 1e-2 else "tile_int16")
    assert_close(found, x.astype(np.float64) @ weight.dequantize().T, max_error)


def nibbles():
    _packed("q4_0", 1, 1.5e-2)


def whole_bytes():
    _packed("q8_0", 1, 1.5e-2)


def more_formats():
    for kind, rows, max_error in (("q8_0", 9, 1.5e-2), ("q4_k", 2, 1.5e-2), ("nf4", 1, 1e-4)):
        _packed(kind, rows, max_error)


@ct.kernel
def _look_up(out: ct.Partition, table, codes):
    out.store(ct.lookup(ct.load(table, 0, 16), ct.load(codes, out.index, out.tile_shape)))


def tables():
    codes = rng.integers(0, 16, 150, np.uint8)
    for dtype in (np.int8, np.int16, np.float32):
        table, out = rng.integers(-30000, 30000, 16).astype(dtype), np.empty(150, dtype)
        _look_up(ct.partition(out, (64,)), table, codes)
        np.testing.assert_array_equal(out, table[codes])


@ct.kernel
def _convert(half: ct.Partition, brain: ct.Partition, x):
    tile = ct.load(x, half.index, half.tile_shape).astype(ct.float32) * 3
    half.store(tile.astype(ct.float16))
    brain.store(tile.astype(ct.bfloat16))


def halves():
    """Every finite or infinite float16, which includes ties, subnormals and overflows."""
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = x[~np.isnan(x)]
    outputs = np.empty_like(x), np.empty(len(x), ml_dtypes.bfloat16)
    _convert(*(ct.partition(out, (100,)) for out in outputs), x)
    for out in outputs:
        with np.errstate(over="ignore"):
            expected = (x.astype(np.float32) * 3).astype(out.dtype)
        np.testing.assert_array_equal(out.view(np.uint16), expected.view(np.uint16))


def _attend(queries):
    q, (k, v) = normal(1, 2, queries, 16), normal(2, 1, 2, 37, 16)
    scores = q.astype(np.float64) @ k.mT / 4
    weights = np.exp(scores) * np.tri(queries, 37, 37 - queries)
    assert_close(ops.attention(q, k, v, causal=True), weights @ v / weights.sum(-1, keepdims=True), 1e-5)


def attention():
    _attend(37)


def decoding():
    _attend(1)


@ct.kernel
def _wave(out: ct.Partition, x):
    tile = ct.load(x, out.index, out.tile_shape)
    out.store(ct.erf(ct.sin(tile)) + ct.floor(tile) % 3)


def doubles():
    """Their functions are the C library's, which the loader must find."""
    x, out = rng.normal(0, 9, 11), np.empty(11)
    _wave(ct.partition(out, (2,)), x)
    assert_close(out, np.vectorize(math.erf)(np.sin(x)) + np.floor(x) % 3, 1e-14)


CHECKS = (
    launches,
    floats,
    integers,
    nibbles,
    whole_bytes,
    more_formats,
    tables,
    halves,
    attention,
    decoding,
    doubles,
)

if __name__ == "__main__":
    by_name = {check.__name__: check for check in CHECKS}
    for name in sys.argv[1:] or by_name:
        by_name[name]()
    print(*sorted(host().features))
