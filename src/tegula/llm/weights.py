"""Reads a decoder's weights, checks them against its config, and packs them for the kernels."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tegula import quant
from tegula.compiler.semantics import Array
from tegula.errors import CheckpointError, TegulaWarning
from tegula.llm.config import Config
from tegula.quant import Checkpoint, PackedSpec, PackedWeight
from tegula.quant.slabs import HUGE_PAGES_FROM, Slabs
from tegula.runtime.device_arrays import placed
from tegula.runtime.devices import Queue

Progress = Callable[[int, int], None]
"""Takes the number of steps that are done, and the number of all."""

_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "post_attention_layernorm": "ffn_norm",
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


class Linear(NamedTuple):
    weight: PackedWeight
    bias: Array | None


Projection = list[Linear]
"""Layers that read the same input and whose outputs lie side by side. Neighbours of one format are fused."""


@dataclass(frozen=True)
class Layer:
    attention_norm: Array
    qkv: Projection
    head_norms: tuple[Array, Array] | None
    output: Projection
    mlp_norm: Array
    gate_up: Projection
    down: Projection

    @property
    def linears(self) -> list[Linear]:
        return [*self.qkv, *self.output, *self.gate_up, *self.down]


@dataclass(frozen=True)
class Weights:
    embedding: PackedWeight
    layers: list[Layer]
    final_norm: Array
    head: Projection

    @property
    def is_quantized(self) -> bool:
        return any(part.weight.layout for layer in self.layers for part in (*layer.linears, *self.head))

    def on(self, queue: Queue) -> Weights:
        """A copy on a GPU, where a tied head is still the embedding."""
        embedding = placed(self.embedding, queue)

        def moved(part: Any) -> Any:
            if dataclasses.is_dataclass(part):
                return type(part)(*map(moved, vars(part).values()))  # type: ignore[misc]
            if isinstance(part, list | tuple):
                return getattr(part, "_make", type(part))(map(moved, part))
            return embedding if part is self.embedding else None if part is None else placed(part, queue)

        copy: Weights = moved(self)
        return copy


def read_weights(checkpoint: Checkpoint, config: Config, quantize: str | None, progress: Progress) -> Weights:
    reader, depth = _Reader(checkpoint, quantize), len(config.windows)
    last, beyond = (reader.has(f"model.layers.{n}.input_layernorm.weight") for n in (depth - 1, depth))
    if beyond or not last:
        raise CheckpointError(
            f"{checkpoint.path} has {'more' if beyond else 'fewer'} layers than the {depth} of its config"
        )
    final_norm = reader.vector("model.norm.weight", config.hidden)
    embedding = reader.matrix("model.embed_tokens", config.vocabulary, config.hidden)
    head = [Linear(embedding, None)]
    # As in transformers, a head that is stored wins over the config. Some tools store a mere copy.
    if reader.has("lm_head.weight") or not config.tied:
        stored = reader.projection(config.hidden, {"lm_head": config.vocabulary})
        head = head if stored[0].bias is None and _are_equal(stored[0].weight, embedding) else stored
        del stored
    layers = []
    for number in range(depth):
        layers.append(_read_layer(reader, config, f"model.layers.{number}"))
        progress(number + 1, depth)
    if reader.unquantized:
        count, example = len(reader.unquantized), reader.unquantized[0]
        warnings.warn(
            f"{count} matrices do not fit {quantize} and stay as they are; {example}",
            TegulaWarning,
            stacklevel=2,
        )
    return Weights(embedding, layers, final_norm, head)


def _are_equal(a: PackedWeight, b: PackedWeight) -> bool:
    if a.spec != b.spec:
        return False
    pairs = ((x, y) for x, y in zip(a.fields, b.fields, strict=True) if x is not None and y is not None)
    return all(p.tobytes() == q.tobytes() for x, y in pairs for p, q in zip(x, y, strict=True))


def _read_layer(reader: _Reader, config: Config, prefix: str) -> Layer:
    hidden, inner, size = config.hidden, config.intermediate, config.head_size
    heads = {"q": config.heads, "k": config.key_heads, "v": config.key_heads}
    norms = [
        reader.vector(f"{prefix}.self_attn.{part}_norm.weight", size)
        for part in "qk"
        if config.family == "qwen3"
    ]
    return Layer(
        attention_norm=reader.vector(f"{prefix}.input_layernorm.weight", hidden),
        qkv=reader.projection(
            hidden, {f"{prefix}.self_attn.{part}_proj": count * size for part, count in heads.items()}
        ),
        head_norms=(norms[0], norms[1]) if norms else None,
        output=reader.projection(config.heads * size, {f"{prefix}.self_attn.o_proj": hidden}),
        mlp_norm=reader.vector(f"{prefix}.post_attention_layernorm.weight", hidden),
        gate_up=reader.projection(hidden, {f"{prefix}.mlp.{part}_proj": inner for part in ("gate", "up")}),
        down=reader.projection(inner, {f"{prefix}.mlp.down_proj": hidden}),
    )


class _Reader:
    def __init__(self, checkpoint: Checkpoint, quantize: str | None) -> None:
        self._checkpoint, self._quantize = checkpoint, quantize
        self.unquantized: list[str] = []
        self._slabs = Slabs()

    def _stored_name(self, name: str) -> str:
        for ours, theirs in _GGUF_NAMES.items() if self._checkpoint.metadata else ():
            name = name.replace(ours, theirs)
        return name

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self._checkpoint

    def _checked(self, name: str, shape: tuple[int, ...]) -> str:
        stored, path = self._stored_name(name), self._checkpoint.path
        if stored not in self._checkpoint:
            raise CheckpointError(f"{path} lacks the tensor {stored!r}")
        if (found := self._checkpoint.shape_of(stored)) != shape:
            raise CheckpointError(
                f"{path}: tensor {stored!r} has the shape {found}, but the config needs {shape}"
            )
        return stored

    def vector(self, name: str, size: int) -> Array:
        return np.asarray(self._checkpoint[self._checked(name, (size,))], np.float32)

    def matrix(self, name: str, rows: int, columns: int) -> PackedWeight:
        stored = self._checked(f"{name}.weight", (rows, columns))
        if self._quantize and (flaw := PackedSpec((rows, columns), self._quantize).flaw()):
            self.unquantized.append(f"{stored}: {flaw[1]}")
            return self._checkpoint.packed(stored)
        return self._checkpoint.packed(stored, self._quantize)

    def projection(self, inputs: int, outputs: dict[str, int]) -> Projection:
        parts: Projection = []
        for name, size in outputs.items():
            weight = self.matrix(name, size, inputs)
            bias = self.vector(f"{name}.bias", size) if self.has(f"{name}.bias") else None
            parts.append(Linear(weight, bias))
            if len(parts) > 1 and (fused := _fused(*parts[-2:])):
                parts[-2:] = [fused]
        return [
            Linear(self._slabs.copy(weight) if weight.nbytes < HUGE_PAGES_FROM else weight, bias)
            for weight, bias in parts
        ]


def _fused(first: Linear, second: Linear) -> Linear | None:
    biases = [part.bias for part in (first, second) if part.bias is not None]
    weight = None if len(biases) == 1 else quant.concatenate([first.weight, second.weight])
    return None if weight is None else Linear(weight, np.concatenate(biases) if biases else None)
