"""Latent attention, as in DeepSeek: all heads make their keys and values from one short cached row.

Either the rows are expanded into keys and values, which takes the fewest operations for many queries, or the
two projections are absorbed into the queries and the results, so that the rows are read as they are.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula import dispatch
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Code, Cost, InvalidCall, Platform, Problem, Sampler
from tegula.dispatch.formulas import in_float64
from tegula.ops import activations, contracts, gpu, loading, summation, tile_kernel, views
from tegula.ops.attention import launching, varlen
from tegula.ops.contracts import FLOATS
from tegula.ops.views import temporary
from tegula.runtime.arrays import Spec

_COLUMNS, _SPAN, _FEW_ROWS, _MANY_ROWS = 64, 256, 16, 96


def _scale(q: Array, scale: float | None) -> float:
    return float(q.shape[2] ** -0.5 if scale is None else scale)


def _absorbing(attend: Callable[..., Array], convert: Callable[[Array], Array]) -> Callable[..., Array]:
    def absorbed(
        q: Array,
        cache: Array,
        k_up: Array,
        v_up: Array,
        *packing: Any,
        scale: float | None = None,
        **named: Any,
    ) -> Any:
        (q, k_up, v_up), (plain, rank), rows = (
            map(convert, (q, k_up, v_up)),
            k_up.shape[1:],
            cache[..., None, :],
        )
        queries = np.concatenate([(q[:, :, None, :plain] @ k_up)[:, :, 0], q[..., plain:]], -1)
        y = attend(queries, rows, rows[..., :rank], *packing, scale=_scale(q, scale), **named)
        return (v_up @ y[..., None])[..., 0]

    return absorbed


def _check(q: Array, cache: Array, k_up: Array, v_up: Array, *packing: Any, **named: Any) -> None:
    varlen.check("latent_attention", q, cache, cache, *packing, **named)


def _cost(call: Call, is_absorbed: bool = True) -> Cost:
    """As if the sequences were alike, and a table were full."""
    n = call.sizes
    keys, queries = n["Sk"] / max(1, n["B"]), n["T"] / max(1, n["B"])
    pairs = n["T"] * n["H"] * (keys - min(queries, keys) / 2)
    width = 2 * n["R"] + n["Dr"] if is_absorbed else n["Dn"] + n["Dr"] + n["Dv"]
    projected = n["T" if is_absorbed else "Sk"] * n["H"] * n["R"] * (n["Dn"] + n["Dv"])
    cache = call.arguments["cache"]
    moved = call.nbytes - cache.nbytes + n["Sk"] * cache.shape[-1] * cache.itemsize
    return Cost(pairs * (2 * width + 20) + 2 * projected, moved)


def _samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    def inputs(dtype: str, cache: tuple[int, ...], counts: list[int], lengths: list[int]) -> dict[str, Any]:
        return {
            "q": draw.normal((sum(counts), 4, 24), dtype),
            "cache": draw.floats((*cache, 48), dtype, scale=0.3),
            "k_up": draw.normal((4, 16, 40), dtype, scale=0.2),
            "v_up": draw.normal((4, 20, 40), dtype, scale=0.2),
            "starts": np.cumsum([0, *counts]),
            "lengths": np.array(lengths),
        }

    for dtype in FLOATS:
        yield inputs(dtype, (370,), [35, 1], [70, 300])
    table = draw.rng.permutation(20).reshape(2, 10)
    yield inputs("float32", (20, 32), [1, 20], [300, 70]) | {"block_table": table, "scale": 0.3}


@dispatch.define(
    formula=_absorbing(varlen.formula, lambda x: x),
    reference=_absorbing(varlen.reference, in_float64),
    cost=_cost,
    samples=_samples,
    check_values=_check,
)
def latent_attention(
    q: Any,
    cache: Any,
    k_up: Any,
    v_up: Any,
    starts: Any,
    lengths: Any,
    block_table: Any = None,
    *,
    scale: float | None = None,
) -> Problem:
    """Causal `varlen_attention` of `q [T, H, Dn + Dr]` over keys and values that are made from cached rows.

    A row is a latent `c` of size R, then a rotated key of size Dr that all heads share. Head h's key is
    `k_up[h] @ c` followed by that, and its value is `v_up[h] @ c`, for `k_up [H, Dn, R]` and
    `v_up [H, Dv, R]`. `cache` is `[keys, R + Dr]`, or with a table `[blocks, block_size, R + Dr]`.

    Under `deterministic=True`, a query's bits do not depend on how its sequence is cut into calls.
    """
    q = contracts.array("q", q, FLOATS, rank=3)
    kinds = contracts.beside(q)
    (tokens, heads, size), (_, plain, rank) = q.shape, contracts.array("k_up", k_up, kinds, rank=3).shape
    value_size = contracts.array("v_up", v_up, kinds, rank=3).shape[1]
    contracts.shaped("k_up", k_up, kinds, (heads, plain, rank))
    contracts.shaped("v_up", v_up, kinds, (heads, value_size, rank))
    if contracts.below(size, plain) or 0 in (plain, rank, value_size):
        raise InvalidCall(
            Code.DIMENSIONS,
            f"`k_up` {k_up.shape} and `v_up` {v_up.shape} must not be empty, and `k_up` has no more rows "
            f"than the {size} features of `q`",
        )
    *places, _ = contracts.array("cache", cache, kinds, rank=2 if block_table is None else 3).shape
    contracts.shaped("cache", cache, kinds, (*places, rank + size - plain))
    queries = Spec((tokens, heads, cache.shape[-1]), "float64" if q.dtype == np.float64 else "float32")
    rows = Spec((*places, 1, cache.shape[-1]), cache.dtype)
    whole = varlen.varlen_attention.definition.contract(
        queries, rows, rows, starts, lengths, block_table, scale=scale
    )
    sizes = {name: whole.sizes[name] for name in ("B", "T", "Sk")}
    sizes |= {"H": heads, "R": rank, "Dn": plain, "Dr": size - plain, "Dv": value_size}
    features = frozenset(whole.features) & {"paged"}
    return Problem(sizes, {"y": Spec((tokens, heads, value_size), q.dtype)}, features=features)


@ct.kernel
def _project(out: ct.Partition, x: ct.Array, weight: ct.Array, depth: ct.Constant[tuple[int, int]]) -> None:
    """`out [H, M, N]` is `x [H, M, K] @ weight [H, K, N]`."""
    (head, block, part), (_, rows, columns), (span, period) = out.index, out.tile_shape, depth
    working = activations.working_dtype(out.dtype)

    def add(total: ct.Tile, turn: Any) -> ct.Tile:
        left = loading.matrix(x, (head, block, turn), (rows, span), (1, 2)).astype(working)
        return ct.mma(
            left, loading.matrix(weight, (head, turn, part), (span, columns), (1, 2)).astype(working), total
        )

    total = summation.total(ct.cdiv(x.shape[2], span), period, ct.zeros((rows, columns), working), add)
    out.store(total.astype(out.dtype))


def _by_head(out: Array, x: Array, weight: Array, rows: int) -> None:
    """The tile never follows the number of rows, so neither do a row's bits."""
    depth = x.shape[2]
    rows, span = (gpu.SPAN, gpu.SPAN) if gpu.runs(x) else (rows, min(views.power_of_two(depth, 16), _SPAN))
    period = summation.period(span, depth, summation.run_length(span, weight))
    _project(ct.partition(out.swapaxes(0, 1), (1, rows, _COLUMNS)), x.swapaxes(0, 1), weight, (span, period))


