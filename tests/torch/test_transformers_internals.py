"""Each private name means what Tegula takes it to mean, in the transformers that is installed."""

import inspect

import transformers
from torch_models import tokens
from transformers import core_model_loading
from transformers.integrations import moe
from transformers.utils import kernel_config

from tegula.bench.tiny_models import tiny
from tegula.torch import transformers_internals as internals


def test_implementations_are_read_and_set():
    model = tiny("mixtral")
    model.set_attn_implementation("eager")
    model.set_experts_implementation("batched_mm")
    config = model.config
    assert internals.attention_implementation(config) == "eager"
    assert internals.experts_implementation(config) == "batched_mm"
    internals.set_attention_implementation(config, "sdpa")
    internals.set_experts_implementation(config, "eager")
    assert internals.attention_implementation(config) == "sdpa"
    assert internals.experts_implementation(config) == "eager"


def test_a_models_abilities_are_read():
    llama, mamba = tiny("llama"), tiny("mamba")
    assert internals.uses_attention_interface(llama) and internals.has_fused_attention(llama)
    assert not internals.has_fused_attention(mamba)
    assert not internals.float32_modules(llama) and internals.float32_modules(tiny("gpt_oss"))


def test_a_layer_sees_which_outputs_are_collected(inference):
    model, seen = tiny("gemma2"), []
    model.set_attn_implementation("eager")
    model.model.norm.register_forward_hook(lambda *_: seen.append(set(internals.collected_outputs())))
    for is_asked in (False, True):
        model(tokens(1, 2), output_attentions=is_asked)
    assert seen == [set(), {"attentions"}]


def test_experts_show_their_gate():
    plain, clamped = (tiny(family).model.layers[0].mlp.experts for family in ("mixtral", "gpt_oss"))
    assert internals.has_default_gate(plain) and not internals.has_default_gate(clamped)
    assert internals.apply_gate(plain, tokens(2, 8).float()).shape == (2, 4)


def test_attributes_that_may_be_absent_are_still_spelt_so():
    assert "_is_expert_parallel" in inspect.getsource(moe)
    assert "_kernel_funcs" in inspect.getsource(kernel_config)
    assert "_weight_conversions" in inspect.getsource(core_model_loading)


def test_an_auto_class_names_its_model():
    auto = transformers.AutoModelForCausalLM
    assert internals.is_auto_class(auto) and not internals.is_auto_class(transformers.LlamaModel)
    assert internals.model_class_of(auto, transformers.LlamaConfig()) is transformers.LlamaForCausalLM
    assert internals.model_class_of(auto, transformers.ViTConfig()) is None


def test_stored_names_are_followed_to_parameters():
    experts = "model.layers.0.block_sparse_moe.experts"
    names = ["norm.weight", "model.norm.weight", "model.norm.bias", f"{experts}.0.w2.weight"]
    assert internals.parameter_names(tiny("mixtral"), names) == {
        "norm.weight": None,
        "model.norm.weight": "model.norm.weight",
        "model.norm.bias": None,
        names[3]: "model.layers.0.mlp.experts.down_proj",
    }
    assert internals.ignored_tensors(tiny("gpt2")) and not internals.ignored_tensors(tiny("llama"))
