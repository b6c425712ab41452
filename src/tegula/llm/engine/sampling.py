"""From a step's logits to each request's tokens. A draw depends on the request's seed and position alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tegula import ops
from tegula.compiler.semantics import Array
from tegula.errors import ArgumentError, TegulaError
from tegula.llm.engine.requests import Logprobs, Work

NOT_FINITE = "the model gave logits that are not finite; its weights may be damaged"
_LEAST_HISTORY = 64


class Outcome(NamedTuple):
    tokens: list[int]
    """One for each sampled row, or -1 where the row has no finite maximum."""
    logprobs: Sequence[Logprobs] = ()
    scores: Sequence[Logprobs] = ()
    """Of the prompt's tokens."""
    error: Exception | None = None


def choose(plan: Sequence[Work], logits: Array) -> list[Outcome]:
    """It overwrites the logits."""
    raw: dict[int, Array] = {}
    errors: dict[int, Exception] = {}
    settings, counters, ends = [], [], [0]
    for number, work in enumerate(plan):
        request, options = work.request, work.request.options
        ends.append(ends[-1] + work.scored + work.sampled)
        if work.scored or options.logprobs is not None:
            raw[number] = logits[ends[-2] : ends[-1]].copy()
        if work.sampled:
            try:
                _adjust(work, logits[ends[-1] - work.sampled : ends[-1]])
            except ArgumentError as error:
                errors[number] = error
        settings += [(0.0, 1.0, 0.0)] * work.scored
        settings += [(options.temperature, options.top_p, options.min_p)] * work.sampled
        top_k, first = min(options.top_k, logits.shape[1]), request.answer_tokens
        counters += [(0, 0, 0)] * work.scored
        counters += [(top_k, request.seed, first + row) for row in range(work.sampled)]
    is_greedy = not any(work.request.options.temperature for work in plan)
    drawn = (
        (_greedy(logits) if is_greedy else _sample(logits, settings, counters)).tolist() if settings else []
    )
    outcomes = []
    for number, work in enumerate(plan):
        request, middle = work.request, ends[number] + work.scored
        tokens, found = drawn[middle : ends[number + 1]], []
        if number in raw:
            given = request.tokens[request.first_unread + 1 :][: work.scored]
            found = _logprobs(raw[number], given + tokens, request.options.logprobs or 0)
            if -1 in drawn[ends[number] : middle]:
                errors[number] = TegulaError(NOT_FINITE)
        logprobs = found[work.scored :] if request.options.logprobs is not None else []
        outcomes.append(Outcome(tokens, logprobs, found[: work.scored], errors.get(number)))
    return outcomes


def _greedy(logits: Array) -> Array:
    return np.asarray(ops.sample(logits, temperature=0.0, seed=0))


def _sample(logits: Array, settings: Sequence[Sequence[float]], counters: Sequence[Sequence[int]]) -> Array:
    temperature, top_p, min_p = np.array(settings, np.float32).T.copy()
    top_k, seed, offset = np.array(counters, np.int64).T.copy()
    return np.asarray(
        ops.sample(
            logits, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed, offset=offset
        )
    )


def _adjust(work: Work, logits: Array) -> None:
    request, options = work.request, work.request.options
    if request.bias:
        logits[:, request.bias.ids] += request.bias.amounts
    if not (options.penalizes or request.grammar):
        return
    # Few widths, since each new shape costs a new plan.
    length = len(request.tokens)
    width = (
        max(_LEAST_HISTORY, 1 << (length + len(work.drafts)).bit_length())
        if options.penalizes
        else _LEAST_HISTORY
    )
    history = np.full((len(logits), width), -1, np.int32)
    if options.penalizes:
        history[:, :length] = request.tokens
        for row, token in enumerate(work.drafts):
            history[row + 1 :, length + row] = token
    allowed = request.grammar.mask() if request.grammar and not work.drafts else work.masks
    strengths = (options.repetition_penalty, options.frequency_penalty, options.presence_penalty)
    _apply(logits, history, request.prompt_tokens, strengths, allowed)


def _apply(
    logits: Array,
    history: Array,
    prompt_tokens: int,
    strengths: Sequence[float],
    allowed: Array | None,
) -> None:
    """It always makes the same call, so that one kernel serves every mix of options."""
    rows, size = logits.shape
    repetition, frequency, presence = (np.full(rows, each, np.float32) for each in strengths)
    ops.adjust_logits(
        logits,
        tokens=history,
        prompt_length=np.full(rows, prompt_tokens, np.int64),
        repetition_penalty=repetition,
        frequency_penalty=frequency,
        presence_penalty=presence,
        allowed=np.full((rows, -(-size // 32)), -1, np.int32) if allowed is None else allowed,
        out=logits,
    )


def _logprobs(logits: Array, tokens: Sequence[int], count: int) -> list[Logprobs]:
    """It overwrites the logits."""
    if not tokens:
        return []
    rows, ids = np.arange(len(logits)), ops.argmax(logits)
    top: list[dict[int, float]] = [{} for _ in rows]
    with np.errstate(invalid="ignore"):
        total = logits[rows, ids].astype(np.float64) + ops.cross_entropy(logits, ids, reduction="none")
        own = (logits[rows, tokens] - total).tolist()
        for _ in range(count):
            for found, token, value in zip(
                top, ids.tolist(), (logits[rows, ids] - total).tolist(), strict=True
            ):
                found.setdefault(token, value)
            logits[rows, ids] = -np.inf
            ids = ops.argmax(logits)
    return list(map(Logprobs, tokens, own, top))


def warm_up(vocabulary: int, *, is_greedy: bool) -> None:
    """Compiles for any options, or only for the default ones."""
    for rows in (1, 2):
        logits = np.zeros((rows, vocabulary), np.float32)
        _greedy(logits)
        if not is_greedy:
            _sample(logits, [(0, 1, 0)] * rows, [(0, 0, 0)] * rows)
            history = np.zeros((rows, _LEAST_HISTORY), np.int32)
            _apply(logits, history, 1, (1, 0, 0), None)
            _logprobs(logits, [0] * rows, 1)
