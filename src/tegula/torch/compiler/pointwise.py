"""ATen's elementwise ops. As in torch, halves are computed in float32 and rounded once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tegula.graph import functions as f
from tegula.graph import primitives as p
from tegula.graph.elementwise import kind_of
from tegula.graph.ir import DType, Node
from tegula.graph.primitives import BOOL, INDEX, apply, cast
from tegula.torch.compiler.metadata import Unsupported
from tegula.torch.compiler.rules import Site, rule


def operand(site: Site, x: Any, dtype: DType | None = None) -> Node:
    """In the dtype that the arithmetic is done in. A Python number is not rounded to a half first."""
    dtype = site.dtype if dtype is None else dtype
    if isinstance(x, complex):
        raise Unsupported("a number is complex")
    return f.widened(cast(site.fitted(x), dtype)) if isinstance(x, Node) else p.scalar(x, f.working(dtype))


def converted(x: Node, dtype: DType) -> Node:
    # torch takes a float to a narrow integer by way of a wide one, so it wraps.
    is_narrow = kind_of(x.dtype) in "fh" and kind_of(dtype) == "i" and dtype.itemsize < 4
    return cast(cast(x, INDEX) if is_narrow else x, dtype)


def _define(function: Callable[..., Node], *names: str, arity: int = 1) -> None:
    rule(*names)(lambda site, *xs: function(*(operand(site, x) for x in xs[:arity]), *xs[arity:]))


def _on_floats(function: Callable[[Node], Node]) -> Callable[[Node], Node]:
    return lambda x: function(x) if kind_of(x.dtype) == "f" else x


def _mapping(name: str, on_booleans: str | None = None) -> Callable[..., Node]:
    return lambda *xs: apply(on_booleans if on_booleans and xs[0].dtype == BOOL else name, *xs)


_ALIKE = "neg abs sqrt rsqrt exp exp2 expm1 log log2 log1p sin cos tan sinh cosh tanh erf"
for _name in _ALIKE.split():
    _define(_mapping(_name), _name)
for _name, _ours in {"floor": "floor", "ceil": "ceil", "round.default": "rint"}.items():
    _define(_on_floats(_mapping(_ours)), _name)
for _name, _ours in {"maximum": "max", "minimum": "min", "atan2": "atan2", "remainder": "mod"}.items():
    _define(_mapping(_ours), _name, arity=2)
for _name in ("and", "or", "xor"):
    _define(_mapping(_name), f"bitwise_{_name}", f"__{_name}__", arity=2)
    rule(f"logical_{_name}")(lambda site, a, b, name=_name: apply(name, operand(site, a), operand(site, b)))
_define(_mapping("mul", "and"), "mul", arity=2)
_define(_mapping("shl"), "bitwise_left_shift", "__lshift__", arity=2)
_define(_mapping("shr"), "bitwise_right_shift", "__rshift__", arity=2)
_define(_mapping("not"), "bitwise_not", "logical_not")
_define(f.fmod, "fmod", arity=2)
_define(f.floor_divide, "floor_divide", arity=2)
_define(_on_floats(f.trunc), "trunc")
_define(lambda x: x if x.dtype == BOOL else f.sign(x), "sign")
_define(f.sigmoid, "sigmoid")
_define(f.silu, "silu")
_define(lambda x: apply("div", 1, x), "reciprocal")
_define(lambda x: apply("mul", apply("log", x), 1 / math.log(10)), "log10")
_define(lambda x: apply("atan2", x, 1), "atan")
_define(lambda x: apply("where", apply("lt", x, 0), 0, x), "relu")
_define(lambda x, slope: apply("where", apply("lt", 0, x), x, apply("mul", x, slope)), "leaky_relu")


def _cosine(sine: Node) -> Node:
    return apply("sqrt", apply("mul", apply("sub", 1, sine), apply("add", sine, 1)))


_define(lambda x: apply("atan2", x, _cosine(x)), "asin")
_define(lambda x: apply("atan2", _cosine(x), x), "acos")


@rule("gelu")
def _gelu(site: Site, x: Node, *, approximate: str) -> Node:
    return f.gelu(operand(site, x), approximate == "tanh")


def _sum(function: str, site: Site, a: Any, b: Any, alpha: Any = 1) -> Node:
    if site.dtype == BOOL:
        return apply("or", operand(site, a), apply("and", operand(site, b), bool(alpha)))
    return apply(function, operand(site, a), apply("mul", operand(site, b), operand(site, alpha)))


rule("add.Tensor", "add.Scalar")(functools.partial(_sum, "add"))
rule("sub.Tensor", "sub.Scalar")(functools.partial(_sum, "sub"))


@rule("div", "true_divide")
def _divide(site: Site, a: Any, b: Any, *, rounding_mode: str | None = None) -> Node:
    a, b = operand(site, a), operand(site, b)
    if rounding_mode == "floor":
        return f.floor_divide(a, b)
    if rounding_mode is None:
        return apply("div", a, b)
    is_float = kind_of(a.dtype) == "f"
    return f.trunc(apply("div", a, b)) if is_float else apply("floordiv", apply("sub", a, f.fmod(a, b)), b)


@rule("pow")
def _power(site: Site, base: Any, exponent: Any) -> Node:
    if isinstance(exponent, int | float):
        return f.power(operand(site, base), exponent)
    return apply("pow", operand(site, base), operand(site, exponent))


@rule("clamp", "hardtanh")
def _clamp(site: Site, x: Node, low: Any, high: Any) -> Node:
    x = operand(site, x)
    for function, bound in (("max", low), ("min", high)):
        x = x if bound is None else apply(function, x, operand(site, bound))
    return x


rule("clamp_min")(lambda site, x, low: _clamp(site, x, low, None))
rule("clamp_max")(lambda site, x, high: _clamp(site, x, None, high))


def _compare(function: str, is_mirrored: bool, site: Site, a: Node, b: Any) -> Node:
    dtype = site.common_dtype
    if type(b) is int and kind_of(dtype) == "i" and not np.iinfo(dtype).min <= b <= np.iinfo(dtype).max:
        raise Unsupported(f"{b} is outside {dtype}")
    pair = [operand(site, x if isinstance(x, Node) else p.scalar(x, dtype), dtype) for x in (a, b)]
    return apply(function, *(pair[::-1] if is_mirrored else pair))


for _name, _ours in {"eq": "eq", "ne": "ne", "lt": "lt", "le": "le", "gt": "lt", "ge": "le"}.items():
    rule(f"{_name}.Tensor", f"{_name}.Scalar")(functools.partial(_compare, _ours, _name != _ours))

rule("isnan")(lambda site, x: f.is_nan(x))


@rule("isinf")
def _is_infinite(site: Site, x: Node) -> Node:
    if kind_of(x.dtype) in "bi":
        return f.full(x.shape, False, BOOL)
    return apply("eq", apply("abs", f.widened(x)), math.inf)


@rule("where.self")
def _where(site: Site, condition: Node, a: Node, b: Node) -> Node:
    return apply("where", operand(site, condition, BOOL), *(cast(site.fitted(x), site.dtype) for x in (a, b)))


@rule("_to_copy", "prims::convert_element_type")
def _convert(site: Site, x: Node, *_: Any, **options: Any) -> Node:
    return converted(x, site.dtype)


@rule("copy", "fill.Tensor")
def _copy(site: Site, target: Node, source: Node, *_: Any) -> Node:
    surplus = range(max(0, source.ndim - target.ndim))
    return p.broadcast(site.fitted(converted(f.squeeze(source, surplus), site.dtype)), site.shape)
