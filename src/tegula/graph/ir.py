"""The tensor graph: immutable nodes with symbolic sizes. A node is a value, and has no place in memory yet.

    input                           name, shape, dtype, strides; spec, if it is a packed weight
    constant                        value: an array, or a packed weight for a call
    packed     bytes                spec, opener: the packed weight that lies in an array, for a call
    scalar                          value: a number or a size; dtype
    iota                            count
    map        a, b, ...            function, dtype; see `elementwise.FUNCTIONS`. Operands broadcast
    reshape    a                    shape
    permute    a                    axes
    broadcast  a                    shape
    slice      a                    axis, start, count, step
    window     a                    axis, size, step, dilation; the taps become a new last axis
    reduce     a                    function, axes; each is kept, with a size of 1
    scan       a                    function, axis
    concat     a, b, ...            axis
    pad        a, filler            shape, starts, steps: where in the filler `a` lies
    gather     a, *indices          result[s] = a[i[s], j[s], ..., s]
    scatter    a, updates, *indices function; the reverse, where an axis of `a` of size 1 takes all of s
    argsort    keys                 the first `count` places of a stable sort along the last axis
    call       a, b, ...            op, roles, settings, output: one output of an op of the dispatcher,
                                    or the new contents of an argument that the op updates

`primitives` makes them.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tegula.errors import ArgumentError
from tegula.runtime.sizes import Extent

Shape = tuple[Extent, ...]
DType = np.dtype[Any]

VIEWS = frozenset({"reshape", "permute", "broadcast", "slice", "window"})

_serials = itertools.count()


class GraphError(ArgumentError):
    """Shapes or dtypes do not fit together, or a graph cannot express what was asked."""


@dataclass(eq=False, slots=True, repr=False)
class Node:
    kind: str
    inputs: tuple[Node, ...]
    attrs: dict[str, Any]
    shape: Shape
    dtype: DType
    serial: int = field(default_factory=lambda: next(_serials))
    """Higher than those of its inputs."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def name(self) -> str:
        """Of the function or the op, where there is one, and else the kind."""
        if self.kind in ("map", "call"):
            return str(self.attrs["function" if self.kind == "map" else "op"])
        return self.kind

    def __repr__(self) -> str:
        return f"<{self.name}: {show_type(self.dtype, self.shape)}>"


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    strides: tuple[Shape | None, ...] = ()
    """Of the first outputs, in elements. Without them an output is row-major."""
    updated: tuple[int, ...] = ()
    """The numbers of the inputs that the last outputs overwrite."""

    def nodes(self) -> list[Node]:
        """Each after its inputs."""
        return ancestors((*self.inputs, *self.outputs))

    def users(self) -> dict[Node, list[Node | None]]:
        """None stands for the caller, who uses the outputs."""
        found: dict[Node, list[Node | None]] = {node: [] for node in self.nodes()}
        for node in found:
            for operand in dict.fromkeys(node.inputs):
                found[operand].append(node)
        for output in self.outputs:
            found[output].append(None)
        return found

    def with_outputs(self, outputs: Iterable[Node]) -> Graph:
        return dataclasses.replace(self, outputs=tuple(outputs))

    def __str__(self) -> str:
        names = {node: f"%{number}" for number, node in enumerate(self.nodes())}
        lines = []
        for node, name in names.items():
            words = [names[operand] for operand in node.inputs]
            hidden = {"shape", "dtype", "op", "roles", *(["function"] if node.kind == "map" else [])}
            if node.kind == "call":
                words = [f"{role}={word}" for role, word in zip(node.attrs["roles"], words, strict=True)]
            if node.kind not in ("constant", "packed"):
                words += [
                    f"{key}={x}" for key, x in node.attrs.items() if key not in hidden and x is not None
                ]
            lines.append(f"{name}: {show_type(node.dtype, node.shape)} = {node.name}({', '.join(words)})")
        return "\n".join([*lines, f"return {', '.join(names[output] for output in self.outputs)}"])


def ancestors(roots: Iterable[Node]) -> list[Node]:
    """The roots and all that they depend on, each after its inputs."""
    seen = set(pending := list(roots))
    while pending:
        fresh = set(pending.pop().inputs) - seen
        seen |= fresh
        pending += fresh
    return sorted(seen, key=lambda node: node.serial)


def show_type(dtype: DType, shape: Iterable[Any]) -> str:
    return f"{dtype.name}[{', '.join(map(str, shape))}]"
