"""Where values lie: strided views of buffers, and the order of axes that each value's users would like."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tegula.compiler.strides import dense_strides, reshaped_strides
from tegula.graph.ir import DType, Graph, Node, Shape
from tegula.graph.primitives import INDEX, replaced
from tegula.ops.convolution.shallow import FEW_CHANNELS
from tegula.runtime import sizes
from tegula.runtime.sizes import Extent

Order = tuple[int, ...]
"""Axes from the outermost in memory to the innermost."""

CHANNELS_LAST = (0, 2, 3, 1)
_CONVOLUTIONS = ("conv2d", "conv_transpose2d")
_TYPICAL = collections.defaultdict[str, int](lambda: 1009)


def typical(size: Extent) -> int:
    """A choice that must serve every value of a variable takes it to be large."""
    return int(sizes.evaluate(size, _TYPICAL))


@dataclass(eq=False)
class Allocation:
    dtype: DType
    count: Extent | None = None
    """The elements of a temporary."""
    argument: int | None = None
    """The place among the inputs and then the outputs."""
    constant: Any = None
    spec: Any = None
    """Of a packed weight."""


IOTA = Allocation(INDEX)
"""Holds each element's own address, and so needs no memory."""


class View(NamedTuple):
    buffer: Allocation
    offset: Extent
    shape: Shape
    strides: Shape
    picked: tuple[tuple[Extent, Extent], ...] = ()
    """The size and stride of further axes, from which a gather or a scatter picks by index."""

    @property
    def order(self) -> Order:
        """Indices are taken to walk along the axes that have no stride."""
        walked = min((abs(typical(step)) or math.inf for _, step in self.picked), default=math.inf)
        steps = [
            abs(typical(stride)) or (math.inf if size == 1 else walked)
            for size, stride in zip(self.shape, self.strides, strict=True)
        ]
        return tuple(sorted(range(len(steps)), key=lambda axis: -steps[axis]))

    @property
    def stored(self) -> int:
        """About how many different elements it has."""
        return math.prod(
            typical(size) for size, step in zip(self.shape, self.strides, strict=True) if step != 0
        )

    @property
    def span(self) -> Extent:
        """The elements from its first to its last, if no stride is negative."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def is_dense_along(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == 1

    def is_dense_in(self, order: Order) -> bool:
        return self == strided(self.buffer, self.shape, dense_strides(self.shape, order), self.offset)

    def with_axes(self, shape: Shape, strides: Sequence[Extent], moved: Extent = 0) -> View:
        return strided(self.buffer, shape, strides, self.offset + moved)._replace(picked=self.picked)

    def permute(self, axes: Sequence[int]) -> View:
        return self.with_axes(tuple(self.shape[axis] for axis in axes), [self.strides[axis] for axis in axes])

    def broadcast(self, shape: Shape) -> View:
        return self.with_axes(shape, (0,) * (len(shape) - len(self.shape)) + self.strides)

    def slice(self, axis: int, start: Extent, count: Extent, step: int = 1) -> View:
        stride = self.strides[axis]
        strides = replaced(self.strides, axis, stride * step)
        return self.with_axes(replaced(self.shape, axis, count), strides, start * stride)

    def window(self, axis: int, size: Extent, step: Extent, dilation: int) -> View:
        count, stride = (self.shape[axis] - (size - 1) * dilation - 1) // step + 1, self.strides[axis]
        strides = (*replaced(self.strides, axis, stride * step), stride * dilation)
        return self.with_axes((*replaced(self.shape, axis, count), size), strides)

    def reshape(self, shape: Shape) -> View | None:
        """None if the strides do not allow it."""
        strides = (
            dense_strides(shape) if 0 in self.shape else reshaped_strides(self.shape, self.strides, shape)
        )
        return None if strides is None else self.with_axes(shape, strides)

    def picking(self, count: int) -> View:
        """With the first axes set aside for indices."""
        picked = tuple(zip(self.shape[:count], self.strides, strict=False))
        return View(self.buffer, self.offset, self.shape[count:], self.strides[count:], picked)


def strided(
    buffer: Allocation, shape: Shape, strides: Sequence[Extent] | None = None, offset: Extent = 0
) -> View:
    """An axis of size 1 gets the stride 0, so that it broadcasts and views of the same elements are equal."""
    steps = dense_strides(shape) if strides is None else strides
    return View(
        buffer, offset, shape, tuple(0 if n == 1 else step for n, step in zip(shape, steps, strict=True))
    )


def temporary(shape: Shape, dtype: DType, order: Order | None = None) -> View:
    return strided(Allocation(dtype, math.prod(shape)), shape, dense_strides(shape, order))


def inverse(axes: Sequence[int]) -> Order:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def undone(node: Node, view: View) -> View | None:
    """Where the input of a reshape or a permutation lies, if the node itself lies at `view`."""
    if node.kind == "permute":
        return view.permute(inverse(node.attrs["axes"]))
    return view.reshape(node.inputs[0].shape) if node.kind == "reshape" else None


def _takes_any_rows(call: Node) -> bool:
    """Whether the op takes the outer axes in any order at full speed."""
    return call.name in ("rope", "write_pages") or call.name.endswith("attention")


def order_for(call: Node, role: str | None, ndim: int, wished: Order | None = None) -> Order | None:
    """The order in which an op is fastest on an argument, or on its output. None if any will do."""
    if call.name in _CONVOLUTIONS:
        return CHANNELS_LAST[-ndim:] if ndim == 4 and role in ("x", None) else None
    if call.name == "causal_conv1d" and role in ("x", None):  # Its neighbours have the channels last.
        return wished
    if _takes_any_rows(call) and wished and wished[-1] == ndim - 1:
        return wished
    is_free = call.name == "matmul" or role in ("weight", "operands", "mask", "cos", "sin")
    return None if is_free and role else tuple(range(ndim))


def suits(call: Node, view: View, order: Order, is_read: bool = False) -> bool:
    """Whether an op needs no copy of this view in `order`."""
    if call.name in _CONVOLUTIONS:
        is_thin = typical(view.shape[order[-1]]) <= (FEW_CHANNELS if is_read else 1)
        return view.is_dense_along(order[-1]) or (is_thin and view.is_dense_along(order[-2]))
    if _takes_any_rows(call) or call.name == "attention_backward" or not order:
        return not order or view.is_dense_along(order[-1])
    rows = view.reshape((math.prod(view.shape[:-1]), view.shape[-1]))
    return rows is not None and view.is_dense_along(-1)


def wishes(graph: Graph, outputs: Sequence[View]) -> dict[Node, Order]:
    """For each node, the order that spares its last user a copy. It spreads backward from ops and outputs."""
    found = {node: view.order for node, view in zip(graph.outputs, outputs, strict=True)}
    for node in reversed(graph.nodes()):
        for place, operand in enumerate(node.inputs):
            if operand not in found and (order := _wish(node, place, found.get(node))) is not None:
                found[operand] = order
    return found


def _wish(user: Node, place: int, own: Order | None) -> Order | None:
    operand = user.inputs[place]
    if user.kind == "call":
        role = user.attrs["roles"][place]
        return None if _takes_any_rows(user) else order_for(user, role, operand.ndim)
    if own is not None and (view := undone(user, temporary(user.shape, user.dtype, own))):
        return view.order
    if user.kind == "reshape":
        scrambled = temporary(operand.shape, operand.dtype, tuple(reversed(range(operand.ndim))))
        return None if scrambled.reshape(user.shape) else tuple(range(operand.ndim))
    return own if user.kind in ("map", "concat", "pad", "slice") and operand.ndim == user.ndim else None
