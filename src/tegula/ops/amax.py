"""The backward of a maximum over some axes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula import dispatch
from tegula.compiler.semantics import Array
from tegula.dispatch import Cost, Problem, Sampler
from tegula.ops import activations, contracts, gpu, rows, tile_kernel, views
from tegula.ops.contracts import FLOATS
from tegula.ops.views import temporary
from tegula.runtime.arrays import Spec

_WIDTH, _HEIGHT, _TOGETHER, _LANES = 4096, 256, 4, 16
# Past this, a row leaves the cache between passes, and is better shared among threads.
_LONGEST_FUSED_ROW = 1 << 17


def _formula(grad: Array, x: Array) -> Any:
    axes = tuple(axis for axis, size in enumerate((1,) * (x.ndim - grad.ndim) + grad.shape) if size == 1)
    is_peak = x == (x if x.size == 0 else np.max(x, axes, keepdims=True))
    return grad / np.sum(is_peak, axes, keepdims=True) * is_peak


def _samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    def sample(shape: tuple[int, ...], kept: tuple[int, ...], dtype: str = "float32") -> dict[str, Any]:
        """Rounding makes ties."""
        return {"grad": draw.normal(kept, dtype), "x": draw.floats(shape).round().astype(dtype)}

    for dtype in FLOATS:
        yield sample((3, 5, 333), (3, 5, 1), dtype)
        yield sample((301, 35), (35,), dtype)
    yield sample((3, 5, 7, 9), (5, 1, 9))
    yield sample((3, 5, 33), (5, 1))
    yield sample((67, 2001), ())
    yield {"grad": draw.normal((3, 1, 35), "float32"), "x": draw.floats((3, 301, 35)).astype("float32")}
    yield sample((33, 5), (33, 1)) | {"x": draw.floats((5, 33)).round().T}


@dispatch.define(
    formula=_formula,
    cost=lambda call: Cost(6 * call.sizes["N"], call.nbytes),
    samples=_samples,
    in_place=("x",),
)
def amax_backward(grad: Any, x: Any) -> Problem:
    """The gradient of `x` in its maximum over the axes along which `grad` broadcasts. Ties share equally.

    As in PyTorch, a NaN makes the gradients of all that it was compared with NaN.
    """
    x = contracts.array("x", x, FLOATS)
    contracts.broadcastable("grad", contracts.array("grad", grad, [x.dtype.name]), x.shape)
    return Problem({"N": x.size}, {"grad_x": Spec(x.shape, x.dtype)})


def _is_tie(value: ct.Tile, peak: ct.Tile) -> ct.Tile:
    """One or zero, or NaN for a NaN."""
    return ct.where(value < peak, 0, ct.where(value == peak, 1, value))


def _peak_and_ties(row: rows.Row, x: ct.Array) -> tuple[ct.Tile, ct.Tile]:
    peak = row.fetching(0).max(lambda piece: piece.load(x))
    return peak, row.fetching(1, 2).sum(lambda piece: _is_tie(piece.load(x), peak))


@ct.kernel
def _whole_rows(out: ct.Array, grad: ct.Array, x: ct.Array, step: rows.Step) -> None:
    row = rows.row_of(x, ct.bid(0), out, step=step)
    peak, ties = _peak_and_ties(row, x)
    share = ct.load(grad, row.number, ()).astype(row.working) / ties
    row.fetching(3).each(lambda piece: piece.store(out, ct.where(piece.load(x) == peak, share, share * 0)))


@ct.kernel
def _reduce_rows(peaks: ct.Partition, ties: ct.Partition, x: ct.Array, step: rows.Step) -> None:
    number, part = peaks.index
    start = part * _LONGEST_FUSED_ROW
    stretch = x.slice(1, start, start + min(_LONGEST_FUSED_ROW, x.shape[1] - start))
    peak, count = _peak_and_ties(rows.row_of(stretch, number, step=step), stretch)
    peaks.store(peak)
    ties.store(count)


@ct.kernel
def _reduce_columns(
    peaks: ct.Partition,
    ties: ct.Partition,
    winners: ct.Partition,
    x: ct.Array,
    counts: ct.Array | None,
    origins: ct.Array | None,
    cleared: ct.Array | None,
    lanes: ct.Constant[int],
) -> None:
    """Reduces the middle axis by `_HEIGHT`. `winners` gets the first row that reaches the peak.

    `counts` and `origins` are the ties and the winners of an earlier round. `cleared` is zeroed meanwhile.
    """
    (outer, part, inner), whole, shape = peaks.index, peaks.tile_shape, (1, 1, lanes)
    state = (
        ct.full(whole, -math.inf, peaks.dtype),
        ct.zeros(whole, ties.dtype),
        ct.zeros(whole, winners.dtype),
    )
    for first in range(part * _HEIGHT, min((part + 1) * _HEIGHT, x.shape[1]), _TOGETHER):
        # A few lanes at a time stay in registers, so that reading, comparing and clearing overlap.
        for chunk in range(ct.cdiv(min(_WIDTH, x.shape[2] - inner * _WIDTH), lanes)):
            peak, total, winner = [ct.materialize(ct.extract(each, (0, 0, chunk), shape)) for each in state]
            column = inner * (_WIDTH // lanes) + chunk
            places = [(outer, min(first + step, x.shape[1] - 1), column) for step in range(_TOGETHER)]
            values, before = [ct.load(x, place, shape).astype(peaks.dtype) for place in places], peak
            for place, value in ct.static_iter(zip(places, values, strict=True)):
                row = (
                    ct.astype(place[1], winners.dtype) if origins is None else ct.load(origins, place, shape)
                )
                winner, peak = ct.where(value > peak, row, winner), ct.where(value > peak, value, peak)
            # Multiplying by zero, unlike choosing zero, keeps a NaN.
            total *= peak == before
            for step in ct.static_iter(range(_TOGETHER)):
                count = 1 if counts is None else ct.load(counts, places[step], shape)
                total += _is_tie(values[step], peak) * count * (first + step < x.shape[1])
            pairs = zip(state, (peak, total, winner), strict=True)
            state = tuple([ct.insert(each, (0, 0, chunk), new) for each, new in pairs])  # type: ignore[assignment]
            if cleared is not None:
                for place in ct.static_iter(places):
                    ct.store(cleared, place, ct.zeros(shape, cleared.dtype))
    peaks.store(state[0])
    ties.store(state[1])
    winners.store(state[2])


@ct.kernel
def _spread(
    out: ct.Partition, x: ct.Array, grad: ct.Array, peaks: ct.Array, ties: ct.Array, width: ct.Constant[int]
) -> None:
    working = activations.working_dtype(out.dtype)

    def small(array: ct.Array) -> ct.Tile:
        return ct.load(array, out.index, (1,) * (out.ndim - 1) + (width,)).astype(working)

    share = small(grad) / small(ties)
    is_peak = ct.load(x, out.index, out.tile_shape).astype(working) == small(peaks)
    out.store(ct.where(is_peak, share, share * 0).astype(out.dtype))


@ct.kernel
def _spread_down(
    out: ct.Array, x: ct.Array, grad: ct.Array, peaks: ct.Array, ties: ct.Array, winners: ct.Array
) -> None:
    """`out` holds zeros. Where each column has one finite winner, only those need writing."""
    outer, part, inner, shape = ct.bid(2), ct.bid(1), ct.bid(0), (1, 1, _WIDTH)
    count, winner = (ct.load(array, (outer, 0, inner), shape) for array in (ties, winners))
    share = ct.materialize(ct.load(grad, (outer, 0, inner), shape).astype(count.dtype) / count)
    columns = inner * _WIDTH + ct.arange(_WIDTH, dtype=ct.int32).reshape(shape)
    is_plain = ((count == 1) & (share * 0 == 0)) | (columns >= x.shape[2])
    if ct.min(is_plain.astype(ct.int32)) == 1:
        ct.scatter(out, (outer, winner, columns), share.astype(out.dtype), mask=winner // _HEIGHT == part)
        return
    peak = ct.load(peaks, (outer, 0, inner), shape)
    for row in range(part * _HEIGHT, min((part + 1) * _HEIGHT, x.shape[1])):
        is_peak = ct.load(x, (outer, row, inner), shape).astype(peak.dtype) == peak
        ct.store(out, (outer, row, inner), ct.where(is_peak, share, share * 0).astype(out.dtype))


def _merged_axes(grad: Array, x: Array) -> tuple[list[int], list[int]]:
    """The shapes of `x` and `grad`, with neighbouring axes merged if both are reduced or both are kept."""
    pairs = zip(x.shape, (1,) * (x.ndim - grad.ndim) + grad.shape, strict=True)
    runs = itertools.groupby((pair for pair in pairs if pair[0] > 1), key=lambda pair: pair[1] == 1)
    merged = [[math.prod(sizes) for sizes in zip(*run, strict=True)] for _, run in runs]
    if all(pair[1] > 1 for pair in merged):
        merged.insert(0, [1, 1])
    return [pair[0] for pair in merged], [pair[1] for pair in merged]


def _reshaped(array: Array, shape: Sequence[int]) -> Array:
    return array if array.shape == tuple(shape) else views.with_rank(array, 1).reshape(shape)


def _statistics(x: Array, kept: list[int], cleared: Array | None = None) -> tuple[Array, Array, Array | None]:
    """The maxima and how many elements reach them, an axis at a time from the last.

    The winners have a meaning only where a single axis is reduced, and that is not the last.
    """
    shape, peaks, ties, winners = list(x.shape), x, None, None
    working = np.promote_types(f"f{x.itemsize}", np.float32)
    if kept[-1] == 1:
        lines, shape[-1] = views.with_rank(x), ct.cdiv(shape[-1], _LONGEST_FUSED_ROW)
        peaks, ties = temporary((2, lines.shape[0], shape[-1]), working, like=x)
        _reduce_rows(ct.partition(peaks, (1, 1)), ct.partition(ties, (1, 1)), lines, rows.step_for(lines))
    for axis in reversed(range(len(shape))):
        while shape[axis] > kept[axis] or (ties is None and kept[axis] == 1):
            around = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
            sources = [None if each is None else _reshaped(each, around) for each in (peaks, ties, winners)]
            shape[axis] = ct.cdiv(shape[axis], _HEIGHT)
            peaks, ties = temporary((2, around[0], shape[axis], around[2]), working, like=x)
            winners = temporary(peaks.shape, np.int32 if x.size < 1 << 31 else np.int64, like=x)
            tiles = (ct.partition(each, (1, 1, _WIDTH)) for each in (peaks, ties, winners))
            _reduce_columns(*tiles, *sources, cleared, _WIDTH if gpu.runs(x) else _LANES)
            cleared = None
    assert ties is not None
    return peaks.reshape(kept), ties.reshape(kept), winners


@tile_kernel.register(
    amax_backward, "tile", efficiency=0.7, precision=tile_kernel.float32_rounding(invariant=True)
)
def _run(grad: Array, x: Array, *, out: Array) -> None:
    shape, kept = _merged_axes(grad, x)
    x, grad = _reshaped(x, shape), _reshaped(grad, kept)
    result, finish = views.output_with_rank(out, out.ndim if list(out.shape) == shape else 1)
    result = result.reshape(shape)
    is_of_columns = kept[-1] > 1 and len(kept) <= 3 and kept.count(1) == 1 and kept[-2] == 1
    if kept[-1] == 1 and kept[:-1] == shape[:-1] and shape[-1] <= _LONGEST_FUSED_ROW:
        rows.launch(
            _whole_rows,
            None,
            (result,),
            views.with_rank(grad[..., 0], 1),
            views.with_rank(x),
            step=rows.step_for(x),
        )
    elif is_of_columns and not np.may_share_memory(result, x):
        operands: tuple[Any, ...] = result, x, grad, *_statistics(x, kept, views.with_rank(result, 3))
        boxes = [views.with_rank(array, 3) for array in operands]
        outer, height, width = boxes[0].shape
        ct.launch(None, (ct.cdiv(width, _WIDTH), ct.cdiv(height, _HEIGHT), outer), _spread_down, boxes)
    else:
        small = [np.broadcast_to(array, shape) for array in (grad, *_statistics(x, kept)[:2])]
        for outer in np.ndindex(*shape[:-3]):
            arrays = (views.with_rank(array[outer], 3) for array in (x, *small))
            tiles = ct.partition(views.with_rank(result[outer], 3), (1, 1, _WIDTH))
            _spread(tiles, *arrays, 1 if kept[-1] == 1 else _WIDTH)
    finish()
