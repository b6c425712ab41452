"""ATen's products, convolutions, poolings, norms and attention, and Tegula's own ops in a torch graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from tegula.dispatch import registry
from tegula.graph import functions as f
from tegula.graph import primitives as p
from tegula.graph.elementwise import kind_of
from tegula.graph.ir import Node
from tegula.graph.primitives import BOOL, apply, cast
from tegula.runtime.sizes import Size
from tegula.torch import blobs
from tegula.torch.compiler import metadata
from tegula.torch.compiler.metadata import Unsupported
from tegula.torch.compiler.reductions import log_sum_exp
from tegula.torch.compiler.rules import Site, rule


@rule("mm.default", "bmm.default", "mv", "dot")
def _product(site: Site, a: Node, b: Node, bias: Node | None = None) -> Node:
    axis = max(0, b.ndim - 2)
    return f.matmul(a, p.reshape(b, (*a.shape[:axis], a.shape[-1], *b.shape[axis + 1 :])), bias)


@rule("addmm.default", "baddbmm.default")
def _add_product(site: Site, bias: Node, a: Node, b: Node, *, beta: Any, alpha: Any) -> Node:
    if (beta, alpha) == (1, 1):
        return _product(site, a, b, site.fitted(bias))
    product = apply("mul", f.widened(_product(site, a, b)), alpha)
    # With a beta of zero the bias is not read, whatever it holds.
    return apply("add", product, apply("mul", f.widened(site.fitted(bias)), beta)) if beta else product


def _each(setting: Any, count: int) -> tuple[Any, ...]:
    items = tuple(setting) if isinstance(setting, list | tuple) else (setting,)
    return items * count if len(items) == 1 else items


@rule("convolution")
def _convolution(site: Site, x: Node, weight: Node, bias: Node | None, *settings: Any) -> Node:
    stride, padding, dilation, is_transposed, extra, groups = settings
    rank = weight.ndim - 2
    if rank > 2:
        raise Unsupported("it has three spatial axes")

    def pair(setting: Any, neutral: int) -> tuple[int, ...]:
        return (neutral,) * (2 - rank) + _each(setting, rank)

    if rank == 1:
        x, weight = f.unsqueeze(x, -2), f.unsqueeze(weight, -2)
    named = {"stride": pair(stride, 1), "padding": pair(padding, 0), "dilation": pair(dilation, 1)}
    if is_transposed:
        named["output_padding"] = pair(extra, 0)
    name = "conv_transpose2d" if is_transposed else "conv2d"
    return p.op(name, x=x, weight=weight, bias=bias, groups=groups, **named)


def _pooling(rank: int, size: Any, step: Any, padding: Any, dilation: Any = 1) -> list[Any]:
    return list(
        zip(*(_each(setting, rank) for setting in (size, step or size, padding, dilation)), strict=True)
    )


def _max_pool(rank: int, site: Site, x: Node, *settings: Any) -> tuple[Node, Node]:
    axes, taps, x = _pooling(rank, *settings[:4]), range(-rank, 0), f.widened(x)
    if kind_of(x.dtype) != "f":
        raise Unsupported("it pools integers")
    windows = f.windows(x, site.shape, axes, -math.inf)
    peak, plane = p.reduce(windows, "max", taps), x.shape[-rank:]
    places = f.windows(p.reshape(p.iota(f.count(plane)), plane), site.shape[-rank:], axes, 2**62)
    return peak, f.place_of(windows, peak, places, taps)


def _average_pool(rank: int, site: Site, x: Node, *settings: Any) -> Node:
    (*_, is_ceil, counts_padding, divisor), axes, x = settings, _pooling(rank, *settings[:3]), f.widened(x)
    total = p.reduce(f.windows(x, site.shape, axes, 0), "add", range(-rank, 0))
    paddings = [padding for _, _, padding, _ in axes]
    if divisor or not (is_ceil or (any(paddings) and not counts_padding)):
        return apply("div", total, divisor or f.count(size for size, *_ in axes))
    ones = f.full(x.shape[-rank:], 1, x.dtype)
    if counts_padding:
        ones, axes = f.pad(ones, paddings, paddings, 1), [(size, step, 0, 1) for size, step, *_ in axes]
    return apply("div", total, p.reduce(f.windows(ones, site.shape[-rank:], axes, 0), "add", range(-rank, 0)))


for _rank in (2, 3):
    rule(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    rule(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))


@rule("native_layer_norm")
def _layer_norm(site: Site, x: Node, shape: Sequence[Any], weight: Any, bias: Any, eps: float) -> Any:
    outer, size = x.shape[: x.ndim - len(shape)], f.count(x.shape[x.ndim - len(shape) :])
    rows = p.reshape(x, (*outer, size))
    gains = {role: gain and p.reshape(gain, (size,)) for role, gain in (("weight", weight), ("bias", bias))}
    deviation = apply("rsqrt", apply("add", f.variance(f.widened(rows), [-1]), eps))
    return p.op("layer_norm", x=rows, eps=eps, **gains), f.mean(f.widened(rows), [-1]), deviation


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(site: Site, x: Node, *arguments: Any) -> tuple[Node | None, ...]:
    x = f.widened(x)
    weight, bias, mean, variance = (v and f.along(cast(v, x.dtype), 1, x.ndim) for v in arguments[:4])
    scale = apply("div", weight or 1, apply("sqrt", apply("add", variance, arguments[5])))
    shift = apply("sub", bias or 0, apply("mul", mean, scale))
    return apply("add", apply("mul", x, scale), shift), *[f.full((0,), 0, x.dtype)] * 2


def _boolean(mask: Node) -> Node:
    """torch has turned a boolean mask into one that is added. The kernels read the first faster."""
    core = p.unbroadcast(mask)
    if core.name != "where":
        return mask
    numbers = [
        p.number_in(x.inputs[0] if x.name == "cast" else x) for x in map(p.unbroadcast, core.inputs[1:])
    ]
    return core.inputs[0] if numbers == [0, -math.inf] else mask


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(site: Site, q: Node, k: Node, v: Node, dropout: float, causal: bool, **named: Any) -> Any:
    if dropout:
        raise Unsupported("it has dropout")
    mask, scale = named["attn_mask"] and f.with_rank(_boolean(named["attn_mask"]), 4), named["scale"]
    if causal:
        # torch counts from the first key, and our op from the last.
        seen = apply("le", f.along(p.iota(k.shape[2]), 3, 4), f.along(p.iota(q.shape[2]), 2, 4))
        both = (
            seen if mask is None else apply("where", seen, mask, False if mask.dtype == BOOL else -math.inf)
        )
    is_square = causal and q.shape[2] == k.shape[2]
    whole = both if causal else mask
    result = p.op(
        "attention", q=q, k=k, v=v, mask=mask if is_square else whole, causal=is_square, scale=scale
    )
    # Only ring attention and the like read the second result.
    heads = (q.shape[0], k.shape[1], q.shape[1] // k.shape[1], *k.shape[2:])
    keys = p.reshape(p.broadcast(f.unsqueeze(f.widened(k), 2), heads), (*q.shape[:2], *k.shape[2:]))
    scores = p.op("matmul", a=f.widened(q), b=f.swap_axes(keys))
    scores = apply("mul", scores, scale or apply("rsqrt", p.scalar(q.shape[3], scores.dtype)))
    if whole:
        is_flag = whole.dtype == BOOL
        scores = (
            apply("where", whole, scores, -math.inf) if is_flag else apply("add", scores, f.widened(whole))
        )
    return result, log_sum_exp(site._replace(result=site.result._replace(dtype=scores.dtype)), scores, -1)


def _packed(blob: Node, description: str) -> Node:
    return p.packed(
        blob, blobs.spec_of(description), functools.partial(blobs.opened, description=description)
    )


@rule("tegula::_decode")
def _decode(site: Site, blob: Node, description: str) -> Node:
    return p.op("embedding", ids=p.iota(site.shape[0]), weight=_packed(blob, description))


@rule("tegula::*")
def _own_op(site: Site, *arguments: Any) -> Any:
    names = [parameter.name for parameter in metadata.parameters_of(site.node.target)]
    named: dict[str, Any] = {
        name: tuple(x) if isinstance(x, list) else x for name, x in zip(names, arguments, strict=True)
    }
    name = site.node.target.name().partition("::")[2].partition(".")[0].removeprefix("_packed_")
    definition = registry.all_definitions().get(name)
    if definition is None or any(isinstance(x, Size) for x in named.values()):
        raise Unsupported("it is no op of the dispatcher, or a setting is a size")
    if not any(kernel.capturable for kernel in definition.kernels.values()):
        raise Unsupported("none of its kernels can be recorded")
    if "descriptions" in named:
        pairs = zip(definition.packed, named.pop("descriptions").split("\n"), strict=True)
        named |= {role: _packed(named[role], description) for role, description in pairs if description}
    return p.results_of(name, **named)
