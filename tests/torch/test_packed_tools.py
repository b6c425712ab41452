"""Packed models with peft, Trainer, accelerate, other processes, autocast and torch's fused layers."""

import copy
import pickle
import warnings
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch_models import accelerated, error, tokens, watched

import tegula
from tegula import quant
from tegula.bench.tiny_models import tiny
from tegula.errors import TegulaWarning
from tegula.torch import PackedTensor, accelerate, blobs, dequantize, from_pretrained, report

EXACT = 1e-3


def packed_names(model):
    return {name for name, x in model.named_parameters() if isinstance(x, PackedTensor)}


@pytest.fixture
def llama():
    return accelerate(tiny("llama"), "q4_0")


@pytest.fixture
def decodings(monkeypatch):
    """Gains the shape of each weight that is decoded whole."""
    seen, decode = [], blobs.decode
    monkeypatch.setattr(blobs, "decode", lambda weight: seen.append(weight.shape) or decode(weight))
    return seen


@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_a_safe_merge_keeps_a_small_adapters_effect(llama, options, need, inference):
    peft, ids = need.module("peft"), tokens(2, 9)
    base = llama(ids).logits
    model = peft.get_peft_model(llama, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], **options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.normal_(0, 0.01)
    effect = model(ids).logits - base
    with pytest.warns(TegulaWarning, match="replaced by a dense one"):
        merged = model.merge_and_unload(safe_merge=True)
    assert error(merged(ids).logits - base, effect) < 0.02
    assert "model.layers.0.mlp.up_proj.weight" in packed_names(merged)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("format", quant.FORMATS)
def test_a_small_change_through_data_is_kept_in_every_format(format):
    packed = quant.PackedSpec((16, 256), format).example(np.random.default_rng(0))
    weight, values = nn.Parameter(PackedTensor(packed), False), torch.from_numpy(packed.dequantize())
    values += 1e-3 * values.std() * torch.randn_like(values)
    with warnings.catch_warnings(action="ignore", category=TegulaWarning):
        weight.data.copy_(values)
    assert torch.equal(weight, values)


def test_a_write_through_data_is_kept_exactly_and_a_load_is_rounded():
    layer, values = accelerate(nn.Linear(64, 64), "q4_0"), torch.randn(64, 64)
    layer.load_state_dict({"weight": values, "bias": layer.bias})
    layer.weight.data.copy_(layer.weight.dequantize())
    assert packed_names(layer) == {"weight"} and 0.01 < error(layer.weight, values) < 0.15
    data = layer.weight.data
    with pytest.warns(TegulaWarning, match="replaced by a dense one"):
        data.copy_(values).mul_(2)
    assert type(layer.weight) is nn.Parameter and torch.equal(layer.weight, 2 * values)


@pytest.mark.parametrize(
    "unfreeze", [nn.Module.requires_grad_, lambda m: setattr(m.weight, "requires_grad", True)]
)
def test_a_weight_that_is_unfrozen_trains(unfreeze):
    layer, x = accelerate(nn.Linear(64, 64), "q4_0"), torch.ones(1, 64)
    before, optimizer = layer.weight.dequantize(), torch.optim.SGD(layer.parameters(), 0.001)
    with pytest.warns(TegulaWarning, match="to be trained"):
        unfreeze(layer)
    layer(x).sum().backward()
    optimizer.step()
    torch.testing.assert_close(layer.weight.detach(), before - 0.001)


@pytest.mark.parametrize("family", ["llama", "roberta"])
def test_a_quantized_classifiers_head_trains(family, need, tmp_path):
    peft, ids, labels = need.module("peft"), tokens(2, 9), torch.tensor([0, 2])
    config = tiny(family, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0).config
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    loader = transformers.AutoModelForSequenceClassification
    base = from_pretrained(tmp_path, quantize="q4_0", model_class=loader, num_labels=3)
    last = "score" if family == "llama" else "classifier.out_proj"
    assert packed_names(base) and "labels" in report(base)[last].reason
    with warnings.catch_warnings(action="ignore", category=TegulaWarning):
        model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=4))
    head = {name: x for name, x in model.named_parameters() if "modules_to_save" in name}
    before, optimizer, losses = copy.deepcopy(head), torch.optim.Adam(head.values(), 0.01), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(model(input_ids=ids, labels=labels).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]
    assert head and not any(torch.equal(head[name], before[name]) for name in head)


