"""What a decomposition computes on."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import ClassVar, Self, TypeVar

from tegula.compiler import dtypes
from tegula.compiler.dtypes import DType

E = TypeVar("E", bound="Element")


def _operator(kind: str, *, swapped: bool = False) -> Callable[[E, E | float], E]:
    def method(self: E, other: E | float) -> E:
        return self.like(other).apply(kind, self) if swapped else self.apply(kind, self.like(other))

    return method


class Element(abc.ABC):
    """A back end's value, whose operators emit the IR's elementwise ops. `fma` may round twice."""

    dtype: DType
    flushes_subnormals: ClassVar[bool] = False
    """Whether arithmetic may take a subnormal for zero. Comparisons, `abs` and `where` never do."""
    has_fast_float64: ClassVar[bool] = True

    @abc.abstractmethod
    def apply(self, kind: str, *others: Self) -> Self:
        """Any op but the casts and the transcendentals, with this as its first operand."""

    @abc.abstractmethod
    def constant(self, number: float) -> Self: ...

    @abc.abstractmethod
    def to(self, dtype: DType) -> Self: ...

    @abc.abstractmethod
    def view(self, dtype: DType) -> Self: ...

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> Self:
        return self.apply("neg")

    def abs(self) -> Self:
        return self.apply("abs")

    def __invert__(self) -> Self:
        return self ^ True

    def like(self, other: Self | float) -> Self:
        return self.constant(other) if isinstance(other, int | float) else other

    def where(self, condition: Self, other: Self | float) -> Self:
        """This, but `other` where the condition holds."""
        return condition.apply("select", self.like(other), self)

    def at_most(self, limit: float) -> Self:
        """A NaN stays."""
        return self.where(self > limit, limit) if self.dtype.is_float else self.apply("min", self.like(limit))

    def at_least(self, limit: float) -> Self:
        return self.where(self < limit, limit) if self.dtype.is_float else self.apply("max", self.like(limit))

    def fma(self, factor: Self | float, addend: Self | float) -> Self:
        return self.apply("fma", self.like(factor), self.like(addend))

    def copy_sign(self, sign: Self) -> Self:
        bits = dtypes.unsigned_like(self.dtype)
        return (self.abs().view(bits) | (sign.view(bits) & 1 << bits.bitwidth - 1)).view(self.dtype)

    def polynomial(self, coefficients: Sequence[float]) -> Self:
        """The lowest power's coefficient comes first."""
        total = self.constant(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total.fma(self, coefficient)
        return total
