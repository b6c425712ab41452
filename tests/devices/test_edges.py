"""Inputs that have broken kernel libraries, on each GPU back end."""

import numpy as np
import pytest

from tegula import dispatch, ops, quant
from tegula.dispatch import placement

pytestmark = pytest.mark.sampled(1)


class OnDevice:
    """`ops`, for host arrays that are put on the device with their strides."""

    def __init__(self, device):
        self.device = device

    def __getattr__(self, op):
        def call(*arguments, **named):
            placed = (placement.to_device(value, self.device) for value in arguments)
            result = getattr(ops, op)(
                *placed, **{k: placement.to_device(x, self.device) for k, x in named.items()}
            )
            return tuple(map(np.asarray, result)) if isinstance(result, tuple) else np.asarray(result)

        return call


@pytest.fixture
def on(gpu):
    return OnDevice(gpu)


def floats(*values):
    return np.array(values, np.float32)


def test_a_query_that_sees_no_key_gives_zeros(on, rng):
    q, k = rng.standard_normal((1, 1, 6, 16), np.float32), rng.standard_normal((1, 1, 10, 16), np.float32)
    mask = np.arange(6)[:, None] + np.zeros(10) < 5
    for keys, options, empty in ((k, {"mask": mask}, np.s_[5:]), (k[:, :, :2], {"causal": True}, np.s_[:4])):
        y = on.attention(q, keys, keys, **options)
        np.testing.assert_allclose(y, ops.attention.definition.reference(q, keys, keys, **options), atol=1e-5)
        assert not y[0, 0, empty].any()


def test_unused_memory_in_a_cache_does_not_leak(on, rng):
    q, table, lengths = (
        rng.standard_normal((2, 2, 1, 16), np.float32),
        np.array([[2, -1], [0, 9]]),
        np.array([1, 3]),
    )
    cache = np.full((3, 16, 1, 16), np.nan, np.float32)
    cache[2, :1], cache[0, :3] = rng.standard_normal((1, 1, 16)), rng.standard_normal((3, 1, 16))
    dirty, clean = (on.paged_attention(q, x, x, table, lengths) for x in (cache, np.nan_to_num(cache)))
    assert dirty.tobytes() == clean.tobytes() and clean.any()


def test_infinities_keep_their_meaning(on):
    row = np.append(np.full(8191, -np.inf, np.float32), np.float32(0))
    assert on.softmax(row).tolist() == (row == 0).tolist()
    for activation in ("gelu", "gelu_tanh"):
        y = on.gated(floats(10.5, -13.24, np.inf), floats(1, 1, 1), activation=activation)
        np.testing.assert_allclose(y, [10.5, 0, np.inf], atol=1e-6)


def test_sums_neither_cancel_nor_round_to_halves(on):
    y = on.layer_norm(floats(40000, 40001, 40002, 40003))
    np.testing.assert_allclose(y, [-1.342, -0.447, 0.447, 1.342], atol=1e-3)
    assert on.matmul(np.ones((1, 1024), "bfloat16"), np.ones((1024, 1), "bfloat16")).tolist() == [[1024]]


def test_empty_inputs_give_nothing_or_zeros_or_the_bias(on):
    def ones(*shape):
        return np.ones(shape, np.float32)

    assert on.rms_norm(ones(0, 8)).shape == (0, 8)
    assert on.attention(ones(1, 1, 1, 16), ones(1, 1, 0, 16), ones(1, 1, 0, 16)).tolist() == [[[[0] * 16]]]
    assert on.linear(ones(1, 0), ones(2, 0), floats(3, 4)).tolist() == [[3, 4]]
    assert on.expert_linear(ones(1, 8), ones(2, 3, 8), np.array([[-1]])).tolist() == [[[0] * 3]]


def test_any_strides_give_what_a_dense_copy_does(on, rng):
    x = rng.standard_normal((6, 4, 10), np.float32)
    for view in (x.T, x[..., ::2], x[::-1, :, ::-1], np.broadcast_to(x[:, :1], x.shape)):
        np.testing.assert_allclose(on.rms_norm(view), ops.rms_norm(view.copy()), rtol=1e-5)


def test_a_scan_in_pieces_is_the_whole_scan(on, rng):
    x, b, c = rng.standard_normal((3, 1, 64, 1, 16), np.float32)
    dt, a = rng.random((1, 64, 1), np.float32), floats(-0.5)
    whole, pieces, state = on.ssd_scan(x, dt, a, b, c), [], np.zeros((1, 1, 16, 16), np.float32)
    for part in (np.s_[:, :32], np.s_[:, 32:]):
        y, state = on.ssd_scan(x[part], dt[part], a, b[part], c[part], state=state)
        pieces.append(y)
    np.testing.assert_allclose(np.concatenate(pieces, 1), whole[0], atol=1e-4)
    np.testing.assert_allclose(state, whole[1], atol=1e-5)


def test_the_groups_of_a_convolution_stay_apart(on):
    y = on.conv2d(floats(0, 0, 0, 1).reshape(1, 4, 1, 1), np.ones((16, 2, 1, 1), np.float32), groups=2)
    assert y.ravel().tolist() == [0] * 8 + [1] * 8


def test_a_subnormal_scale_is_not_flushed(on):
    weight = quant.from_gguf(np.array([[1, 0, 127] + [0] * 31], np.uint8), "Q8_0")
    assert on.linear(np.eye(1, 32, dtype=np.float32), weight).item() == pytest.approx(127 * 2**-24, rel=1e-6)


def test_a_packed_weight_with_ragged_sizes_takes_many_rows(on, rng):
    weight, x = (
        quant.quantize(rng.standard_normal((3, 33), np.float32), "nf4"),
        rng.random((50, 33), np.float32),
    )
    np.testing.assert_allclose(on.linear(x, weight), x @ weight.dequantize().T, atol=1e-3)


def test_a_row_s_bits_do_not_depend_on_its_batch(on, rng):
    x, weight = rng.standard_normal((70, 56), np.float32), rng.standard_normal((444, 56), np.float32)
    with dispatch.policy(deterministic=True):
        assert on.linear(x, weight)[-1:].tobytes() == on.linear(x[-1:], weight).tobytes()
