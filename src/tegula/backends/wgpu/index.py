"""Places in a tile, as sums whose bounds are known, so that most reshapes need no division."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tegula.backends.wgpu.code import ShaderWriter
from tegula.compiler.ir import Shape


class _Part(NamedTuple):
    name: str
    bound: int
    """The name stands for a number below this."""
    factor: int


@dataclass(frozen=True)
class Coordinate:
    parts: tuple[_Part, ...] = ()

    @classmethod
    def below(cls, count: int, name: str) -> Coordinate:
        return cls((_Part(name, count, 1),) if count > 1 and name != "0u" else ())

    @classmethod
    def at(cls, number: int) -> Coordinate:
        return cls((_Part("1u", 2, number),) if number else ())

    @property
    def most(self) -> int:
        return sum((part.bound - 1) * part.factor for part in self.parts)

    def __str__(self) -> str:
        texts = [part.name if part.factor == 1 else f"{part.name} * {part.factor}u" for part in self.parts]
        text = " + ".join(texts) or "0u"
        return text if text.isalnum() else f"({text})"

    def __add__(self, other: Coordinate) -> Coordinate:
        return Coordinate(self.parts + other.parts)

    def __mul__(self, factor: int) -> Coordinate:
        return Coordinate(tuple(part._replace(factor=part.factor * factor) for part in self.parts))

    def within(self, code: ShaderWriter, count: int) -> Coordinate:
        """The same place, where a test has shown it to be below `count`."""
        return self if self.most < count else Coordinate.below(count, code.let(str(self)))

    def test(self, limit: int | str) -> str:
        """The condition that it is below `limit`, or nothing if it always is."""
        if isinstance(limit, str):
            return f"{self} < {limit}"
        return f"{self} < {limit}u" if self.most >= limit else ""

    def divided(self, code: ShaderWriter, divisor: int) -> tuple[Coordinate, Coordinate]:
        whole = Coordinate(
            tuple(p._replace(factor=p.factor // divisor) for p in self.parts if not p.factor % divisor)
        )
        rest = Coordinate(tuple(part for part in self.parts if part.factor % divisor))
        if rest.most < divisor:
            return whole, rest
        quotient = Coordinate.below(rest.most // divisor + 1, code.let(f"{rest} / {divisor}u"))
        return whole + quotient, Coordinate.below(divisor, code.let(f"{rest} % {divisor}u"))


Index = tuple[Coordinate, ...]


def flattened(index: Sequence[Coordinate], shape: Shape) -> Coordinate:
    return sum((place * math.prod(shape[axis + 1 :]) for axis, place in enumerate(index)), Coordinate())


def unflattened(code: ShaderWriter, flat: Coordinate, shape: Shape) -> Index:
    places = []
    for size in reversed(shape):
        flat, place = flat.divided(code, size)
        places.append(place)
    return tuple(reversed(places))
