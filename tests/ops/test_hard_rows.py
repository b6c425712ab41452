"""Rows whose rounding to integers would break a claim, unless the kernel noticed."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import tegula
from tegula import dispatch, ops, quant
from tegula.dispatch import Sampler
from tegula.dispatch.samples import FAMILIES
from tegula.ops.products import integers, rounding, samples
from tegula.quant.layout import Fields
from tegula.runtime import threads

CLAIMS = {"tile_int16": 1e-4, "tile_int8_fine": 1e-2, "tile_int8": 1.5e-2}
KERNELS = pytest.mark.parametrize("kernel", ["tile_int16", "tile_int8"])


def linear(x, weight, kernel):
    with dispatch.policy(max_error=CLAIMS[kernel]):
        return ops.linear(x, weight, kernel=kernel)


def row_errors(result, x, weight):
    expected = x.astype(np.float64) @ weight.dequantize().astype(np.float64).T
    return np.linalg.norm(np.asarray(result) - expected, axis=1) / np.linalg.norm(expected, axis=1)


def worst(x, weight, kernel):
    """As a share of the claim."""
    return row_errors(linear(x, weight, kernel), x, weight).max() / CLAIMS[kernel]


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def with_zero_columns(rng, rows, spike=3000, format="q4_0"):
    x, weight = normal(rng, rows, 4096), normal(rng, 256, 4096)
    x[:, ::512], weight[:, ::512] = spike, 0
    return x, quant.quantize(weight, format)


@KERNELS
def test_the_errors_of_a_code_table_do_not_add_up_over_a_row_of_one_sign(rng, kernel):
    x = np.maximum(normal(rng, 40, 4096), 0)
    x[0], x[1, :2048], x[1, 2048:] = 0.7, 0.7, 0
    assert worst(x, quant.quantize(normal(rng, 256, 4096), "nf4"), kernel) < 1


@KERNELS
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("spike", [3000, -1e8])
def test_large_values_on_zero_columns_do_not_drown_their_neighbours(rng, kernel, rows, spike):
    assert worst(*with_zero_columns(rng, rows, spike), kernel) < 1


@pytest.mark.parametrize("means", [(), (256, 1), (4096,)], ids=["shared", "of rows", "of columns"])
def test_outliers_on_weights_with_a_mean_keep_every_row_within_the_int8_claim(rng, means):
    weight = quant.quantize(normal(rng, 256, 4096) + (normal(rng, *means) if means else 1), "q4_1")
    assert worst(Sampler(rng, "outliers").floats((200, 4096)), weight, "tile_int8") < 1


@KERNELS
def test_a_large_mean_on_weights_that_sum_to_zero_is_no_loss(rng, kernel):
    weight = normal(rng, 256, 4096)
    weight = quant.quantize(weight - weight.mean(1, keepdims=True), "q4_0")
    assert worst(100 + normal(rng, 40, 4096), weight, kernel) < 1


@pytest.mark.parametrize(
    ("kernel", "sizes"), [("tile_int16", (30, 100, 300, 3000)), ("tile_int8", (300, 3000))]
)
def test_large_values_that_cancel_on_equal_columns_are_found_out(rng, kernel, sizes):
    x, weight = normal(rng, 40, 4096), normal(rng, 256, 4096)
    weight[:, 32:64] = weight[:, :32]
    x[:, 3] = np.resize(sizes, 40)
    x[:, 35] = -x[:, 3]
    assert worst(x, quant.quantize(weight, "q4_0"), kernel) < 1


@pytest.mark.parametrize("kernel", CLAIMS)
def test_rows_that_cancel_only_a_few_fold_are_within_the_claim(rng, kernel):
    weight, half = normal(rng, 1024, 1024), normal(rng, 200, 512)
    weight[:, 512:] = weight[:, :512]
    x = np.hstack([half, -half]) * np.geomspace(1, 20, 200, dtype=np.float32)[:, None] + normal(
        rng, 200, 1024
    )
    assert worst(x, quant.quantize(weight, "q4_0"), kernel) < 1


def cancelling(rng, rows, *stack):
    """Every other row cancels a hundredfold."""
    weight, half, x = normal(rng, *stack, 64, 512), normal(rng, rows, 256), normal(rng, rows, 512)
    weight[..., 256:] = weight[..., :256]
    x[::2] += 100 * np.hstack([half, -half])[::2]
    return x, quant.quantize(weight, "q4_0")


def add(y, residual):
    return y + residual


@pytest.mark.sampled(1)
@pytest.mark.parametrize("rows", [1, 5])
def test_a_row_that_is_made_anew_gets_its_bias_activation_and_epilogue(rng, rows):
    (x, weight), bias, residual = cancelling(rng, rows), normal(rng, 64), normal(rng, rows, 64)
    with dispatch.policy(max_error=CLAIMS["tile_int8"]):
        result = ops.linear(x, weight, bias, activation="relu", epilogue=add, operands=(residual,))
    expected = np.maximum(x.astype(np.float64) @ weight.dequantize().T + bias, 0) + residual
    np.testing.assert_allclose(result[::2], expected[::2], atol=0.01)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("op", ["expert_linear", "batched_linear"])
def test_a_row_is_made_anew_from_its_own_matrix(rng, op):
    (x, stack), bias, ids = cancelling(rng, 6, 2), normal(rng, 2, 64), np.array([0, 0, 0, 1, 1, -1])
    with dispatch.policy(max_error=CLAIMS["tile_int8"]):
        if op == "expert_linear":
            result = ops.expert_linear(x, stack, ids[:, None])[:, 0]
        else:
            result = (ops.batched_linear(x.reshape(2, 3, -1), stack, bias) - bias[:, None]).reshape(6, -1)
    expected = np.einsum("mk,mnk->mn", x.astype(np.float64), stack.dequantize()[ids])
    np.testing.assert_allclose(result[::2], expected[::2], atol=0.01)


@KERNELS
def test_rows_and_weights_of_any_size_keep_their_accuracy(rng, kernel):
    x, weight = with_zero_columns(rng, 40)
    assert worst(x * np.logspace(-33, 30, 40, dtype=np.float32)[:, None], weight, kernel) < 1
    for size in (1e-25, 1e25):
        assert worst(x, quant.quantize(weight.dequantize() * np.float32(size), "nf4"), kernel) < 1


@pytest.mark.slow
@pytest.mark.sampled(3)
@pytest.mark.parametrize("kernel", CLAIMS)
@pytest.mark.parametrize(
    "format",
    [name for name in samples.FORMATS if (x := quant.PackedSpec((1, 256), name).layout) and not x.is_float8],
)
def test_every_row_of_every_family_is_within_the_claim(rng, format, kernel):
    for family in FAMILIES:
        draw = Sampler(rng, family)
        assert worst(draw.rows((40, 1024)), samples.packed(draw, (256, 1024), format), kernel) < 1, family


@pytest.mark.parametrize("depth", [100, 1 << 18])
def test_a_padded_row_and_a_very_long_one_are_refined_too(rng, depth):
    x, weight = abs(normal(rng, 1, depth)), abs(normal(rng, 16, depth))
    x[:, -1], weight[:, -1] = 1e6, 0
    assert worst(x, quant.quantize(weight, "nf4", group_size=4 if depth == 100 else 64), "tile_int16") < 1


def rounded(x, weight, width=8):
    method = integers.INT8.method(x, weight.layout, (128, 16), 32)
    return rounding.round_rows(x, Fields(*weight.fields), None, method.rounding, 1, width)


def test_codes_that_are_kept_as_words_use_all_their_bits(rng):
    x = normal(rng, 3, 64)
    codes, steps, *_ = rounded(x, quant.quantize(normal(rng, 16, 64), "q8_0"), 16)
    np.testing.assert_allclose(codes * steps.repeat(32, 1), x, rtol=0, atol=abs(x).max() / 60000)


@pytest.mark.parametrize("format", ["q4_0", "nf4"])
def test_ordinary_rows_are_left_alone_and_hard_ones_lose_only_their_spikes(rng, format):
    x, weight = with_zero_columns(rng, 40, format=format)
    x[:20, ::512], x[0] = 1, 0
    assert rounded(x, weight).notes[:, rounding.OUTLIERS].tolist() == [0] * 20 + [8] * 20


@KERNELS
def test_a_row_s_bits_depend_neither_on_its_batch_nor_on_threads(rng, kernel):
    x, weight = with_zero_columns(rng, 40)
    x[::4, ::512], x[1], x[2], x[3, 5] = 1, 0.7, x[2] * 1e-20, np.nan
    with threads.using(3):
        together = linear(x, weight, kernel)
    with threads.using(1):
        mixed = linear(x[::-1].copy(), weight, kernel)[::-1]
        few = np.concatenate([linear(x[start : start + 8], weight, kernel) for start in (0, 8)])
        alone = np.concatenate([linear(row[None], weight, kernel) for row in x[:16]])
    np.testing.assert_array_equal(together, mixed)
    np.testing.assert_array_equal(few, alone)
    np.testing.assert_array_equal(together[:16], alone)


def test_a_replay_refines_a_row_that_was_ordinary_when_it_was_recorded(rng):
    hard, weight = with_zero_columns(rng, 1)
    x = normal(rng, 1, 4096)
    with tegula.capture() as recording:
        result = ops.linear(x, weight)
    x[...] = hard
    recording.replay()
    assert row_errors(result, x, weight).max() < 1e-4


def test_packing_is_no_part_of_a_capture(rng):
    with tegula.capture() as recording:
        quant.quantize(normal(rng, 16, 32), "q4_0")
    assert len(recording) == 0


def test_each_expert_judges_its_rows_by_its_own_columns(rng):
    x, weight = normal(rng, 6, 512), normal(rng, 3, 64, 512)
    ids = np.array([[0], [1], [2], [-1], [1], [2]])
    for expert in range(3):
        x[ids[:, 0] == expert, 100 * expert], weight[expert, :, 100 * expert] = 3000, 0
    stack = quant.quantize(weight, "q4_0")
    result = ops.expert_linear(x, stack, ids)[:, 0]
    for expert in range(3):
        own = ids[:, 0] == expert
        assert row_errors(result[own], x[own], stack[expert]).max() < 1e-4


@pytest.mark.slow
def test_the_three_products_of_a_mixture_stay_within_its_one_claim(rng):
    x, gate_up, down = normal(rng, 40, 512), normal(rng, 1, 512, 512), normal(rng, 1, 512, 256)
    x[:, ::64], gate_up[..., ::64] = np.geomspace(3, 3000, 40)[:, None], 0
    arguments = (
        x,
        *(quant.quantize(each, "q4_0") for each in (gate_up, down)),
        np.zeros((40, 1), int),
        x[:, 1:2],
    )
    expected = ops.moe(*arguments, kernel="reference")
    assert (
        np.linalg.norm(ops.moe(*arguments) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    ).max() < 1e-4


def test_a_pickled_weight_holds_no_moments_and_gets_them_when_it_is_opened(rng):
    x, weight = with_zero_columns(rng, 1)
    assert worst(x, pickle.loads(pickle.dumps(weight)), "tile_int16") < 1
    stored = pickle.loads((Path(__file__).parents[1] / "quant" / "weights-v1.pickle").read_bytes())
    quantized = [each for each, _ in stored if each.layout]
    assert quantized and all(np.isfinite(Fields(*each.fields).norm).all() for each in quantized)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("rows", [3, 10])
def test_hard_rows_are_refined_on_a_gpu(gpu, rng, rows):
    x, weight = normal(rng, rows, 128), normal(rng, 32, 128)
    x[0, 7], weight[:, 7], x[1], x[2] = 3000, 0, 0.7, x[2] * 1e-20
    weight = quant.quantize(weight, "nf4")
    result = linear(tegula.to_device(x, gpu), tegula.to_device(weight, gpu), "tile_int8")
    assert row_errors(result, x, weight).max() < CLAIMS["tile_int8"]


def test_the_interpreter_refines_them_alike(rng, monkeypatch):
    x, weight = normal(rng, 3, 128), normal(rng, 32, 128)
    x[0, 7], weight[:, 7], x[1], x[2] = 3000, 0, 0.7, x[2] * 1e-20
    monkeypatch.setenv("TEGULA_BACKEND", "interpreter")
    assert worst(x, quant.quantize(weight, "nf4"), "tile_int16") < 1
