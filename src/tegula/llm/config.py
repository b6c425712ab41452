"""A decoder's sizes and options, from the fields of transformers' `config.json`."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tegula.checkpoints import ModelFiles
from tegula.checkpoints.model_files import unapplied
from tegula.compiler.semantics import Array
from tegula.errors import CheckpointError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
GGUF_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_ROPE_SCALINGS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_MAX_LAYERS = 4096
# What transformers takes for a key that a `config.json` leaves out.
_DEFAULTS = {
    "mistral": {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072},
    "qwen2": {"sliding_window": 4096, "max_position_embeddings": 32768},
    "qwen3": {"sliding_window": 4096, "max_position_embeddings": 32768, "head_dim": 128},
}
_UNAPPLIED = {"is_causal": (None, True), "per_layer_config": (None, {})}
"""Keys that transformers applies to every family, with the values that change nothing."""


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
    biased: frozenset[str]
    """The projections that may have a bias, such as `q` and `down`."""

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
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            slowed = (high - turns) / (high - low)
        elif kind == "yarn":
            slowed, gain = _yarn(rope, size)
        elif kind == "longrope":
            plain /= rope["long_factor" if length > trained else "short_factor"]
            gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
        scaled = plain * (1 - np.clip(slowed, 0, 1) * (1 - 1 / factor))
        return scaled.astype(np.float32), float(rope.get("attention_factor") or gain)

    @property
    def frequencies_vary(self) -> bool:
        return self.rope["rope_type"] in ("dynamic", "longrope")

    def outdates_keys(self, length: int, new_length: int) -> bool:
        """Whether growing a sequence takes it from longrope's short factors to its long ones."""
        rope = self.rope
        is_crossing = rope["rope_type"] == "longrope" and 0 < length <= rope["trained"] < new_length
        return is_crossing and rope["short_factor"] != rope["long_factor"]


