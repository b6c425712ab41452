"""Sums of many terms that are alike, or that one term swamps, round the same way each time."""

import numpy as np
import pytest

import tegula
import tegula.tile as ct
from tegula import dispatch, ops, quant


def error(result, expected):
    expected = np.broadcast_to(expected, result.shape)
    return np.linalg.norm(np.asarray(result, np.float64) - expected) / np.linalg.norm(expected)


def full(*shape, value=0.1):
    return np.broadcast_to(np.full(shape[-1], value, np.float32), shape)


TENTH = float(np.float32(0.1))
PRODUCTS = {
    "matmul": lambda x, weight: ops.matmul(x, weight.T),
    "matmul across": lambda x, weight: ops.matmul(x, np.ascontiguousarray(weight.T)),
    "linear": ops.linear,
    "packed": lambda x, weight: ops.linear(x, quant.pack(weight)),
    "dequantized": lambda x, weight: ops.linear(x, quant.quantize(weight, "q4_0"), kernel="tile_dequantize"),
    "experts": lambda x, weight: ops.expert_linear(x, weight[None], np.zeros((len(x), 1), np.int32)),
}


def test_a_product_of_tenths_is_within_its_claim():
    result = ops.matmul(np.full((32, 65536), 0.1, np.float32), np.ones((65536, 32), np.float32))
    assert error(result, 65536 * TENTH) < 1e-5


@pytest.mark.sampled(4)
@pytest.mark.parametrize("depth", [4096, 1 << 20])
@pytest.mark.parametrize("rows", [1, 3, 32])
@pytest.mark.parametrize("product", PRODUCTS)
def test_so_is_every_product_of_any_depth(product, rows, depth):
    assert error(PRODUCTS[product](full(rows, depth), full(16, depth, value=1)), depth * TENTH) < 1e-5


@pytest.mark.sampled(2)
@pytest.mark.parametrize("rows", [1, 32])
def test_so_is_a_product_on_a_gpu(gpu, rows):
    a, b = np.full((rows, 4096), 0.1, np.float32), np.ones((4096, 16), np.float32)
    result = ops.matmul(tegula.to_device(a, gpu), tegula.to_device(b, gpu))
    assert error(np.asarray(result), 4096 * TENTH) < 1e-5


def test_an_infinity_stays_one_in_a_long_sum():
    x = np.ones((32, 40_000), np.float32)
    x[0, 5] = np.inf
    assert ops.matmul(x, np.ones((40_000, 32), np.float32))[:2, 0].tolist() == [np.inf, 40_000]


@ct.kernel
def _deep(out: ct.Partition, a, b):
    (rows, columns), depth = out.tile_shape, 16384
    zeros = ct.zeros(out.tile_shape, ct.float32)
    out.store(ct.mma(ct.load(a, (0, 0), (rows, depth)), ct.load(b, (0, 0), (depth, columns)), zeros))


@pytest.mark.parametrize("shape", [(1, 1), (8, 16)], ids=["dot products", "outer products"])
def test_one_deep_mma_is_cut_into_runs(shape):
    out, depth = np.empty(shape, np.float32), 16001
    _deep(ct.partition(out, shape), full(shape[0], depth), np.ones((depth, shape[1]), np.float32))
    assert error(out, depth * TENTH) < 5e-6


@pytest.mark.parametrize("op", [ops.rms_norm, ops.softmax])
def test_a_long_row_is_normalized_within_the_claim(op):
    x = np.full((1, 1 << 21), 1.3, np.float32)
    x[0, 0] += 1
    assert error(op(x), op(x.astype(np.float64), kernel="reference")) < 1e-5


@pytest.mark.parametrize("logit", [0, 17, 40])
def test_cross_entropy_of_a_confident_row_is_within_its_claim(rng, logit):
    logits, target = rng.standard_normal((2, 151_936), np.float32), np.array([7, 151_935])
    logits[[0, 1], target] = logit
    odds = np.exp(logits.astype(np.float64) - logit)
    odds[[0, 1], target] = 0
    others = odds.sum(1, keepdims=True)
    assert error(ops.cross_entropy(logits, target, reduction="none"), np.log1p(others[:, 0])) < 1e-5
    odds[[0, 1], target] = -others[:, 0]
    assert error(ops.cross_entropy_backward(1.0, logits, target, reduction="sum"), odds / (1 + others)) < 1e-5


def long_context(queries, gap):
    """The first key scores `gap` above all the others."""
    k = np.zeros((1, 1, 1 << 19, 16), np.float32)
    k[:, :, 0] = gap / 4
    v = np.full_like(k, 0.1)
    v[:, :, 0] = 0.01
    return np.ones((1, 1, queries, 16), np.float32), k, v


@pytest.mark.parametrize("gap", [0.5, 17, 21])
@pytest.mark.parametrize("queries", [1, 17])
def test_attention_over_a_long_context_is_within_its_claim(queries, gap):
    q, k, v = long_context(queries, gap)
    others = (k.shape[2] - 1) * np.exp(-gap)
    expected = (float(v[0, 0, 0, 0]) + others * TENTH) / (1 + others)
    assert (
        error(ops.attention(q, k, v), expected)
        < dispatch.select(ops.attention, q, k, v).kernel.precision.max_relative
    )


@pytest.mark.parametrize("normalize", [True, False])
def test_routing_a_row_with_nans_gives_what_the_reference_gives(backend, normalize):
    nan, inf = np.nan, np.inf
    logits = np.array(
        [[1, nan, 3, 2], [nan, nan, 0, nan], [nan] * 4, [-inf, nan, -inf, 0], [1, 2, 4, 3]], "f"
    )
    weights, ids = ops.route(logits, 2, normalize=normalize)
    assert ids.tolist() == [[2, 3], [2, 0], [0, 1], [3, 0], [2, 3]]
    assert np.isnan(weights[:4]).all() and np.isfinite(weights[4]).all()
    expected = ops.route(logits, 2, normalize=normalize, kernel="reference")
    np.testing.assert_allclose(weights, expected[0], rtol=1e-6)
    assert ids.tolist() == expected[1].tolist()
