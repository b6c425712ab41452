"""`torch.compile(backend="tegula")` gives what eager mode gives: values, strides, aliases and gradients."""

import copy
import gc
import math
import weakref

import families
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_models import error

import tegula
from tegula import ops
from tegula.bench.groups.compiled import lora_step_of

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def compiled(function, *, options=None, **settings):
    return torch.compile(function, backend="tegula", options=options, **{"fullgraph": True} | settings)


def check(function, *inputs, fallbacks=(), **settings):
    """Each side gets its own copy of the inputs, which it may change."""
    fast, ours, theirs = compiled(function, **settings), copy.deepcopy(inputs), copy.deepcopy(inputs)
    torch.testing.assert_close(fast(*ours), function(*theirs), equal_nan=True, check_stride=True)
    torch.testing.assert_close(ours, theirs, equal_nan=True)
    explanation = tegula.torch.explain(fast, *ours)
    assert [text.partition(":")[0] for text in explanation.fallbacks] == list(fallbacks)
    return [step.work for program in explanation.programs for step in program.steps]


@pytest.mark.parametrize("axes", [(0, 2, 3, 1), (0, 1, 3, 2)])
def test_attention_written_out_with_all_sizes_equal(axes):
    def attend(q, k, v):
        return (q @ k.permute(axes) * 0.5).softmax(-1) @ v

    assert "attention" in check(attend, *torch.randn(3, 4, 4, 4, 4))


@pytest.mark.parametrize("lowest", [-math.inf, torch.finfo(torch.float32).min])
def test_attention_written_out_with_a_row_that_sees_nothing(lowest):
    mask = (
        torch.zeros(5, 5).masked_fill(torch.rand(5, 5) < 0.3, lowest).index_fill(0, torch.tensor(2), lowest)
    )
    steps = check(
        lambda q, k, v, mask: (q @ k.mT / 3 + mask).softmax(-1) @ v, *torch.randn(3, 2, 2, 5, 8), mask
    )
    assert "attention" in steps


@pytest.mark.sampled(1)
@pytest.mark.parametrize("queries", [1, 70])
def test_attention_written_out_keeps_every_nan(queries):
    def attend(q, k, v):
        hidden = torch.full((queries, 70), -math.inf).triu(71 - queries)
        return (q @ k.mT + hidden).softmax(-1) @ v

    q, (k, v) = torch.rand(1, 5, queries, 8) + 1, torch.rand(2, 1, 5, 70, 8) + 1
    q[0, 0, 0, 0], k[0, 1, :, 0], k[0, 2, -1, 0], v[0, 3, -1, 0] = -math.inf, -math.inf, math.inf, math.nan
    q[0, 4, 0], k[0, 4] = -1e30, 1e30
    assert attend(q, k, v)[0, :, 0, 0].isnan().all() and check(attend, q, k, v) == ["attention"]


@pytest.mark.parametrize("hole", [None, 0])
def test_a_long_mask_that_follows_from_no_input_is_known_both_ways(hole):
    def attend(q, k):
        places, k = torch.arange(260), k[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)
        seen = places[:, None] >= places
        seen = seen if hole is None else seen & ((places[:, None] != 259) | (places != hole))
        return functional.scaled_dot_product_attention(q, k, k, seen)

    def step(function):
        return (y := function(*inputs)), torch.autograd.grad(y.square().sum(), inputs)

    inputs = [torch.randn(1, heads, 260, 8, requires_grad=True) for heads in (4, 2)]
    torch.testing.assert_close(step(fast := compiled(attend)), step(attend), rtol=1e-4, atol=1e-4)
    with tegula.profile() as profile:
        step(fast)
    calls = [record.arguments for record in profile.records if record.op.startswith("attention")]
    assert [arguments.get("mask") is None for arguments in calls] == [hole is None] * 2


def test_causal_attention_counts_from_the_first_key():
    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    check(attend, torch.randn(1, 4, 3, 8), *torch.randn(2, 1, 2, 7, 8))