@pytest.mark.parametrize("has_adapter", [False, pytest.param(True, marks=pytest.mark.full)])
def test_trainer_resumes_from_its_own_checkpoint(has_adapter, need, tmp_path):
    need.module("accelerate")
    data = [{"input_ids": row, "labels": row} for row in tokens(8, 9)]

    def trained(starts_elsewhere, checkpoint):
        model = accelerate(tiny("llama"), "q4_0")
        if has_adapter:
            peft = need.module("peft")
            model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"]))
        elif starts_elsewhere:
            with torch.no_grad():
                model.model.layers[0].mlp.up_proj.weight.copy_(torch.randn(128, 64))
        settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, **settings)
        transformers.Trainer(model, arguments, train_dataset=data).train(checkpoint)
        return model

    whole, resumed = trained(False, None), trained(True, str(tmp_path / "checkpoint-2"))
    assert packed_names(resumed) == packed_names(whole) != set()
    ids = tokens(2, 9)
    assert (
        error(resumed(ids).logits, whole(ids).logits)
        < 1e-6
        < 0.01
        < error(accelerate(tiny("llama"), "q4_0")(ids).logits, whole(ids).logits)
    )


def test_sharing_memory_keeps_the_model_and_its_earlier_views_right(llama, inference):
    ids, model = tokens(2, 9), copy.deepcopy(llama)
    weight, expected = model.lm_head.weight.packed, [model(ids).logits for _ in range(10)][-1]
    model.share_memory()
    assert all(x.is_shared() for x in model.parameters()) and packed_names(model) == packed_names(llama)
    assert torch.equal(model(ids).logits, expected)
    assert (weight.dequantize() == llama.lm_head.weight.packed.dequantize()).all()


def test_what_is_sent_to_another_process_shares_its_memory(inference):
    layer = accelerate(nn.Linear(64, 64), "q8_0")
    twin = pickle.loads(ForkingPickler.dumps(layer))
    layer.weight.copy_(torch.full((64, 64), 127.0))
    assert isinstance(twin.weight, nn.Parameter) and twin.weight.dequantize().unique().tolist() == [127]


def test_a_spawned_process_runs_a_packed_model(inference):
    model, x = accelerate(nn.Sequential(nn.Linear(64, 64), nn.RMSNorm(64)), "q8_0"), torch.randn(2, 9, 64)
    found = torch.zeros(2, 9, 64).share_memory_()
    code = "found.data.copy_(model(x))"
    process = torch.multiprocessing.get_context("spawn").Process(
        target=exec, args=(code, {"model": model, "x": x, "found": found})
    )
    process.start()
    process.join(120)
    assert process.exitcode == 0 and error(found, model(x)) < 1e-6


def test_offloaded_weights_stay_packed(llama, need, decodings, inference):
    offloading, ids = need.module("accelerate"), tokens(2, 9)
    expected = llama(ids).logits
    offloading.cpu_offload(llama, "cpu")
    for _ in range(2):
        assert error(llama(ids).logits, expected) < EXACT
    assert not decodings and llama.lm_head.weight.is_meta


def test_packed_weights_are_not_mistaken_for_tied_ones(llama, need, tmp_path, inference):
    offloading, ids = need.module("accelerate"), tokens(2, 9)
    expected = llama(ids).logits
    places = {"lm_head": "cpu", **{f"model.{name}": "cpu" for name, _ in llama.model.named_children()}}
    offloading.dispatch_model(llama, places | {"model.norm": "disk"}, offload_dir=tmp_path)
    assert error(llama(ids).logits, expected) < EXACT


