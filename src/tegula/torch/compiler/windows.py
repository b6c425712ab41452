"""ATen's convolutions and poolings."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from tegula.graph import functions as f
from tegula.graph import primitives as p
from tegula.graph.elementwise import kind_of
from tegula.graph.ir import DType, Node, Shape
from tegula.graph.primitives import apply
from tegula.runtime import sizes
from tegula.runtime.sizes import Extent
from tegula.torch.compiler.metadata import Unsupported
from tegula.torch.compiler.rules import Site, rule

_SHORT_WINDOW = 16
"""Up to here a window keeps its size, which kernels unroll, even where the plane's varies."""


def _each(setting: Any, count: int) -> tuple[Any, ...]:
    items = tuple(setting) if isinstance(setting, list | tuple) else (setting,)
    return items * count if len(items) == 1 else items


def _with_depth_in_channels(x: Node, weight: Node, depth: Extent, *settings: Any) -> tuple[Node, Node]:
    """Each of the result's `depth` planes becomes an image, whose channels are the planes that it reads."""
    (step, padding, dilation, is_transposed), taps = settings, weight.shape[2]
    reach, x = dilation * (taps - 1), f.move_axis(x, 2, -1)
    if is_transposed:
        # That is a plain convolution, by the mirrored filter, of planes with zeros between them.
        spaced = f.full((*x.shape[:-1], padding + depth + reach + step * x.shape[-1]), 0, x.dtype)
        x = p.slice_(f.overlay(spaced, x, -1, reach, step), -1, padding, depth + reach)
        step, padding, weight = 1, 0, f.move_axis(f.flip(weight, 2), 2, 1)
    windows = f.windows(x, (*x.shape[:-1], depth), [(taps, step, padding, dilation)], 0)
    x = p.reshape(
        p.permute(windows, (0, 4, 1, 5, 2, 3)), (x.shape[0] * depth, x.shape[1] * taps, *x.shape[2:4])
    )
    a, b, c = weight.shape[:3]
    return x, p.reshape(weight, (*((a * b, c) if is_transposed else (a, b * c)), *weight.shape[3:]))


@rule("convolution")
def _convolution(site: Site, x: Node, weight: Node, bias: Node | None, *settings: Any) -> Node:
    stride, padding, dilation, is_transposed, extra, groups = settings
    rank = weight.ndim - 2

    def pair(setting: Any, neutral: int) -> tuple[int, ...]:
        return (neutral, *_each(setting, rank))[-2:]

    if rank == 1:
        x, weight = f.unsqueeze(x, -2), f.unsqueeze(weight, -2)
    if rank == 3:
        x, weight = _with_depth_in_channels(
            x, weight, site.shape[2], stride[0], padding[0], dilation[0], is_transposed
        )
    named = {"stride": pair(stride, 1), "padding": pair(padding, 0), "dilation": pair(dilation, 1)}
    if is_transposed:
        named["output_padding"] = pair(extra, 0)
    name = "conv_transpose2d" if is_transposed else "conv2d"
    y = p.op(name, x=x, weight=weight, bias=bias, groups=groups, **named)
    return f.swap_axes(p.reshape(y, (site.shape[0], site.shape[2], *y.shape[1:])), 1, 2) if rank == 3 else y


def _pooling(rank: int, size: Any, step: Any, padding: Any, dilation: Any = 1) -> list[Any]:
    return list(
        zip(*(_each(setting, rank) for setting in (size, step or size, padding, dilation)), strict=True)
    )


