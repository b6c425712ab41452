"""ATen's products, norms and attention, and Tegula's own ops in a torch graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from tegula.dispatch import registry
from tegula.graph import functions as f
from tegula.graph import primitives as p
from tegula.graph.ir import Node
from tegula.graph.primitives import BOOL, INDEX, apply, cast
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


@rule("_grouped_mm", "transformers::grouped_mm_fallback")
def _grouped_product(site: Site, x: Node, weights: Node, ends: Node | None, *options: Any) -> Node:
    """The rows are sorted by their experts. Those after the last end give zeros."""
    if (x.ndim, weights.ndim) != (2, 3) or ends is None or any(options):
        raise Unsupported("it groups no rows by experts")
    rows, count = f.unsqueeze(p.iota(x.shape[0]), 1), weights.shape[0]
    ids = p.reduce(cast(apply("le", cast(ends, INDEX), rows), INDEX), "add", [1])
    ids = apply("where", apply("eq", ids, count), -1, ids)
    return p.op("expert_linear", x=x, weight=f.swap_axes(weights), ids=ids)


@rule("native_layer_norm")
def _layer_norm(site: Site, x: Node, shape: Sequence[Any], weight: Any, bias: Any, eps: float) -> Any:
    outer, size = x.shape[: x.ndim - len(shape)], f.count(x.shape[x.ndim - len(shape) :])
    rows = p.reshape(x, (*outer, size))
    gains = {role: gain and p.reshape(gain, (size,)) for role, gain in (("weight", weight), ("bias", bias))}
    deviation = apply("rsqrt", apply("add", f.variance(f.widened(rows), [-1]), eps))
    return p.op("layer_norm", x=rows, eps=eps, **gains), f.mean(f.widened(rows), [-1]), deviation


@rule("native_group_norm")
def _group_norm(site: Site, x: Node, weight: Node | None, bias: Node | None, *settings: Any) -> Any:
    """Only small arrays are cut into groups, so that a pixel's channels can fill whole vectors."""
    x, (groups, eps) = f.widened(x), settings[3:]
    grouped = x.shape[0], groups, x.shape[1] // groups

    def mean_of(values: Node) -> Node:
        return f.mean(p.reshape(f.mean(values, range(2, x.ndim)), grouped), [2])

    def by_channel(values: Node) -> Node:
        return p.reshape(p.broadcast(values, grouped), (*x.shape[:2], *(1,) * (x.ndim - 2)))

    centred = apply("sub", x, by_channel(mean := mean_of(x)))
    deviation = apply("rsqrt", apply("add", mean_of(apply("mul", centred, centred)), eps))
    gain, shift = (each and f.along(cast(each, x.dtype), 1, x.ndim) for each in (weight, bias))
    y = apply("mul", centred, apply("mul", by_channel(deviation), gain or 1))
    return apply("add", y, shift) if shift else y, mean, deviation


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
