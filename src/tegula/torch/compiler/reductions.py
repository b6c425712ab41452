"""ATen's reductions, scans and sorts."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from tegula.graph import functions as f
from tegula.graph import primitives as p
from tegula.graph.elementwise import kind_of
from tegula.graph.ir import Node
from tegula.graph.primitives import BOOL, INDEX, apply, cast
from tegula.runtime.sizes import Extent
from tegula.torch.compiler.metadata import Unsupported
from tegula.torch.compiler.rules import Site, rule

Axes = int | Sequence[int] | None


def _axes(x: Node, axes: Axes) -> Sequence[int]:
    """None and no axes both mean all."""
    return [axes] if isinstance(axes, int) and x.ndim else axes if axes and x.ndim else range(x.ndim)  # type: ignore[return-value]


def _reduce(function: str, site: Site, x: Node, axes: Axes = None, *_: Any, **options: Any) -> Node:
    return f.reduce(f.widened(cast(x, site.dtype)), function, _axes(x, axes))


rule("sum")(functools.partial(_reduce, "add"))
rule("prod")(functools.partial(_reduce, "mul"))
rule("amax", "max.default")(functools.partial(_reduce, "max"))
rule("amin", "min.default")(functools.partial(_reduce, "min"))


@rule("any")
def _any(site: Site, x: Node, axes: Axes = None, *_: Any) -> Node:
    return p.reduce(cast(x, BOOL), "max", [] if axes == [] else _axes(x, axes))


@rule("mean")
def _mean(site: Site, x: Node, axes: Axes = None, *_: Any, **options: Any) -> Node:
    return f.mean(f.widened(cast(x, site.dtype)), _axes(x, axes))


@rule("var_mean.correction")
def _moments(
    site: Site, x: Node, axes: Axes, *, correction: float | None, keepdim: bool
) -> tuple[Node, Node]:
    x, axes = f.widened(x), _axes(x, axes)
    return f.variance(x, axes, 1 if correction is None else correction), f.mean(x, axes)


rule("var.correction")(lambda *arguments, **named: _moments(*arguments, **named)[0])


def _extreme(function: str, site: Site, x: Node, axis: int | None, *_: Any) -> tuple[Node, Node]:
    if axis is None or not x.ndim:
        x, axis = p.reshape(x, (f.count(x.shape),)), 0
    return p.reduce(f.widened(x), function, [axis]), f.arg_extreme(x, function, axis)


for _name in ("max", "min"):
    rule(f"{_name}.dim")(functools.partial(_extreme, _name))
    rule(f"arg{_name}")(lambda *arguments, name=_name: _extreme(name, *arguments)[1])


def _scan(function: str, site: Site, x: Node, axis: int, **_: Any) -> Node:
    return p.scan(f.widened(cast(x, site.dtype)), function, axis) if x.ndim else x


rule("cumsum")(functools.partial(_scan, "add"))
rule("cumprod")(functools.partial(_scan, "mul"))


def _running_extreme(function: str, site: Site, x: Node, axis: int) -> tuple[Node, Node]:
    """Of equal values, and of NaNs, the latest counts."""
    x = f.widened(f.with_rank(x, max(1, x.ndim)))
    running = p.scan(x, function, axis)
    is_record = apply("or", apply("eq", x, running), f.is_nan(x))
    return running, p.scan(apply("where", is_record, f.positions(x, axis), 0), "max", axis)


rule("cummax")(functools.partial(_running_extreme, "max"))
rule("cummin")(functools.partial(_running_extreme, "min"))


@rule("histc")
def _histogram(site: Site, x: Node, bins: int, low: float, high: float) -> Node:
    if not -math.inf < low < high < math.inf or kind_of(x.dtype) != "f":
        raise Unsupported("its range depends on data, or it counts no floats")
    x = p.reshape(x, [f.count(x.shape)])
    is_inside = apply("and", apply("le", low, x), apply("le", x, high))
    span = apply("sub", high, p.scalar(low, x.dtype))
    place = apply("where", is_inside, apply("div", apply("mul", apply("sub", x, low), bins), span), 0)
    places = apply("min", cast(place, INDEX), bins - 1)
    return f.index_put(f.full((bins,), 0, INDEX), [places], cast(is_inside, INDEX), "add")


def _search(site: Site, rows: Node, values: Any, **options: Any) -> Node:
    if options.get("sorter"):
        rows = f.take_along(rows, options["sorter"], -1)
    is_right, dtype = options["right"] or options.get("side") == "right", f.working(site.common_dtype)
    values = cast(values, dtype) if isinstance(values, Node) else p.scalar(values, dtype)
    return f.search_sorted(cast(rows, dtype), values, is_right)


rule("searchsorted")(_search)
rule("bucketize")(lambda site, values, rows, **options: _search(site, rows, values, **options))


@rule("repeat_interleave.Tensor")
def _repeated_places(site: Site, counts: Node, **_: Any) -> Node:
    counts, (total,) = cast(counts, INDEX), site.shape
    # Each run starts with a step of 1. Counts that are negative or miss the total give an index that raises.
    is_wrong = apply("or", apply("ne", p.reduce(counts, "add", [0]), total), apply("lt", counts, 0))
    ends = apply("where", is_wrong, -1, p.scan(counts, "add", 0))
    steps = f.index_put(f.full((total + 1,), 0, INDEX), [ends], p.scalar(1, INDEX), "add")
    return p.scan(p.slice_(steps, 0, 0, total), "add", 0)


@rule("topk")
def _top(site: Site, x: Node, count: Extent, axis: int, is_largest: bool, *_: Any) -> tuple[Node, Node]:
    x = f.with_rank(x, max(1, x.ndim))
    order = f.argsort(x, axis, is_largest, count)
    return f.take_along(x, order, axis), order


@rule("sort.default", "sort.stable")
def _sort(site: Site, x: Node, dim: int, descending: bool, stable: Any = None) -> tuple[Node, Node]:
    return _top(site, x, x.shape[dim] if x.ndim else 1, dim, descending)


@rule("_softmax")
def _softmax(site: Site, x: Node, axis: int, _: bool) -> Node:
    return f.on_last_axis("softmax", f.with_rank(cast(x, site.dtype), max(1, x.ndim)), axis)


@rule("_log_softmax")
def _log_softmax(site: Site, x: Node, axis: int, _: bool) -> Node:
    return f.log_softmax(f.widened(f.with_rank(x, max(1, x.ndim))), axis)


@rule("logsumexp")
def log_sum_exp(site: Site, x: Node, axes: Axes, *_: Any) -> Node:
    x, axes = f.widened(cast(x, site.dtype)), _axes(x, axes)
    peak = p.reduce(x, "max", axes)
    peak = apply("where", apply("eq", apply("abs", peak), float("inf")), 0, peak)
    return apply("add", apply("log", p.reduce(apply("exp", apply("sub", x, peak)), "add", axes)), peak)
