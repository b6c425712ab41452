"""Values that are not in memory: a formula over strided views, which grows until something must store it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tegula.graph.elementwise import FUNCTIONS, Formula, FormulaStep
from tegula.graph.ir import DType, Shape
from tegula.graph.layouts import IOTA, Order, View, typical
from tegula.ops.loop_order import WIDE_ROW

# WebGPU allows a shader eight buffers, of which the output and the report of failed checks take two.
MOST_OPERANDS = 6
MOST_STEPS = 96
_MOST_REPEATED_STEPS, _WIDE_SPREAD = 4, 16


class Steps:
    """Collects a formula, with each different step once."""

    def __init__(self) -> None:
        self.steps: list[FormulaStep] = []
        self.operands: list[Any] = []
        self._numbers: dict[str, int] = {}

    def add(self, function: str, inputs: Iterable[int], dtype: str, value: Any = None) -> int:
        step = FormulaStep(function, tuple(inputs), dtype, value)
        # The text tells 0.0 from -0.0.
        number = self._numbers.setdefault(repr(step), len(self.steps))
        if number == len(self.steps):
            self.steps.append(step)
        return number

    def read(self, operand: Any, dtype: str, picks: Sequence[int] = ()) -> int:
        if operand not in self.operands:
            self.operands.append(operand)
        return self.add("gather" if picks else "operand", picks, dtype, self.operands.index(operand))

    def include(self, value: Fused, shape: Shape, picks: Sequence[int] = ()) -> int:
        """The value broadcast to `shape`, once the steps `picks` have indexed its first axes."""
        numbers: list[int] = []
        for function, inputs, dtype, attribute in value.steps:
            own = [numbers[number] for number in inputs]
            if function in ("operand", "gather"):
                view = value.views[attribute].picking(len(picks)) if picks else value.views[attribute]
                numbers.append(self.read(view.broadcast(shape), dtype, picks or own))
            else:
                numbers.append(self.add(function, own, dtype, attribute))
        return numbers[value.result]

    def fused(self, result: int, shape: Shape) -> Fused:
        return Fused(tuple(self.steps), result, tuple(self.operands), shape)

    @property
    def formula(self) -> Formula:
        return Formula(tuple(self.steps))


class Fused(NamedTuple):
    steps: tuple[FormulaStep, ...]
    result: int
    views: tuple[View, ...]
    """Each has the value's own shape."""
    shape: Shape

    @classmethod
    def of(cls, view: View) -> Fused:
        return cls((FormulaStep("operand", (), view.buffer.dtype.name, 0),), 0, (view,), view.shape)

    @classmethod
    def constant(cls, number: Any, dtype: DType) -> Fused:
        return cls((FormulaStep("constant", (), dtype.name, number),), 0, (), ())

    @property
    def view(self) -> View | None:
        """Where it lies, if it is in memory."""
        is_stored = len(self.steps) == len(self.views) == 1 and self.views[0].buffer is not IOTA
        return self.views[0] if is_stored else None

    @property
    def arrays(self) -> list[View]:
        return [view for view in self.views if view.buffer is not IOTA]

    @property
    def order(self) -> Order | None:
        """That of the array which it reads most of."""

        def weight(view: View) -> int:
            has_rows = view.picked and view.shape and typical(view.shape[view.order[-1]]) >= WIDE_ROW
            return math.prod(map(typical, view.shape)) if has_rows else view.stored

        return max(self.arrays, key=weight).order if self.arrays else None

    @property
    def is_cheap(self) -> bool:
        """Whether to compute it again costs no more than to store it and read it."""
        computed = [step.function for step in self.steps if step.function not in ("operand", "constant")]
        is_costly = any(name == "gather" or FUNCTIONS[name].is_costly for name in computed)
        # An array that is spread widely, such as a mean, stays in the cache.
        most = max((view.stored for view in self.arrays), default=0)
        large = sum(view.stored * _WIDE_SPREAD > most for view in self.arrays)
        return not computed or (len(computed) <= _MOST_REPEATED_STEPS and large < 2 and not is_costly)

    @property
    def is_too_large(self) -> bool:
        return len(self.steps) > MOST_STEPS or len(self.arrays) > MOST_OPERANDS

    def viewed(self, change: Callable[[View], View | None], shape: Shape) -> Fused | None:
        """A view of a formula is the formula of its operands' views, if they all have one."""
        views = [change(view) for view in self.views]
        return None if None in views else self._replace(views=tuple(filter(None, views)), shape=shape)

    def unbroadcast(self) -> Fused:
        """With a size of 1 on each axis along which it does not vary."""
        varies = [any(view.strides[axis] != 0 for view in self.views) for axis in range(len(self.shape))]
        shape = tuple(size if varies[axis] or size == 0 else 1 for axis, size in enumerate(self.shape))
        return self._replace(views=tuple(view._replace(shape=shape) for view in self.views), shape=shape)
