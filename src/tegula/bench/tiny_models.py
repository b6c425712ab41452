"""Random transformers models so small that a call's fixed costs are all of its time."""

from typing import Any

import torch
import transformers

_DECODER: dict[str, Any] = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_RECURRENT: dict[str, Any] = {
    "vocab_size": 96,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "state_size": 16,
    "eos_token_id": None,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_SETTINGS: dict[str, dict[str, Any]] = {
    "llama": _DECODER | {"tie_word_embeddings": True},
    "mistral": _DECODER | {"sliding_window": 4},
    "gemma2": _DECODER | {"sliding_window": 4, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "mixtral": _DECODER | _EXPERTS,
    "gpt_oss": _DECODER | _EXPERTS | {"sliding_window": 4},
    "gpt2": {
        "vocab_size": 96,
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 4,
        "bos_token_id": 1,
        "eos_token_id": None,
    },
    "mamba": _RECURRENT,
    "mamba2": _RECURRENT | {"num_heads": 8, "head_dim": 16, "n_groups": 2, "chunk_size": 4},
    "qwen3_next": _DECODER
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    },
}


def tiny(family: str, dtype: torch.dtype = torch.float32, **changes: Any) -> Any:
    """Its gains and biases are random too, since their usual ones and zeros would hide mistakes."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SETTINGS.get(family, _DECODER) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model.to(dtype).eval()
