"""Both loaders compute the model that a folder describes, or refuse it by name."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from checkpoints import families
from llm import tiny
from llm.tiny import relative_error

from tegula import llm
from tegula.errors import CheckpointError
from tegula.quant import PackedSpec
from tegula.runtime.arrays import as_torch
from tegula.torch import from_pretrained, gains


def edit_tensors(folder, edit, file="model.safetensors", writer="pt"):
    tensors = {name: x.clone() for name, x in safetensors.torch.load_file(folder / file).items()}
    edited = {name: x.contiguous() for name, x in edit(tensors).items()}
    safetensors.torch.save_file(edited, folder / file, {"format": writer})


@pytest.mark.parametrize(
    "name", ["model.norm.bias", "model.layers.0.self_attn.q_proj.bias", "norm.weight", "score.weight"]
)
def test_a_stray_tensor_is_refused(logits_of, no_reads, folder, name):
    edit_tensors(folder, lambda tensors: tensors | {name: torch.ones(64)})
    with pytest.raises(CheckpointError, match=f"would leave out: '{name}'"):
        logits_of(folder)


def test_awq_scales_of_an_activation_are_refused(no_reads, tmp_path):
    families.make("starcoder2").save_pretrained(tmp_path)
    arrays = PackedSpec((64, 96), "awq", group_size=32).example(np.random.default_rng(0)).export()
    added = {f"model.layers.0.mlp.c_proj.{role}": torch.from_numpy(x) for role, x in arrays.items()}
    added["model.layers.0.mlp.act.scales"] = torch.ones(96)
    edit_tensors(tmp_path, lambda x: {k: v for k, v in x.items() if "0.mlp.c_proj.w" not in k} | added)
    tiny.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "awq", "group_size": 32})
    with pytest.raises(CheckpointError, match=r"leave out: 'model\.layers\.0\.mlp\.act\.scales'$"):
        from_pretrained(tmp_path)


def test_a_stray_tensor_in_a_pickle_is_refused(folder):
    (folder / "model.safetensors").unlink()
    torch.save(state := tiny.make().state_dict(), folder / "pytorch_model.bin")
    assert relative_error(tiny.logits(from_pretrained(folder)), tiny.logits(tiny.make())) < 1e-4
    torch.save(state | {"model.norm.bias": torch.ones(64)}, folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"leave out: 'model\.norm\.bias'"):
        from_pretrained(folder)


def test_a_stray_tensor_among_packed_records_is_refused(folder, request):
    from_pretrained(folder, quantize="q4_0").save_pretrained(packed := folder.with_name("packed"))
    edit_tensors(packed, lambda tensors: tensors | {"model.norm.bias": torch.ones(64)})
    request.getfixturevalue("no_reads")
    with pytest.raises(CheckpointError, match=r"leave out: 'model\.norm\.bias'$"):
        from_pretrained(packed)


def test_what_real_folders_add_is_harmless(logits_of, folder):
    edit_tensors(folder, lambda x: x | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    keys = {"is_llama_config": True, "rope_interleaved": False, "unsloth_fixed": True, "sliding_window": None}
    tiny.edit_json(folder / "config.json", **keys, rope_traditional=False, is_causal=True)
    assert relative_error(logits_of(folder), tiny.logits(tiny.make())) < 1e-4


def test_a_caller_may_ask_for_less_than_the_checkpoint_has(folder):
    assert type(from_pretrained(folder, model_class=transformers.AutoModel)) is transformers.LlamaModel
    assert len(from_pretrained(folder, num_hidden_layers=1).model.layers) == 1
    edit_tensors(folder, lambda tensors: tensors | {"model.norm.bias": torch.ones(64)})
    with pytest.raises(CheckpointError, match=r"leave out: 'model\.norm\.bias'$"):
        from_pretrained(folder, model_class=transformers.AutoModel)


@pytest.mark.parametrize(
    ("key", "value"), [("sliding_window", 7), ("final_logit_softcapping", 30.0), ("rope_interleaved", True)]
)
def test_a_key_that_is_not_applied_is_refused(logits_of, no_reads, folder, key, value):
    tiny.edit_json(folder / "config.json", **{key: value})
    with pytest.raises(CheckpointError, match=f"sets {key} to"):
        logits_of(folder)


def test_attention_in_both_directions_is_applied_by_torch_and_refused_by_llm(folder, monkeypatch):
    monkeypatch.setattr(gains, "is_demanded", lambda: True)  # Small layers would stay with torch.
    tiny.edit_json(folder / "config.json", is_causal=False)
    expected = tiny.logits(transformers.AutoModelForCausalLM.from_pretrained(folder))
    assert relative_error(expected, tiny.logits(tiny.make())) > 0.1
    assert relative_error(tiny.logits(from_pretrained(folder)), expected) < 1e-4
    with pytest.raises(CheckpointError, match="sets is_causal to False"):
        llm.load(folder)


def test_a_traditional_rope_pairs_neighbours(logits_of, folder, monkeypatch):
    tiny.edit_json(folder / "config.json", rope_traditional=True)
    found = logits_of(folder)

    def rotate(q, k, cos, sin):
        turn = torch.complex(cos, sin)[:, None, :, :8]
        return (
            torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (8, 2))) * turn).flatten(-2)
            for x in (q, k)
        )

    monkeypatch.setattr(transformers.models.llama.modeling_llama, "apply_rotary_pos_emb", rotate)
    assert relative_error(found, tiny.logits(tiny.make())) < 1e-4


def test_a_traditional_rope_is_refused_where_mlx_lm_passes_it_over(logits_of, tmp_path):
    tiny.edit_json(tiny.save(tiny.make("qwen3"), tmp_path) / "config.json", rope_traditional=True)
    with pytest.raises(CheckpointError, match="sets rope_traditional to True"):
        logits_of(tmp_path)


def test_a_whole_file_wins_over_an_index_left_from_shards(logits_of, folder):
    tiny.make(intermediate_size=32).save_pretrained(old := folder.with_name("old"), max_shard_size="100KB")
    shutil.copy(old / "model.safetensors.index.json", folder)
    expected = tiny.logits(tiny.make())
    assert relative_error(logits_of(folder), expected) < 1e-4
    for shard in old.glob("*.safetensors"):
        shutil.copy(shard, folder)
    assert relative_error(logits_of(folder), expected) < 1e-4


def test_the_file_that_the_config_names_is_the_one_read(logits_of, folder):
    shutil.copy(folder / "model.safetensors", folder / "tuned.safetensors")
    edit_tensors(folder, lambda tensors: {name: x * 0 for name, x in tensors.items()})
    tiny.edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    assert relative_error(logits_of(folder), tiny.logits(tiny.make())) < 1e-4


def add_adapter(folder, need, model=None, **settings):
    """Gives peft's logits."""
    peft = need.module("peft")
    settings = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj", "down_proj"]} | settings
    tuned = peft.get_peft_model(model or tiny.make(), peft.LoraConfig(**settings)).eval()
    generator = torch.Generator().manual_seed(1)
    for parameter in (x for x in tuned.parameters() if x.requires_grad):
        parameter.data += torch.randn(parameter.shape, generator=generator) * 0.1
    tuned.save_pretrained(folder)
    return tiny.logits(tuned)


