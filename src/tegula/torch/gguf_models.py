"""Turns a GGUF file into a transformers config and a state dict whose matrices are still packed."""

import re
import warnings
from typing import Any

import numpy as np
import torch
import transformers
from transformers import modeling_gguf_pytorch_utils as theirs
from transformers.integrations.gguf.utils import is_gguf_arch_supported

from tegula.errors import CheckpointError, TegulaWarning
from tegula.quant import Checkpoint, PackedWeight, pieces
from tegula.quant.gguf_file import CONFIG_KEYS
from tegula.torch.packed import as_tensor

# transformers reads these too, but takes seconds over it, and drops their head size and rope scaling.
_FAMILIES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe"}
_KEYS = CONFIG_KEYS | {
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "bos_token_id": "tokenizer.ggml.bos_token_id",
    "eos_token_id": "tokenizer.ggml.eos_token_id",
}
_REQUIRED = ("embedding_length", "block_count", "attention.head_count", "context_length")
_EXPERTS = re.compile(r"blk\.(\d+)\.ffn_(gate|up|down)_exps\.weight")
_ROUTER = re.compile(r"blk\.(\d+)\.ffn_gate_inp\.weight")
_ROPE_DIVISORS = "rope_freqs.weight"


def read_config(checkpoint: Checkpoint) -> Any:
    path, architecture = checkpoint.path, checkpoint.metadata.get("general.architecture")
    if architecture not in _FAMILIES:
        try:
            return transformers.AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
        except (LookupError, ValueError) as error:
            raise CheckpointError(f"{path}: transformers cannot build {architecture!r}: {error}") from None
    own = {key.removeprefix(f"{architecture}."): value for key, value in checkpoint.metadata.items()}
    if missing := [key for key in _REQUIRED if key not in own] + ["token_embd.weight"] * (
        "token_embd.weight" not in checkpoint
    ):
        raise CheckpointError(f"{path} lacks {missing[0]}")
    own.setdefault("attention.head_count_kv", own["attention.head_count"])
    size = own.setdefault("attention.key_length", own["embedding_length"] // own["attention.head_count"])
    if own.get("rope.dimension_count", size) != size:
        raise CheckpointError(f"{path}: rope must turn whole heads, and these have {size} features")
    fields = {name: own[key] for name, key in _KEYS.items() if key in own}
    fields |= {
        "vocab_size": checkpoint.shape_of("token_embd.weight")[0],
        "tie_word_embeddings": "output.weight" not in checkpoint,
        "rope_parameters": _rope(checkpoint, own),
        "attention_bias": "blk.0.attn_q.bias" in checkpoint,
    }
    family = _FAMILIES[architecture]
    if family == "llama":
        fields["mlp_bias"] = "blk.0.ffn_up.bias" in checkpoint
        family = "mixtral" if own.get("expert_count") else family
    if family == "qwen3_moe":
        fields["norm_topk_prob"] = True
    return transformers.AutoConfig.for_model(family, **fields)


def _rope(checkpoint: Checkpoint, own: dict[str, Any]) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": float(own.get("rope.freq_base", 10000))}
    kind = own.get("rope.scaling.type", "linear")
    factor = float(own.get("rope.scaling.factor") or own.get("rope.scale_linear") or 1)
    trained = own.get("rope.scaling.original_context_length", own["context_length"])
    if kind not in ("none", "linear", "yarn") or (kind == "yarn" and _ROPE_DIVISORS in checkpoint):
        raise CheckpointError(f"{checkpoint.path}: the rope scaling {kind!r:.40} is not supported")
    factor = 1.0 if kind == "none" else factor
    if _ROPE_DIVISORS in checkpoint:
        # The file has a divisor for each frequency, which in transformers only longrope takes.
        divisors = (np.asarray(checkpoint[_ROPE_DIVISORS], np.float64) * factor).tolist()
        scaling = {"short_factor": divisors, "long_factor": divisors, "factor": 1.0, "attention_factor": 1.0}
        return rope | scaling | {"rope_type": "longrope", "original_max_position_embeddings": trained}
    if kind == "yarn":
        return rope | {"rope_type": kind, "factor": factor, "original_max_position_embeddings": trained}
    return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}


