"""Tiny random models, as transformers and the gguf package write them. One size keeps the kernels few."""

import functools
import json
import re

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

SIZES = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
IDS = np.random.default_rng(0).integers(0, SIZES["vocab_size"], 40)
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXTS = [
    "Why is the sky blue? It's the air that scatters the light, and we'RE under it.",
    "  two spaces,\ttabs\n\nand lines \n",
    "12345 and 12345 is 24690; 3.14159",
    "naïve café, cafe\u0301, 日本語 and 🦙",
    "<|im_start|>user\nthe sky<|im_end|> is </s>blue",
]


def relative_error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def make(family="llama", dtype=torch.float32, **options):
    """Large weights, so that attention is sharp and every setting shows in the logits."""
    config = transformers.AutoConfig.for_model(
        family, **SIZES | {"head_dim": 16, "eos_token_id": 2} | options
    )
    model, generator = transformers.AutoModelForCausalLM.from_config(config), torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=generator) * 0.2 + ("norm" in name)
        parameter.data = values.to(dtype)
    return model.eval()


def save(model, folder, **options):
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder, **options)
    wrapped(byte_level()).save_pretrained(folder)
    return folder


def logits(model, ids=IDS):
    with torch.no_grad():
        return model.float()(torch.tensor(np.array([ids]))).logits[0].numpy()


def edit_json(path, **changes):
    """An ellipsis removes a key."""
    merged = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not ...}))


def wrapped(tokenizer):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def _with_start(tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


@functools.cache
def byte_level(scheme="gpt-2"):
    """Its merges are learnt across words, so that cutting the text wrongly changes the tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=scheme == "llama-bpe"))
    tokenizer.pre_tokenizer = uncut = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=SIZES["vocab_size"],
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(TEXTS[:4], trainer)
    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    steps = {
        "gpt-2": [gpt2],
        "smollm": [pre_tokenizers.Digits(individual_digits=True), gpt2],
        "qwen2": [pre_tokenizers.Split(tokenizers.Regex(PRETOKENIZE_REGEX), "isolated"), uncut],
        "llama-bpe": [pre_tokenizers.Split(tokenizers.Regex(TikTokenConverter().pattern), "isolated"), uncut],
    }
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps[scheme]), decoders.ByteLevel()
    if scheme == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    return _with_start(tokenizer) if scheme == "llama-bpe" else tokenizer


def byte_level_fields(scheme="gpt-2"):
    model = json.loads(byte_level(scheme).to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return {
        "model": "gpt2",
        "pre": scheme,
        "tokens": tokens,
        "token_type": [3 if token in SPECIAL else 1 for token in tokens],
        "merges": [" ".join(pair) for pair in model["merges"]],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


def unpermuted(rows, head_size):
    """From the order of interleaved rope to that of rope on halves."""
    return rows.reshape(-1, head_size // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def write_gguf(model, path, kind="F32", *, vocabulary=None, extras=None, tensors=None):
    """Writes as llama.cpp's converter does, and rounds the model's own weights to those of the file."""
    config, family, kind = model.config, model.config.model_type, gguf.GGMLQuantizationType[kind]
    writer = gguf.GGUFWriter(path, family)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_chat_template(TEMPLATE)
    keys = {f"tokenizer.ggml.{key}": value for key, value in (vocabulary or byte_level_fields()).items()}
    for key, value in (keys | (extras or {})).items():
        is_count = type(value) is int and value >= 0  # llama.cpp takes no other type for these.
        types = gguf.GGUFValueType
        writer.add_key_value(key, value, types.UINT32 if is_count else types.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values, own_kind = parameter.data.numpy(), kind if parameter.ndim == 2 else type(kind).F32
        stored = gguf.quantize(values.copy(), own_kind)
        values[:] = gguf.dequantize(stored, own_kind)
        if family == "llama" and re.search(r"[qk]_proj", name):
            heads = len(stored) // config.head_dim
            stored = stored.reshape(heads, 2, -1, *stored.shape[1:]).swapaxes(1, 2).reshape(stored.shape)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), stored, raw_dtype=own_kind)
    for name, values in (tensors or {}).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
