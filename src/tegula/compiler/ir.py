"""The tile IR: typed SSA with structured control flow. Scalars are tiles of shape ().

Memory is flat and addressed in elements. A *window* is the operands
`memory, offset, *strides, *rooms`: tile element `i` lives at `offset + i . strides` and
exists only where `i < rooms` on every axis. All three are int64 scalars.

    const                               value: a NumPy array of the result's shape
    iota                                0, 1, 2, ...
    bid, num_blocks                     axis
    <elementwise>  a, b, ...            see `semantics.ELEMENTWISE`; operands share one shape
    lookup         table, codes         table[codes % 16]
    broadcast      a                    from a scalar, or along axes of size 1
    reshape        a
    permute        a                    axes
    extract        a, *places          places count whole parts
    insert         a, part, *places
    cat            *parts               axis
    materialize    a                    the same elements, computed once and here
    repack         a                    the same bytes as elements of another size
    reduce, scan   *tiles, *identities  axis, reverse; the region combines (*earlier, *later)
    mma            x, y, acc            acc + x @ y, all of rank 2 or all of rank 3
    mma_scaled     x, y, acc, x_scale, y_scale      integers, scaled by groups along K
    memory_at      memories, index      one array of a list
    load           window               padding
    store          window, tile
    prefetch       window               shape; a hint that never faults
    gather         memory, offsets, mask, padding
    scatter        memory, offsets, mask, tile
    atomic         memory, offsets, mask, *updates  update; gives the old values
    fence                               no access moves across it
    check          ok, *details         site; stops the launch unless `ok`
    check_index    index, limit         site; `passes.checks` turns it into `check`
    check_divisor  divisor, quotient    `passes.division` turns it into `check`
    assume         ok, *details         site; a check that only the interpreter makes
    print          *tiles               site
    if             condition            two regions
    for            start, stop, step, *carried      the region takes (index, *carried)
    while          go, *carried         the region takes (*carried) and gives (go, *carried)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tegula.compiler.dtypes import DType
from tegula.compiler.errors import Location, TileError
from tegula.compiler.semantics import ELEMENTWISE

Shape = tuple[int, ...]

GRID_RANK = 6
SHAPE_OPS = frozenset({"broadcast", "reshape", "permute", "extract"})
WRITES = frozenset({"store", "scatter", "atomic"})
EFFECTS = WRITES | {"prefetch", "fence", "check", "check_index", "assume", "print"}
LOOPS = frozenset({"for", "while"})
PURE = SHAPE_OPS.union(
    ELEMENTWISE, ("const", "iota", "bid", "num_blocks", "lookup", "insert", "cat", "materialize", "repack")
)


class Type(NamedTuple):
    dtype: DType
    shape: Shape = ()
    is_memory: bool = False

    def __str__(self) -> str:
        if self.is_memory:
            return f"*{self.dtype}"
        return f"{self.dtype}{list(self.shape)}" if self.shape else str(self.dtype)


@dataclass(eq=False, slots=True, repr=False)
class Value:
    type: Type
    block: Block
    op: Op | None = None

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def size(self) -> int:
        return math.prod(self.type.shape)

    @property
    def kind(self) -> str:
        return "param" if self.op is None else self.op.kind

    @property
    def operands(self) -> tuple[Value, ...]:
        return () if self.op is None else self.op.operands

    @property
    def attrs(self) -> dict[str, Any]:
        return {} if self.op is None else self.op.attrs

    @property
    def constant(self) -> Any:
        """The Python number that every element is known to equal, or None."""
        if self.kind == "broadcast":
            return self.operands[0].constant
        return self.attrs["value"].item() if self.kind == "const" and not self.shape else None


@dataclass(eq=False, slots=True, repr=False)
class Op:
    kind: str
    operands: tuple[Value, ...]
    attrs: dict[str, Any]
    location: Location | None
    regions: tuple[Block, ...] = ()
    results: tuple[Value, ...] = ()

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    @property
    def is_pure_scalar(self) -> bool:
        return self.kind in PURE and not any(value.shape for value in (*self.operands, *self.results))


@dataclass(eq=False, slots=True, repr=False)
class Block:
    parent: Block | None = None
    params: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    def add_param(self, type: Type) -> Value:
        self.params.append(Value(type, self))
        return self.params[-1]

    def ancestry(self) -> Iterator[Block]:
        """This block, then those around it."""
        block: Block | None = self
        while block is not None:
            yield block
            block = block.parent

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()


@dataclass(frozen=True, eq=False)
class CheckSite:
    """What to raise when a check fails. It is no part of the compiled code."""

    error: type[TileError]
    describe: Callable[..., str]
    """Makes the message from the check's details."""
    location: Location | None
    role: str = "bounds"
    """`bounds`, `division`, `precondition` or `assertion`."""

    def failure(self, details: Sequence[int]) -> TileError:
        return self.error(self.describe(*details), self.location)


@dataclass(eq=False)
class Kernel:
    """`guard` runs once a launch and `body` once a block; both see the parameters of `entry`."""

    name: str
    entry: Block
    guard: Block
    body: Block
    overlapping: bool = False
    """Whether different memory parameters may share bytes."""

    def walk(self) -> Iterator[Op]:
        for block in (self.entry, self.guard, self.body):
            yield from block.walk()

    def sites(self) -> list[Op]:
        """The ops that call back to the host, in the order in which compiled code numbers them."""
        return [op for op in self.walk() if op.kind in ("check", "print")]


class Window(NamedTuple):
    memory: Value
    offset: Value
    strides: tuple[Value, ...]
    rooms: tuple[Value, ...]

    @classmethod
    def of(cls, op: Op) -> Window:
        memory, offset, *rest = op.operands[:-1] if op.kind == "store" else op.operands
        rank = len(rest) // 2
        return cls(memory, offset, tuple(rest[:rank]), tuple(rest[rank:]))

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.memory, self.offset, *self.strides, *self.rooms)


class Carried(NamedTuple):
    """One variable of a loop: before it, at the top of a turn, at the end of a turn, after it."""

    initial: Value
    param: Value
    following: Value
    result: Value


def carried(loop: Op) -> list[Carried]:
    count = len(loop.results)
    body = loop.regions[0]
    columns = (loop.operands, body.params, body.results, loop.results)
    return [Carried(*row) for row in zip(*(c[len(c) - count :] for c in columns), strict=True)]
