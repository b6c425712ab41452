"""What a request does to logits before the draw: a bias, penalties and a mask."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula import dispatch
from tegula.compiler.semantics import Array
from tegula.dispatch import Code, Cost, InvalidCall, Problem, Sampler
from tegula.ops import contracts, rows, tile_kernel, views
from tegula.ops.contracts import FLOATS, INTEGERS
from tegula.ops.sampling import settings
from tegula.ops.sampling.settings import INT64, LARGEST
from tegula.ops.views import temporary
from tegula.runtime.arrays import Spec

_WIDTH, _TOKENS, _WORD = 2048, 64, 32
_SMALLEST = float(np.finfo(np.float32).smallest_normal)
# A token's tally has a bit for the prompt, and counts what was generated above it.
_IN_PROMPT, _GENERATED = 1, 2


def _formula(
    logits: Array,
    *,
    bias: Array | None,
    tokens: Array | None,
    prompt_length: Any,
    repetition_penalty: Any,
    frequency_penalty: Any,
    presence_penalty: Any,
    allowed: Array | None,
) -> Array:
    def column(setting: Any) -> Any:
        return setting if isinstance(setting, int | float) else setting[..., None]

    logits, ids = logits if bias is None else logits + bias, np.arange(logits.shape[-1], like=logits)
    if tokens is not None:
        is_seen, counts, penalty = (
            np.zeros_like(logits) > 0,
            np.zeros_like(logits),
            column(repetition_penalty),
        )
        for index in range(tokens.shape[-1]):
            is_token = tokens[..., index, None].astype(np.int64) == ids
            is_seen, counts = is_seen | is_token, counts + (is_token & (column(prompt_length) <= index))
        logits = np.where(is_seen, np.where(logits < 0, logits * penalty, logits / penalty), logits)
        fines = counts * column(frequency_penalty) + column(presence_penalty)
        logits = np.where(counts > 0, logits - fines, logits)
    if allowed is None:
        return logits
    words = allowed.astype(np.int64)[..., np.minimum(ids // _WORD, allowed.shape[-1] - 1)]
    return np.where((words >> ids % _WORD & 1 == 1) & (ids // _WORD < allowed.shape[-1]), logits, -np.inf)


def _check_tokens(logits: Array, *, tokens: Array | None = None, **_: Any) -> None:
    if tokens is not None:
        contracts.values_within("adjust_logits", "tokens", tokens, -1, logits.shape[-1] - 1)


def _samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    def words(*shape: int) -> Array:
        return draw.rng.integers(-(2**31), 2**31, shape, np.int32)

    for dtype in FLOATS:
        yield {
            "logits": draw.floats((2, 3, 2100), dtype),
            "bias": draw.normal((2100,), dtype),
            "tokens": draw.rng.choice([-1, *range(0, 2100, 41)], (2, 3, 70)),
            "prompt_length": draw.rng.integers(0, 80, (2, 3), np.int32),
            "repetition_penalty": draw.rng.uniform(0.5, 2, (2, 3)).astype(np.float32),
            "frequency_penalty": draw.normal((2, 3)),
            "presence_penalty": draw.normal((2, 3)),
            "allowed": words(2, 3, 66),
        }
    history = {"tokens": np.array([3, 3, 6, 0, 3], np.uint8), "prompt_length": 1}
    yield {"logits": draw.floats((7,)), **history, "repetition_penalty": 1.3, "frequency_penalty": 2}
    yield {"logits": draw.floats((2200, 3)).T, "allowed": words(3, 5)}
    yield {"logits": draw.floats((3, 70)), "bias": draw.normal((3, 70))}


@dispatch.define(
    formula=_formula,
    cost=lambda call: Cost(8 * call.sizes["M"] * call.sizes["D"], call.nbytes),
    samples=_samples,
    check_values=_check_tokens,
    in_place=("logits",),
    batched=(
        *("logits", "bias", "tokens", "prompt_length", "allowed"),
        *("repetition_penalty", "frequency_penalty", "presence_penalty"),
    ),
)
def adjust_logits(
    logits: Any,
    *,
    bias: Any = None,
    tokens: Any = None,
    prompt_length: int | Spec = 0,
    repetition_penalty: float | Spec = 1.0,
    frequency_penalty: float | Spec = 0.0,
    presence_penalty: float | Spec = 0.0,
    allowed: Any = None,
) -> Problem:
    """`logits [..., V]` as `sample` should see them, in float32 unless they are float64.

    `tokens [..., L]` is each row's history, padded with -1. Its first `prompt_length` are the prompt. That
    and each penalty is a number, or an array `[...]` with a value for each row. The steps are, in order:

    - `bias`, which broadcasts to the logits, is added.
    - The logit of a token in the history is divided by `repetition_penalty`, or multiplied if it is negative.
    - A token that came n > 0 times after the prompt loses `n * frequency_penalty + presence_penalty`.
    - Token t gets -inf unless bit `t % 32` of `allowed[..., t // 32]` is set. This is llguidance's mask, of
      32-bit words. Tokens past its end are not allowed.
    """
    logits = contracts.array("logits", logits, FLOATS, min_rank=1)
    batch = logits.shape[:-1]
    if bias is not None:
        contracts.broadcastable("bias", contracts.array("bias", bias, contracts.beside(logits)), logits.shape)
    for name, value, kinds in (("tokens", tokens, INTEGERS), ("allowed", allowed, ("int32", "uint32"))):
        if value is not None:
            contracts.shaped(
                name, value, kinds, (*batch, contracts.array(name, value, kinds, min_rank=1).shape[-1])
            )
    settings.check("prompt_length", prompt_length, batch, 0, INT64[1])
    settings.check("repetition_penalty", repetition_penalty, batch, _SMALLEST, LARGEST)
    for name, value in (("frequency_penalty", frequency_penalty), ("presence_penalty", presence_penalty)):
        settings.check(name, value, batch, -LARGEST, LARGEST)
    if tokens is None and (repetition_penalty, frequency_penalty, presence_penalty) != (1, 0, 0):
        raise InvalidCall(Code.ARGUMENT, "a penalty needs the history, as `tokens`")
    dtype = np.float64 if logits.dtype == np.float64 else np.float32
    return Problem(rows.sizes(logits), {"y": Spec(logits.shape, dtype)})


@ct.kernel
def _tally(tallies: ct.Array, tokens: ct.Array, prompt_lengths: ct.ScalarInt64[Any]) -> None:
    row = ct.bid(0)
    prompt_length = settings.of_row(prompt_lengths, row, ct.int64)
    for piece in range(ct.num_tiles(tallies, 1, (1, _WIDTH))):
        ct.store(tallies, (row, piece), ct.zeros((1, _WIDTH), ct.int32))
    for is_prompt in (True, False):
        for piece in range(ct.cdiv(tokens.shape[1], _TOKENS)):
            indices = piece * _TOKENS + ct.arange(_TOKENS, dtype=ct.int32)
            ids = ct.gather(tokens, (row, indices)).astype(ct.int32)
            ids = ct.where((indices < tokens.shape[1]) & ((indices < prompt_length) == is_prompt), ids, -1)
            if is_prompt:
                ct.scatter(tallies, (row, ids), _IN_PROMPT)
            else:
                ct.atomic_add(tallies, (row, ids), _GENERATED, memory_order=ct.MemoryOrder.RELAXED)


@ct.kernel
def _adjust(
    out: ct.Partition,
    logits: ct.Array,
    bias: ct.Array | None,
    tallies: ct.Array | None,
    penalties: tuple[Any, ...],
    allowed: ct.Array | None,
) -> None:
    row, piece = out.index
    values = ct.load(logits, out.index, out.tile_shape).astype(out.dtype)
    if bias is not None:
        values += ct.load(bias, out.index, out.tile_shape).astype(out.dtype)
    if tallies is not None:
        repetition, frequency, presence = [settings.of_row(x, row, out.dtype) for x in penalties]
        tally = ct.load(tallies, out.index, out.tile_shape)
        values = ct.where(tally > 0, ct.where(values < 0, values * repetition, values / repetition), values)
        fines = (tally // _GENERATED).astype(out.dtype) * frequency + presence
        values = ct.where(tally >= _GENERATED, values - fines, values)
    if allowed is not None:
        words = ct.gather(
            allowed, (row, piece * (_WIDTH // _WORD) + ct.arange(_WIDTH // _WORD, dtype=ct.int32))
        )
        bits = words.astype(ct.int32)[:, None] >> ct.arange(_WORD, dtype=ct.int32)[None, :]
        values = ct.where(bits.reshape(out.tile_shape) & 1 == 1, values, -np.inf)
    out.store(values)


@tile_kernel.register(
    adjust_logits, "tile", efficiency=0.6, precision=tile_kernel.float32_rounding(invariant=True)
)
def _run(
    logits: Array,
    *,
    bias: Array | None = None,
    tokens: Array | None = None,
    prompt_length: Any = 0,
    repetition_penalty: Any = 1.0,
    frequency_penalty: Any = 0.0,
    presence_penalty: Any = 0.0,
    allowed: Array | None = None,
    out: Array,
) -> None:
    (matrix, finish), tallies = views.output_with_rank(out), None
    if tokens is not None:
        tallies = temporary(matrix.shape, np.int32, like=matrix)
        arguments = tallies, views.with_rank(tokens), settings.integers(prompt_length)
        ct.launch(None, matrix.shape[:1], _tally, arguments)
    _adjust(
        ct.partition(matrix, (1, _WIDTH)),
        views.with_rank(logits),
        None if bias is None else views.with_rank(np.broadcast_to(bias, logits.shape)),
        tallies,
        tuple(map(settings.floats, (repetition_penalty, frequency_penalty, presence_penalty))),
        None if allowed is None else views.with_rank(allowed),
    )
    finish()
