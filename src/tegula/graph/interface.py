"""How a module is called: the names and nesting of its arrays, and the sizes that it admits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tegula.dispatch.calls import suggestion
from tegula.errors import ArgumentError, ArgumentTypeError
from tegula.graph.ir import GraphError, Node, Shape
from tegula.runtime import sizes
from tegula.runtime.sizes import Extent, Size


@dataclass(frozen=True)
class Leaf:
    """Stands for an input or an output of the graph in a tree of tuples, lists, dicts and plain values."""

    number: int


class Condition(NamedTuple):
    holds: Extent
    """Zero where it fails."""
    text: str


def filled(tree: Any, arrays: Sequence[Any]) -> Any:
    if isinstance(tree, Leaf):
        return arrays[tree.number]
    if isinstance(tree, dict):
        return {key: filled(item, arrays) for key, item in tree.items()}
    return type(tree)([filled(item, arrays) for item in tree]) if isinstance(tree, tuple | list) else tree


def _leaves(name: str, tree: Any, value: Any) -> Iterator[tuple[int, Any]]:
    if isinstance(tree, Leaf):
        yield tree.number, value
    elif isinstance(tree, dict):
        if not isinstance(value, Mapping) or value.keys() != tree.keys():
            raise ArgumentError(f"`{name}` must be a dict with the keys {', '.join(map(repr, tree))}")
        for key, item in tree.items():
            yield from _leaves(f"{name}[{key!r}]", item, value[key])
    elif isinstance(tree, tuple | list):
        if not isinstance(value, tuple | list) or len(value) != len(tree):
            raise ArgumentError(f"`{name}` must be a sequence of {len(tree)} items")
        for place, item in enumerate(tree):
            yield from _leaves(f"{name}[{place}]", item, value[place])
    elif type(value) is not type(tree) or value != tree:
        raise ArgumentError(f"`{name}` was {tree!r} when the graph was made, and cannot change")


def _has_arrays(tree: Any) -> bool:
    items = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, tuple | list) else ()
    return isinstance(tree, Leaf) or any(map(_has_arrays, items))


@dataclass(frozen=True)
class Interface:
    parameters: dict[str, Any]
    """A tree for each name."""
    positional: int
    """How many of the first may also be given by position."""
    results: Any
    limits: dict[str, tuple[int, int | None]] = field(default_factory=dict)
    """The least and the greatest value of each variable."""
    conditions: tuple[Condition, ...] = ()

    def arrays(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """In the order of the graph's inputs."""
        if len(arguments) > self.positional:
            raise ArgumentTypeError(
                f"{self.positional} arguments may be given by position, not {len(arguments)}; "
                f"the inputs are {', '.join(self.parameters)}"
            )
        given, found = dict(zip(self.parameters, arguments, strict=False)), dict[int, Any]()
        for name, value in named.items():
            if name not in self.parameters or name in given:
                flaw = (
                    "is given twice" if name in given else f"is no input; {suggestion(name, self.parameters)}"
                )
                raise ArgumentTypeError(f"`{name}` {flaw}")
            given[name] = value
        for name, tree in self.parameters.items():
            if name in given:
                found.update(_leaves(name, tree, given[name]))
            elif _has_arrays(tree):
                raise ArgumentTypeError(f"the input `{name}` is missing")
        return [found[number] for number in range(len(found))]

    def variables(self, inputs: Sequence[Node], shapes: Sequence[Shape]) -> dict[str, int]:
        """The values that give the inputs these shapes."""
        values: dict[str, int] = {}
        axes = []
        for node, shape in zip(inputs, shapes, strict=True):
            if len(shape) != node.ndim:
                raise ArgumentError(f"`{node.attrs['name']}` must have the shape {node.shape}, got {shape}")
            axes += [(node, axis, size) for axis, size in enumerate(shape)]
        for node, axis, size in axes:
            if (solved := _solution(node.shape[axis], size)) and solved[0] not in values:
                name, value = solved
                values[name], (least, most) = value, self.limits.get(name, (0, None))
                if value < least or (most is not None and value > most):
                    ends = [sizes.evaluate(node.shape[axis], {name: end}) for end in (least, most or least)]
                    span = f"at least {ends[0]}" if most is None else f"from {ends[0]} to {ends[1]}"
                    raise ArgumentError(f"axis {axis} of `{node.attrs['name']}` must be {span}, got {size}")
        for node, axis, size in axes:
            if (wanted := sizes.evaluate(node.shape[axis], values)) != size:
                cause = f" ({node.shape[axis]})" if isinstance(node.shape[axis], Size) else ""
                raise ArgumentError(
                    f"axis {axis} of `{node.attrs['name']}` must be {wanted}{cause}, got {size}"
                )
        for holds, text in self.conditions:
            if not sizes.evaluate(holds, values):
                shown = ", ".join(f"`{node.attrs['name']}` {node.shape}" for node in inputs)
                raise ArgumentError(f"the graph needs {text}, but was given {values}; the inputs are {shown}")
        return values


def _solution(size: Extent, value: Any) -> tuple[str, int] | None:
    """The variable of an extent such as `2 * n + 1`, and its value."""
    if len(names := sizes.variables(size)) != 1:
        return None
    name = names.pop()
    offset = sizes.evaluate(size, {name: 0})
    slope = sizes.evaluate(size, {name: 1}) - offset
    return (
        (name, (value - offset) // slope) if slope and size == slope * sizes.variable(name) + offset else None
    )


def check_solvable(inputs: Sequence[Node], variables: set[str]) -> None:
    solvable = {found[0] for node in inputs for size in node.shape if (found := _solution(size, 0))}
    if unknown := variables - solvable:
        raise GraphError(f"the size {min(unknown)} does not follow from the inputs' shapes")
