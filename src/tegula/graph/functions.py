"""Array functions written in the graph's primitives. Every front end builds on these."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tegula.graph import primitives as p
from tegula.graph.elementwise import kind_of
from tegula.graph.ir import DType, GraphError, Node, Shape
from tegula.graph.primitives import BOOL, FLOAT32, INDEX, apply, cast, replaced
from tegula.runtime.sizes import Extent


def working(dtype: DType) -> DType:
    """What arithmetic on this dtype is done in."""
    return FLOAT32 if kind_of(dtype) == "h" else dtype


def widened(x: Node) -> Node:
    return cast(x, working(x.dtype))


def _for_dtype(function: str, x: Node) -> str:
    """Booleans add by `or`, and multiply by `and`."""
    return {"add": "max", "mul": "min"}.get(function, function) if x.dtype == BOOL else function


def mapping(function: str) -> Callable[..., Node]:
    return lambda *operands: apply(_for_dtype(function, operands[0]), *operands)


def on_floats(function: Callable[[Node], Node]) -> Callable[[Node], Node]:
    """For a rounding, which leaves integers as they are."""
    return lambda x: function(x) if kind_of(x.dtype) == "f" else x


def reduce(x: Node, function: str, axes: Iterable[int]) -> Node:
    return p.reduce(x, _for_dtype(function, x), axes)


def scatter(x: Node, updates: Node, *indices: Node, function: str | None) -> Node:
    return p.scatter(x, updates, *indices, function=function and _for_dtype(function, x))


def count(shape: Iterable[Extent]) -> Extent:
    return math.prod(shape)


def full(shape: Shape, value: Any, dtype: Any) -> Node:
    return p.broadcast(p.scalar(value, dtype), shape)


def along(vector: Node, axis: int, rank: int) -> Node:
    return p.reshape(vector, replaced((1,) * rank, axis % rank, vector.shape[0]))


def positions(x: Node, axis: int) -> Node:
    return along(p.iota(x.shape[axis]), axis, x.ndim)


def with_rank(x: Node, rank: int) -> Node:
    return p.reshape(x, (1,) * (rank - x.ndim) + x.shape)


def unsqueeze(x: Node, axis: int) -> Node:
    axis %= x.ndim + 1
    return p.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Node, axes: Iterable[int]) -> Node:
    dropped = {axis % x.ndim for axis in axes}
    return p.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def swap_axes(x: Node, first: int = -2, second: int = -1) -> Node:
    axes = list(range(x.ndim))
    axes[first], axes[second] = axes[second], axes[first]
    return p.permute(x, axes)


def move_axis(x: Node, source: int, destination: int) -> Node:
    axes = list(range(x.ndim))
    moved = axes.pop(source)
    axes.insert(destination % x.ndim, moved)
    return p.permute(x, axes)


def flip(x: Node, axis: int) -> Node:
    return p.slice_(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def tile(x: Node, repeats: Sequence[Extent]) -> Node:
    pairs = list(zip(repeats, with_rank(x, len(repeats)).shape, strict=True))
    spaced = p.reshape(x, [n for _, size in pairs for n in (1, size)])
    return p.reshape(p.broadcast(spaced, [n for pair in pairs for n in pair]), [a * b for a, b in pairs])


def pad(x: Node, before: Sequence[Extent], after: Sequence[Extent], value: Any) -> Node:
    shape = tuple(a + size + b for a, size, b in zip(before, x.shape, after, strict=True))
    return p.pad(x, p.scalar(value, x.dtype), shape, tuple(before), (1,) * x.ndim)


def overlay(whole: Node, part: Node, axis: int, start: Extent, step: int = 1) -> Node:
    starts, steps = replaced((0,) * whole.ndim, axis % whole.ndim, start), (1,) * whole.ndim
    return p.pad(part, whole, whole.shape, starts, replaced(steps, axis % whole.ndim, step))


def mean(x: Node, axes: Iterable[int], correction: float = 0) -> Node:
    axes = {axis % x.ndim for axis in axes}
    terms = p.scalar(count(x.shape[axis] for axis in axes), x.dtype)
    if correction:
        terms = apply("max", apply("sub", terms, correction), 0)
    return apply("div", p.reduce(x, "add", axes), terms)


def variance(x: Node, axes: Sequence[int], correction: float = 0) -> Node:
    centred = apply("sub", x, mean(x, axes))
    return mean(apply("mul", centred, centred), axes, correction)


def on_last_axis(name: str, x: Node, axis: int, **arguments: Any) -> Node:
    """Runs an op that works along rows on any axis."""
    return move_axis(p.op(name, x=move_axis(x, axis, -1), **arguments), -1, axis)


def log_softmax(x: Node, axis: int) -> Node:
    drop = apply("sub", x, p.reduce(x, "max", [axis]))
    return apply("sub", drop, apply("log", p.reduce(apply("exp", drop), "add", [axis])))


def is_nan(x: Node) -> Node:
    return apply("ne", widened(x), widened(x))


def place_of(x: Node, extreme: Node, places: Node, axes: Iterable[int]) -> Node:
    """The least of `places` at which `x` is the extreme or NaN."""
    is_found = apply("or", apply("eq", x, extreme), is_nan(x))
    return p.reduce(apply("where", is_found, places, np.iinfo(INDEX).max), "min", axes)


def arg_extreme(x: Node, function: str, axis: int) -> Node:
    x = widened(x)
    return place_of(x, p.reduce(x, function, [axis]), positions(x, axis), [axis])


def argsort(x: Node, axis: int, is_descending: bool = False, count: Extent | None = None) -> Node:
    """Stable. A NaN is the greatest value."""
    keys = cast(x, np.int32) if x.dtype == BOOL else widened(x)
    if kind_of(keys.dtype) == "f":
        # Adding zero turns -0 into 0. The bits of a negative float fall as it rises.
        bits = p.map_(apply("add", keys, 0), function="bitcast", dtype=f"int{8 * keys.dtype.itemsize}")
        top = np.iinfo(bits.dtype).max
        keys = apply(
            "where", is_nan(keys), top, apply("where", apply("lt", bits, 0), apply("xor", bits, top), bits)
        )
    rows = move_axis(apply("not", keys) if is_descending else keys, axis, -1)
    return move_axis(p.argsort(rows, count), -1, axis)


def search_sorted(rows: Node, values: Node, is_right: bool) -> Node:
    """Where each value would go in its row, by bisection. One row may serve all."""
    if not isinstance(size := rows.shape[-1], int):
        raise GraphError(f"the length of a row that is searched must be known, but is {size}")
    low, high = full(values.shape, 0, INDEX), full(values.shape, size, INDEX)
    for _ in range(size.bit_length()):
        middle = apply("min", apply("shr", apply("add", low, high), 1), size - 1)
        found = take(rows, middle, 0) if rows.ndim == 1 else take_along(rows, middle, -1)
        is_left = apply("or", apply("lt" if is_right else "le", values, found), apply("le", high, low))
        low, high = (
            apply("where", is_left, low, apply("add", middle, 1)),
            apply("where", is_left, middle, high),
        )
    return low


def wrapped(index: Node, size: Extent) -> Node:
    """A negative index counts from the end."""
    index = cast(index, INDEX)
    return apply("where", apply("lt", index, 0), apply("add", index, size), index)


def _for_indices(x: Node, indices: Sequence[Node | None]) -> tuple[list[int], Shape, Shape, list[Node]]:
    """By NumPy's rules: `x`'s axes with the indexed ones first, then how the rest lie in the result,
    the result's shape, and the indices as they lie in it."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    rest, given = [axis for axis in range(x.ndim) if axis not in axes], [i for i in indices if i is not None]
    shape, sizes = p.common_shape(*(index.shape for index in given)), [x.shape[axis] for axis in rest]
    first = axes[0] if axes == list(range(axes[0], axes[-1] + 1)) else 0
    spread = [p.reshape(i, (*i.shape, *(1,) * (len(rest) - first))) for i in given]
    return (
        [*axes, *rest],
        (*sizes[:first], *(1,) * len(shape), *sizes[first:]),
        (*sizes[:first], *shape, *sizes[first:]),
        spread,
    )


