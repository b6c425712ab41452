"""The gated delta rule of Qwen3-Next: a memory that decays, and corrects what it holds for each key."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula import dispatch
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Code, Cost, InvalidCall, Platform, Problem, Sampler
from tegula.ops import contracts, gpu
from tegula.ops.contracts import FLOATS
from tegula.ops.recurrences import states
from tegula.ops.summation import Tiles

FEATURES = ("grouped_heads", "channel_gates")
_MOST_COLUMNS = 128
_Q, _K, _V, _G, _BETA = range(5)


def formula(
    q: Array, k: Array, v: Array, g: Array, beta: Array, *, scale: float | None, state: Array | None
) -> tuple[Array, Array]:
    def step(state: Array, q: Array, k: Array, v: Array, g: Array, beta: Array) -> tuple[Array, Array]:
        state = state * np.exp(g[..., None] if g.ndim == 3 else g[..., None, None])
        state = state + k[..., None] * (beta[..., None, None] * (v[:, :, None] - k[:, :, None] @ state))
        return (q[:, :, None] @ state)[:, :, 0], state

    (batches, _, shared, size), heads = q.shape, v.shape[2]
    q, k = (each if heads == shared else np.repeat(each, heads // shared, 2) for each in (q, k))
    y, state = states.scan(
        step, states.starting(state, (batches, heads, size, v.shape[3]), v), v, q, k, v, g, beta
    )
    return y * (size**-0.5 if scale is None else scale), state


def _cost(call: Call) -> Cost:
    sizes = call.sizes
    return Cost(6 * sizes["B"] * sizes["L"] * sizes["H"] * sizes["Dk"] * sizes["Dv"], call.nbytes)


def _samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    def inputs(dtype: str, length: int, size: int, value_size: int) -> dict[str, Any]:
        small, k = "float64" if dtype == "float64" else "float32", draw.floats((2, length, 3, size))
        return {
            "q": draw.floats((2, 3, length, size), dtype).swapaxes(1, 2),
            "k": (k / np.linalg.norm(k, axis=3, keepdims=True)).astype(dtype),
            "v": draw.floats((2, length, 3, value_size), dtype),
            "g": -np.abs(draw.floats((2, length, 3), small, scale=0.2)),
            "beta": draw.rng.random((2, length, 3)).astype(dtype),
            "state": draw.normal((2, 3, size, value_size), small),
        }

    for dtype, length in zip(FLOATS, (150, 37, 1, 19), strict=True):
        yield inputs(dtype, length, 32, 24)
    for length in (3, 33):
        yield inputs("float32", length, 5, 130) | {"state": None, "scale": 0.7}
    plain = inputs("float32", 21, 32, 24)
    by_channel = -np.abs(draw.floats((2, 21, 3, 32), scale=0.2))
    yield from (
        plain | {name: plain[name][:, :, :1] for name in "qk"} | {"g": g} for g in (plain["g"], by_channel)
    )


@dispatch.define(
    formula=formula,
    outputs=states.OUTPUTS,
    cost=_cost,
    samples=_samples,
    regimes=states.REGIMES,
    in_place=("state",),
    batched=("q", "k", "v", "g", "beta", "state"),
)
def gated_delta_rule(
    q: Any, k: Any, v: Any, g: Any, beta: Any, *, scale: float | None = None, state: Any = None
) -> Problem:
    """At each step, `state *= exp(g)`, `state += beta * outer(k, v - k @ state)` and `y = scale * q @ state`.

    `v` is `[B, L, H, Dv]`, and `q` and `k` are `[B, L, Hk, Dk]`, where head h uses key head `h // (H // Hk)`.
    `beta` is `[B, L, H]`. So is `g`, or it is `[B, L, H, Dk]`, with a gate for each row of the state. The
    scale is `Dk**-0.5` unless given, and keys are not normalized here. Gives `y` and the last state,
    `[B, H, Dk, Dv]`, in the dtype of the one given, or else in float32 at least.
    """
    sizes, features = sizes_of(q, k, v, g, beta, scale, rank=4)
    sizes = {"B": v.shape[0], "L": v.shape[1], **sizes}
    problem = states.problem(sizes, v, state, (sizes["B"], sizes["H"], sizes["Dk"], sizes["Dv"]))
    return dataclasses.replace(problem, features=features)


def sizes_of(
    q: Any, k: Any, v: Any, g: Any, beta: Any, scale: Any, rank: int
) -> tuple[dict[str, int], frozenset[str]]:
    """Checks the inputs, and gives the sizes of a step and the features."""
    *steps, heads, value_size = contracts.array("v", v, FLOATS, rank=rank).shape
    kinds = contracts.beside(v)
    shared, size = contracts.array("q", q, kinds, rank=rank).shape[-2:]
    states.require_features("q", q)
    contracts.shaped("q", q, kinds, (*steps, shared, size))
    contracts.shaped("k", k, kinds, q.shape)
    if contracts.indivisible(heads, shared):
        raise InvalidCall(Code.DIMENSIONS, f"the {shared} heads of `q` must divide the {heads} of `v`")
    by_channel = contracts.array("g", g, kinds).ndim == rank
    contracts.shaped("g", g, kinds, (*steps, heads, size) if by_channel else (*steps, heads))
    contracts.shaped("beta", beta, kinds, (*steps, heads))
    contracts.number("scale", 1 if scale is None else scale)
    features = frozenset(itertools.compress(FEATURES, (shared != heads, by_channel)))
    return {"H": heads, "Dk": size, "Dv": value_size}, features


def _recall(state: ct.Tile, sums: Tiles, k: ct.Tile, decay: ct.Tile) -> tuple[ct.Tile, Tiles]:
    """Decays the state, and adds what it then holds for the key."""
    state = ct.materialize(state * decay.transpose())
    return state, (ct.mma(k, state, sums[0]),)


def _update(change: ct.Tile, state: ct.Tile, sums: Tiles, q: ct.Tile, k: ct.Tile, *later: ct.Tile) -> Any:
    """Ends a step, and begins the next while the rows are at hand."""
    state = ct.materialize(ct.fma(k.transpose(), change, state))
    decayed, recalled = _recall(state, sums[1:], *later)
    return decayed, (ct.mma(q, state, sums[0]), *recalled)


def _steps(state: ct.Tile, count: Any, read: Callable[[Any, int], ct.Tile], write: Any, rows: int) -> ct.Tile:
    def key_and_decay(step: Any) -> Tiles:
        """After the last step the state is left as it is."""
        decay = ct.where(step < count, ct.exp(read(min(step, count - 1), _G)), 1)
        return ct.materialize(read(min(step, count - 1), _K)), ct.materialize(decay)

    if count > 0:
        zeros, (k, decay) = ct.zeros((1, state.shape[1]), state.dtype), key_and_decay(0)
        state, (recalled,) = states.sweep(state, rows, (zeros,), _recall, k, decay)
        for step in range(count):
            change = ct.materialize(read(step, _BETA) * (read(step, _V) - recalled))
            vectors = ct.materialize(read(step, _Q)), k, *key_and_decay(step + 1)
            update = functools.partial(_update, change)
            state, (y, recalled) = states.sweep(state, rows, (zeros, zeros), update, *vectors)
            write(step, y)
            k = vectors[2]
    return state


def _inverse(lower: ct.Tile) -> ct.Tile:
    """Of the identity plus a strictly lower triangle, by substitution."""
    size = lower.shape[0]
    steps = ct.arange(size, dtype=ct.int32)
    inverse = (steps[:, None] == steps[None, :]).astype(lower.dtype)
    for step in range(size - 1):
        row = ct.materialize(-ct.extract(inverse, (step, 0), (1, size)))
        inverse = ct.fma(ct.extract(lower, (0, step), (size, 1)), row, inverse)
    return inverse


def _chunk(
    state: ct.Tile, q: ct.Tile, k: ct.Tile, v: ct.Tile, g: ct.Tile, beta: ct.Tile
) -> tuple[ct.Tile, ct.Tile]:
    """Each step's change depends on the earlier ones, which makes a triangular system for all of them."""
    (steps, size), working = k.shape, state.dtype
    between, since = states.decays(g)
    both = ct.cat((k, q), 0)
    k = ct.extract(both, (0, 0), (steps, size))
    overlaps = ct.mma(both, k.transpose(), ct.zeros((2 * steps, steps), working))
    recalled = ct.mma(both, state, ct.zeros((2 * steps, v.shape[1]), working))
    by_keys, by_queries = (ct.extract(overlaps, (half, 0), between.shape) * between for half in range(2))
    for_keys, for_queries = (ct.extract(recalled, (half, 0), v.shape) * since for half in range(2))
    order = ct.arange(steps, dtype=ct.int32)
    inverse = _inverse(ct.materialize(ct.where(order[:, None] > order[None, :], beta * by_keys, 0)))
    changes = ct.mma(inverse, beta * (v - for_keys), ct.zeros(v.shape, working))
    y = ct.mma(by_queries, changes, for_queries)
    lasting = changes * ct.extract(between, (steps - 1, 0), (1, steps)).transpose()
    return ct.mma(k.transpose(), lasting, state * ct.extract(since, (steps - 1, 0), ())), y


