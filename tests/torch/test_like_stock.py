"""What is done to a model after `accelerate` has the effect that it has on the stock one."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch_models import accelerated, error, tokens, watched
from transformers.models.mamba import modeling_mamba

from tegula import dispatch
from tegula.bench.tiny_models import tiny
from tegula.torch import report

pytestmark = pytest.mark.usefixtures("everywhere", "inference")


@pytest.mark.parametrize("is_asked_first", [False, True])
def test_the_config_may_ask_for_attention_weights(is_asked_first, tmp_path):
    stock, ids = tiny("llama"), tokens(2, 9)
    stock.set_attn_implementation("eager")
    stock.config.output_attentions = is_asked_first
    ours = accelerated(stock)
    assert ("attention" in watched(ours, ids)[1]) is not is_asked_first
    ours.config.output_attentions = stock.config.output_attentions = True
    found = ours(ids).attentions
    assert len(found) == 2
    torch.testing.assert_close(found, stock(ids).attentions)
    assert "asks for the attention weights" in report(ours)["model.layers.0.self_attn"].reason
    ours.save_pretrained(tmp_path)


def test_sdpa_still_refuses_to_give_attention_weights():
    for model in (tiny("llama"), accelerated(tiny("llama"))):
        with pytest.raises(ValueError, match="set it to 'eager'"):
            model.config.output_attentions = True


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("chosen", [None, {nn.Linear}, {"0"}])
def test_quantize_dynamic_finds_accelerated_layers(chosen):
    stock, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)), torch.randn(2, 9, 64)
    found, expected = (torch.ao.quantization.quantize_dynamic(m, chosen) for m in (accelerated(stock), stock))
    assert repr(found) == repr(expected) != repr(stock) and error(found(x), expected(x)) < 1e-5


def test_an_accelerated_class_equals_only_its_stock_class():
    linear, convolution = (type(accelerated(x)) for x in (nn.Linear(4, 4), nn.Conv1d(4, 4, 1)))
    assert linear is not nn.Linear and linear == nn.Linear and {nn.Linear: 1}[linear] == 1
    assert linear not in (convolution, nn.Conv1d, nn.Module, type("Derived", (linear,), {}), "Linear")


def test_a_scan_function_that_is_patched_later_takes_effect(monkeypatch):
    stock, ids = tiny("mamba"), tokens(2, 9)
    ours = accelerated(stock)
    before, scan = ours(ids).logits, modeling_mamba.mamba_selective_scan
    monkeypatch.setattr(
        modeling_mamba, "mamba_selective_scan", lambda x, *rest, **named: scan(2 * x, *rest, **named)
    )
    assert error(ours(ids).logits, stock(ids).logits) < 1e-5 < error(before, stock(ids).logits)
    assert "patched" in report(ours)["backbone.layers.0.mixer"].reason


LAYOUTS = (torch.contiguous_format, torch.channels_last)


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize(
    ("channels", "taps", "groups"), [(4, 3, 1), (4, 1, 1), (1, 3, 1), (4, 3, 4), (4, 1, 4)]
)
def test_a_convolution_gives_torchs_strides(kind, channels, taps, groups):
    for filters, images, is_batch in itertools.product(LAYOUTS, LAYOUTS, (True, False)):
        stock = kind(channels, 8, taps, groups=groups).to(memory_format=filters)
        x = torch.randn(2, channels, 6, 7).to(memory_format=images)
        x = x if is_batch else x[0]
        with dispatch.override("conv2d", "reference"), dispatch.override("conv_transpose2d", "reference"):
            found, ran = watched(accelerated(stock), x)
        assert ran
        torch.testing.assert_close(found, stock(x), check_stride=True)


@pytest.mark.parametrize(
    ("make", "shape", "op"),
    [(lambda: nn.Linear(64, 64), (2, 9, 64), "linear"), (lambda: nn.Conv1d(4, 6, 3), (2, 4, 9), "conv2d")],
)
def test_under_autocast_a_dense_layer_gives_torchs_results_and_gradients(make, shape, op):
    stock, x, outcomes = make(), torch.randn(shape), []
    for layer in (accelerated(stock), copy.deepcopy(stock)):
        with torch.enable_grad(), torch.autocast("cpu"), dispatch.override(op, "reference"):
            y, ran = watched(layer, x)
        outcomes.append((y, torch.autograd.grad(y, layer.weight, torch.ones_like(y))[0], ran))
    (y, gradient, ran), (expected, expected_gradient, _) = outcomes
    assert ran == {op} and (y.dtype, gradient.dtype) == (torch.bfloat16, torch.float32)
    assert error(y, expected) < 1e-2 and error(gradient, expected_gradient) < 1e-2


@pytest.mark.parametrize("family", ["llama", "mamba", pytest.param("gemma2", marks=pytest.mark.full)])
def test_under_autocast_a_model_is_as_near_the_truth_and_runs_what_the_report_says(family):
    stock, ids = tiny(family), tokens(2, 9)
    ours, truth = accelerated(stock), stock(ids).logits
    with torch.autocast("cpu"):
        (found, ran), expected = watched(ours, ids), stock(ids).logits
        # Mamba multiplies by the filters of its convolution itself.
        named = {
            name for x in report(ours).replaced if x.kind != "convolution" for name in x.kernels.values()
        }
    assert ran == {name.partition("/")[0] for name in named}
    assert found.logits.dtype == expected.dtype and error(found.logits, truth) < 1.5 * error(expected, truth)
