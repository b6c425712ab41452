"""Makes nodes. Each function checks its operands, works out the type, and leaves out what changes nothing.

A function's keywords are its node's attributes, so `build` can make any node again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tegula.compiler import dtypes, semantics
from tegula.dispatch import registry
from tegula.graph.elementwise import CASTS, COMBINERS, COMPARISONS, FUNCTIONS, kind_of
from tegula.graph.ir import DType, GraphError, Node, Shape
from tegula.quant import PackedSpec, PackedWeight
from tegula.runtime.arrays import Spec
from tegula.runtime.sizes import Extent, Size

INDEX, BOOL, FLOAT32 = np.dtype(np.int64), np.dtype(bool), np.dtype(np.float32)


def _require(holds: bool, message: str, *operands: Any) -> None:
    if not holds:
        raise GraphError(f"{message}; got {', '.join(map(str, operands))}")


def _dtype(dtype: Any) -> DType:
    return dtypes.as_dtype(dtype).numpy


def _shape(shape: Iterable[Extent]) -> Shape:
    shape = tuple(shape)
    is_valid = all(type(size) is Size or (type(size) is int and size >= 0) for size in shape)
    _require(is_valid, "a shape holds sizes of 0 or more", shape)
    return shape


def _axis(x: Node, axis: int) -> int:
    _require(-x.ndim <= axis < x.ndim, f"there is no axis {axis}", x)
    return axis % x.ndim


def replaced(items: Sequence[Any], place: int, item: Any) -> tuple[Any, ...]:
    return (*items[:place], item, *items[place + 1 :])


def common_shape(*shapes: Shape) -> Shape:
    """Only a size that is known to be 1 broadcasts."""
    rank = max(map(len, shapes))
    columns = [set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(s)) + s for s in shapes), strict=True)]
    _require(all(len(sizes) < 2 for sizes in columns), "the shapes must broadcast", *shapes)
    return tuple(sizes.pop() if sizes else 1 for sizes in columns)


def input_(
    name: str, shape: Shape, dtype: Any, strides: Shape | None = None, spec: PackedSpec | None = None
) -> Node:
    """With a `spec`, it is a packed weight."""
    _require(strides is None or len(strides) == len(shape), "an input has one stride for each axis", strides)
    _require(spec is None or (spec.shape == shape and not spec.flaw()), "there is no such weight", spec)
    attrs = {"name": name, "shape": _shape(shape), "dtype": _dtype(dtype), "strides": strides, "spec": spec}
    return Node("input", (), attrs, attrs["shape"], attrs["dtype"])  # type: ignore[arg-type]


def constant(value: Any) -> Node:
    if isinstance(value, np.ndarray) and not value.ndim and kind_of(value.dtype) != "h":
        return scalar(value.item(), value.dtype)
    dtype = _dtype(value.dtype) if isinstance(value, np.ndarray) else FLOAT32
    return Node("constant", (), {"value": value}, tuple(value.shape), dtype)


def packed(memory: Node, spec: PackedSpec, opener: Callable[[Any], PackedWeight]) -> Node:
    """`opener` only takes views of the array that it is given."""
    return Node("packed", (memory,), {"spec": spec, "opener": opener}, spec.shape, FLOAT32)


def scalar(value: bool | float | Extent, dtype: Any) -> Node:
    dtype = _dtype(dtype)
    if isinstance(value, Size) and dtype != INDEX:
        return cast(scalar(value, INDEX), dtype)
    if kind_of(dtype) == "h":
        return cast(scalar(value, FLOAT32), dtype)
    if not isinstance(value, Size):
        value = semantics.literal(value, dtypes.as_dtype(dtype)).item()
    return Node("scalar", (), {"value": value, "dtype": dtype}, (), dtype)


def iota(count: Extent) -> Node:
    return Node("iota", (), {"count": count}, _shape([count]), INDEX)


def unbroadcast(x: Node) -> Node:
    return x.inputs[0] if x.kind == "broadcast" else x


def number_in(x: Node) -> Any:
    """The number that every element is known to equal, or None."""
    value = unbroadcast(x).attrs["value"] if unbroadcast(x).kind == "scalar" else None
    return None if isinstance(value, Size) else value


def map_(*operands: Node, function: str, dtype: Any = None) -> Node:
    """`dtype` is for casts."""
    _require(function in FUNCTIONS, "there is no such function", function)
    known, alike = FUNCTIONS[function], operands[function == "where" :]
    fits = len(operands) == known.arity and len({x.dtype for x in alike}) == 1
    fits = fits and kind_of(alike[0].dtype) in known.kinds and (function in CASTS) == (dtype is not None)
    _require(fits and (function != "where" or operands[0].dtype == BOOL), f"{function} cannot run", *operands)
    result = BOOL if function in COMPARISONS else alike[0].dtype if dtype is None else _dtype(dtype)
    _require(function != "bitcast" or result.itemsize == alike[0].dtype.itemsize, "bits are lost", result)
    shape = common_shape(*(x.shape for x in operands))
    kept = _unchanged(function, operands, result)
    if kept is None:
        # What is the same along an axis is computed once.
        inputs = tuple(map(unbroadcast, operands))
        attrs = {"function": function} | ({"dtype": result} if function in CASTS else {})
        kept = Node("map", inputs, attrs, common_shape(*(x.shape for x in inputs)), result)
    return broadcast(kept, shape)


def _unchanged(function: str, operands: Sequence[Node], dtype: DType) -> Node | None:
    """The operand that is the result, bit for bit."""
    first, last = operands[0], operands[-1]
    if function in CASTS:
        return first if first.dtype == dtype else None
    if function == "where":
        return None if number_in(first) is None else operands[1 if number_in(first) else 2]
    neutral = {"mul": 1, "div": 1}
    if kind_of(dtype) != "f":  # Adding zero to a float changes -0.
        neutral |= {"add": 0, "sub": 0, "or": 0} | ({"and": True} if dtype == BOOL else {})
    if function in neutral and number_in(last) == neutral[function]:
        return first
    return (
        last
        if function in neutral.keys() - {"div", "sub"} and number_in(first) == neutral[function]
        else None
    )


def apply(function: str, *operands: Node | float | Extent) -> Node:
    """A map whose plain numbers take the dtype of the last node."""
    dtype = [x for x in operands if isinstance(x, Node)][-1].dtype
    return map_(*(x if isinstance(x, Node) else scalar(x, dtype) for x in operands), function=function)


def cast(x: Node, dtype: Any) -> Node:
    return map_(x, function="cast", dtype=dtype)


def reshape(x: Node, shape: Iterable[Extent]) -> Node:
    shape = _shape(shape)
    # Two expressions may be equal at run time, so only plain counts are compared.
    gap = math.prod(shape) - math.prod(x.shape)
    _require(isinstance(gap, Size) or gap == 0, f"the elements do not fill the shape {shape}", x)
    x = x.inputs[0] if x.kind == "reshape" else x
    if not unbroadcast(x).ndim:
        return broadcast(unbroadcast(x), shape)
    return x if x.shape == shape else Node("reshape", (x,), {"shape": shape}, shape, x.dtype)


def permute(x: Node, axes: Iterable[int]) -> Node:
    axes = tuple(_axis(x, axis) for axis in axes)
    _require(sorted(axes) == list(range(x.ndim)), f"{axes} is no order of the axes", x)
    if x.kind == "permute":
        x, axes = x.inputs[0], tuple(x.attrs["axes"][axis] for axis in axes)
    if list(axes) == sorted(axes):
        return x
    shape = tuple(x.shape[axis] for axis in axes)
    if not unbroadcast(x).ndim:
        return broadcast(unbroadcast(x), shape)
    return Node("permute", (x,), {"axes": axes}, shape, x.dtype)


def broadcast(x: Node, shape: Iterable[Extent]) -> Node:
    shape = _shape(shape)
    _require(common_shape(x.shape, shape) == shape, f"it must broadcast to {shape}", x)
    x = unbroadcast(x)
    return x if x.shape == shape else Node("broadcast", (x,), {"shape": shape}, shape, x.dtype)


def slice_(x: Node, axis: int, start: Extent, count: Extent, step: int = 1) -> Node:
    axis = _axis(x, axis)
    shape, size = _shape(replaced(x.shape, axis, count)), x.shape[axis]
    if (start, count, step) == (0, size, 1):
        return x
    if count != 0 and all(isinstance(number, int) for number in (start, count, size)):
        ends: Any = (start, start + (count - 1) * step)
        _require(min(ends) >= 0 and max(ends) < size, f"a slice from {ends[0]} to {ends[1]} lies outside", x)
    if not unbroadcast(x).ndim:
        return broadcast(unbroadcast(x), shape)
    return Node("slice", (x,), {"axis": axis, "start": start, "count": count, "step": step}, shape, x.dtype)


def window(x: Node, axis: int, size: Extent, step: Extent, dilation: int = 1) -> Node:
    axis = _axis(x, axis)
    _require(
        all(isinstance(n, Size) or n > 0 for n in (step, dilation)), "steps are positive", step, dilation
    )
    count = (x.shape[axis] - (size - 1) * dilation - 1) // step + 1
    attrs = {"axis": axis, "size": size, "step": step, "dilation": dilation}
    return Node("window", (x,), attrs, _shape((*replaced(x.shape, axis, count), size)), x.dtype)


def _check_combiner(function: str, x: Node) -> None:
    fits = function in COMBINERS and kind_of(x.dtype) in FUNCTIONS[function].kinds
    _require(fits, f"elements cannot be combined by {function}", x)


def reduce(x: Node, function: str, axes: Iterable[int]) -> Node:
    _check_combiner(function, x)
    axes = tuple(sorted({_axis(x, axis) for axis in axes if x.shape[_axis(x, axis)] != 1}))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return Node("reduce", (x,), {"function": function, "axes": axes}, shape, x.dtype) if axes else x


def scan(x: Node, function: str, axis: int) -> Node:
    _check_combiner(function, x)
    attrs = {"function": function, "axis": _axis(x, axis)}
    return x if x.shape[axis] == 1 else Node("scan", (x,), attrs, x.shape, x.dtype)


def concat(*parts: Node, axis: int) -> Node:
    axis = _axis(parts[0], axis)
    forms = {(part.dtype, part.ndim, replaced(part.shape, axis, 0)) for part in parts}
    _require(len(forms) == 1, f"the parts must be alike but for axis {axis}", *parts)
    parts = tuple(part for part in parts if part.shape[axis] != 0) or parts[:1]
    shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Node("concat", parts, {"axis": axis}, shape, parts[0].dtype) if len(parts) > 1 else parts[0]


def pad(x: Node, filler: Node, shape: Shape, starts: Shape, steps: tuple[int, ...]) -> Node:
    """`filler`, broadcast to `shape`, with `x` laid over it."""
    filler = inside = broadcast(filler, shape)
    _require(
        filler.dtype == x.dtype and x.ndim == len(starts) == len(steps) == filler.ndim, "no fit", x, filler
    )
    for axis in range(x.ndim):
        inside = slice_(inside, axis, starts[axis], x.shape[axis], steps[axis])
    attrs = {"shape": filler.shape, "starts": tuple(starts), "steps": tuple(steps)}
    return x if x.shape == filler.shape else Node("pad", (x, filler), attrs, filler.shape, x.dtype)


def _check_indices(x: Node, indices: Sequence[Node], shape: Shape) -> None:
    fits = indices and all(i.dtype == INDEX and common_shape(i.shape, shape) == shape for i in indices)
    _require(bool(fits) and x.ndim == len(indices) + len(shape), "the indices do not fit", x, *indices)


def gather(x: Node, *indices: Node) -> Node:
    """An index outside its axis is an error at run time."""
    _check_indices(x, indices, shape := x.shape[len(indices) :])
    return Node("gather", (x, *map(unbroadcast, indices)), {}, shape, x.dtype)


def scatter(x: Node, updates: Node, *indices: Node, function: str | None) -> Node:
    """Updates are applied in order. With no function, the last one stays."""
    _check_indices(x, indices, updates.shape)
    fits = x.dtype == updates.dtype and common_shape(x.shape[len(indices) :], updates.shape) == updates.shape
    _require(fits, "the updates do not fit", x, updates)
    if function is not None:
        _check_combiner(function, x)
    return Node("scatter", (x, updates, *map(unbroadcast, indices)), {"function": function}, x.shape, x.dtype)


def argsort(keys: Node, count: Extent | None = None) -> Node:
    _require(kind_of(keys.dtype) == "i" and keys.ndim > 0, "only rows of integers are sorted", keys)
    count = keys.shape[-1] if count is None else count
    is_too_many = isinstance(spare := keys.shape[-1] - count, int) and spare < 0
    _require(not is_too_many, f"a row has no {count} places", keys)
    return Node("argsort", (keys,), {"count": count}, _shape((*keys.shape[:-1], count)), INDEX)


# The arguments that are tuples of arrays: an epilogue's, and those of `concat`.
_TUPLES = ("operands", "arrays")


def arguments_of(attrs: Mapping[str, Any], inputs: Iterable[Any]) -> dict[str, Any]:
    """A call's arguments by name, with these in place of its input nodes."""
    arguments = dict(attrs["settings"])
    for role, value in zip(attrs["roles"], inputs, strict=True):
        arguments[role] = (*arguments.get(role, ()), value) if role in _TUPLES else value
    return arguments


