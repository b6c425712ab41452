import numpy as np
import pytest

import tegula
from tegula import ops, quant


def close(result, expected, tolerance=1e-4):
    return np.linalg.norm(result - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("normalize", [True, False])
def test_routing_matches_softmax_then_top_k(need, backend, rng, normalize):
    torch = need.module("torch")
    logits = rng.standard_normal((6, 11), np.float32)
    expected, chosen = torch.from_numpy(logits).softmax(-1).topk(3)
    expected /= expected.sum(-1, keepdim=True) if normalize else 1
    for kernel in ("tile", "reference"):
        weights, ids = ops.route(logits, 3, normalize=normalize, kernel=kernel)
        np.testing.assert_array_equal(ids, chosen.numpy(), strict=True)
        np.testing.assert_allclose(weights, expected.numpy(), rtol=1e-5)


def test_routing_never_picks_an_expert_twice():
    weights, ids = ops.route(np.array([[-np.inf, 2, -np.inf, 2, -np.inf]], np.float32), 4)
    assert ids.tolist() == [[1, 3, 0, 2]] and weights.tolist() == [[0.5, 0.5, 0, 0]]


@pytest.mark.parametrize("tokens", [1, 150])
@pytest.mark.parametrize("kind", [None, "q4_0", "f32"])
def test_each_pair_meets_its_own_expert(rng, tokens, kind):
    x, ids = rng.standard_normal((tokens, 64), np.float32), rng.integers(-1, 3, (tokens, 4))
    ids[0, :2] = 2
    dense = weight = rng.standard_normal((4, 33, 64), np.float32)
    if kind:
        weight = quant.pack(dense) if kind == "f32" else quant.quantize(dense, kind)
        dense = weight.dequantize()
    expected = np.einsum("mk,mjnk->mjn", x.astype(np.float64), dense[ids]) * (ids >= 0)[..., None]
    assert close(ops.expert_linear(x, weight, ids), expected)
    assert close(ops.expert_linear(x, weight, ids, kernel="reference"), expected, 1e-6)
    assert close(ops.linear(x, weight[2]), x.astype(np.float64) @ dense[2].T)


def test_the_layer_matches_mixtral_s_experts(need, backend, rng):
    torch, mixtral = need.module("torch"), need.module("transformers.models.mixtral.modeling_mixtral")
    layer = mixtral.MixtralExperts(
        mixtral.MixtralConfig(hidden_size=24, intermediate_size=20, num_local_experts=5)
    )
    for parameter in layer.parameters():
        parameter.data = torch.from_numpy(rng.standard_normal(parameter.shape, np.float32))
    x = torch.from_numpy(rng.standard_normal((13, 24), np.float32))
    weights, ids = ops.route(torch.from_numpy(rng.standard_normal((13, 5), np.float32)), 2)
    with torch.no_grad():
        expected = layer(x, ids, weights).numpy()
        for kernel in ("tile", "reference"):
            assert close(
                ops.moe(x, layer.gate_up_proj, layer.down_proj, ids, weights, kernel=kernel).numpy(),
                expected,
                1e-5,
            )


def test_a_replay_follows_new_routing(rng):
    x, ids = rng.standard_normal((9, 32), np.float32), np.zeros((9, 2), np.int32)
    weight = quant.quantize(rng.standard_normal((3, 16, 32), np.float32), "q8_0")
    with tegula.capture() as graph:
        result = ops.expert_linear(x, weight, ids)
    ids[:] = rng.integers(0, 3, ids.shape)
    graph.replay()
    assert close(result, np.einsum("mk,mjnk->mjn", x, weight.dequantize()[ids]))


@pytest.mark.parametrize(("tokens", "choices"), [(0, 2), (3, 0)])
def test_no_tokens_or_no_choices_succeed(tokens, choices):
    x, ids, stack = (
        np.ones((tokens, 8), np.float32),
        np.zeros((tokens, choices), np.int64),
        np.ones((2, 8, 8), np.float32),
    )
    assert ops.expert_linear(x, stack, ids).shape == (tokens, choices, 8)
    assert not ops.moe(x, stack, stack[..., :4], ids, ids.astype(np.float32)).any()


@pytest.mark.parametrize("bad", [-2, 3])
def test_a_bad_id_raises_before_any_write(bad):
    out = np.full((1, 2, 4), 7, np.float32)
    with pytest.raises(IndexError, match=f"expert_linear: `ids` must lie from -1 to 2, but holds {bad}"):
        ops.expert_linear(
            np.ones((1, 8), np.float32), np.ones((3, 4, 8), np.float32), np.array([[0, bad]]), out=out
        )
    assert (out == 7).all()


def test_stacks_that_do_not_fit_each_other_are_named():
    x, ids = np.ones((1, 8), np.float32), np.zeros((1, 1), np.int64)
    with pytest.raises(ValueError, match=r"moe: .*`down` the shape \(2, 8, 3\); got \(2, 8, 6\)"):
        ops.moe(
            x,
            np.ones((2, 6, 8), np.float32),
            np.ones((2, 8, 6), np.float32),
            ids,
            np.ones((1, 1), np.float32),
        )