@pytest.mark.parametrize("function", [lambda x: x / 1.0, lambda x: x.clone()])
def test_a_result_is_never_its_input_by_mistake(function):
    x = torch.ones(3)
    compiled(function)(x).add_(1)
    assert x.tolist() == [1, 1, 1]


def test_results_alias_as_in_eager_mode():
    def function(x):
        y = x + 1
        return x[1:].T, y, y[0], x + 1

    x = torch.zeros(3, 4)
    view, y, row, twin = compiled(function)(x)
    view += 5
    row += 2
    assert x[:, 0].tolist() == [0, 5, 5] and y[:, 0].tolist() == [3, 1, 1] and (twin == 1).all()


def test_no_rewrite_loses_a_nan_an_infinity_or_a_cast():
    def function(a, b, c):
        return a * 0, a - a, b.to(torch.int32).to(torch.bool), c.half().float(), 1 / (-b.trunc() + 0)

    check(
        function, torch.tensor([math.nan, math.inf, 1]), torch.tensor([-0.5, 0.5, 1.5]), torch.tensor([1e5])
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_pooling_s_window_may_be_far_larger_than_its_plane(dynamic):
    def pooled(x):
        size, options = 1 << 20, {"ceil_mode": True}
        return (
            functional.avg_pool2d(x, size, **options),
            functional.avg_pool2d(x, (size, 2), (size, 1), 1, **options),
            functional.avg_pool2d(x, size, padding=1, count_include_pad=False, **options),
            functional.max_pool2d(x, (2, size), dilation=(1, 2), stride=(2, 2 * size), **options),
        )

    def with_gradient(function):
        x = planes.clone().requires_grad_()
        results = function(x)
        return results, torch.autograd.grad(sum(y.sin().sum() for y in results), x)

    planes = torch.randn(2, 3, 7, 5)
    torch.testing.assert_close(with_gradient(compiled(pooled, dynamic=dynamic)), with_gradient(pooled))


@pytest.mark.usefixtures("inference")
def test_layers_that_read_only_frozen_weights_are_folded():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(12, 32))
            self.layers = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 24), nn.Softmax(-1))

        def forward(self, x):
            return x * self.layers(self.table)

    assert check(Positions(), torch.randn(12, 24), options={"freeze": True}) == ["map: mul"]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_group_norm_stores_nothing_of_its_input_s_size_but_its_result(layout):
    x = (torch.randn(2, 40, 32, 48) + 3).to(memory_format=layout)
    fast, inputs = compiled(lambda x, *gains: functional.group_norm(x, 4, *gains)), (x, *torch.randn(2, 40))
    # In float32, eager mode's own variance of channels-last pixels cancels.
    expected = functional.group_norm(x.double(), 4, *(each.double() for each in inputs[1:])).float()
    torch.testing.assert_close(fast(*inputs), expected, check_stride=True)
    steps = [step.work for step in tegula.torch.explain(fast, *inputs).programs[0].steps]
    assert [step for step in steps if step.startswith("map: sub")] == ["map: sub mul add"]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("is_last", [False, True], ids=["planar", "channels-last"])
@pytest.mark.parametrize(("mode", "rank"), [("bilinear", 2), ("bicubic", 2), ("trilinear", 3)])
def test_an_interpolation_picks_its_columns_first(mode, rank, is_last):
    x = torch.randn(2, *(5, 4, 6)[:rank], 32).movedim(-1, 1)
    size = (11, 9, 20)[:rank]
    steps = check(lambda x: functional.interpolate(x, size, mode=mode), x if is_last else x.contiguous())
    assert steps[0] == "map: gather"


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.uint8])
@pytest.mark.parametrize(("length", "count"), [(5, 5), (300, 17), (70_000, 200), (3000, 1500)])
def test_the_first_places_are_those_of_a_stable_sort(length, count, dtype):
    x = torch.randint(0, 40, (3, length)).to(dtype)
    x[0], x[1, 1::2] = (math.nan, -math.inf) if dtype.is_floating_point else (0, torch.iinfo(dtype).max)
    for is_largest in (False, True):
        fast = compiled(lambda x, is_largest=is_largest: tuple(x.T.topk(count, 0, is_largest)))
        expected = tuple(each[:count] for each in x.T.sort(dim=0, descending=is_largest, stable=True))
        torch.testing.assert_close(fast(x), expected, equal_nan=True)
        steps = [step.work for step in tegula.torch.explain(fast, x).programs[0].steps]
        assert ("select" if count < 1024 else "sort") in steps