def index(x: Node, indices: Sequence[Node | None]) -> Node:
    """`x[indices]`, with None for a whole axis. No index is negative."""
    axes, others, shape, picks = _for_indices(x, indices)
    lead = p.permute(x, axes).shape[: len(picks)]
    return p.gather(p.broadcast(p.reshape(p.permute(x, axes), (*lead, *others)), (*lead, *shape)), *picks)


def index_put(x: Node, indices: Sequence[Node | None], values: Node, function: str | None) -> Node:
    axes, others, shape, picks = _for_indices(x, indices)
    moved, surplus = p.permute(x, axes), range(max(0, values.ndim - len(shape)))
    updates = p.broadcast(squeeze(values, surplus) if surplus else values, shape)
    done = scatter(
        p.reshape(moved, (*moved.shape[: len(picks)], *others)), updates, *picks, function=function
    )
    return p.permute(p.reshape(done, moved.shape), sorted(range(x.ndim), key=axes.__getitem__))


def take(x: Node, indices: Node, axis: int) -> Node:
    return index(x, [*[None] * (axis % x.ndim), cast(indices, INDEX)])


def corner(x: Node, shape: Shape, but: int | None = None) -> Node:
    for axis, size in enumerate(shape):
        x = x if axis == but else p.slice_(x, axis, 0, size)
    return x


