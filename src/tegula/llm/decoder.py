"""The forward pass over a key-value cache. A one-token step is a program, which all sequences share."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import tegula.tile as ct
from tegula import dispatch, ops
from tegula.compiler.semantics import Array
from tegula.llm.config import Config
from tegula.llm.weights import Layer, Projection, Weights
from tegula.runtime import sizes
from tegula.runtime.tracing import Replayer

CHUNK_TOKENS = 512
_FIRST_CAPACITY = 1024
_FLOAT16_ERROR = 1e-3


@ct.kernel
def _rotations(
    cos: ct.Partition, sin: ct.Partition, start: ct.Array, frequencies: ct.Array, gain: ct.Array
) -> None:
    position = ct.load(start, 0, ()) + cos.index[0]
    angles = position.astype(ct.float32) * ct.load(frequencies, 0, cos.tile_shape[2])
    cos.store(ct.cos(angles) * ct.load(gain, 0, ()))
    sin.store(ct.sin(angles) * ct.load(gain, 0, ()))


@ct.kernel
def _append(
    cache: ct.Array, keys: ct.Array, values: ct.Array, start: ct.Array, size: ct.Constant[int]
) -> None:
    ct.require((cache.shape[3] == size) & (keys.shape[2] == size) & (values.shape[2] == size))
    token = ct.bid(0)
    for head in range(keys.shape[1]):
        for side, source in enumerate((keys, values)):
            row = ct.load(source, (token, head, 0), (1, 1, size)).astype(cache.dtype)
            ct.store(cache, (side, head, ct.load(start, 0, ()) + token, 0), row[None])


def _plus(y: ct.Tile, update: ct.Tile) -> ct.Tile:
    return y + update


def _width(projection: Projection) -> int:
    return sum(part.weight.shape[0] for part in projection)


def _project(x: Array, projection: Projection, out: Array | None = None) -> Array:
    out = np.empty((len(x), _width(projection)), np.float32, like=x) if out is None else out
    start = 0
    for weight, bias, update in projection:
        part = out[:, start : start + weight.shape[0]]
        if update is None:
            ops.linear(x, weight, bias, out=part)
        else:
            added = ops.linear(ops.linear(x, update[0]), update[1])
            ops.linear(x, weight, bias, epilogue=_plus, operands=(added,), out=part)
        start += weight.shape[0]
    return out


class _Positions(NamedTuple):
    """Where a pass's tokens start and end in the sequence, and what turns a position into rotations."""

    start: Array
    end: Array
    frequencies: Array
    gain: Array


