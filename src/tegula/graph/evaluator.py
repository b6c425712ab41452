"""What each node means, in NumPy. It folds constants, and is the oracle for the compiled graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tegula.compiler.semantics import Array
from tegula.dispatch import registry
from tegula.graph import elementwise, primitives
from tegula.graph.elementwise import FUNCTIONS, Formula
from tegula.graph.ir import Graph, Node
from tegula.ops.contracts import OutOfRangeError
from tegula.runtime import sizes


def evaluate(graph: Graph, inputs: Sequence[Array], variables: Mapping[str, int]) -> list[Array]:
    """Gives every output, those that would overwrite inputs too."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes():
        if node not in values:
            values[node] = value_of(node, [values[x] for x in node.inputs], variables)
    return [values[output] for output in graph.outputs]


def value_of(node: Node, inputs: Sequence[Any], variables: Mapping[str, int]) -> Any:
    def settled(item: Any) -> Any:
        return tuple(map(settled, item)) if type(item) is tuple else sizes.evaluate(item, variables)

    if node.kind == "constant":
        return node.attrs["value"]
    if node.kind == "packed":
        return node.attrs["opener"](inputs[0])
    attrs = {name: settled(item) for name, item in node.attrs.items()}
    with np.errstate(all="ignore"):
        return np.asarray(_MEANINGS[node.kind](*inputs, **attrs)).astype(node.dtype, copy=False)


def _map(*inputs: Array, function: str, dtype: Any = None) -> Any:
    if function in ("floordiv", "mod") and inputs[1].dtype.kind in "iu" and not inputs[1].all():
        raise ZeroDivisionError("integer division by zero")
    return FUNCTIONS[function].numpy(*inputs, *([] if dtype is None else [dtype]))


def _places(start: int, count: int, step: int) -> slice:
    stop = start + count * step
    return slice(start, stop if stop >= 0 else None, step) if count else slice(0)


def _window(x: Array, axis: int, size: int, step: int, dilation: int) -> Array:
    windows = np.lib.stride_tricks.sliding_window_view(x, (size - 1) * dilation + 1, axis)
    return windows[(slice(None),) * axis + (slice(None, None, step), ..., slice(None, None, dilation))]


def _wide(x: Array) -> Array:
    return x.astype(np.float64) if x.dtype.kind == "f" else x


def _reduce(x: Array, function: str, axes: tuple[int, ...]) -> Any:
    combine: Any = FUNCTIONS[function].numpy
    return combine.reduce(_wide(x), axes, keepdims=True, initial=elementwise.identity(function, x.dtype))


def _scan(x: Array, function: str, axis: int) -> Any:
    combine: Any = FUNCTIONS[function].numpy
    return combine.accumulate(_wide(x), axis)


def _pad(x: Array, filler: Array, shape: Any, starts: Any, steps: Any) -> Array:
    result = np.array(filler)
    result[tuple(map(_places, starts, x.shape, steps))] = x
    return result


def _elements(x: Array, indices: Sequence[Array], shape: tuple[int, ...]) -> tuple[Array, ...]:
    indices = [np.broadcast_to(index, shape) for index in indices]
    if any(((index < 0) | (index >= size)).any() for index, size in zip(indices, x.shape, strict=False)):
        raise OutOfRangeError("an index lies outside its axis")
    return *indices, *np.indices(x.shape[len(indices) :], sparse=True)


def _scatter(x: Array, updates: Array, *indices: Array, function: str | None) -> Array:
    result, places = np.array(x), _elements(x, indices, updates.shape)
    if function is None:
        result[places] = updates
    else:
        FUNCTIONS[function].numpy.at(result, places, updates)  # type: ignore[attr-defined]
    return result


def _epilogue(formula: Formula, *operands: Array) -> Any:
    values: list[Any] = []
    for step in formula.steps:
        if step.function in ("operand", "constant"):
            value = operands[step.value] if step.function == "operand" else step.value
        else:
            dtype = step.dtype if step.function in elementwise.CASTS else None
            value = _map(*(values[number] for number in step.inputs), function=step.function, dtype=dtype)
        values.append(np.asarray(value).astype(step.dtype))
    return values[-1]


def _call(*inputs: Any, **attrs: Any) -> Any:
    arguments = primitives.arguments_of(attrs, inputs)
    formula = arguments.pop("epilogue") if isinstance(arguments.get("epilogue"), Formula) else None
    operands = arguments.pop("operands", ()) if formula else ()
    reference = registry.definition_of(attrs["op"]).reference
    assert reference is not None
    results = reference(**arguments)
    if formula:
        return _epilogue(formula, results, *operands)
    return results[attrs["output"]] if isinstance(results, tuple) else results


_MEANINGS: dict[str, Any] = {
    "scalar": lambda value, dtype: np.array(value, dtype),
    "iota": lambda count: np.arange(count),
    "map": _map,
    "reshape": lambda x, shape: x.reshape(shape),
    "permute": np.transpose,
    "broadcast": np.broadcast_to,
    "slice": lambda x, axis, start, count, step: x[(slice(None),) * axis + (_places(start, count, step),)],
    "window": _window,
    "reduce": _reduce,
    "scan": _scan,
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "pad": _pad,
    "gather": lambda x, *indices: x[_elements(x, indices, x.shape[len(indices) :])],
    "scatter": _scatter,
    "argsort": lambda keys, count: np.argsort(keys, kind="stable")[..., :count],
    "call": _call,
}