def take_along(x: Node, indices: Node, axis: int) -> Node:
    axis %= x.ndim
    source = unsqueeze(move_axis(corner(x, indices.shape, axis), axis, 0), axis + 1)
    return p.gather(p.broadcast(source, (x.shape[axis], *indices.shape)), cast(indices, INDEX))


def put_along(x: Node, indices: Node, values: Node, axis: int, function: str | None) -> Node:
    axis %= x.ndim
    target = unsqueeze(move_axis(corner(x, indices.shape, axis), axis, 0), axis + 1)
    done = scatter(target, corner(values, indices.shape), cast(indices, INDEX), function=function)
    return p.pad(move_axis(squeeze(done, [axis + 1]), 0, axis), x, x.shape, (0,) * x.ndim, (1,) * x.ndim)


def matmul(a: Node, b: Node, bias: Node | None = None) -> Node:
    """`a @ b + bias`, by NumPy's rules.

    A matrix that the caller gave is taken for a layer's weight, unless `a` is transposed, as it is for a
    weight's gradient.
    """
    if a.dtype != b.dtype or not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(-2, -b.ndim)]:
        raise GraphError(f"the operands of a product do not fit; got {a} and {b}")
    root = b
    while root.kind == "permute" or root.name == "cast":
        root = root.inputs[0]
    if kind_of(a.dtype) == "i":
        left, right = (
            unsqueeze(with_rank(a, max(2, a.ndim)), -1),
            unsqueeze(b if b.ndim > 1 else unsqueeze(b, 1), -3),
        )
        total = squeeze(p.reduce(apply("mul", left, right), "add", [-2]), [-2])
        product = squeeze(total, [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1])
    elif b.ndim == 2 and (root.kind == "constant" or (root.kind == "input" and a.kind != "permute")):
        rows, own = p.reshape(a, (count(a.shape[:-1]), a.shape[-1])), bias and bias.shape == b.shape[1:]
        product = p.op("linear", x=rows, weight=swap_axes(b), bias=bias if own else None)
        product, bias = p.reshape(product, (*a.shape[:-1], b.shape[1])), None if own else bias
    else:
        product = p.op("matmul", a=a, b=b)
    return product if bias is None else cast(apply("add", widened(product), widened(bias)), a.dtype)


def windows(x: Node, out: Shape, settings: Iterable[tuple[Extent, Extent, Extent, int]], filler: Any) -> Node:
    """The windows that a pooling reduces, as new last axes. Each of the last axes has its size, step,
    padding and dilation, and is padded further if `out` needs it."""
    first, before, after = x.ndim - len(settings := list(settings)), list[Extent](), list[Extent]()
    for axis, (size, step, padding, dilation) in enumerate(settings, first):
        reach = (out[axis] - 1) * step + (size - 1) * dilation + 1 - x.shape[axis] - padding
        before.append(padding)
        after.append(max(reach, 0) if isinstance(reach, int) else padding + step - 1)
    x = pad(x, [*[0] * first, *before], [*[0] * first, *after], filler)
    for axis, (size, step, _, dilation) in enumerate(settings, first):
        x = p.slice_(p.window(x, axis, size, step, dilation), axis, 0, out[axis])
    return x
