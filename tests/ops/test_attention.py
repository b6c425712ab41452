import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ops import growth
from ops.attention_cases import OPTIONS, by_torch, inputs

import tegula
from tegula import dispatch, ops

each_kernel = pytest.mark.parametrize("kernel", ["tile_prompt", "tile_decode"])


@pytest.mark.parametrize("case", OPTIONS)
def test_the_reference_agrees_with_torch(rng, need, case):
    torch, arrays = need.module("torch"), inputs(rng, dtype=np.float64)
    expected = by_torch(torch, *map(torch.from_numpy, arrays), **OPTIONS[case])
    assert_allclose(ops.attention(*arrays, **OPTIONS[case], kernel="reference"), expected, atol=1e-12)


@each_kernel
def test_a_fully_masked_row_is_zeros_and_the_others_are_unchanged(rng, kernel):
    arrays, mask = inputs(rng), np.ones((6, 10), bool)
    unmasked = ops.attention(*arrays, mask=mask, kernel=kernel)
    mask[-1] = False
    y = ops.attention(*arrays, mask=mask, kernel=kernel)
    assert not y[:, :, -1].any()
    assert_array_equal(y[:, :, :-1], unmasked[:, :, :-1])


@each_kernel
def test_a_row_masked_with_the_most_negative_number_averages_the_values(rng, kernel):
    q, k, v = inputs(rng)
    y = ops.attention(q, k, v, mask=np.full((6, 10), np.finfo(np.float32).min), kernel=kernel)
    assert_allclose(y[:, ::2, 0], v.mean(axis=2), atol=1e-6)


@each_kernel
def test_memory_past_a_length_does_not_leak(rng, kernel):
    (q, k, v), lengths, results = inputs(rng), np.array([1, 3]), []
    for filler in (0, np.nan):
        for batch, length in enumerate(lengths):
            k[batch, :, length:] = v[batch, :, length:] = filler
        results.append(ops.attention(q, k, v, causal=True, lengths=lengths, kernel=kernel))
    assert results[0].any()
    assert results[0].tobytes() == results[1].tobytes()


@each_kernel
@pytest.mark.parametrize(("queries", "keys", "seen"), [(2, 5, [4, 5]), (5, 2, [0, 0, 0, 1, 2])])
def test_the_last_query_is_aligned_with_the_last_key(rng, kernel, queries, keys, seen):
    q, k, v = inputs(rng, queries, keys)
    v[...] = np.eye(keys, 16)
    y = ops.attention(q, k, v, causal=True, lengths=np.array([keys, keys]), kernel=kernel)
    assert_array_equal(y[1, 3] > 0, np.arange(16) < np.array(seen)[:, None])


@each_kernel
def test_no_keys_give_zeros_and_no_batch_gives_nothing(rng, kernel):
    out = np.ones((2, 4, 6, 16), np.float32)
    assert not ops.attention(*inputs(rng, keys=0), out=out, kernel=kernel).any()
    assert ops.attention(*inputs(rng, batches=0), kernel=kernel).shape == (0, 4, 6, 16)


@pytest.mark.sampled(1)
@each_kernel
def test_any_strides_give_what_a_contiguous_copy_does(rng, kernel):
    q, k, v = inputs(rng, 20, 220)
    views = q[..., ::-1], np.asfortranarray(k)[:, :, ::2], np.broadcast_to(v[:1, :, :110], (2, 2, 110, 16))
    expected = ops.attention(*map(np.ascontiguousarray, views), kernel="reference")
    assert_allclose(ops.attention(*views, kernel=kernel), expected, atol=2e-6)


def test_a_replayed_split_decode_follows_the_lengths(rng):
    (q, k, v), lengths = inputs(rng, 1, 1024, batches=1), np.array([1])
    k, v = k[:, :1].astype(np.float16), v[:, :1].astype(np.float16)
    with tegula.runtime.threads.using(2):
        assert dispatch.explain(ops.attention, q, k, v, lengths=lengths).config["parts"] > 1
        with tegula.capture() as graph:
            y = ops.attention(q, k, v, lengths=lengths)
    for lengths[0] in (0, 1, 65, 1000):
        graph.replay()
        assert_allclose(y, ops.attention(q, k, v, lengths=lengths, kernel="reference"), atol=2e-6)


