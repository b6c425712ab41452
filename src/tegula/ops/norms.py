"""What the RMS and layer norms share. They differ only in whether a row is centred first."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Cost, Problem
from tegula.ops import contracts, gpu, rows, summation, tile_kernel, views
from tegula.ops.contracts import FLOATS
from tegula.ops.rows import Row, RowPiece
from tegula.ops.views import temporary
from tegula.runtime.arrays import Spec

Gradients = tuple[Array | None, ...]

# The gains' gradients are summed by groups of rows that do not depend on the thread count.
_FEWEST_GROUPS, _LARGEST_GROUP = 16, 128
_SUM_WIDTH, _LINE = 256, 16

DECLARED: dict[str, Any] = rows.DECLARED | {"precise": tile_kernel.WIDE}


def _mean(x: Array) -> Array:
    return cast(Array, np.mean(x, -1, keepdims=True))


def _standardized(x: Array, eps: float, is_centred: bool) -> tuple[Array, Array]:
    x = x - _mean(x) if is_centred else x
    deviation = np.sqrt(_mean(x * x) + eps)
    return x / deviation, deviation


def formula(x: Array, weight: Array | None, bias: Array | None, eps: float, *, is_centred: bool) -> Array:
    y = _standardized(x, eps, is_centred)[0]
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def backward_formula(
    grad: Array, x: Array, weight: Array | None, bias: Array | None, eps: float, *, is_centred: bool
) -> Gradients:
    (unit, deviation), pull = _standardized(x, eps, is_centred), grad if weight is None else grad * weight
    grad_x: Array = (pull - unit * _mean(pull * unit) - (_mean(pull) if is_centred else 0)) / deviation
    pairs, leading = ((grad * unit, weight), (grad, bias)), tuple(range(x.ndim - 1))
    return grad_x, *(None if gain is None else np.sum(terms, leading) for terms, gain in pairs)


def cost(call: Call) -> Cost:
    return Cost((12 if "grad" in call.arguments else 6) * call.sizes["M"] * call.sizes["D"], call.nbytes)


def problem(x: Any, eps: Any, **gains: Any) -> Problem:
    x = contracts.array("x", x, FLOATS, min_rank=1)
    for name, gain in gains.items():
        if gain is not None:
            contracts.shaped(name, gain, contracts.beside(x), x.shape[-1:])
    contracts.number("eps", eps)
    return Problem(rows.sizes(x), {"y": Spec(x.shape, x.dtype)})


def backward_problem(grad: Any, x: Any, eps: Any, **gains: Any) -> Problem:
    sizes = problem(x, eps, **gains).sizes
    contracts.shaped("grad", grad, [x.dtype.name], x.shape)
    given = {"x": x, **gains}.items()
    return Problem(sizes, {f"grad_{name}": each and Spec(each.shape, each.dtype) for name, each in given})


class _Moments(NamedTuple):
    """A mean that is far from zero rounds coarsely, so `rest` holds what the rounding lost."""

    x: ct.Array
    mean: ct.Tile | None
    rest: ct.Tile | None
    scale: ct.Tile

    def unit(self, piece: RowPiece) -> ct.Tile:
        value = piece.load(self.x)
        return (
            value if self.mean is None or self.rest is None else value - self.mean - self.rest
        ) * self.scale


def _moments(
    row: Row, x: ct.Array, eps: ct.Tile, is_centred: bool, pull: Callable[[RowPiece], ct.Tile] | None = None
) -> tuple[_Moments, list[ct.Tile]]:
    """With `pull`, the same pass also finds the mean of `pull * unit` and, if centred, that of `pull`."""
    mean = row.fetching(0).mean(lambda piece: piece.load(x)) if is_centred else None

    def terms(piece: RowPiece) -> tuple[ct.Tile, ...]:
        deviation = piece.load(x) if mean is None else piece.load(x) - mean
        factors = (deviation,) if pull is None else (deviation, pull(piece))
        return tuple([factor * deviation for factor in factors]) + (factors if is_centred else ())

    count = 1 if pull is None else 2
    found = row.fetching(1).means(2 * count, terms) if is_centred else row.fetching(0, 1).means(count, terms)
    products, levels = found[:count], found[count:]
    if is_centred:
        products = [products[place] - levels[place] * levels[0] for place in range(count)]
    scale = ct.rsqrt(ct.abs(products[0]) + eps.astype(row.working))
    pulls = [product * scale for product in products[1:]] + levels[1:]
    return _Moments(x, mean, levels[0] if is_centred else None, scale), pulls


def gained(piece: RowPiece, tile: ct.Tile, weight: ct.Array | None) -> ct.Tile:
    return tile if weight is None else tile * piece.load(weight)


@ct.kernel
def normalize(
    out: ct.Array,
    x: ct.Array,
    weight: ct.Array | None,
    bias: ct.Array | None,
    eps: ct.ScalarFloat64[ct.Tile],
    is_centred: ct.Constant[bool],
    wide: rows.Wide,
    step: rows.Step,
) -> None:
    row = rows.row_of(x, ct.bid(0), out, weight, bias, step=step, wide=wide)
    moments = _moments(row, x, eps, is_centred)[0]

    def write(piece: RowPiece) -> None:
        y = gained(piece, moments.unit(piece), weight)
        piece.store(out, y if bias is None else y + piece.load(bias))

    row.fetching(2, 3).each(write)


@ct.kernel
def _backward(
    out: ct.Array,
    grad: ct.Array,
    x: ct.Array,
    weight: ct.Array | None,
    weight_sums: ct.Array | None,
    bias_sums: ct.Array | None,
    group: ct.Tile,
    eps: ct.ScalarFloat64[ct.Tile],
    is_centred: ct.Constant[bool],
    wide: rows.Wide,
    step: rows.Step,
) -> None:
    first = rows.row_of(x, ct.bid(0) * group, out, grad, weight, step=step, wide=wide)

    def one_row(row: Row) -> None:
        moments, (along, *level) = _moments(
            row, x, eps, is_centred, lambda piece: gained(piece, piece.load(grad), weight)
        )

        def write(piece: RowPiece) -> None:
            given, unit, own = piece.load(grad), moments.unit(piece), piece.in_row(ct.bid(0))
            for sums, term in ((weight_sums, given * unit), (bias_sums, given)):
                if sums is not None:
                    own.store(sums, ct.where(row.number == first.number, 0, own.load(sums)) + term)
            pull = gained(piece, given, weight) - unit * along
            piece.store(out, (pull - level[0] if is_centred else pull) * moments.scale)

        row.fetching(2, 3).each(write)

    for sums in (weight_sums, bias_sums):
        if sums is not None:
            ct.require((sums.shape[0] == ct.num_blocks(0)) & (sums.shape[1] == x.shape[1]))
    for number in range(first.number, min(first.number + group, x.shape[0])):
        one_row(first.at(number))


@ct.kernel
def _add_groups(out: ct.Partition, sums: ct.Array, dtype: ct.Constant[Any]) -> None:
    def add(total: ct.Tile, group: Any) -> ct.Tile:
        return total + ct.load(sums, (group, out.index[0]), total.shape).astype(dtype)

    total = summation.total(sums.shape[0], _LARGEST_GROUP, ct.zeros((1, _SUM_WIDTH), dtype), add)
    out.store(total.reshape(_SUM_WIDTH).astype(out.dtype))


def run_backward(
    grad: Array,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    is_centred: bool,
    out: Any,
    wide: bool,
    step: int,
) -> None:
    grad_x, *grad_gains = out
    grad, x = views.with_rank(grad), views.with_rank(x)
    group = min(ct.cdiv(x.shape[0], _FEWEST_GROUPS), _LARGEST_GROUP) or 1
    shape, working = (
        (ct.cdiv(x.shape[0], group), x.shape[1]),
        np.float64 if wide or x.itemsize == 8 else np.float32,
    )
    # In an arena, both sums of a group start on cache lines, in other sets of the cache than each other.
    padded = temporary((shape[0], 2, ct.cdiv(shape[1], _LINE) * _LINE + 17 * _LINE), working, like=x)
    sums = [
        None if gain is None else padded[:, place, : shape[1]] for place, gain in enumerate((weight, bias))
    ]
    if x.shape[0]:
        rows.launch(
            _backward,
            shape[0],
            (grad_x,),
            grad,
            x,
            weight,
            *sums,
            group,
            float(eps),
            is_centred,
            wide,
            step=step,
        )
    for result, own in zip(grad_gains, sums, strict=False):
        if own is not None:
            _add_groups(
                ct.partition(result, _SUM_WIDTH), own, np.promote_types(working, gpu.widest_float(own))
            )
