"""Integers that stand for sizes while a function is traced, and the guards that its decisions leave."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from tegula.errors import CaptureError
from tegula.runtime import sizes
from tegula.runtime.sizes import Extent, Size


class Guard(NamedTuple):
    """`size` compared with 0, by `>=`, `==` or `!=`."""

    relation: str
    size: Size


class Guards(list[Guard]):
    """All that a trace has learnt of its sizes. Its launches are right wherever these hold."""

    def __init__(self) -> None:
        self.is_open = True
        self.variables: dict[str, SymInt] = {}

    def variable(self, name: str, hint: int) -> SymInt:
        return self.variables.setdefault(name, SymInt(sizes.variable(name), hint, self))


_CLOSED = Guards()
_CLOSED.is_open = False


@functools.lru_cache(1 << 14)
def _apply(function: Callable[[Any, Any], Any], left: Extent, right: Extent) -> Any:
    """A model's layers repeat the same arithmetic."""
    return function(left, right)


def _combine(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    hint = function(hint_of(left), hint_of(right))
    for side in (left, right):
        if type(side) is SymInt and (guards := side.guards).is_open:
            size = _apply(function, size_of(left, guards), size_of(right, guards))
            return SymInt(size, int(hint), guards) if type(size) is Size else size
    return hint


def _arithmetic(function: Callable[[Any, Any], Any], *, is_symbolic: bool = True) -> tuple[Any, Any]:
    def forward(self: SymInt, other: Any) -> Any:
        if is_symbolic and isinstance(other, numbers.Integral):
            return _combine(function, self, other)
        return function(int(self), other)

    def reflected(self: SymInt, other: Any) -> Any:
        if is_symbolic and isinstance(other, numbers.Integral):
            return _combine(function, other, self)
        return function(other, int(self))

    return forward, reflected


def _comparison(function: Callable[[Any, Any], bool], gap: Callable[[Any, Any], Any] | None = None) -> Any:
    """`gap` is at least 0 just where an ordering holds."""

    def compare(self: SymInt, other: Any) -> bool:
        if not isinstance(other, numbers.Integral):
            return function(int(self), other) if isinstance(other, numbers.Number) else NotImplemented
        holds = bool(function(self.hint, hint_of(other)))
        if type(difference := (gap or operator.sub)(self, other)) is SymInt:
            if gap:
                difference.guards.append(Guard(">=", (difference if holds else -1 - difference).size))
            else:
                difference.guards.append(Guard("!=" if difference.hint else "==", difference.size))
        return holds

    return compare


class SymInt:
    """A size's expression, and its `hint`: the value that it has in the call that is being traced.

    Sums, products, quotients and remainders stay symbolic. A comparison gives the hint's answer and adds a
    guard. Whatever needs the very number pins it, with a guard that it stays the same.
    """

    __slots__ = ("guards", "hint", "size")
    __array_ufunc__ = None
    # Code that asks for an int must not take another path than it does for a real one.
    __class__ = property(lambda self: int)

    def __init__(self, size: Any, hint: int, guards: Guards) -> None:
        self.size, self.hint, self.guards = size, hint, guards

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, is_symbolic=False)
    __pow__, __rpow__ = _arithmetic(operator.pow, is_symbolic=False)
    __lshift__, __rlshift__ = _arithmetic(operator.lshift, is_symbolic=False)
    __rshift__, __rrshift__ = _arithmetic(operator.rshift, is_symbolic=False)
    __and__, __rand__ = _arithmetic(operator.and_, is_symbolic=False)
    __or__, __ror__ = _arithmetic(operator.or_, is_symbolic=False)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __ge__, __gt__ = _comparison(operator.ge, operator.sub), _comparison(operator.gt, lambda a, b: a - b - 1)
    __le__ = _comparison(operator.le, lambda a, b: b - a)
    __lt__ = _comparison(operator.lt, lambda a, b: b - a - 1)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        self == self.hint  # noqa: B015
        return self.hint

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        """A cache may hand this object to another trace, so it becomes a constant."""
        self.size, self.guards = int(self), _CLOSED
        return hash(self.hint)

    def __repr__(self) -> str:
        return repr(self.hint)

    def __format__(self, spec: str) -> str:
        return format(self.hint, spec)

    def require_within(self, low: int, high: int) -> None:
        if not low <= self <= high:
            raise ValueError(f"{self} is not from {low} to {high}")

    def bit_length(self) -> int:
        bits = self.hint.bit_length()
        return bits if 1 << bits >> 1 <= self < 1 << bits else int(self).bit_length()


def unpin(values: Iterable[Any]) -> None:
    """Takes back the latest guards, if they came of NumPy's reading these as a shape."""
    for value in reversed(list(values)):
        if type(value) is SymInt and value.guards[-1:] == [Guard("==", value.size - value.hint)]:
            value.guards.pop()


def hint_of(value: Any) -> Any:
    return value.hint if type(value) is SymInt else value


def size_of(value: Any, guards: Guards) -> Extent:
    if type(value) is not SymInt:
        return operator.index(value)
    if type(value.size) is Size and value.guards is not guards:
        raise CaptureError("a size was kept from another trace")
    size: Extent = value.size
    return size


def index(value: Any) -> Any:
    """`operator.index`, but it pins nothing."""
    return value if type(value) is SymInt else operator.index(value)


def pinned(value: Any) -> Any:
    return int(value) if type(value) is SymInt else value


def minimum(a: Any, b: Any) -> Any:
    """Unlike `min`, it adds no guard."""
    return _combine(sizes.minimum, a, b)


def maximum(a: Any, b: Any) -> Any:
    return _combine(sizes.maximum, a, b)


def evaluate(size: Extent, values: Mapping[str, Any]) -> Any:
    """`sizes.evaluate`, where values may be `SymInt`s."""
    guards = next((x.guards for x in values.values() if type(x) is SymInt and x.guards.is_open), None)
    hint = sizes.evaluate(size, {name: hint_of(x) for name, x in values.items()})
    if guards is None:
        return hint
    result = sizes.evaluate(size, {name: size_of(x, guards) for name, x in values.items()})
    return SymInt(result, hint, guards) if type(result) is Size else result


def power_of_two_in(size: int, largest: int) -> int:
    """`math.gcd` with a power of two."""
    while size % largest:
        largest //= 2
    return largest


def rounded_up(count: int) -> int:
    """A count with its three leading bits, for a search whose answer should serve the nearby counts too."""
    step = 1 << max(0, (count - 1).bit_length() - 3)
    return int(-(-count // step)) * step
