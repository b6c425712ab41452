"""Positions in a tile: a sum of loop counters, plus a fixed offset for each vector lane."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tegula.backends.cpu.emit import I64, U64, Function, Val
from tegula.compiler import ir

_ages = itertools.count()


@dataclass(frozen=True, eq=False)
class Var:
    """A run-time integer from 0 up to, but without, `bound`."""

    value: Val
    bound: int
    age: int = field(default_factory=lambda: next(_ages))


class UnevenLanes(Exception):
    """Which row a lane falls in would depend on a loop counter."""


class Index(NamedTuple):
    lanes: tuple[int, ...] = (0,)
    """One offset for each lane, or a single one for all."""
    terms: tuple[tuple[Var, int], ...] = ()

    @classmethod
    def of(cls, value: Val, bound: int) -> Index:
        return cls((0,), ((Var(value, bound), 1),))

    @property
    def is_uniform(self) -> bool:
        return len(self.lanes) == 1

    def plus(self, other: Index | int | Sequence[int]) -> Index:
        if not isinstance(other, Index):
            other = Index((other,) if isinstance(other, int) else tuple(other))
        count = max(len(self.lanes), len(other.lanes))
        terms = dict(self.terms)
        for var, factor in other.terms:
            terms[var] = terms.get(var, 0) + factor
        return _index([a + b for a, b in zip(self.offsets(count), other.offsets(count), strict=True)], terms)

    def times(self, factor: int) -> Index:
        return _index([lane * factor for lane in self.lanes], {var: own * factor for var, own in self.terms})

    def offsets(self, count: int) -> tuple[int, ...]:
        return self.lanes * count if self.is_uniform else self.lanes

    def picked(self, lanes: Sequence[int]) -> Index:
        return self if self.is_uniform else _index([self.lanes[lane] for lane in lanes], dict(self.terms))

    def base(self, code: Function, start: int = 0) -> Val:
        """`start` plus the part that all lanes share."""
        total = code.const(start)
        for var, factor in self.terms:
            total = var.value * factor + total
        return total

    def first(self, code: Function) -> Val:
        return self.base(code, self.lanes[0])

    def vector(self, code: Function) -> Val:
        return self.base(code) + code.const(self.lanes)

    def divided(self, divisor: int) -> tuple[Index, Index]:
        """The quotient and remainder, keeping lanes apart from counters."""
        whole = {var: factor // divisor for var, factor in self.terms if factor % divisor == 0}
        rest = {var: factor for var, factor in self.terms if factor % divisor}
        quotient = _index([lane // divisor for lane in self.lanes], whole)
        remainder = _index([lane % divisor for lane in self.lanes], rest)
        reach = sum((var.bound - 1) * factor for var, factor in rest.items())
        if reach + max(remainder.lanes) < divisor:
            return quotient, remainder
        grain = math.gcd(divisor, *rest.values())
        shared = min(remainder.lanes) // grain * grain
        if max(remainder.lanes) - shared >= grain:
            raise UnevenLanes
        steps = remainder.base(next(iter(rest)).value.code, shared).to(U64) / grain
        period = divisor // grain
        carry = Index.of((steps / period).to(I64), (reach + shared) // divisor + 1)
        within = Index.of((steps % period).to(I64), period).times(grain)
        return quotient.plus(carry), within.plus([lane - shared for lane in remainder.lanes])


def _index(lanes: list[int], terms: dict[Var, int]) -> Index:
    kept = tuple((var, factor) for var, factor in terms.items() if factor)
    return Index(tuple(lanes[:1] if min(lanes) == max(lanes) else lanes), kept)


Indices = tuple[Index, ...]
ZERO = Index()


def lane_count(indices: Sequence[Index]) -> int:
    return max((len(index.lanes) for index in indices), default=1)


def along(starts: Sequence[Index], axis: int, count: int) -> Indices:
    """`count` neighbours on one axis."""
    return tuple(start.plus(range(count)) if other == axis else start for other, start in enumerate(starts))


def box(starts: Sequence[Index], sizes: Sequence[int]) -> Indices:
    """Every element of a small box, in row-major order."""
    points = list(itertools.product(*map(range, sizes)))
    return tuple(start.plus([point[axis] for point in points]) for axis, start in enumerate(starts))


def reshaped(indices: Indices, shape: ir.Shape, source: ir.Shape) -> Indices:
    """Where the elements at `indices` of `shape` were before a reshape from `source`."""
    flat = ZERO
    for index, size in zip(indices, shape, strict=True):
        flat = flat.times(size).plus(index)
    found = []
    for axis in reversed(range(len(source))):
        is_outermost = math.prod(source[:axis]) == 1
        flat, index = (ZERO, flat) if is_outermost else flat.divided(source[axis])
        found.append(index)
    return tuple(reversed(found))


def source_indices(op: ir.Op, indices: Indices, places: Sequence[Index] = ()) -> Indices:
    """What an op reads of its tile operands for the elements at `indices` of its result."""
    if op.kind not in ir.SHAPE_OPS and op.kind != "repack":
        return indices
    source, shape = op.source.shape, op.result.shape
    match op.kind:
        case "broadcast":
            return tuple(index if size > 1 else ZERO for size, index in zip(source, indices, strict=False))
        case "permute":
            return tuple(indices[op.attrs["axes"].index(axis)] for axis in range(len(source)))
        case "reshape":
            return reshaped(indices, shape, source)
        case "extract":
            rows = zip(indices, places or [ZERO] * len(shape), shape, strict=True)
            return tuple(index.plus(place.times(size)) for index, place, size in rows)
    ratio, last = source[-1] // shape[-1], indices[-1].times(source[-1] // shape[-1])
    each = [lane for lane in range(lane_count(indices)) for _ in range(ratio)]
    *outer, last = (index.picked(each) for index in (*indices[:-1], last))
    return (*outer, last.plus([place % ratio for place in range(len(each))]))