@pytest.mark.usefixtures("inference")
def test_any_operand_of_an_op_may_be_frozen():
    class Latents(nn.Module):
        def __init__(self):
            super().__init__()
            self.queries, self.image = (
                nn.Parameter(torch.randn(1, 2, 1, 16)),
                nn.Parameter(torch.randn(1, 3, 20, 20)),
            )
            self.register_buffer("classes", torch.randint(0, 16, (600,)))

        def forward(self, keys, filters):
            return (
                functional.scaled_dot_product_attention(self.queries, keys, keys),
                functional.conv2d(self.image, filters, stride=2, padding=1),
                functional.cross_entropy(keys[0, 0], self.classes),
            )

    check(Latents(), torch.randn(1, 2, 600, 16), torch.randn(8, 3, 3, 3), options={"freeze": True})


def test_zero_padding_counts_in_a_later_pooling():
    def function(x):
        return functional.avg_pool2d(functional.pad(x, (1, 1, 1, 1)), 3, 2, 1, count_include_pad=False)

    check(function, torch.randn(1, 2, 5, 6))


@pytest.mark.full
@pytest.mark.parametrize("amounts", [(0, 1, 0, 1), (2, 0, 1, 3), (2, 0)])
def test_a_frozen_convolution_pads_by_itself_and_swallows_a_fresh_batch_norm(amounts, inference):
    rank = len(amounts) // 2
    convolution = getattr(nn, f"Conv{rank}d")(4, 4, 3, stride=2, padding=amounts[1], groups=4)
    norm = getattr(nn, f"BatchNorm{rank}d")(4).eval()
    model = nn.Sequential(getattr(nn, f"ZeroPad{rank}d")(amounts), convolution, norm)
    steps = check(model, torch.randn(2, 4, *(8, 9)[:rank]), options={"freeze": True})
    assert [step for step in steps if step != "map: copy"] == ["conv2d"] and len(steps) <= 3


def test_zeros_that_meet_an_infinite_filter_give_nan(inference):
    model = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(4, 4, 3, groups=4))
    model[1].weight[0, 0, 0, 0] = math.inf
    check(model, torch.ones(1, 4, 3, 3), options={"freeze": True})


@pytest.mark.parametrize(("activation", "is_norm_first"), [("relu", False), ("gelu", True)])
def test_torchs_fused_encoder_layer_and_attention(activation, is_norm_first, inference):
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0, activation, batch_first=True, norm_first=is_norm_first)
    for parameter in layer.eval().parameters():
        parameter.normal_(std=0.3)
    padding, causal = torch.arange(5) >= torch.tensor([[5], [3], [0]]), torch.ones(5, 5).triu(1).bool()

    def run(x):
        if is_norm_first:
            return layer(x, causal, padding), layer.self_attn(x, x, x, attn_mask=causal)
        return layer(x, src_key_padding_mask=padding), layer.self_attn(x, x, x, need_weights=False)

    assert "attention" in check(run, torch.randn(3, 5, 16))


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_that_are_empty_padded_or_weighted(mode, inference):
    bags = nn.EmbeddingBag(9, 5, mode=mode, padding_idx=2, include_last_offset=mode == "sum")
    factors = torch.randn(6) if mode == "sum" else None
    check(bags, torch.tensor([1, 2, 8, 2, 0, 0]), torch.tensor([0, 0, 3, 4, 6]), factors)