def test_deterministic_decoding_has_the_bits_of_the_prompt(rng):
    q, k, v = inputs(rng, 150, 150)
    with dispatch.policy(deterministic=True):
        whole = ops.attention(q, k, v, causal=True, lengths=np.array([150, 150]))
        step = ops.attention(q[:, :, 99:100], k, v, causal=True, lengths=np.array([100, 100]))
    assert_array_equal(step, whole[:, :, 99:100])


@pytest.mark.slow
def test_a_sweep_of_lengths_needs_few_compiles(rng):
    q, k, v = inputs(rng, 64, 64)
    before = tegula.cache.stats().compiles
    for length in range(1, 65):
        ops.attention(q[:, :, :length], k[:, :, :length], v[:, :, :length], causal=True)
    assert tegula.cache.stats().compiles - before <= 6


def test_ten_times_the_length_takes_ten_times_the_memory(rng):
    short, long = (
        growth.peak_bytes(lambda arrays=arrays: ops.attention(*arrays, causal=True))
        for arrays in (inputs(rng, 200, 200), inputs(rng, 2000, 2000))
    )
    assert 5 < long / short < 11


@pytest.mark.parametrize(("kernel", "queries"), [("tile_prompt", 300), ("tile_decode", 1)])
@pytest.mark.parametrize("order", "CF")
def test_blocks_that_a_mask_hides_are_not_read(rng, kernel, queries, order):
    q, (k, v) = rng.standard_normal((2, 4, queries, 16), "f"), rng.standard_normal((2, 2, 2, 700, 16), "f")
    distances = np.arange(700) - np.arange(queries)[:, None]
    mask = np.asarray((abs(distances) < 40) & (rng.random((2, 4, queries, 700)) < 0.9), order=order)
    mask[1, 2], mask[0, 1, -1, -1] = False, True
    expected = ops.attention(q, k, v, mask=mask, kernel="reference")
    v[:, :, 448:512] = np.nan
    assert_allclose(ops.attention(q, k, v, mask=mask, kernel=kernel), expected, atol=2e-6)
    assert np.isnan(ops.attention(q, k, v, mask=mask, nan_if_empty=True, kernel=kernel)).all()


def test_tiles_outside_a_window_are_skipped(rng):
    short, long = (
        growth.operations(lambda arrays=arrays: ops.attention(*(x[:, :1] for x in arrays), window=(16, 0)))
        for arrays in (inputs(rng, 256, 256, batches=1), inputs(rng, 2560, 2560, batches=1))
    )
    assert 8 < long / short < 14


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.zeros((4, 6, 16), np.float32)}, r"`q` must have 4 axes, got the shape \(4, 6, 16\)"),
        ({"k": np.zeros((2, 2, 10, 8), np.float32)}, r"`k` must have the shape \(2, 2, 10, 16\), got .*8\)"),
        ({"v": np.zeros((2, 2, 10, 16))}, "`v` must be float32, got float64"),
        ({"q": np.zeros((2, 3, 6, 16), np.float32)}, "the 2 heads of `k` must divide the 3 of `q`"),
        ({"mask": np.zeros((6, 9), bool)}, r"`mask` must broadcast to \(2, 4, 6, 10\), got .*\(6, 9\)"),
        ({"lengths": np.array([3, 11])}, "`lengths` must lie from 0 to 10, but holds 11"),
        ({"lengths": np.array([-1, 1])}, "`lengths` must lie from 0 to 10, but holds -1"),
        ({"window": (-1, 0)}, r"`window` must be \(left, right\).*got \(-1, 0\)"),
        ({"softcap": 0}, "`softcap` must be a finite number above 0, got 0"),
    ],
)
def test_bad_arguments_are_refused_before_any_write(rng, change, message):
    out = np.ones((2, 4, 6, 16), np.float32)
    with pytest.raises(tegula.TegulaError, match=f"attention: {message}"):
        ops.attention(**dict(zip("qkv", inputs(rng), strict=True)) | change, out=out)
    assert (out == 1).all()