def packed_spec(x: Node) -> Any:
    return x.attrs.get("spec") or getattr(x.attrs.get("value"), "spec", None)


def spec_of(x: Node) -> Any:
    return packed_spec(x) or Spec(x.shape, x.dtype)


def outputs_of(attrs: Mapping[str, Any], inputs: Iterable[Node]) -> dict[str, Spec | None]:
    """By name. The new contents of the arguments that the op updates come last."""
    definition, arguments = registry.definition_of(attrs["op"]), arguments_of(attrs, map(spec_of, inputs))
    outputs = definition.problem(**arguments).outputs
    fresh = {name: spec for name, spec in outputs.items() if name not in definition.mutates}
    return fresh | {role: arguments.get(role) for role in definition.mutates}


def call(*inputs: Node, op: str, roles: tuple[str, ...], settings: dict[str, Any], output: int) -> Node:
    attrs = {"op": op, "roles": roles, "settings": settings, "output": output}
    spec = list(outputs_of(attrs, inputs).values())[output]
    if spec is None:
        raise GraphError(f"this call of {op} has no output {output}")
    return Node("call", inputs, attrs, spec.shape, spec.dtype)


def results_of(name: str, /, **arguments: Any) -> tuple[Node | None, ...]:
    """Calls an op on nodes, which it never changes; see `outputs_of`. None is an output that it lacks."""
    pairs = [(role, x) for role, x in arguments.items() if isinstance(x, Node)]
    pairs += [(role, x) for role in _TUPLES for x in arguments.get(role, ())]
    roles, inputs = zip(*pairs, strict=True)
    settings = {key: x for key, x in arguments.items() if key not in (*roles, *_TUPLES) and x is not None}
    attrs = {"op": name, "roles": roles, "settings": settings}
    return tuple(
        None if spec is None else Node("call", inputs, attrs | {"output": number}, spec.shape, spec.dtype)
        for number, spec in enumerate(outputs_of(attrs, inputs).values())
    )


def op(name: str, /, **arguments: Any) -> Node:
    """For an op with one output."""
    (result,) = results_of(name, **arguments)
    assert result is not None
    return result


_MAKERS: tuple[Callable[..., Node], ...] = (
    *(input_, constant, packed, scalar, iota, map_, reshape, permute, broadcast, slice_, window),
    *(reduce, scan, concat, pad, gather, scatter, argsort, call),
)
_BY_KIND = {maker.__name__.removesuffix("_"): maker for maker in _MAKERS}


def build(kind: str, inputs: Iterable[Node], attrs: Mapping[str, Any]) -> Node:
    _require(kind in _BY_KIND, "there is no such kind of node", kind)
    return _BY_KIND[kind](*inputs, **attrs)
