"""Reads a decoder's weights, checks them against its config, and packs them for the kernels."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tegula import quant
from tegula.checkpoints import ModelFiles, Tensor, adapters
from tegula.checkpoints.tensors import Shape, floats
from tegula.compiler.semantics import Array
from tegula.errors import CheckpointError, TegulaWarning
from tegula.llm.config import Config
from tegula.quant import PackedSpec, PackedWeight
from tegula.quant.slabs import HUGE_PAGES_FROM, Slabs
from tegula.runtime.device_arrays import placed
from tegula.runtime.devices import Queue

Progress = Callable[[int, int], None]
"""Takes the number of steps that are done, and the number of all."""

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Linear(NamedTuple):
    weight: PackedWeight
    bias: Array | None
    update: tuple[PackedWeight, PackedWeight] | None = None
    """An adapter's two matrices, in the order in which they apply. Their product is added."""

    @property
    def matrices(self) -> tuple[PackedWeight, ...]:
        return (self.weight, *(self.update or ()))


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


class Sources(NamedTuple):
    """Where each weight is, by its name in transformers."""

    tensors: dict[str, Tensor]
    updates: dict[str, adapters.Update]


def _shapes(config: Config) -> dict[str, Shape]:
    hidden, inner, size = config.hidden, config.intermediate, config.head_size
    queries, keys = config.heads * size, config.key_heads * size
    projections = {
        "self_attn": {
            "q": (queries, hidden),
            "k": (keys, hidden),
            "v": (keys, hidden),
            "o": (hidden, queries),
        },
        "mlp": {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)},
    }
    layer: dict[str, Shape] = {f"{norm}_layernorm.weight": (hidden,) for norm in ("input", "post_attention")}
    for block, shapes in projections.items():
        for part, shape in shapes.items():
            layer[f"{block}.{part}_proj.weight"] = shape
            if part in config.biased:
                layer[f"{block}.{part}_proj.bias"] = shape[:1]
    if config.family == "qwen3":
        layer |= {f"self_attn.{part}_norm.weight": (size,) for part in "qk"}
    return {
        **dict.fromkeys((_EMBEDDING, _HEAD), (config.vocabulary, hidden)),
        "model.norm.weight": (hidden,),
        **{
            f"model.layers.{n}.{name}": shape
            for n in range(len(config.windows))
            for name, shape in layer.items()
        },
    }


def find_weights(files: ModelFiles, config: Config) -> Sources:
    """Accounts for every tensor of the checkpoint, and reads none."""
    if files.adapter:
        adapters.read_settings(files.adapter)
    if not files.has_tensor_names:
        return Sources({}, {})
    depth, shapes = len(config.windows), _shapes(config)
    last, beyond = (files.find(f"model.layers.{n}.input_layernorm.weight") for n in (depth - 1, depth))
    if beyond or not last:
        raise CheckpointError(
            f"{files.path} has {'more' if beyond else 'fewer'} layers than the {depth} of its config"
        )
    # As in transformers, a head that is stored wins over the config.
    tensors = files.select(shapes, optional=[_HEAD] * config.tied)
    tensors.setdefault(_HEAD, tensors[_EMBEDDING])
    if not files.adapter or files.is_outline:
        return Sources(tensors, {})
    adapter = adapters.read_adapter(files.adapter, shapes)
    return Sources(tensors | adapter.replacements, adapter.updates)


def read_weights(sources: Sources, config: Config, quantize: str | None, progress: Progress) -> Weights:
    reader, depth = _Reader(sources, quantize), len(config.windows)
    final_norm, embedding = reader.vector("model.norm.weight"), reader.matrix(_EMBEDDING)
    head = [Linear(embedding, None, reader.update(_HEAD))]
    if sources.tensors[_HEAD] is not sources.tensors[_EMBEDDING]:
        stored = reader.projection("lm_head")
        head = head if _are_equal(stored[0].weight, embedding) else stored  # Some tools store a mere copy.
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
    norms = [reader.vector(f"{prefix}.self_attn.{x}_norm.weight") for x in "qk" if config.family == "qwen3"]
    return Layer(
        attention_norm=reader.vector(f"{prefix}.input_layernorm.weight"),
        qkv=reader.projection(*(f"{prefix}.self_attn.{part}_proj" for part in "qkv")),
        head_norms=(norms[0], norms[1]) if norms else None,
        output=reader.projection(f"{prefix}.self_attn.o_proj"),
        mlp_norm=reader.vector(f"{prefix}.post_attention_layernorm.weight"),
        gate_up=reader.projection(f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj"),
        down=reader.projection(f"{prefix}.mlp.down_proj"),
    )


class _Reader:
    def __init__(self, sources: Sources, quantize: str | None) -> None:
        (self._tensors, self._updates), self._quantize = sources, quantize
        self.unquantized: list[str] = []
        self._slabs = Slabs()

    def vector(self, name: str) -> Array:
        return floats(self._tensors[name].read())

    def matrix(self, name: str) -> PackedWeight:
        tensor = self._tensors[name]
        shape = tensor.checkpoint.shape_of(tensor.name)
        if self._quantize and (flaw := PackedSpec(shape, self._quantize).flaw()):
            self.unquantized.append(f"{tensor.name}: {flaw[1]}")
            return tensor.packed()
        return tensor.packed(self._quantize)

    def update(self, name: str) -> tuple[PackedWeight, PackedWeight] | None:
        """It is not merged, since rounding to the weight's format would lose much of it."""
        if name not in self._updates:
            return None
        down, up, scale = self._updates[name]
        return quant.pack(floats(down.read())), quant.pack(floats(up.read()) * np.float32(scale))

    def projection(self, *names: str) -> Projection:
        parts: Projection = []
        for name in names:
            bias = self.vector(f"{name}.bias") if f"{name}.bias" in self._tensors else None
            parts.append(Linear(self.matrix(f"{name}.weight"), bias, self.update(f"{name}.weight")))
            if len(parts) > 1 and (fused := _fused(*parts[-2:])):
                parts[-2:] = [fused]
        return [
            part._replace(weight=self._slabs.copy(part.weight))
            if part.weight.nbytes < HUGE_PAGES_FROM
            else part
            for part in parts
        ]


def _fused(first: Linear, second: Linear) -> Linear | None:
    biases = [part.bias for part in (first, second) if part.bias is not None]
    if len(biases) == 1 or first.update or second.update:
        return None
    weight = quant.concatenate([first.weight, second.weight])
    return None if weight is None else Linear(weight, np.concatenate(biases) if biases else None)
