"""Loading a model, and generating text with it."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import math
import os
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tegula import quant
from tegula.compiler.semantics import Array
from tegula.errors import ArgumentError, TegulaError
from tegula.llm.config import Config, read_config
from tegula.llm.decoder import CHUNK_TOKENS, Decoder
from tegula.llm.weights import Progress, Weights, read_weights
from tegula.ops.contracts import values_within
from tegula.runtime.arrays import as_numpy, is_array

if TYPE_CHECKING:
    from tegula.llm.text import Messages, Text

# One length from each range in which the ops keep one set of kernels.
_WARM_UP_LENGTHS = (1, 2, 3, 4, 5, 9, 17, 25, 32, 64, 128, 256, CHUNK_TOKENS)


def load(
    name_or_path: str | os.PathLike[str], quantize: str | None = None, *, progress: Progress | None = None
) -> Model:
    """Opens a hub name, a checkpoint folder or a GGUF file. `quantize` applies to every matrix that is in floats."""
    if quantize is not None:
        quant.quantize(np.zeros((1, 256), np.float32), quantize)  # A bad name should fail before a download.
    checkpoint = quant.load(name_or_path)
    config = read_config(checkpoint)
    return Model(
        checkpoint, config, read_weights(checkpoint, config, quantize, progress or (lambda done, total: None))
    )


class Model:
    """It follows the dispatch policy that holds where its methods are called."""

    def __init__(self, checkpoint: quant.Checkpoint, config: Config, weights: Weights) -> None:
        self._checkpoint, self.config, self.weights = checkpoint, config, weights

    @functools.cached_property
    def text(self) -> Text:
        try:
            from tegula.llm.text import read_text
        except ModuleNotFoundError as error:
            raise TegulaError(f"generating text needs {error.name}; install Tegula's `llm` extra") from error
        return read_text(self._checkpoint)

    def decoder(self) -> Decoder:
        """An empty sequence, to `feed` and `step` token by token."""
        return Decoder(self.config, self.weights)

    def logits(self, token_ids: Sequence[int] | Any) -> Array:
        """float32 `[T, vocabulary]`: the scores for the token after each one, from an empty context."""
        ids = self._checked(token_ids)
        return (
            self.decoder().feed(ids, every_token=True)
            if ids.size
            else np.empty((0, self.config.vocabulary), np.float32)
        )

    def generate(
        self,
        prompt: str | Messages,
        max_tokens: int = 256,
        temperature: float = 0.0,
        *,
        seed: int | None = None,
        chat: bool = True,
    ) -> Generation:
        """Streams the answer. A string goes through the chat template, if there is one and `chat` is set.

        It ends at a stop token, after `max_tokens`, or with the context. Temperature 0 is greedy.
        """
        if not (isinstance(max_tokens, int | np.integer) and max_tokens >= 0 and 0 <= temperature < math.inf):
            raise ArgumentError(
                f"max_tokens and temperature must be 0 or more, got {max_tokens} and {temperature}"
            )
        ids = self._checked(self.text.encode(prompt, chat))
        if not ids.size:
            raise ArgumentError("the prompt is empty")
        limit = min(max_tokens, self.config.context - len(ids) + 1)
        return Generation(self, ids, limit, temperature, np.random.default_rng(seed))

    def warm_up(self, progress: Progress | None = None, *, lengths: Sequence[int] = _WARM_UP_LENGTHS) -> None:
        """Compiles what generating needs under the current policy and threads: for any prompt, or for `lengths`."""
        # Layers of the same formats share their kernels. The last sees only one token, so it runs twice.
        kinds = {
            tuple(part.weight.spec for part in (*x.qkv, *x.output, *x.gate_up, *x.down))
            + (window is None,): (x, window)
            for x, window in zip(self.weights.layers, self.config.windows, strict=True)
        }
        layers, windows = zip(*kinds.values(), *list(kinds.values())[-1:], strict=True)
        config, weights = (
            dataclasses.replace(self.config, windows=windows),
            dataclasses.replace(self.weights, layers=list(layers)),
        )
        for done, length in enumerate(lengths):
            if progress:
                progress(done, len(lengths))
            Decoder(config, weights).feed([0] * length)
        if progress and lengths:
            progress(len(lengths), len(lengths))

    def _checked(self, token_ids: Any) -> Array:
        ids = as_numpy(token_ids, "token_ids") if is_array(token_ids) else np.asarray(token_ids)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ArgumentError(
                f"token ids must be one sequence of integers, got {ids.dtype} of shape {ids.shape}"
            )
        if len(ids) > self.config.context:
            raise ArgumentError(
                f"the prompt has {len(ids)} tokens, but the model's context holds {self.config.context}"
            )
        values_within("the model", "token_ids", ids, 0, self.config.vocabulary - 1)
        return ids


class Generation(Iterator[str]):
    """Pieces of text as they are made. Its attributes say how far it has come."""

    def __init__(
        self, model: Model, ids: Array, limit: int, temperature: float, rng: np.random.Generator
    ) -> None:
        self.prompt_tokens = len(ids)
        self.token_ids: list[int] = []
        self.prompt_seconds = 0.0
        self.step_seconds: list[float] = []
        self._temperature, self._rng = temperature, rng
        self._context = contextvars.copy_context()
        self._pieces = self._decoded(model.text, self._tokens(model, ids, limit))

    def __next__(self) -> str:
        return self._context.run(next, self._pieces)

    def _tokens(self, model: Model, ids: Array, limit: int) -> Iterator[int]:
        decoder = model.decoder()
        while len(self.token_ids) < limit:
            start = time.perf_counter()
            token = self._sample(decoder.step(self.token_ids[-1]) if self.token_ids else decoder.feed(ids))
            if self.token_ids:
                self.step_seconds.append(time.perf_counter() - start)
            else:
                self.prompt_seconds = time.perf_counter() - start
            if token in model.text.stop_ids:
                return
            self.token_ids.append(token)
            yield token

    def _sample(self, logits: Array) -> int:
        if not np.isfinite(logits[best := int(logits.argmax())]):
            raise TegulaError("the model gave logits that are not finite; its weights may be damaged")
        if self._temperature == 0:
            return best
        with np.errstate(over="ignore"):
            reach = np.cumsum(np.exp((logits - logits[best]).astype(np.float64) / self._temperature))
        return int(np.searchsorted(reach, self._rng.random() * reach[-1], side="right"))

    @staticmethod
    def _decoded(text: Text, tokens: Iterator[int]) -> Iterator[str]:
        """A token may hold part of a character, so text comes only once it is whole."""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(skip_special_tokens=True)
        return filter(None, (stream.step(text.tokenizer, token) for token in tokens))