def _forward(
    config: Config, weights: Weights, logits: Array, ids: Array, at: _Positions, *caches: Array
) -> None:
    """`logits` has a row for each token, or one for the last."""
    layers = weights.layers
    tile = (1, 1, config.head_size // 2)
    cos, sin = (np.empty((len(ids), *tile[1:]), np.float32, like=ids) for _ in range(2))
    _rotations(ct.partition(cos, tile), ct.partition(sin, tile), at.start, at.frequencies, at.gain)
    x = ops.embedding(ids, weights.embedding)
    normed = ops.rms_norm(x, layers[0].attention_norm, config.eps)
    next_norms = [*(layer.attention_norm for layer in layers[1:]), weights.final_norm]
    for number, (layer, next_norm) in enumerate(zip(layers, next_norms, strict=True)):
        attended = _attend(config, layer, caches[number], config.windows[number], normed, at, cos, sin)
        if number == len(layers) - 1 and len(logits) < len(ids):
            attended, x = attended[-1:], x[-1:]
        normed, x = ops.add_rms_norm(_project(attended, layer.output), x, layer.mlp_norm, config.eps)
        gate_up = _project(normed, layer.gate_up)
        inner = ops.gated(
            gate_up[:, : config.intermediate],
            gate_up[:, config.intermediate :],
            activation=config.activation,
        )
        normed, x = ops.add_rms_norm(_project(inner, layer.down), x, next_norm, config.eps)
    _project(normed, weights.head, logits)


def _attend(
    config: Config,
    layer: Layer,
    cache: Array,
    window: int | None,
    x: Array,
    at: _Positions,
    cos: Array,
    sin: Array,
) -> Array:
    count = len(x)
    heads, rotated = config.heads, config.heads + config.key_heads
    qkv = _project(x, layer.qkv).reshape(count, -1, config.head_size)
    qk, v = qkv[:, :rotated], qkv[:, rotated:]
    for part, gain in zip((qk[:, :heads], qk[:, heads:]), layer.head_norms or (), strict=False):
        ops.rms_norm(part, gain, config.eps, out=part)
    qk = ops.rope(qk, cos, sin, interleaved=config.interleaved)
    ct.launch(None, (count,), _append, (cache, qk[:, heads:], v, at.start, config.head_size))
    out = np.empty((count, heads, config.head_size), np.float32, like=x)
    ops.attention(
        qk[None, :, :heads].swapaxes(1, 2),
        cache[:1],
        cache[1:],
        causal=True,
        window=None if window is None else (window - 1, 0),
        lengths=at.end,
        out=out[None].swapaxes(1, 2),
    )
    return out.reshape(count, -1)


def step_of(config: Config, weights: Weights) -> Replayer:
    """Where a kernel cannot be recorded, as some plugins' cannot, each step runs the Python."""
    cache = (2, config.key_heads, sizes.variable("capacity"), config.head_size)
    shapes = dict.fromkeys(range(3, 3 + len(weights.layers)), cache)
    return Replayer(functools.partial(_forward, config, weights), shapes, patience=1)


class Decoder:
    """One sequence in progress."""

    def __init__(self, config: Config, weights: Weights, step: Replayer) -> None:
        self._config, self._weights, self._step = config, weights, step
        self.length = 0
        self._history: list[int] = []
        # Half the bytes to read, where the policy already admits larger errors than that adds.
        is_loose = dispatch.current_policy().bounds.get("max_relative", np.inf) >= _FLOAT16_ERROR
        shape = (2, config.key_heads, 0, config.head_size)
        dtype, model = np.float16 if is_loose else np.float32, weights.final_norm
        self._caches = [np.empty(shape, dtype, like=model) for _ in weights.layers]
        self._token, start, end = (np.zeros(1, np.int32, like=model) for _ in range(3))
        frequencies, gain = (np.empty(count, np.float32, like=model) for count in (config.head_size // 2, 1))
        self._at, self._logits = _Positions(start, end, frequencies, gain), self._new_logits(1)

    def __deepcopy__(self, memo: dict[int, Any]) -> Decoder:
        """A sequence that goes on by itself. It shares the weights and the programs."""
        twin = copy.copy(self)
        shared = {"_config": self._config, "_weights": self._weights, "_step": self._step}
        own = {name: value for name, value in vars(self).items() if name not in shared}
        vars(twin).update(copy.deepcopy(own, memo) | shared)
        return twin

    def feed(self, ids: Sequence[int] | Array, *, every_token: bool = False) -> Array:
        """Gives the logits after the last token, or after each."""
        tokens = np.asarray(ids, np.int32)
        self._prepare(self.length + len(tokens))
        found = self._run(tokens, every_token)
        return np.concatenate(found) if every_token else found[-1][0]

    def _run(self, tokens: Array, every_token: bool) -> list[Array]:
        found = []
        for first in range(0, len(tokens), CHUNK_TOKENS):
            chunk = np.asarray(tokens[first : first + CHUNK_TOKENS], like=self._token)
            self._at.start[0], self._at.end[0] = self.length, self.length + len(chunk)
            logits = self._new_logits(len(chunk) if every_token else 1)
            _forward(self._config, self._weights, logits, chunk, self._at, *self._caches)
            found.append(np.asarray(logits))
            self._history[self.length :] = tokens[first : first + CHUNK_TOKENS].tolist()
            self.length += len(chunk)
        return found

    def step(self, token: int) -> Array:
        """`feed` for one token. The next step overwrites the logits."""
        self._prepare(self.length + 1)
        self._token[0], self._at.start[0], self._at.end[0] = token, self.length, self.length + 1
        self._step(self._logits, self._token, self._at, *self._caches)
        self._history[self.length :] = [int(token)]
        self.length += 1
        return np.asarray(self._logits).reshape(-1)

    def _new_logits(self, rows: int) -> Array:
        return np.empty((rows, _width(self._weights.head)), np.float32, like=self._token)

    def _prepare(self, length: int) -> None:
        if self.length == 0 or self._config.frequencies_vary:
            self._at.frequencies[:], self._at.gain[0] = self._config.frequencies(length)
        if length > (capacity := self._caches[0].shape[2]):
            capacity = max(length, 2 * capacity, _FIRST_CAPACITY)
            for number, old in enumerate(self._caches):
                self._caches[number] = np.empty((*old.shape[:2], capacity, old.shape[3]), old.dtype, like=old)
                self._caches[number][:, :, : self.length] = old[:, :, : self.length]
        if self._config.outdates_keys(self.length, length):
            history, self.length = self._history[: self.length], 0
            self._run(np.asarray(history, np.int32), every_token=False)
