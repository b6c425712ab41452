"""Cross entropy of logits against class numbers, and its backward."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula import dispatch
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Code, Cost, InvalidCall, Op, Platform, Precision, Problem, Sampler
from tegula.dispatch.formulas import primitive
from tegula.ops import contracts, gpu, rows, summation, tile_kernel, views
from tegula.ops.contracts import FLOATS, INTEGERS
from tegula.ops.softmax import Powers, normalized, powers_of
from tegula.ops.views import temporary
from tegula.runtime.arrays import Spec

_REDUCTIONS = ("mean", "sum", "none")
_STEP = 64


@primitive("log_softmax")
def _log_softmax(x: Array, axis: int) -> Array:
    x = x - x.max(axis, keepdims=True, initial=-np.inf)
    return np.asarray(x - np.log(np.exp(x).sum(axis, keepdims=True)))


def _chosen(logits: Array, target: Array, ignore_index: int) -> tuple[Array, Array]:
    """Which rows count, and each one's class as flags."""
    target = target.astype(np.int64)[..., None]
    return target != ignore_index, target == np.arange(logits.shape[-1], like=logits)


def _formula(logits: Array, target: Array, *, ignore_index: int, reduction: str) -> Any:
    counts, is_class = _chosen(logits, target, ignore_index)
    losses = np.sum(np.where(counts & is_class, -_log_softmax(logits, -1), 0), -1)
    return losses if reduction == "none" else np.sum(losses) / (np.sum(counts) if reduction == "mean" else 1)


def _backward_formula(
    grad: Array | float, logits: Array, target: Array, *, ignore_index: int, reduction: str
) -> Array:
    (counts, is_class), odds = _chosen(logits, target, ignore_index), normalized(logits, -1)
    pulls = np.where(is_class, odds - 1, odds) * np.expand_dims(grad, -1)
    return np.where(counts, pulls / (np.maximum(np.sum(counts), 1) if reduction == "mean" else 1), 0)


def _check_target(op: str, logits: Array, target: Array, *, ignore_index: int = -100, **_: Any) -> None:
    contracts.values_within(op, "target", target, 0, logits.shape[-1] - 1, ignore_index)


def _cost(call: Call) -> Cost:
    return Cost(24 * call.sizes["M"] * call.sizes["D"], call.nbytes)


def _samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    for dtype, reduction in zip(FLOATS, ("mean", "sum", "none", "mean"), strict=True):
        target = draw.rng.integers(0, 333, (3, 23))
        target[1, ::3] = -100
        yield {"logits": draw.floats((3, 23, 333), dtype), "target": target, "reduction": reduction}
    target = np.array([1, 2, 69, 0, 2], np.uint8)
    yield {"logits": draw.floats((70, 5)).T, "target": target, "ignore_index": 2, "reduction": "none"}
    yield {"logits": draw.floats((4128,)), "target": np.array(4127, np.int32)}
    confident = draw.floats((2, draw.length(333)), scale=0.1)
    confident[:, 7] = 17
    yield {"logits": confident, "target": np.array([7, 7])}


def _backward_samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    for sample in _samples(draw):
        shape = sample["target"].shape if sample.get("reduction") == "none" else ()
        yield sample | {"grad": draw.normal(shape, sample["logits"].dtype) if sample["target"].ndim else 0.5}


def _problem(logits: Any, target: Any, ignore_index: Any, reduction: Any) -> Problem:
    logits = contracts.array("logits", logits, FLOATS, min_rank=1)
    contracts.shaped("target", target, INTEGERS, logits.shape[:-1])
    contracts.choice("reduction", reduction, _REDUCTIONS)
    if type(ignore_index) is not int or not -(2**63) <= ignore_index < 2**63:
        raise InvalidCall(Code.ARGUMENT, f"`ignore_index` must be a 64-bit integer, got {ignore_index!r}")
    loss = Spec(target.shape if reduction == "none" else (), logits.dtype)
    return Problem({"M": math.prod(target.shape), "D": logits.shape[-1]}, {"loss": loss})


@dispatch.define(
    formula=_formula,
    cost=_cost,
    samples=_samples,
    check_values=functools.partial(_check_target, "cross_entropy"),
)
def cross_entropy(logits: Any, target: Any, *, ignore_index: int = -100, reduction: str = "mean") -> Problem:
    """`-log(softmax(logits)[target])`, with the classes on the last axis.

    `reduction` is "mean", "sum" or "none". Rows whose target is `ignore_index` give zero, and are left out
    of the mean. Any other target that is no class raises an `IndexError`.
    """
    return _problem(logits, target, ignore_index, reduction)


@dispatch.gradient_of(cross_entropy, "logits")
@dispatch.define(
    formula=_backward_formula,
    cost=_cost,
    samples=_backward_samples,
    check_values=lambda grad, *rest, **named: _check_target("cross_entropy_backward", *rest, **named),
    in_place=("logits",),
)
def cross_entropy_backward(
    grad: Any, logits: Any, target: Any, *, ignore_index: int = -100, reduction: str = "mean"
) -> Problem:
    """The gradient of `logits`. `grad` has the shape of the loss, or is a number. Ignored rows give zeros."""
    forward = _problem(logits, target, ignore_index, reduction)
    if not isinstance(grad, int | float):
        contracts.shaped("grad", grad, contracts.beside(logits), target.shape if reduction == "none" else ())
    return Problem(forward.sizes, {"grad_logits": Spec(logits.shape, logits.dtype)})