def advance(
    y: ct.Array, inputs: Any, state: ct.Tile, index: tuple[Any, ...], scale: ct.Tile, steps: int, rows: int
) -> ct.Tile:
    """Takes some columns of one head's state through all the steps, so many at a time."""
    (q, k, v, g, beta), (batch, head, part), (size, columns) = inputs, index, state.shape
    ct.require((q.shape[3] == size) & (k.shape[3] == size))
    shared, working = head // (v.shape[2] // q.shape[2]), state.dtype
    sources = [(q, shared, size, 0), (k, shared, size, 0), (v, head, columns, part)]
    sources = [*sources, (g, head, size if g.ndim == 4 else 1, 0), (beta, head, 1, 0)]

    def read(turn: Any, which: int) -> ct.Tile:
        x, own, width, at = sources[which]
        return states.steps_of(x, batch, turn, own, (steps, width), at).astype(working)

    def write(turn: Any, outputs: ct.Tile) -> None:
        scaled = outputs * scale.astype(working)
        ct.store(y, (batch, turn, head, part), scaled.astype(y.dtype)[None, :, None])

    if steps == 1:
        return _steps(state, v.shape[1], read, write, rows)
    for turn in range(ct.cdiv(v.shape[1], steps)):
        gates = [ct.materialize(read(turn, each)) for each in (_G, _BETA)]
        state, outputs = _chunk(state, *[read(turn, each) for each in (_Q, _K, _V)], *gates)
        write(turn, outputs)
    return state


