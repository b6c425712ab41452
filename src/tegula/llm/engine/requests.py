"""A request in progress, and its share of one step."""

from __future__ import annotations

import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from tegula.compiler.semantics import Array
from tegula.llm.engine.drafts import Drafter
from tegula.llm.engine.options import Options

if TYPE_CHECKING:
    from tegula.llm.engine.grammars import Grammar
    from tegula.llm.engine.kv_cache import Lease


class Logprobs(NamedTuple):
    """Natural logarithms of the model's own probabilities, before any option changes them."""

    token: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens, from the first down."""


class Bias(NamedTuple):
    """What is added to the logits of a few tokens."""

    ids: Array
    amounts: Array


class Listener(Protocol):
    """Called on the thread that runs the engine's step."""

    def take(self, token: int, logprobs: Logprobs | None) -> bool:
        """Whether the answer should go on."""

    def finish(self, reason: str, error: Exception | None) -> None:
        """The last call. The reason is `stop`, `length`, `cancelled` or `error`."""


class Request:
    def __init__(
        self,
        prompt: Sequence[int],
        options: Options,
        listener: Listener,
        *,
        stop_ids: Collection[int] = (),
        suppressed_ids: Collection[int] = (),
        grammar: Grammar | None = None,
    ) -> None:
        self.options, self.listener, self.grammar = options, listener, grammar
        self.stop_ids = () if options.ignore_eos else stop_ids
        bias = {**(options.logit_bias or {}), **dict.fromkeys(suppressed_ids, -np.inf)}
        self.bias = Bias(np.array([*bias], np.intp), np.array([*bias.values()], np.float32)) if bias else None
        self.tokens = list(prompt)
        """The prompt, then the answer so far."""
        self.prompt_tokens = len(prompt)
        self.cached_tokens: int | None = None
        """Of the prompt, when the request first ran."""
        self.prompt_logprobs: list[Logprobs] = []
        """For each token of the prompt but its first, if the options ask."""
        self.stop_logprobs: Logprobs | None = None
        self.seconds: list[float] = []
        """The engine's time for each token, a stop token included."""
        self.seed = secrets.randbits(63) if options.seed is None else int(options.seed) % 2**63
        self.is_cancelled = False

        self.end = 0
        """The number of tokens at which it stops."""
        self.horizon = len(prompt)
        """The length that picks rope's frequencies for the tokens before it."""
        self.lease: Lease | None = None
        self.drafter: Drafter | None = None
        self.clock = 0.0
        self.is_suspect = False
        """It was in a step that failed, so it runs alone until it makes a token."""

    def cancel(self) -> None:
        """Any thread may call this, and so may a signal handler. The next step frees the request's memory."""
        self.is_cancelled = True

    @property
    def answer_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def first_unread(self) -> int:
        """The first position whose logits are still needed."""
        scored = len(self.prompt_logprobs)
        is_scoring = self.options.prompt_logprobs and scored < self.prompt_tokens - 1
        return scored if is_scoring else len(self.tokens) - 1


@dataclass(slots=True)
class Work:
    """A step feeds the request's tokens from `start` to `stop`, and then the drafts."""

    request: Request
    lease: Lease
    start: int
    stop: int
    drafts: list[int] = field(default_factory=list)
    masks: Array | None = None
    """What the grammar allows along the drafts."""
    scored: int = 0
    """How many rows of logits score the prompt."""
    sampled: int = 0
    """How many rows after those are sampled."""
