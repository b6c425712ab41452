"""The recurrences over packed batches. `pools` has what they share."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Platform, Problem, Sampler
from tegula.dispatch.formulas import in_float64
from tegula.ops import activations, contracts, gpu, loading
from tegula.ops.contracts import FLOATS
from tegula.ops.recurrences import causal_conv1d, gated_delta_rule, pools, selective_scan, ssd_scan
from tegula.ops.recurrences.states import AHEAD, TRITON_PART, sweep, sweep_rows
from tegula.ops.summation import Tiles

_CHANNELS = 256


def _configs(call: Call, platform: Platform) -> list[dict[str, int]]:
    """So many columns of a state of 128 rows stay in the first-level cache, which wider CPUs have more of."""
    if platform.is_gpu:
        return [{"columns": TRITON_PART if gpu.is_triton(platform) else 64}]
    return [{"columns": columns} for columns in ((64, 32) if platform.lanes == 16 else (32, 64))]


def _of_one(rows: slice, *arrays: Array | None) -> list[Any]:
    return [None if x is None else in_float64(x[rows])[None] for x in arrays]


def _conv_reference(
    x: Array,
    weight: Array,
    states: Array,
    starts: Array,
    slots: Array,
    *,
    sources: Array | None = None,
    bias: Array | None = None,
    activation: str | None = None,
) -> tuple[Array, Array]:
    def scan(rows: slice, state: Array) -> tuple[Array, Array]:
        own = map(in_float64, (x[rows].T[None], weight, bias))
        y, state = causal_conv1d.formula(*own, activation=activation, state=state.T[None])
        return y[0].T, state[0].T

    return pools.reference(scan, x, states, starts, slots, sources)


def _conv_samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    for dtype, activation, width in zip(FLOATS, (*activations.NAMES[1:], None), (4, 3, 1, 2), strict=True):
        own = {"x": draw.floats((42, 300), dtype), "weight": draw.normal((300, width), dtype)}
        own |= {} if width == 3 else {"bias": draw.normal((300,), dtype)}
        yield own | pools.sample(draw, dtype, width - 1, 300) | {"activation": activation}


@pools.define(
    "x", lambda n: n["T"] * n["C"] * (2 * n["W"] + 20), reference=_conv_reference, samples=_conv_samples
)
def varlen_causal_conv1d(
    x: Any,
    weight: Any,
    states: Any,
    starts: Any,
    slots: Any,
    *,
    sources: Any = None,
    bias: Any = None,
    activation: str | None = None,
) -> Problem:
    """`causal_conv1d` for a packed batch `x [T, C]`, with the states `[N, W - 1, C]`. Gives `y`.

    Sequence b has the rows `starts[b]:starts[b + 1]`. It begins from `states[sources[b]]`, which is its own
    slot unless given, or from zeros if that is -1. Its last state goes to `states[slots[b]]`, or nowhere if
    that is -1. A slot that one sequence writes no other may use. States are float32, or float64 beside
    float64 rows. A row's bits depend neither on the other sequences nor on how its own is cut into calls.
    """
    rows, channels = contracts.array("x", x, FLOATS, rank=2).shape
    width = causal_conv1d.width_of(x, weight, bias, activation)
    sizes = {"T": rows, "C": channels, "W": width}
    return pools.problem(sizes, x, (width - 1, channels), states, starts, slots, sources)


@ct.kernel
def _convolve(
    y: ct.Array, states: ct.Array, inputs: Any, indices: ct.Unspecialized[Any], settings: ct.Constant[Any]
) -> None:
    (x, weight, bias), (width, activation), working = inputs, settings, states.dtype
    own, part, shape = pools.own_sequence(indices), ct.bid(1), (1, _CHANNELS)
    taps = ct.materialize(
        loading.matrix(weight, (part, 0), (_CHANNELS, width), (0, 1)).astype(working).transpose()
    )
    start = ct.zeros(shape, working) if bias is None else ct.load(bias, part, _CHANNELS).astype(working)[None]
    earlier = [own.state(states, (tap, part), shape) for tap in range(width - 1)]
    for row in range(own.begin, own.end):
        ct.prefetch(x, (row + AHEAD, part), shape)
        window, total = [*earlier, ct.load(x, (row, part), shape).astype(working)], start
        for tap in ct.static_iter(range(width)):
            total = ct.fma(ct.extract(taps, (tap, 0), shape), window[tap], total)
        ct.store(y, (row, part), activations.activate(total, activation).astype(y.dtype))
        earlier = window[1:]
    for tap in ct.static_iter(range(width - 1)):
        own.keep(states, (tap, part), earlier[tap])


@pools.register(varlen_causal_conv1d, traits={"W": causal_conv1d.WIDTHS})
def _run_conv(
    x: Array,
    weight: Array,
    states: Array,
    starts: Array,
    slots: Array,
    *,
    sources: Array | None = None,
    bias: Array | None = None,
    activation: str | None = None,
    out: Array,
) -> None:
    arguments = out, states, (x, weight, bias), (starts, slots, sources), (weight.shape[1], activation)
    ct.launch(None, (slots.shape[0], ct.cdiv(x.shape[1], _CHANNELS)), _convolve, arguments)


def _delta_reference(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    states: Array,
    starts: Array,
    slots: Array,
    *,
    sources: Array | None = None,
    scale: float | None = None,
) -> tuple[Array, Array]:
    def scan(rows: slice, state: Array) -> tuple[Array, Array]:
        y, state = gated_delta_rule.formula(*_of_one(rows, q, k, v, g, beta), scale=scale, state=state[None])
        return y[0], state[0]

    return pools.reference(scan, v, states, starts, slots, sources)


def _delta_samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    for dtype, gates, size in zip(FLOATS, ((), (32,), (), (32,)), (70, 24, 5, 24), strict=True):
        k = draw.floats((42, 2, 32))
        yield {
            "q": draw.floats((42, 2, 32), dtype),
            "k": (k / np.linalg.norm(k, axis=2, keepdims=True)).astype(dtype),
            "v": draw.floats((42, 4, size), dtype),
            "g": -np.abs(draw.floats((42, 4, *gates), dtype, scale=0.2)),
            "beta": draw.rng.random((42, 4)).astype(dtype),
        } | pools.sample(draw, dtype, 4, 32, size)


@pools.define(
    "v", lambda n: 7 * n["T"] * n["H"] * n["Dk"] * n["Dv"], reference=_delta_reference, samples=_delta_samples
)
def varlen_gated_delta_rule(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    states: Any,
    starts: Any,
    slots: Any,
    *,
    sources: Any = None,
    scale: float | None = None,
) -> Problem:
    """`gated_delta_rule` with `[T]` in place of `[B, L]`, and the states `[N, H, Dk, Dv]`. Gives `y`.

    Sequences and slots are as for `varlen_causal_conv1d`.
    """
    sizes, features = gated_delta_rule.sizes_of(q, k, v, g, beta, scale, rank=3)
    problem = pools.problem(
        {"T": v.shape[0], **sizes}, v, tuple(sizes.values()), states, starts, slots, sources
    )
    return dataclasses.replace(problem, features=features)


@ct.kernel
def _delta(
    y: ct.Array,
    states: ct.Array,
    inputs: Any,
    indices: ct.Unspecialized[Any],
    scale: ct.ScalarFloat64[ct.Tile],
    shape: ct.Constant[Any],
    swept: ct.Constant[int],
) -> None:
    own, head, part = pools.own_sequence(indices), ct.bid(1), ct.bid(2)
    state, rows = own.state(states, (head, 0, part), shape), [own.rows(x) for x in inputs]
    state = gated_delta_rule.advance(own.rows(y), rows, state, (0, head, part), scale, 1, swept)
    own.keep(states, (head, 0, part), state)


@pools.register(varlen_gated_delta_rule, features=gated_delta_rule.FEATURES, configs=_configs)
def _run_delta(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    states: Array,
    starts: Array,
    slots: Array,
    *,
    sources: Array | None = None,
    scale: float | None = None,
    out: Array,
    columns: int,
) -> None:
    size, inputs = q.shape[2], pools.batched(q, k, v, g, beta)
    factor = float(size**-0.5 if scale is None else scale)
    arguments = (
        out[None],
        states,
        inputs,
        (starts, slots, sources),
        factor,
        (size, columns),
        sweep_rows(q, size),
    )
    ct.launch(None, (slots.shape[0], v.shape[1], ct.cdiv(v.shape[2], columns)), _delta, arguments)


def _ssd_reference(
    x: Array,
    dt: Array,
    a: Array,
    b: Array,
    c: Array,
    states: Array,
    starts: Array,
    slots: Array,
    *,
    sources: Array | None = None,
    d: Array | None = None,
) -> tuple[Array, Array]:
    def scan(rows: slice, state: Array) -> tuple[Array, Array]:
        own = [*_of_one(rows, x, dt), in_float64(a), *_of_one(rows, b, c)]
        y, state = ssd_scan.formula(*own, d=in_float64(d), state=state.mT[None])
        return y[0], state[0].mT

    return pools.reference(scan, x, states, starts, slots, sources)


def _ssd_samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    for dtype, rows in zip(FLOATS, (70, 24, 5, 24), strict=True):
        b, c = draw.normal((2, 42, 2, 32), dtype)
        own = {"x": draw.floats((42, 4, rows), dtype), "dt": np.abs(draw.floats((42, 4), dtype, scale=0.1))}
        own |= {"a": -np.exp(draw.normal((4,), dtype)), "b": b, "c": c}
        yield (
            own
            | pools.sample(draw, dtype, 4, 32, rows)
            | ({} if rows == 5 else {"d": draw.normal((4,), dtype)})
        )


@pools.define(
    "x", lambda n: 5 * n["T"] * n["H"] * n["P"] * n["S"], reference=_ssd_reference, samples=_ssd_samples
)
def varlen_ssd_scan(
    x: Any,
    dt: Any,
    a: Any,
    b: Any,
    c: Any,
    states: Any,
    starts: Any,
    slots: Any,
    *,
    sources: Any = None,
    d: Any = None,
) -> Problem:
    """`ssd_scan` with `[T]` in place of `[B, L]`, and the transposed states `[N, H, S, P]`. Gives `y`.

    Sequences and slots are as for `varlen_causal_conv1d`.
    """
    sizes = {**ssd_scan.sizes_of(x, dt, a, b, c, d, rank=3), "T": x.shape[0]}
    return pools.problem(sizes, x, (sizes["H"], sizes["S"], sizes["P"]), states, starts, slots, sources)


@ct.kernel
def _ssd(
    y: ct.Array,
    states: ct.Array,
    inputs: Any,
    indices: ct.Unspecialized[Any],
    shape: ct.Constant[Any],
    swept: ct.Constant[int],
) -> None:
    def step(state: ct.Tile, amounts: ct.Tile, logarithms: ct.Tile, *vectors: ct.Tile) -> Tiles:
        decay = ct.materialize(ct.exp(logarithms.reshape(())))

        def update(own: ct.Tile, sums: Tiles, b: ct.Tile, c: ct.Tile) -> tuple[ct.Tile, Tiles]:
            own = ct.materialize(ct.fma(b.transpose(), amounts, own * decay))
            return own, (ct.mma(c, own, sums[0]),)

        state, (y,) = sweep(state, swept, (ct.zeros(amounts.shape, state.dtype),), update, *vectors)
        return state, y

    own, head, part, (x, dt, b, c, a, d) = pools.own_sequence(indices), ct.bid(1), ct.bid(2), inputs
    state, rows = (
        own.state(states, (head, 0, part), shape),
        (own.rows(x), own.rows(dt), a, own.rows(b), own.rows(c), d),
    )
    state = ssd_scan.advance(own.rows(y), rows, state, (0, head, part), (1, shape[1], shape[0]), step)
    own.keep(states, (head, 0, part), state)


@pools.register(varlen_ssd_scan, configs=_configs)
def _run_ssd(
    x: Array,
    dt: Array,
    a: Array,
    b: Array,
    c: Array,
    states: Array,
    starts: Array,
    slots: Array,
    *,
    sources: Array | None = None,
    d: Array | None = None,
    out: Array,
    columns: int,
) -> None:
    inputs = *pools.batched(x, dt, b, c), a, d
    arguments = (
        out[None],
        states,
        inputs,
        (starts, slots, sources),
        (b.shape[2], columns),
        sweep_rows(x, b.shape[2]),
    )
    ct.launch(None, (slots.shape[0], x.shape[1], ct.cdiv(x.shape[2], columns)), _ssd, arguments)


def _selective_reference(
    u: Array,
    delta: Array,
    a: Array,
    b: Array,
    c: Array,
    states: Array,
    starts: Array,
    slots: Array,
    *,
    sources: Array | None = None,
    d: Array | None = None,
    z: Array | None = None,
    delta_bias: Array | None = None,
    softplus: bool = False,
) -> tuple[Array, Array]:
    def scan(rows: slice, state: Array) -> tuple[Array, Array]:
        own, (gate,) = [*_of_one(rows, u, delta), in_float64(a), *_of_one(rows, b, c)], _of_one(rows, z)
        options = {"d": in_float64(d), "z": gate, "delta_bias": in_float64(delta_bias), "softplus": softplus}
        y, state = selective_scan.formula(*own, **options, state=state.T[None])
        return y[0], state[0].T

    return pools.reference(scan, u, states, starts, slots, sources)


def _selective_samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    for dtype in FLOATS:
        (u, z), (b, c) = draw.floats((2, 42, 70), dtype), draw.normal((2, 42, 16), dtype)
        own = {
            "u": u,
            "delta": np.abs(draw.normal(u.shape, dtype)),
            "a": -np.exp(draw.normal((70, 16), dtype)),
        }
        options = {"d": draw.normal((70,), dtype), "z": z, "delta_bias": draw.normal((70,), dtype) - 4}
        own |= {"b": b, "c": c} | pools.sample(draw, dtype, 16, 70)
        yield own if dtype == "bfloat16" else own | options | {"softplus": True}


@pools.define(
    "u",
    lambda n: n["T"] * n["D"] * (30 * n["S"] + 60),
    reference=_selective_reference,
    samples=_selective_samples,
)
def varlen_selective_scan(
    u: Any,
    delta: Any,
    a: Any,
    b: Any,
    c: Any,
    states: Any,
    starts: Any,
    slots: Any,
    *,
    sources: Any = None,
    d: Any = None,
    z: Any = None,
    delta_bias: Any = None,
    softplus: bool = False,
) -> Problem:
    """`selective_scan` with `[T]` in place of `[B, L]`, and the transposed states `[N, S, D]`. Gives `y`.

    Sequences and slots are as for `varlen_causal_conv1d`.
    """
    sizes = {
        **selective_scan.sizes_of(u, delta, a, b, c, d, z, delta_bias, softplus, rank=2),
        "T": u.shape[0],
    }
    return pools.problem(sizes, u, (sizes["S"], sizes["D"]), states, starts, slots, sources)


@ct.kernel
def _selective(
    y: ct.Array, states: ct.Array, inputs: Any, indices: ct.Unspecialized[Any], settings: ct.Constant[Any]
) -> None:
    own, part, (a, d, delta_bias) = pools.own_sequence(indices), ct.bid(1), inputs[5:]
    u, delta, b, c, z = (own.rows(x) for x in inputs[:5])
    state, rows = own.state(states, (0, part), settings[:2]), (u, delta, a, b, c, d, z, delta_bias)
    own.keep(states, (0, part), selective_scan.advance(own.rows(y), rows, state, (0, part), 1, settings[2]))


@pools.register(varlen_selective_scan, configs=_configs)
def _run_selective(
    u: Array,
    delta: Array,
    a: Array,
    b: Array,
    c: Array,
    states: Array,
    starts: Array,
    slots: Array,
    *,
    sources: Array | None = None,
    d: Array | None = None,
    z: Array | None = None,
    delta_bias: Array | None = None,
    softplus: bool = False,
    out: Array,
    columns: int,
) -> None:
    inputs = *pools.batched(u, delta, b, c, z), a, d, delta_bias
    arguments = out[None], states, inputs, (starts, slots, sources), (a.shape[1], columns, bool(softplus))
    ct.launch(None, (slots.shape[0], ct.cdiv(u.shape[1], columns)), _selective, arguments)