@ct.kernel
def _scan(
    y: ct.Array,
    new: ct.Partition,
    inputs: Any,
    old: ct.Array | None,
    scale: ct.ScalarFloat64[ct.Tile],
    settings: ct.Constant[Any],
) -> None:
    (batch, head, _, part), (steps, rows, working) = new.index, settings
    state = advance(y, inputs, states.initial(old, new, working), (batch, head, part), scale, steps, rows)
    new.store(state.astype(new.dtype))


def _configs(call: Call, platform: Platform) -> list[dict[str, int]]:
    columns = min(max(call.sizes["Dv"], 1), states.TRITON_PART if gpu.is_triton(platform) else _MOST_COLUMNS)
    is_stepped = call.regime == "step" or "channel_gates" in call.features
    return [{"columns": columns, "steps": steps} for steps in ((1,) if is_stepped else (16, 32))]


@states.register(gated_delta_rule, efficiency=0.6, features=FEATURES, configs=_configs)
def _run(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    scale: float | None = None,
    state: Array | None,
    out: tuple[Array, Array],
    working: ct.DType,
    columns: int,
    steps: int,
) -> None:
    size = q.shape[3]
    new, factor = ct.partition(out[1], (1, 1, size, columns)), float(size**-0.5 if scale is None else scale)
    _scan(out[0], new, (q, k, v, g, beta), state, factor, (steps, states.sweep_rows(q, size), working))