def _others(row: rows.Row, powers: Powers, wanted: ct.Tile) -> ct.Tile:
    """The sum of the powers of the other classes, which the target's own could swamp."""

    def term(piece: rows.RowPiece) -> ct.Tile:
        return ct.where(piece.columns == wanted.astype(ct.int32), 0, powers.first(piece))

    return row.fetching(0, 1, 2, 3).sum(term)


@ct.kernel
def _losses(
    out: ct.Partition,
    logits: ct.Array,
    target: ct.Array,
    ignored: ct.ScalarInt64[ct.Tile],
    wide: ct.Constant[bool],
    step: rows.Step,
) -> None:
    row = rows.row_of(logits, out.index[0], step=step, wide=wide)
    wanted, loss = ct.load(target, row.number, ()).astype(ct.int64), ct.zeros((), row.working)
    if wanted != ignored:
        logit = ct.load(logits, (row.number, wanted), ()).astype(row.working)
        powers = powers_of(row, logits, None)
        others, gap = _others(row, powers, wanted), powers.peak - logit
        total = others + ct.exp(-gap)
        # Where the target is the peak, this is log1p: the ratio makes up for the rounding of the total.
        accurate = ct.where(total == 1, others, ct.log(total) * (others / (total - 1)))
        loss = ct.where(gap == 0, accurate, ct.log(total) + gap)
    out.store(loss.astype(out.dtype))


def _count(target: ct.Array, ignored: ct.Tile) -> ct.Tile:
    counts = ct.zeros(_STEP, ct.int32)
    for turn in range(ct.num_tiles(target, 0, _STEP)):
        exists = turn * _STEP + ct.arange(_STEP, dtype=ct.int32) < target.shape[0]
        counts += (exists & (ct.load(target, turn, _STEP).astype(ct.int64) != ignored)).astype(ct.int32)
    return ct.sum(counts)


@ct.kernel
def _reduce(
    out: ct.Partition, losses: ct.Array, target: ct.Array, ignored: ct.ScalarInt64[ct.Tile], is_mean: ct.Tile
) -> None:
    def add(totals: ct.Tile, turn: Any) -> ct.Tile:
        return totals + ct.load(losses, turn, _STEP, padding_mode=ct.PaddingMode.ZERO)

    totals = summation.total(ct.num_tiles(losses, 0, _STEP), _STEP, ct.zeros(_STEP, losses.dtype), add)
    count = ct.where(is_mean, _count(target, ignored), 1).astype(losses.dtype)
    out.store((ct.sum(totals) / count).astype(out.dtype))


def _run(
    logits: Array,
    target: Array,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    out: Array,
    wide: bool = False,
    step: int = 0,
) -> None:
    (result, finish), target = views.output_with_rank(out, 1), views.with_rank(target, 1)
    losses = (
        result if reduction == "none" else temporary(target.shape[0], gpu.widest_float(target), like=target)
    )
    _losses(ct.partition(losses, 1), views.with_rank(logits), target, ignore_index, wide, step)
    if reduction != "none":
        _reduce(ct.partition(result, 1), losses, target, ignore_index, reduction == "mean")
    finish()


@ct.kernel
def _counted(out: ct.Partition, target: ct.Array, ignored: ct.ScalarInt64[ct.Tile]) -> None:
    out.store(_count(target, ignored))


@ct.kernel
def _backward(
    out: ct.Array,
    grad: ct.Array,
    logits: ct.Array,
    target: ct.Array,
    count: ct.Array | None,
    ignored: ct.ScalarInt64[ct.Tile],
    wide: ct.Constant[bool],
    step: rows.Step,
) -> None:
    row = rows.row_of(logits, ct.bid(0), out, step=step, wide=wide)
    wanted = ct.load(target, row.number, ()).astype(ct.int64)
    if wanted == ignored:
        row.each(lambda piece: piece.store(out, ct.zeros(piece.step, row.working)))
        return
    share = ct.load(grad, row.number, ()).astype(row.working)
    if count is not None:
        share /= ct.load(count, 0, ()).astype(row.working)
    logit = ct.load(logits, (row.number, wanted), ()).astype(row.working)
    powers = powers_of(row, logits, out)
    others = _others(row, powers, wanted)
    scale = share / (others + ct.exp(logit - powers.peak))
    row.each(lambda piece: piece.store(out, powers.again(piece) * scale))
    ct.store(out, (row.number, wanted), (-others * scale).astype(out.dtype))


def _run_backward(
    grad: Array | float,
    logits: Array,
    target: Array,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    out: Array,
    wide: bool = False,
    step: int = 0,
) -> None:
    if isinstance(grad, int | float):
        grad = np.asarray(grad, gpu.widest_float(target), like=target)
    grads = views.with_rank(np.broadcast_to(grad, target.shape), 1)
    target, count = views.with_rank(target, 1), None
    if reduction == "mean":
        count = temporary(1, np.int32, like=target)
        _counted(ct.partition(count, 1), target, ignore_index)
    rows.launch(
        _backward, None, (out,), grads, views.with_rank(logits), target, count, ignore_index, wide, step=step
    )


_FLOAT64 = Precision(
    max_relative=1e-12, bit_stable=True, invariant=True, accumulate="float64", notes="float64 arithmetic"
)


def _wide_configs(call: Call, platform: Platform) -> list[dict[str, Any]]:
    return [config | {"wide": True} for config in (rows.configs(call, platform) if platform.is_gpu else [{}])]


def _register(op: Op, run: Callable[..., None]) -> None:
    tile_kernel.register(op, "tile_float32", **rows.DECLARED)(run)
    tile_kernel.register(op, "tile_float64", efficiency=0.2, precision=_FLOAT64, configs=_wide_configs)(run)


_register(cross_entropy, _run)
_register(cross_entropy_backward, _run_backward)