def stays_packed(checkpoint: Checkpoint) -> bool:
    """transformers converts the other families' tensors in ways that only its own loader knows."""
    architecture = checkpoint.metadata["general.architecture"]
    return architecture != "gpt-oss" and not is_gguf_arch_supported(architecture)


def read_state(checkpoint: Checkpoint, skeleton: Any) -> dict[str, torch.Tensor]:
    """`skeleton` is the model without its weights."""
    config, architecture = skeleton.config, checkpoint.metadata["general.architecture"]
    processor = theirs.TENSOR_PROCESSORS.get(architecture, theirs.TensorProcessor)(config.to_dict())
    names = theirs.get_gguf_hf_weights_map(skeleton, processor, "llama" if architecture == "llama" else None)
    shapes = {name: x.shape for name, x in skeleton.state_dict().items()}
    state: dict[str, Any] = {}
    for name in checkpoint:
        if match := _ROUTER.fullmatch(name):
            names.setdefault(name, f"model.layers.{match[1]}.mlp.gate.weight")
        if match := _EXPERTS.fullmatch(name):
            prefix = f"model.layers.{match[1]}.mlp.experts"
            if match[2] == "down":
                state[f"{prefix}.down_proj"] = as_tensor(checkpoint[name])
            elif match[2] == "gate" and (up := name.replace("_gate_", "_up_")) in checkpoint:
                halves = [as_tensor(checkpoint[each]) for each in (name, up)]
                state[f"{prefix}.gate_up_proj"] = torch.cat(halves, 1)
        elif architecture == "llama" and name in names and re.search(r"\.attn_[qk]\.", name):
            state[names[name]] = as_tensor(_by_halves(checkpoint[name], config.head_dim))
        elif name != _ROPE_DIVISORS:
            _process(processor, name, checkpoint[name], names, state)
    # Some processors leave a vector where the model has one row.
    return {name: x[None] if shapes.get(name) == (1, *x.shape) else x for name, x in state.items()}


def _by_halves(rows: Any, head_size: int) -> Any:
    """llama.cpp's rope pairs neighbouring features, and transformers' pairs the halves of a head."""
    if rows.shape[0] % head_size:
        return rows  # Loading reports the shape.
    order = np.arange(rows.shape[0]).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel()
    return pieces.take_rows(rows, order) if isinstance(rows, PackedWeight) else rows[order]


def _process(processor: Any, name: str, stored: Any, names: dict[str, str], state: dict[str, Any]) -> None:
    """transformers' processors take floats. Tried on a blank, they show what they do to a packed weight."""

    def run(values: Any) -> tuple[Any, Any, dict[str, Any]]:
        placed: dict[str, Any] = {"tensors": {} if is_blank else state}
        result = processor.process(
            weights=values, name=name, tensor_key_mapping=names, parsed_parameters=placed
        )
        return result.weights, result.name, placed["tensors"]

    if is_blank := isinstance(stored, PackedWeight):
        blank = np.empty(stored.shape, np.uint8)  # Its pages are never touched unless it is changed.
        result, renamed, placed = run(blank)
        is_transposed = result.base is blank and result.strides == blank.strides[::-1] and blank.ndim == 2
        if result is blank and len(placed) == 1 and blank.ndim == 2:
            state[next(iter(placed))] = as_tensor(stored)
            return
        if not placed and (result is blank or (is_transposed and result.shape == blank.shape[::-1])):
            if renamed in names:
                state[names[renamed]] = as_tensor(stored) if result is blank else as_tensor(stored).t()
            return
        warnings.warn(
            "some weights are expanded, since transformers rearranges them", TegulaWarning, stacklevel=2
        )
        is_blank, stored = False, stored.dequantize()
    result, renamed, _ = run(stored.astype(np.float32) if stored.dtype.name == "bfloat16" else stored)
    if renamed in names:
        state[names[renamed]] = as_tensor(result)