@pytest.mark.sampled(4)
@pytest.mark.filterwarnings("ignore:.*embedding layers")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_rslora": True, "rank_pattern": {"1.self_attn.q_proj": 8}, "alpha_pattern": {"v_proj": 20}},
        {"modules_to_save": ["lm_head", "model.norm"]},
        {"target_modules": ["lm_head"]},
    ],
    ids=["plain", "scales", "modules", "head"],
)
def test_an_adapter_beside_the_weights_is_applied(logits_of, folder, need, settings):
    expected = add_adapter(folder, need, **settings)
    assert relative_error(expected, tiny.logits(tiny.make())) > 0.05
    assert relative_error(logits_of(folder), expected) < 1e-4


def test_an_adapter_over_quantized_weights_is_applied(logits_of, folder, need):
    model = tiny.make()
    weight = PackedSpec((64, 64), "affine4", group_size=32).example(np.random.default_rng(0))
    model.model.layers[0].self_attn.q_proj.weight.data = torch.from_numpy(weight.dequantize())
    roles = {"words": "weight"}
    arrays = {f"model.layers.0.self_attn.q_proj.{roles.get(k, k)}": x for k, x in weight.export().items()}
    edit_tensors(folder, lambda tensors: tensors | {name: as_torch(x) for name, x in arrays.items()})
    tiny.edit_json(folder / "config.json", quantization={"bits": 4, "group_size": 32})
    expected = add_adapter(folder, need, model)
    assert relative_error(logits_of(folder), expected) < 1e-3


def test_steps_apply_the_adapter_too(folder, need):
    expected, decoder = add_adapter(folder, need), llm.load(folder).decoder()
    found = [decoder.step(token).copy() for token in tiny.IDS[:4]]
    assert relative_error(np.array(found), expected[:4]) < 1e-4


def test_an_adapter_that_would_be_applied_in_part_is_refused(logits_of, folder, need):
    """transformers itself leaves DoRA's magnitudes out."""
    add_adapter(folder, need, use_dora=True)
    with pytest.raises(CheckpointError, match=r"sets use_dora to True|lacks .*lora_magnitude_vector"):
        logits_of(folder)


def test_an_adapter_s_stray_tensor_is_refused(logits_of, folder, need):
    add_adapter(folder, need)
    edit_tensors(
        folder,
        lambda x: x | {"base_model.model.model.norm.bias": torch.ones(64)},
        "adapter_model.safetensors",
    )
    with pytest.raises(CheckpointError, match=r"leave out: '.*model\.norm\.bias'"):
        logits_of(folder)


def test_an_adapter_is_refused_without_peft(folder, monkeypatch):
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(CheckpointError, match="install peft"):
        from_pretrained(folder)


def as_mlx_lm_stores(family, name, x):
    if "conv1d.weight" in name:
        return name, x.movedim(2, 1)
    if family == "gpt2":
        return name.replace("transformer.", "model."), x.T if ".c_" in name and x.ndim == 2 else x
    return name, x + (family == "qwen3_next" and name.endswith("norm.weight") and "linear_attn" not in name)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("family", ["mamba", "gpt2", "qwen3_next"])
def test_what_mlx_lm_changes_is_undone(tmp_path, family):
    model = families.make(family)
    model.save_pretrained(tmp_path)
    edit_tensors(
        tmp_path, lambda x: dict(as_mlx_lm_stores(family, *item) for item in x.items()), writer="mlx"
    )
    assert relative_error(families.logits(from_pretrained(tmp_path)), families.logits(model)) < 1e-4


def test_weights_into_which_mlx_lm_folds_constants_are_refused(folder):
    edit_tensors(folder, lambda tensors: tensors, writer="mlx")
    tiny.edit_json(folder / "config.json", model_type="falcon_h1")
    with pytest.raises(CheckpointError, match="cannot undo what mlx-lm does"):
        from_pretrained(folder)
