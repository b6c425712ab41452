import numpy as np
import pytest
from numpy.testing import assert_allclose
from ops.attention_cases import by_torch, inputs

import tegula
from tegula import ops

TABLE = np.array([[5, 0, 3], [1, 4, 2]], np.int32)
each_kernel = pytest.mark.parametrize("kernel", ["tile_prompt", "tile_decode"])


def caches_of(k, v, lengths, filler=0.0):
    """Pages of four keys, placed as `TABLE` says."""
    caches = np.full((2, 6, 4, 2, 16), filler, k.dtype)
    for batch, length in enumerate(lengths):
        for key in range(length):
            caches[:, TABLE[batch, key // 4], key % 4] = k[batch, :, key], v[batch, :, key]
    return caches


@pytest.mark.parametrize(
    "options", [{}, {"scale": 0.7, "window": (3, 0), "softcap": 1.5, "alibi": np.array([0.5, 0.2, 0.1, 0])}]
)
def test_the_reference_agrees_with_torch_on_the_gathered_keys(rng, need, options):
    torch, (q, k, v), lengths = need.module("torch"), inputs(rng, dtype=np.float64), np.array([10, 5])
    expected = by_torch(torch, *map(torch.from_numpy, (q, k, v)), causal=True, lengths=lengths, **options)
    y = ops.paged_attention(q, *caches_of(k, v, lengths), TABLE, lengths, **options, kernel="reference")
    assert_allclose(y, expected, atol=1e-12)


@each_kernel
def test_unused_slots_and_table_entries_do_not_leak(rng, kernel):
    (q, k, v), lengths, wild = inputs(rng), np.array([1, 3]), TABLE.copy()
    wild[:, 1:] = [-7, 2**31 - 1]
    clean = ops.paged_attention(q, *caches_of(k, v, lengths), TABLE, lengths, kernel=kernel)
    dirty = ops.paged_attention(q, *caches_of(k, v, lengths, np.nan), wild, lengths, kernel=kernel)
    assert clean.any()
    assert dirty.tobytes() == clean.tobytes()


@each_kernel
def test_an_empty_sequence_gives_zeros_beside_a_full_one(rng, kernel):
    (q, k, v), lengths = inputs(rng, keys=12), np.array([0, 12])
    y = ops.paged_attention(q, *caches_of(k, v, lengths), TABLE, lengths, kernel=kernel)
    assert not y[0].any()
    assert_allclose(y[1], ops.attention(q, k, v, causal=True, kernel="reference")[1], atol=2e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_table": TABLE + 1}, "`block_table` must lie from 0 to 5, but holds 6"),
        ({"block_table": TABLE - 1}, "`block_table` must lie from 0 to 5, but holds -1"),
        ({"block_table": TABLE[:1]}, r"`block_table` must have the shape \(2, 3\), got \(1, 3\)"),
        ({"block_table": TABLE * 1.0}, "`block_table` must be int32 or .*, got float64"),
        ({"lengths": np.array([13, 1])}, "`lengths` must lie from 0 to 12, but holds 13"),
        ({"v_cache": np.zeros((6, 8, 2, 16), np.float32)}, r"`v_cache` must have the shape \(6, 4, 2, 16\)"),
    ],
)
def test_bad_arguments_are_refused_before_any_write(rng, change, message):
    (q, k, v), lengths = inputs(rng), np.array([10, 5])
    (k_cache, v_cache), out = caches_of(k, v, lengths), np.ones_like(q)
    with pytest.raises(tegula.TegulaError, match=f"paged_attention: {message}"):
        ops.paged_attention(
            q, k_cache, **{"v_cache": v_cache, "block_table": TABLE, "lengths": lengths} | change, out=out
        )
    assert (out == 1).all()
