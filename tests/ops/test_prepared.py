"""Constant operands that `dispatch.prepare` lays out once."""

import operator
import pickle

import numpy as np
import pytest
from ops.oracles import assert_close

import tegula
from tegula import dispatch, ops, quant
from tegula.dispatch import Platform, calls
from tegula.ops.convolution import patches
from tegula.ops.convolution.filters import PackedFilters
from tegula.runtime import sizes
from tegula.runtime.tracing import Replayer


def image(rng, *shape):
    """With the channels last."""
    return np.moveaxis(rng.standard_normal((shape[0], *shape[2:], shape[1]), np.float32), -1, 1)


LAYERS = {
    "stem": (ops.conv2d, 3, (40, 3, 7, 7), {"stride": 2, "padding": 3}),
    "3x3": (ops.conv2d, 48, (130, 48, 3, 3), {"padding": 1}),
    "1x1": (ops.conv2d, 24, (144, 24, 1, 1), {}),
    "deep 1x1": (ops.conv2d, 300, (20, 300, 1, 1), {}),
    "strided 1x1": (ops.conv2d, 64, (16, 64, 1, 1), {"stride": 2}),
    "groups": (ops.conv2d, 80, (32, 40, 3, 3), {"groups": 2}),
    "depthwise": (ops.conv2d, 32, (32, 1, 7, 7), {"groups": 32, "stride": 2, "padding": 3}),
    "transposed": (ops.conv_transpose2d, 8, (8, 20, 4, 4), {"stride": 2, "padding": 1}),
}


def prepared(layer, rng, device="cpu"):
    op, channels, shape, options = LAYERS[layer]
    weight, x = (
        rng.standard_normal(shape, np.float32),
        tegula.Spec((1, channels, 9, 9), "float32", (0, 1, 0, 0), device),
    )
    return weight, dispatch.prepare(op, x, tegula.to_device(weight, device), **options)["weight"]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("layer", LAYERS)
def test_prepared_filters_serve_any_batch_and_plane(layer, rng, need):
    torch, (op, channels, _, options), (weight, filters) = (
        need.module("torch"),
        LAYERS[layer],
        prepared(layer, rng),
    )
    plain = filters.dequantize() if isinstance(filters, PackedFilters) else filters
    assert np.array_equal(plain, weight) and not np.shares_memory(plain, weight)
    for x in (image(rng, 1, channels, 9, 9), image(rng, 3, channels, 16, 21)):
        expected = getattr(torch.nn.functional, op.name)(torch.tensor(x), torch.tensor(weight), **options)
        assert_close(op(x, filters, **options), expected.numpy(), 2e-4)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("layer", LAYERS)
def test_they_do_so_on_a_gpu(layer, gpu, rng):
    (op, channels, _, options), (weight, filters) = LAYERS[layer], prepared(layer, rng, gpu)
    x = image(rng, 1, channels, 5, 6)
    y = op(tegula.to_device(x, gpu), filters, **options)
    assert_close(np.asarray(y), op(x, weight, kernel="reference", **options), 2e-4)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("layer", LAYERS)
def test_every_configuration_of_them_can_be_tuned(layer, rng):
    (op, channels, _, options), (_, filters) = LAYERS[layer], prepared(layer, rng)
    trials = dispatch.tune(op, image(rng, 2, channels, 9, 9), filters, **options)
    dispatch.clear_tuning()
    assert len(trials) > 1 and {trial.dropped for trial in trials} <= {None, "the time budget ran out"}


@pytest.mark.parametrize("layer", ["stem", "1x1"])
def test_few_programs_serve_a_fused_layer_at_every_batch_size(layer, rng):
    (op, channels, _, options), (weight, filters) = LAYERS[layer], prepared(layer, rng)

    def fused(x, gate, out):
        op(x, filters, **options, epilogue=operator.mul, operands=(gate,), out=out)

    batch, (_, *shape) = (
        sizes.variable("batch"),
        op(image(rng, 1, channels, 32, 32), filters, **options).shape,
    )
    run = Replayer(fused, {0: (batch, channels, 32, 32), 1: (batch, shape[0], 1, 1), 2: (batch, *shape)})
    for count in range(1, 25):
        x, gate, out = (
            image(rng, count, channels, 32, 32),
            image(rng, count, shape[0], 1, 1),
            image(rng, count, *shape),
        )
        run(x, gate, out)
    assert_close(out, op(x, weight, kernel="reference", **options) * gate, 2e-4)
    assert len(run.programs) <= 10


def test_they_survive_a_pickle_and_a_profile(rng):
    weight, filters = prepared("groups", rng)
    assert np.array_equal(pickle.loads(pickle.dumps(filters)).dequantize(), weight)
    assert calls.from_plain(calls.as_json(calls.to_plain(filters.spec))) == filters.spec


def test_filters_of_another_op_or_dtype_are_refused(rng):
    _, filters = prepared("transposed", rng)
    with pytest.raises(ValueError, match="`weight` was prepared for conv_transpose2d with `groups` of 1"):
        ops.conv2d(image(rng, 1, 20, 9, 9), filters)
    with pytest.raises(TypeError, match="`weight` must be float64, got float32"):
        ops.conv_transpose2d(np.ones((1, 8, 3, 3)), filters)


def test_a_linear_layer_s_weight_is_packed_unless_that_gains_nothing_or_cannot_run(rng):
    x, weight = tegula.Spec((4, 64), "float32"), rng.standard_normal((48, 64), np.float32)
    packed = dispatch.prepare(ops.linear, x, weight)["weight"]
    assert packed.format == "f32" and np.array_equal(packed.dequantize(), weight)
    assert dispatch.prepare(ops.linear, x, weight[:2]) == {}
    assert dispatch.prepare(ops.linear, x, quant.quantize(weight, "q8_0")) == {}
    assert dispatch.prepare(ops.linear, x, tegula.Spec(weight.shape, "float32")) == {}
    with dispatch.override(ops.linear, "tile_plain"):
        assert dispatch.prepare(ops.linear, x, weight) == {}


@pytest.mark.parametrize(("cpu", "panel"), [("sapphirerapids", 64), ("znver3", 16), ("neoverse-v2", 16)])
def test_a_panel_is_as_wide_as_the_cpu_s_register_block(cpu, panel):
    assert patches.panel_for(256, Platform.of_cpu(cpu)) == panel