def kernels_of(function, *arguments, **named):
    with tegula.profile() as profile:
        result = function(*arguments, **named)
    return result, [f"{record.op}/{record.kernel}" for record in profile.records]


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_under_autocast_packed_weights_run_our_kernels_as_the_report_says(family, decodings, inference):
    ours, ids = accelerate(tiny(family), "q4_0"), tokens(1, 1)
    dense = tegula.torch.restore(dequantize(copy.deepcopy(ours)))
    truth = dense(ids).logits
    decodings.clear()
    with torch.autocast("cpu"):
        (found, ran), expected = kernels_of(ours, ids), dense(ids).logits
        named = {x.kernels.get("decode", x.kernels.get("any")) for x in report(ours).replaced}
    assert set(ran) == named - {"torch"} and not decodings
    assert found.logits.dtype == expected.dtype and error(found.logits, truth) < 2 * error(expected, truth)


def test_a_lora_step_under_autocast_copies_no_weight_and_has_its_twins_gradients(llama, need, monkeypatch):
    peft, ids = need.module("peft"), tokens(2, 9)

    def gradients(base):
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
        with torch.autocast("cpu"):
            loss = model(ids, labels=ids).loss
        loss.backward()
        return torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])

    expected = gradients(tegula.torch.restore(dequantize(copy.deepcopy(llama))))
    own, used, view = {x.blob.data_ptr() for x in llama.parameters() if x.ndim == 2}, set(), blobs.weight_in
    monkeypatch.setattr(blobs, "weight_in", lambda blob, text: used.add(blob.data_ptr()) or view(blob, text))
    found, ran = watched(gradients, llama)
    assert used == own and {"linear", "rms_norm"} <= ran and error(found, expected) < 0.1


MASKS = {
    "none": {},
    "causal": {"mask": torch.ones(9, 9, dtype=torch.bool).triu(1)},
    "padding": {"src_key_padding_mask": torch.arange(9) >= torch.tensor([[9], [5]])},
}
MASKS["both"] = MASKS["causal"] | MASKS["padding"]


@pytest.mark.filterwarnings("ignore:.*(nested|enable_nested_tensor)")
@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}], ids=["post", "pre"])
@pytest.mark.parametrize("masks", MASKS)
def test_torchs_fused_encoder_multiplies_packed_weights_as_they_are(masks, options, decodings, inference):
    layer = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True, **options)
    ours, x = accelerate(nn.TransformerEncoder(layer, 1).eval(), "q8_0"), torch.randn(2, 9, 64)
    for parameter in ours.parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    expected = dequantize(copy.deepcopy(ours))(x, **MASKS[masks])
    decodings.clear()
    found, ran = kernels_of(ours, x, **MASKS[masks])
    assert error(found, expected) < EXACT and not decodings
    assert len(ran) == len(report(ours).replaced) == 3


@pytest.mark.parametrize("options", [{}, {"average_attn_weights": False}, {"need_weights": False}])
def test_torchs_fused_attention_multiplies_packed_weights_as_they_are(options, decodings, inference):
    ours, x = accelerate(nn.MultiheadAttention(64, 4, batch_first=True).eval(), "q8_0"), torch.randn(2, 9, 64)
    options = options | {"key_padding_mask": MASKS["padding"]["src_key_padding_mask"]}
    expected = dequantize(copy.deepcopy(ours))(x, x, x, **options)
    decodings.clear()
    torch.testing.assert_close(ours(x, x, x, **options), expected, atol=1e-3, rtol=0)
    assert not decodings


@pytest.mark.parametrize("is_training", [False, True])
def test_the_report_knows_which_dense_layers_torchs_fused_ones_skip(is_training, everywhere, inference):
    layer = accelerated(nn.TransformerEncoderLayer(64, 4, 64, batch_first=True).train(is_training))
    _, ran = kernels_of(layer, torch.randn(2, 9, 64))
    assert len(ran) == len(report(layer).replaced) == (2 if is_training else 0)
    assert "never calls it" in report(layer)["self_attn.out_proj"].reason
