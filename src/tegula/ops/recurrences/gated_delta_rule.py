"""The gated delta rule of Qwen3-Next: a memory that decays, and corrects what it holds for each key."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula import dispatch
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Cost, Platform, Problem, Sampler
from tegula.ops import contracts, gpu
from tegula.ops.contracts import FLOATS
from tegula.ops.recurrences import states

_MOST_COLUMNS = 128


def _formula(
    q: Array, k: Array, v: Array, g: Array, beta: Array, *, scale: float | None, state: Array | None
) -> tuple[Array, Array]:
    def step(state: Array, q: Array, k: Array, v: Array, g: Array, beta: Array) -> tuple[Array, Array]:
        state = state * np.exp(g[..., None, None])
        state = state + k[..., None] * (beta[..., None, None] * (v[:, :, None] - k[:, :, None] @ state))
        return (q[:, :, None] @ state)[:, :, 0], state

    batches, _, heads, size = q.shape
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


@dispatch.define(
    formula=_formula,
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

    `q` and `k` are `[B, L, H, Dk]`, `v` is `[B, L, H, Dv]`, and `g` and `beta` are `[B, L, H]`. The scale is
    `Dk**-0.5` unless given, and keys are not normalized here. Gives `y` and the last state,
    `[B, H, Dk, Dv]`, in the dtype of the one given, or else in float32 at least.
    """
    v = contracts.array("v", v, FLOATS, rank=4)
    kinds = contracts.beside(v)
    (batches, length, heads, value_size), size = v.shape, contracts.array("q", q, kinds, rank=4).shape[3]
    states.require_features("q", q)
    contracts.shaped("q", q, kinds, (batches, length, heads, size))
    contracts.shaped("k", k, kinds, q.shape)
    contracts.shaped("g", g, kinds, (batches, length, heads))
    contracts.shaped("beta", beta, kinds, (batches, length, heads))
    contracts.number("scale", 1 if scale is None else scale)
    sizes = {"B": batches, "L": length, "H": heads, "Dk": size, "Dv": value_size}
    return states.problem(sizes, v, state, (batches, heads, size, value_size))


def _step(
    state: ct.Tile, q: ct.Tile, k: ct.Tile, v: ct.Tile, g: ct.Tile, beta: ct.Tile
) -> tuple[ct.Tile, ct.Tile]:
    zeros, decay = ct.zeros(v.shape, v.dtype), ct.exp(g.reshape(()))
    change = ct.materialize(beta * (v - decay * ct.mma(k, state, zeros)))
    state = ct.materialize(ct.fma(k.transpose(), change, state * decay))
    return state, ct.mma(q, state, zeros)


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


@ct.kernel
def _scan(
    y: ct.Array,
    new: ct.Partition,
    inputs: Any,
    old: ct.Array | None,
    scale: ct.ScalarFloat64[ct.Tile],
    settings: ct.Constant[Any],
) -> None:
    (q, k, v, g, beta), (steps, working) = inputs, settings
    (batch, head, _, part), (_, _, size, columns) = new.index, new.tile_shape
    ct.require((q.shape[3] == size) & (k.shape[3] == size))
    state = states.initial(old, new, working)
    for turn in range(ct.cdiv(v.shape[1], steps)):
        queries, keys = (states.steps_of(x, batch, turn, head, (steps, size)).astype(working) for x in (q, k))
        values = states.steps_of(v, batch, turn, head, (steps, columns), part).astype(working)
        gates = [
            ct.materialize(states.steps_of(x, batch, turn, head, (steps, 1)).astype(working))
            for x in (g, beta)
        ]
        state, outputs = (_step if steps == 1 else _chunk)(state, queries, keys, values, *gates)
        ct.store(
            y, (batch, turn, head, part), (outputs * scale.astype(working)).astype(y.dtype)[None, :, None]
        )
    new.store(state.astype(new.dtype))


def _configs(call: Call, platform: Platform) -> list[dict[str, int]]:
    columns = min(max(call.sizes["Dv"], 1), states.TRITON_PART if gpu.is_triton(platform) else _MOST_COLUMNS)
    return [{"columns": columns, "steps": steps} for steps in ((1,) if call.regime == "step" else (16, 32))]


@states.register(gated_delta_rule, efficiency=0.6, configs=_configs)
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
    _scan(out[0], new, (q, k, v, g, beta), state, factor, (steps, working))