def test_a_masked_scatter_and_the_indices_of_triangles():
    def run(x, mask, source):
        return x.masked_scatter(mask, source), torch.tril_indices(5, 4, -1), torch.triu_indices(3, 6, 1)

    x, mask = torch.randn(4, 3), torch.tensor([[False], [True], [False], [True]])
    check(run, x, mask, torch.randn(4, 2).T)
    with pytest.raises(IndexError):
        compiled(run)(x, mask | True, torch.randn(4, 2).T)


def test_rare_ops_at_their_edges():
    def function(x, counts):
        planes = x.reshape(1, 2, 5)
        return (
            torch.histc(x, 4, -1, 3),
            counts.repeat_interleave(counts, output_size=6),
            *x.cummin(0),
            *functional.max_pool2d(planes, 2, 1, return_indices=True),
            torch.bucketize(x, counts.cumsum(0), right=True),
            x.erfc().log(),
            x.view(torch.int32),
        )

    x = torch.tensor([3, -1, -1, math.nan, 9, 0.99, 1, math.inf, math.nan, -0.0])
    check(function, x, torch.tensor([0, 2, 0, 4, 0]))
    with pytest.raises(IndexError):
        compiled(function)(x, torch.tensor([0, 2, 0, 3, 0]))


def test_an_epilogue_rounds_where_eager_mode_does():
    x, weight = torch.randint(-40, 40, (2, 16, 64)).bfloat16()
    fast = compiled(lambda x, weight: (x @ weight.T + 0.3) * 3)
    assert torch.equal(fast(x, weight), (x @ weight.T + 0.3) * 3)


def test_inputs_are_changed_as_in_eager_mode():
    def function(cache, a, b, place):
        cache.index_copy_(1, place, a[:, None])
        old = a.clone()
        a.copy_(b.flip(0))
        b[1:] += old[:-1]
        return cache.sum(1) + a

    steps = check(function, torch.randn(3, 50, 20), torch.randn(3, 20), torch.randn(3, 20), torch.tensor([7]))
    assert steps[0] == "scatter: copy"


def test_an_input_is_read_before_torch_overwrites_it():
    def function(a, b):
        before = a.as_strided((2, 2), (1, 1)).lgamma(), a + 1
        a.copy_(b.lgamma())
        return before

    fast, ours, theirs = compiled(function), torch.arange(1.0, 5), torch.arange(1.0, 5)
    torch.testing.assert_close((fast(ours, ours + 5), ours), (function(theirs, theirs + 5), theirs))