def _yarn(rope: Mapping[str, Any], size: int) -> tuple[Array, float]:
    """Pairs that turned often within the trained context keep their speed; slow ones are interpolated."""
    low, high = (
        size * math.log(rope["trained"] / (2 * math.pi * turns)) / (2 * math.log(rope["rope_theta"]))
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    weights = rope.get("mscale", 0), rope.get("mscale_all_dim", 0)
    weights = weights if all(weights) else (1, 0)
    above, below = (1 + 0.1 * weight * math.log(max(rope["factor"], 1)) for weight in weights)
    return (np.arange(size // 2) - low) / (high - low or 0.001), above / below


def read_config(files: ModelFiles) -> Config:
    where = files.config_path
    try:
        config = _parse(_DEFAULTS.get(str(files.config["model_type"]).lower(), {}) | files.config)
        with np.errstate(all="ignore"):
            angles = [np.multiply(*config.frequencies(length)) for length in (1, config.context)]
        if not np.isfinite(angles).all():
            raise ValueError("its rope settings give frequencies that are not finite")
    except KeyError as error:
        raise CheckpointError(f"{where} lacks {error}") from None
    except (TypeError, ValueError, ArithmeticError) as error:
        raise CheckpointError(f"{where}: {error}") from None
    for key, neutral in _UNAPPLIED.items():
        if files.config.get(key) not in neutral:
            raise unapplied(where, key, files.config[key])
    return config


def _choice(what: str, value: Any, known: Collection[str]) -> str:
    if (name := str(value).lower()) not in known:
        raise ValueError(f"the {what} {name!r} is not supported; expected one of {', '.join(known)}")
    return name


def _count(fields: Mapping[str, Any], name: str, default: int | None = None, most: int = 2**31 - 1) -> int:
    value = default if fields.get(name) is None and default else fields[name]
    if type(value) not in (int, float) or not 0 < value <= most or value % 1:
        raise ValueError(f"{name} must be a whole number from 1 to {most}, got {value!r}")
    return int(value)


def _positive(fields: Mapping[str, Any], name: str, default: float) -> float:
    value = default if fields.get(name) is None else fields[name]
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive number, got {value!r}")
    return float(value)


def _flag(fields: Mapping[str, Any], name: str) -> bool:
    if fields.get(name) not in (None, False, True):
        raise ValueError(f"{name} must be true or false, got {fields[name]!r}")
    return bool(fields.get(name))


def _parse(fields: Mapping[str, Any]) -> Config:
    family = _choice("architecture", fields["model_type"], FAMILIES)
    hidden, heads = _count(fields, "hidden_size"), _count(fields, "num_attention_heads")
    key_heads = _count(fields, "num_key_value_heads", heads)
    head_size = _count(fields, "head_dim", hidden // heads, most=1 << 16)
    if heads % key_heads:
        raise ValueError(f"{key_heads} key heads do not divide {heads} heads")
    if head_size % 2 or fields.get("rotary_dim", head_size) != head_size:
        raise ValueError(f"rope must turn whole heads of an even size, and these have {head_size} features")
    rope, context = _rope(fields)
    return Config(
        family=family,
        vocabulary=_count(fields, "vocab_size"),
        hidden=hidden,
        intermediate=_count(fields, "intermediate_size"),
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        context=context,
        eps=_positive(fields, "rms_norm_eps", 1e-6),
        activation=_ACTIVATIONS[_choice("activation", fields.get("hidden_act", "silu"), _ACTIVATIONS)],
        tied=_flag(fields, "tie_word_embeddings"),
        windows=_windows(fields, family),
        rope=rope,
        interleaved=_flag(fields, "rope_traditional"),
        biased=_biased(fields, family),
    )


def _biased(fields: Mapping[str, Any], family: str) -> frozenset[str]:
    attention = [*"qkvo"] * (family in ("llama", "qwen3") and _flag(fields, "attention_bias"))
    mlp = ["gate", "up", "down"] * (family == "llama" and _flag(fields, "mlp_bias"))
    return frozenset("qkv" if family == "qwen2" else attention + mlp)


def _windows(fields: Mapping[str, Any], family: str) -> tuple[int | None, ...]:
    layers = _count(fields, "num_hidden_layers", most=_MAX_LAYERS)
    slides = family == "mistral" or (family != "llama" and _flag(fields, "use_sliding_window"))
    if not slides or fields.get("sliding_window") is None:
        return (None,) * layers
    window = _count(fields, "sliding_window")
    if not (kinds := fields.get("layer_types")):
        first = 0 if family == "mistral" else fields.get("max_window_layers", 28)
        return tuple(window if layer >= first else None for layer in range(layers))
    if len(kinds) != layers:
        raise ValueError(f"layer_types has {len(kinds)} entries for {layers} layers")
    known = {"full_attention": None, "sliding_attention": window}
    return tuple(known[_choice("layer type", kind, known)] for kind in kinds)


def _rope(fields: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    """The rope settings under one set of names, and the longest sequence that they allow."""
    given = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise ValueError(f"the rope settings must be an object, got {given!r}")
    rope = {name: value for name, value in given.items() if value is not None}
    kind = _choice("rope scaling", rope.get("rope_type") or rope.get("type") or "default", _ROPE_SCALINGS)
    if (share := rope.get("partial_rotary_factor", fields.get("partial_rotary_factor"))) not in (None, 1):
        raise ValueError(f"partial_rotary_factor must be 1, got {share!r}")
    positions, original = _count(fields, "max_position_embeddings", 2048), "original_max_position_embeddings"
    trained = positions if kind == "dynamic" else _count(fields, original, _count(rope, original, positions))
    factor = _positive(rope, "factor", positions / trained)
    theta = _positive(rope, "rope_theta", _positive(fields, "rope_theta", 10000))
    rope |= {"rope_type": kind, "rope_theta": theta, "trained": trained, "factor": factor}
    return rope, max(positions, int(factor * trained) if kind in ("dynamic", "yarn") else 0)