def _trimmed(axes: list[Any], plane: Shape) -> list[Any]:
    """Windows lose what lies past the plane's end. EfficientNet's last is hundreds of planes long."""

    def at_most(count: Extent, limit: Extent) -> Extent:
        return sizes.minimum(count, limit) if isinstance(count, int) and count > _SHORT_WINDOW else count

    return [
        (
            at_most(size, (padding + length - 1) // dilation + 1),
            at_most(step, padding + length),
            padding,
            dilation,
        )
        for (size, step, padding, dilation), length in zip(axes, plane[-len(axes) :], strict=True)
    ]


def _peaks(x: Node, rank: int, windows_of: Callable[[Node, Any], Node]) -> tuple[Node, Node]:
    """Of each window, the greatest value and where that is in the plane: the first one, or the last NaN."""
    if kind_of((x := f.widened(x)).dtype) != "f":
        raise Unsupported("it pools integers")
    taps, plane, windows = range(-rank, 0), x.shape[-rank:], windows_of(x, -math.inf)
    places = windows_of(f.with_rank(p.reshape(p.iota(f.count(plane)), plane), x.ndim), 2**62)
    peak, places = (
        p.reduce(windows, "max", taps),
        apply("where", f.is_nan(windows), apply("neg", places), places),
    )
    return peak, apply("abs", f.place_of(windows, peak, places, taps))


def _max_pool(rank: int, site: Site, x: Node, *settings: Any) -> tuple[Node, Node]:
    axes = _trimmed(_pooling(rank, *settings[:4]), x.shape)
    return _peaks(x, rank, lambda array, filler: f.windows(array, site.shape, axes, filler))


def _adaptive_max_pool(rank: int, site: Site, x: Node, _: Any) -> tuple[Node, Node]:
    def windows_of(array: Node, _: Any) -> Node:
        for axis in range(x.ndim - rank, x.ndim):
            size, count = x.shape[axis], site.shape[axis]
            if size % count == 0:
                array = p.window(array, axis, size // count, size // count)
                continue
            # A short window repeats its last element.
            starts = apply("mul", f.unsqueeze(p.iota(count), 1), size)
            last = apply("floordiv", apply("add", starts, size - 1), count)
            picks = apply("add", apply("floordiv", starts, count), p.iota(size // count + 2))
            array = f.move_axis(f.take(array, apply("min", picks, last), axis), axis + 1, -1)
        return array

    return _peaks(x, rank, windows_of)


def _max_pool_backward(rank: int, site: Site, grad: Node, x: Node, *settings: Any) -> Node:
    def flat(array: Node) -> Node:
        return p.reshape(array, (*x.shape[:-rank], f.count(array.shape[-rank:])))

    zeros = f.full(x.shape, 0, f.working(x.dtype))
    return f.put_along(flat(zeros), flat(settings[-1]), flat(f.widened(grad)), -1, "add")


def _average_pool(rank: int, site: Site, x: Node, *settings: Any) -> Node:
    axes = _trimmed(_pooling(rank, *settings[:3]), x.shape)
    total = p.reduce(f.windows(f.widened(x), site.shape, axes, 0), "add", range(-rank, 0))
    return apply("div", total, _divisors(x.shape[-rank:], site.shape[-rank:], total.dtype, *settings))


def _divisors(plane: Shape, out: Shape, dtype: DType, *settings: Any) -> Node:
    """Of an average pooling, with a last axis of 1 for each of the windows'."""
    (*_, is_ceil, counts_padding, divisor), axes = settings, _pooling(len(plane), *settings[:3])
    paddings, ones = [padding for _, _, padding, _ in axes], f.full(plane, 1, dtype)
    if divisor or not (is_ceil or (any(paddings) and not counts_padding)):
        return p.scalar(divisor or f.count(size for size, *_ in axes), dtype)
    if counts_padding:
        ones, axes = f.pad(ones, paddings, paddings, 1), [(size, step, 0, 1) for size, step, *_ in axes]
    return p.reduce(f.windows(ones, out, _trimmed(axes, ones.shape), 0), "add", range(-len(plane), 0))


def _average_pool_backward(rank: int, site: Site, grad: Node, x: Node, *settings: Any) -> Node:
    """Each element sums the shares of the windows that hold it: a pooling of the shares, spaced out."""
    shares = p.reshape(f.widened(grad), (*grad.shape, *(1,) * rank))
    divisors = _divisors(x.shape[-rank:], grad.shape[-rank:], shares.dtype, *settings)
    y = p.reshape(apply("div", shares, divisors), grad.shape)
    axes = _trimmed(_pooling(rank, *settings[:3]), x.shape)
    for axis, (size, step, padding, _) in enumerate(axes, x.ndim - rank):
        spaced = f.full(p.replaced(y.shape, axis, x.shape[axis] + 2 * (size + padding) + step), 0, y.dtype)
        windows = p.window(f.overlay(spaced, y, axis, size - 1, step), axis, size, 1)
        y = f.squeeze(p.reduce(p.slice_(windows, axis, padding, x.shape[axis]), "add", [-1]), [-1])
    return y


for _rank in (2, 3):
    rule(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    rule(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
    rule(f"avg_pool{_rank}d_backward")(functools.partial(_average_pool_backward, _rank))
    rule(f"adaptive_max_pool{_rank}d")(functools.partial(_adaptive_max_pool, _rank))
    rule(f"max_pool{_rank}d_with_indices_backward", f"adaptive_max_pool{_rank}d_backward")(
        functools.partial(_max_pool_backward, _rank)
    )