def test_autograd_learns_of_every_write_to_an_input():
    fast, x = compiled(lambda x: x.mul_(2).sum()), torch.ones(3)
    for _ in range(3):
        loss = (torch.ones(3, requires_grad=True) * x).sum()
        fast(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_inputs_that_overlap():
    def function(a, b):
        a.mul_(2)
        return a + b

    ours, theirs = torch.arange(6.0), torch.arange(6.0)
    assert torch.equal(compiled(function)(ours[:4], ours[2:]), function(theirs[:4], theirs[2:]))
    assert torch.equal(ours, theirs)


def test_an_op_that_we_lack_runs_in_torch_between_two_programs():
    def function(x):
        return torch.linalg.inv_ex(x @ x.T + torch.eye(4)).inverse.relu() + x.lgamma().sum()

    check(function, torch.rand(4, 5) + 1, fallbacks=["aten.linalg_inv_ex.default", "aten.lgamma.default"])


def test_sizes_that_depend_on_data():
    def function(x):
        chosen = x[x > 0]
        return (chosen * 2).exp().sum() + chosen.shape[0]

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = compiled(function)
        for x in (torch.randn(9), torch.randn(9), -torch.ones(9)):
            torch.testing.assert_close(fast(x), function(x))


def test_a_graph_break():
    def function(x):
        y = x.exp()
        return y + 1 if y.sum().item() > 3 else y - 1

    fast = compiled(function, fullgraph=False)
    for x in (torch.ones(3), -torch.ones(3)):
        torch.testing.assert_close(fast(x), function(x))


def test_random_numbers_are_torchs():
    def function(x):
        return functional.dropout(x * 2, 0.5) + torch.rand_like(x)

    fast, x = compiled(function), torch.randn(50)
    found, expected = ((torch.manual_seed(3), each(x))[1] for each in (fast, function))
    torch.testing.assert_close(found, expected)


def test_a_bad_index_raises():
    with pytest.raises(IndexError):
        compiled(functional.embedding)(torch.tensor([1, -1]), torch.randn(5, 32))


@pytest.mark.slow
def test_dynamic_shapes_take_one_graph(inference):
    model, _ = families.make("bert")
    fast = compiled(model, dynamic=True)
    fast(**families.text(3, 9))
    with torch.compiler.set_stance("fail_on_recompile"):
        for inputs in (families.text(2, 5), families.text(5, 19)):
            assert error(fast(**inputs)[0], model(**inputs)[0]) < 1e-5


@pytest.mark.full
@pytest.mark.parametrize(("family", "shape"), [("wav2vec2", (3, 333)), ("swin", (5, 3, 32, 32))])
def test_sizes_go_through_strides_and_windows(family, shape, inference):
    model, inputs = families.make(family)
    ((name, x),) = inputs.items()
    for axis in (axis for axis, size in enumerate(shape) if size != x.shape[axis]):
        torch._dynamo.mark_dynamic(x, axis)
    assert tegula.torch.explain(fast := compiled(model), **inputs).fallbacks == ()
    with torch.compiler.set_stance("fail_on_recompile"):
        inputs = {name: torch.randn(shape)}
        assert error(fast(**inputs)[0], model(**inputs)[0]) < 1e-5


def layers():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 8))


@pytest.mark.parametrize("freeze", [False, True])
def test_an_edited_weight_is_seen_unless_it_is_frozen(freeze, inference):
    model, x = layers(), torch.randn(3, 32)
    fast, before = compiled(model, options={"freeze": freeze}), model(x)
    fast(x)
    for parameter in model.parameters():
        parameter.data.mul_(2)
    assert error(fast(x), before if freeze else model(x)) < 1e-5


def test_frozen_models_of_one_class_keep_their_own_weights_and_let_them_go():
    x = torch.randn(3, 32)
    for _ in range(3):
        model = layers()
        found = compiled(model, options={"freeze": True})(x)
        assert error(found, model(x)) < 1e-5 and not found.requires_grad
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None


