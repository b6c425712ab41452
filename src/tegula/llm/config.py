"""A decoder's sizes and options, from `config.json` or from a GGUF file's metadata."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tegula.compiler.semantics import Array
from tegula.errors import CheckpointError
from tegula.quant import Checkpoint

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_MAX_LAYERS = 4096
_GGUF_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
}


@dataclass(frozen=True)
class Config:
    family: str
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    head_size: int
    context: int
    eps: float
    activation: str
    tied: bool
    windows: tuple[int | None, ...]
    """For each layer, how many keys a query sees; None for all."""
    rope: Mapping[str, Any]
    interleaved: bool

    def frequencies(self, length: int) -> tuple[Array, float]:
        """Each pair's angle for one position, and the factor on cos and sin, in a sequence of `length`."""
        rope, size = self.rope, self.head_size
        kind, base, factor, trained = rope["rope_type"], rope["rope_theta"], rope["factor"], rope["trained"]
        if kind == "dynamic":
            base *= (factor * max(length, trained) / trained - factor + 1) ** (size / (size - 2))
        plain = float(base) ** -(np.arange(0, size, 2) / size)
        slowed, gain = np.zeros(size // 2), 1.0
        if kind == "linear":
            slowed += 1
        elif kind == "llama3":
            turns = trained * plain / (2 * math.pi)
            slowed = 1 - (turns - rope["low_freq_factor"]) / (
                rope["high_freq_factor"] - rope["low_freq_factor"]
            )
        elif kind == "yarn":
            slowed, gain = _yarn(rope, size)
        elif kind == "longrope":
            plain /= rope["long_factor" if length > trained else "short_factor"]
            gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
        scaled = plain * (1 - np.clip(slowed, 0, 1) * (1 - 1 / factor)) / rope.get("divisors", 1)
        return scaled.astype(np.float32), float(rope.get("attention_factor") or gain)

    @property
    def frequencies_vary(self) -> bool:
        return self.rope["rope_type"] in ("dynamic", "longrope")


def _yarn(rope: Mapping[str, Any], size: int) -> tuple[Array, float]:
    """Pairs that turned often within the trained context keep their speed; slow ones are interpolated."""
    low, high = (
        size * math.log(rope["trained"] / (2 * math.pi * turns)) / (2 * math.log(rope["rope_theta"]))
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    weights = (
        (rope["mscale"], rope["mscale_all_dim"])
        if rope.get("mscale") and rope.get("mscale_all_dim")
        else (1, 0)
    )
    above, below = (1 + 0.1 * weight * math.log(max(rope["factor"], 1)) for weight in weights)
    return (np.arange(size // 2) - low) / (high - low or 0.001), above / below


def read_config(checkpoint: Checkpoint) -> Config:
    where = (
        checkpoint.path
        if checkpoint.metadata or checkpoint.path.is_file()
        else checkpoint.path / "config.json"
    )
    try:
        config = _parse(_from_gguf(checkpoint) if checkpoint.metadata else checkpoint.config)
        if not np.isfinite(config.frequencies(config.context)[0]).all():
            raise ValueError("its rope settings give frequencies that are not finite")
    except KeyError as error:
        raise CheckpointError(
            f"{where} {'lacks ' + str(error) if where.exists() else 'does not exist'}"
        ) from None
    except (TypeError, ValueError, ArithmeticError) as error:
        raise CheckpointError(f"{where}: {error}") from None
    return config


def _from_gguf(checkpoint: Checkpoint) -> dict[str, Any]:
    family = checkpoint.metadata["general.architecture"]
    own = {key.removeprefix(f"{family}."): value for key, value in checkpoint.metadata.items()}
    rope = {
        "rope_type": own.get("rope.scaling.type", "none").replace("none", "default"),
        "factor": own.get("rope.scaling.factor"),
        "original_max_position_embeddings": own.get("rope.scaling.original_context_length"),
        "divisors": checkpoint.get("rope_freqs.weight"),
    }
    return {
        **{name: own[key] for name, key in _GGUF_KEYS.items() if key in own},
        "model_type": family,
        "vocab_size": checkpoint.shape_of("token_embd.weight")[0],
        "tie_word_embeddings": "output.weight" not in checkpoint,
        "rope_scaling": rope,
        # The converter reorders the rows of q and k for this family alone.
        "gguf_interleaved": family == "llama",
    }


def _parse(fields: Mapping[str, Any]) -> Config:
    def count(name: str, default: int | None = None, most: int = 2**31 - 1) -> int:
        value = default if fields.get(name) is None and default else fields[name]
        if type(value) is not int or not 0 < value <= most:
            raise ValueError(f"{name} must be a whole number from 1 to {most}, got {value!r}")
        return value

    family = str(fields["model_type"]).lower()
    if family not in FAMILIES:
        raise ValueError(
            f"the architecture {family!r} is not supported; expected one of {', '.join(FAMILIES)}"
        )
    activation = str(fields.get("hidden_act", "silu")).lower()
    if activation not in _ACTIVATIONS:
        raise ValueError(
            f"the activation {activation!r} is not supported; expected one of {', '.join(_ACTIVATIONS)}"
        )
    hidden, heads, layers = (
        count("hidden_size"),
        count("num_attention_heads"),
        count("num_hidden_layers", most=_MAX_LAYERS),
    )
    key_heads, head_size = (
        count("num_key_value_heads", heads),
        count("head_dim", hidden // heads, most=1 << 16),
    )
    if heads % key_heads or head_size % 2:
        raise ValueError(
            f"{key_heads} key heads must divide {heads} heads, and their size, {head_size}, must be even"
        )
    rope, context = _rope(fields, count("max_position_embeddings", 2048))
    has_window = fields.get("sliding_window") and (family == "mistral" or fields.get("use_sliding_window"))
    first_windowed = 0 if family == "mistral" else fields.get("max_window_layers", 28)
    kinds = fields.get("layer_types") or [
        "sliding_attention" * (layer >= first_windowed) for layer in range(layers)
    ]
    if len(kinds) != layers:
        raise ValueError(f"layer_types has {len(kinds)} entries for {layers} layers")
    return Config(
        family=family,
        vocabulary=count("vocab_size"),
        hidden=hidden,
        intermediate=count("intermediate_size"),
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        context=context,
        eps=float(fields.get("rms_norm_eps", 1e-6)),
        activation=_ACTIVATIONS[activation],
        tied=bool(fields.get("tie_word_embeddings", False)),
        windows=tuple(
            count("sliding_window") if has_window and kind == "sliding_attention" else None for kind in kinds
        ),
        rope=rope,
        interleaved=bool(fields.get("gguf_interleaved")),
    )


def _rope(fields: Mapping[str, Any], positions: int) -> tuple[dict[str, Any], int]:
    """The rope settings under one set of names, and the longest sequence that they allow."""
    given = dict(fields.get("rope_scaling") or fields.get("rope_parameters") or {})
    rope = {name: value for name, value in given.items() if value is not None}
    kind = rope["rope_type"] = str(rope.get("rope_type") or rope.get("type") or "default").lower()
    if kind not in ("default", "linear", "dynamic", "llama3", "yarn", "longrope"):
        raise ValueError(f"the rope scaling {kind!r} is not supported")
    rope["rope_theta"] = float(rope.get("rope_theta") or fields.get("rope_theta") or 10000.0)
    original = fields.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")
    rope["trained"] = positions if kind == "dynamic" else original or positions
    rope["factor"] = float(rope.get("factor") or positions / rope["trained"])
    stretched = int(rope["factor"] * rope["trained"]) if kind in ("dynamic", "yarn") else 0
    return rope, max(positions, stretched)