def _empty(q: Array, rows: int, *widths: int) -> Iterator[Array]:
    working = np.float64 if q.dtype == np.float64 else np.float32
    return (temporary((rows, q.shape[1], width), working, like=q) for width in widths)


@ct.kernel
def _convert(out: ct.Partition, source: ct.Array) -> None:
    out.store(ct.load(source, out.index, out.tile_shape).astype(out.dtype))


def _copy(out: Array, source: Array) -> None:
    if source.shape[2]:
        _convert(ct.partition(out, (1, 1, _COLUMNS)), source)


def _run_absorbed(
    q: Array,
    cache: Array,
    k_up: Array,
    v_up: Array,
    *packing: Any,
    scale: float | None = None,
    out: Array,
    **named: Any,
) -> None:
    (plain, rank), rows = k_up.shape[1:], cache[..., None, :]
    queries, y = _empty(q, q.shape[0], cache.shape[-1], rank)
    _by_head(queries[..., :rank], q[..., :plain], k_up, _FEW_ROWS)
    _copy(queries[..., rank:], q[..., plain:])
    launching.attend_packed(queries, rows, rows[..., :rank], *packing, y=y, scale=_scale(q, scale), **named)
    _by_head(out, y, v_up.swapaxes(1, 2), _FEW_ROWS)


def _run_expanded(
    q: Array, cache: Array, k_up: Array, v_up: Array, *packing: Any, out: Array, **named: Any
) -> None:
    (plain, rank), count = k_up.shape[1:], cache.shape[0]
    rows = np.broadcast_to(cache[:, None], (count, q.shape[1], cache.shape[1]))
    k, v = _empty(q, count, q.shape[2], v_up.shape[1])
    _by_head(k[..., :plain], rows[..., :rank], k_up.swapaxes(1, 2), _MANY_ROWS)
    _copy(k[..., plain:], rows[..., rank:])
    _by_head(v, rows[..., :rank], v_up.swapaxes(1, 2), _MANY_ROWS)
    launching.attend_packed(q, k, v, *packing, y=out, **named)


def _register(name: str, run: Callable[..., None], is_absorbed: bool) -> None:
    def configs(call: Call, platform: Platform) -> list[dict[str, Any]]:
        size = call.arguments["cache" if is_absorbed else "q"].shape[-1]
        return launching.tiles(platform, max(size, call.sizes["Dv"]), max(4, call.arguments["q"].itemsize))

    tile_kernel.register(
        latent_attention,
        name,
        efficiency=lambda call, _: 0.6 * (1 + _cost(call).flops) / (1 + _cost(call, is_absorbed).flops),
        features=["paged"] if is_absorbed else [],
        configs=configs,
        priority=int(is_absorbed),
        precision=tile_kernel.float32_rounding(invariant=True, bound=2e-5),
    )(run)


_register("tile_absorbed", _run_absorbed, is_absorbed=True)
_register("tile_expanded", _run_expanded, is_absorbed=False)