def test_a_frozen_model_still_updates_its_buffers(inference):
    ours, theirs, x = nn.BatchNorm1d(4), nn.BatchNorm1d(4), torch.randn(6, 4)
    fast = compiled(ours, options={"freeze": True})
    for _ in range(2):
        torch.testing.assert_close(fast(x), theirs(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_quantizing_rounds_the_weights(inference):
    model, x = layers(), torch.randn(3, 32)
    found = compiled(model, options={"quantize": "q4_0"})(x)
    for layer in (model[0], model[3]):
        layer.weight.copy_(torch.tensor(tegula.quant.quantize(layer.weight.detach(), "q4_0").dequantize()))
    assert error(found, model(x)) < 3e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frezee": True}, "did you mean 'freeze'"),
        ({"quantize": "q4"}, "cannot be 'q4'"),
        ({"freeze": "no"}, "True or False"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(Exception, match=message):
        compiled(layers(), options=options)(torch.randn(3, 32))


def test_autocast(inference):
    model, x = layers(), torch.randn(3, 32)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = compiled(model)(x), model(x)
    assert found.dtype == torch.bfloat16 and error(found, expected) < 1e-2


def test_our_own_ops_join_the_program():
    steps = check(
        lambda x, weight: ops.softmax(ops.linear(x, weight) * 2), torch.randn(3, 8), torch.randn(5, 8)
    )
    assert steps == ["linear, then mul", "softmax"]


@pytest.mark.slow
@pytest.mark.parametrize("freeze", [False, True])
def test_a_packed_model_stays_packed(freeze, inference):
    model, inputs = families.make("llama")
    tegula.torch.accelerate(model, quantize="q8_0")
    fast = compiled(model, options={"freeze": freeze})
    explanation = tegula.torch.explain(fast, **inputs)
    assert explanation.fallbacks == () and "tile_int16" in str(explanation)
    assert error(fast(**inputs).logits, model(**inputs).logits) < 3e-4


def gradients(model, run, inputs):
    model.zero_grad()
    result = run(**inputs)[0]
    (result * torch.linspace(-1, 1, result.numel()).reshape(result.shape)).sum().backward()
    # Any compiled graph gives zeros for the weights of an unused output, where eager mode gives None.
    return torch.cat(
        [(torch.zeros_like(x) if x.grad is None else x.grad).flatten() for x in model.parameters()]
    )


@pytest.mark.slow
@pytest.mark.sampled(1)
@pytest.mark.parametrize("family", ["llama", "bert", "vit", "resnet", "convnext"])
def test_training(family):
    model, inputs = families.make(family)
    model.train(family == "resnet")
    assert error(gradients(model, compiled(model), inputs), gradients(model, model, inputs)) < 1e-4


@pytest.mark.parametrize("settings", [{}, {"reduction": "none", "ignore_index": 3}, {"label_smoothing": 0.1}])
def test_a_cross_entropy_is_one_op_each_way(settings):
    def step(function):
        loss = function(logits, torch.tensor([3, 0, 49, 3]))
        return loss, torch.autograd.grad(loss.sum(), logits)

    def function(logits, target):
        return functional.cross_entropy(logits * 2, target, **settings)

    logits, fast = torch.randn(4, 50, requires_grad=True), compiled(function)
    torch.testing.assert_close(step(fast), step(function))
    assert ("cross_entropy_backward" in str(tegula.torch.explain(step, fast))) != (
        "label_smoothing" in settings
    )


@pytest.mark.slow
@pytest.mark.sampled(1)
@pytest.mark.parametrize("format", [None, "q4_0"])
def test_each_step_of_generate_is_one_program(format, inference, tmp_path):
    model, inputs = families.make("llama", intermediate_size=64)
    if format:
        tegula.torch.accelerate(model, quantize=format).save_pretrained(tmp_path)
        model = tegula.torch.from_pretrained(tmp_path)
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "use_cache": True}
    expected = model.generate(**inputs, **settings)
    model.forward = compiled(model.forward, options={"freeze": True})
    settings["cache_implementation"] = "static"
    explanation = tegula.torch.explain(model.generate, **inputs, **settings)
    assert len(explanation.programs) == 6 and explanation.fallbacks == ()
    assert ("tile_int16" in str(explanation)) == bool(format)
    assert torch.equal(model.generate(**inputs, **settings), expected)


@pytest.mark.full
def test_a_lora_step_on_packed_weights_never_decodes_a_large_one_whole(need):
    """SmolLM2-135M's layer, with a third of its vocabulary."""
    need.module("peft")
    sizes = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }
    model, _ = families.make(
        "llama", **sizes, num_hidden_layers=1, vocab_size=16384, tie_word_embeddings=True
    )
    _, stock = lora_step_of(copy.deepcopy(model), False)
    tegula.torch.accelerate(model, "q8_0")
    (theirs, _), (ours, held) = lora_step_of(copy.deepcopy(model), False), lora_step_of(model, True)
    assert error(ours(), theirs()) < 1e-3 and held < stock
    logits, weight = 4 * 256 * 16384, 4 * 576 * 16384
    assert tegula.torch.explain(ours).programs[-1].arena_bytes < logits + weight / 2
