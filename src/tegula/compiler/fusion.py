"""Decides which tiles are stored. Every other one is fused: computed inside the loop that consumes it."""

from __future__ import annotations

import abc
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from tegula.compiler import ir
from tegula.compiler.ir import Block, Op, Value

Reader = Op | Block
"""An op that runs where it stands, or a block as it yields."""

_REINDEXING = ir.SHAPE_OPS | {"insert", "cat"}


class Thresholds(NamedTuple):
    shared: int
    """The cost from which a value that is computed at several indices is stored."""
    repeated: int
    """The same, for one that a loop or a broadcast computes again and again."""
    depth: int
    """The longest chain of fused ops."""
    copies: int
    """The most copies of one value's code."""


class FusionPlan(abc.ABC):
    """A back end gives the ops that it can fuse, and their costs. It then finds memory for `stored`."""

    fusable: frozenset[str]
    thresholds: Thresholds
    reload_cost: int

    def __init__(self, kernel: ir.KernelIR, *blocks: Block) -> None:
        self.kernel, self.owners = kernel, ir.owners(kernel)
        self.ops = [op for block in blocks for op in block.walk()]
        self.time: dict[Reader, int] = {}
        self.blocks: dict[Reader, Block] = {}
        self.users: dict[Value, list[Reader]] = defaultdict(list)
        for block in blocks:
            self._number(block)
        self.stored = {value for op in self.ops for value in self.must_store(op)}
        self._store_costly_values()

    @abc.abstractmethod
    def is_tile(self, value: Value) -> bool:
        """Any other value is a scalar, which is computed once, where it stands."""

    @abc.abstractmethod
    def must_store(self, op: Op) -> list[Value]:
        """What `op` needs in memory, whatever that costs."""

    @abc.abstractmethod
    def own_cost(self, value: Value) -> int: ...

    def is_reused(self, value: Value, user: Op) -> bool:
        """Whether `user` reads each element of `value` many times."""
        return user.kind == "broadcast"

    def inputs(self, reader: Reader) -> list[Value]:
        return list(filter(self.is_tile, reader.operands if isinstance(reader, Op) else reader.results))

    def is_fused(self, value: Value) -> bool:
        return self.is_tile(value) and value not in self.stored

    def fuses(self, reader: Reader) -> bool:
        return isinstance(reader, Op) and reader.kind in self.fusable and self.is_fused(reader.result)

    def cost(self, value: Value) -> int:
        """That of computing `value`, with all that is fused into it."""
        total, pending, seen = 0, [value], {value}
        while pending:
            value = pending.pop()
            fresh = set(filter(self.is_tile, value.operands)) - seen
            total += self.own_cost(value) + self.reload_cost * len(fresh & self.stored)
            seen |= fresh
            pending += fresh - self.stored
        return total

    def enclosing_loop(self, value: Value, reader: Reader) -> Block | None:
        """The body of the outermost loop that is around `reader` but not around `value`."""
        found = None
        for block in self.blocks[reader].ancestry():
            if block is value.block:
                break
            found = block if block in self.owners and self.owners[block].kind in ir.LOOPS else found
        return found

    def last_read(self, value: Value, reader: Reader) -> int:
        """The time until which `reader` needs `value`."""
        return self.time[self.enclosing_loop(value, reader) or reader]

    def _number(self, block: Block) -> None:
        readers: list[Reader] = [*block.ops, block]
        for reader in readers:
            self.time[reader], self.blocks[reader] = len(self.time), block
            for value in self.inputs(reader):
                self.users[value].append(reader)
            for region in reader.regions if isinstance(reader, Op) else ():
                self._number(region)

    def _store_costly_values(self) -> None:
        candidates, limits = [op.result for op in self.ops if self.fuses(op)], self.thresholds
        depths: dict[Value, int] = {}
        for value in candidates:
            depths[value] = 1 + max((depths.get(x, 0) for x in value.operands if self.is_fused(x)), default=0)
            if depths[value] > limits.depth:
                self.stored.add(value)
        # A copy is one distinct index at which a fused value is computed.
        copies: dict[Value, set[Hashable]] = defaultdict(set)
        repeated: set[Value] = set()
        optional: dict[Value, int] = {}
        for value in filter(self.is_fused, reversed(candidates)):
            for user in self.users[value]:
                if isinstance(user, Op) and self.fuses(user):
                    copies[value] |= {
                        (user, x) if user.kind in _REINDEXING else x for x in copies[user.result]
                    }
                    repeated.update([value] * (user.result in repeated))
                else:
                    copies[value].add(user)
                if self.enclosing_loop(value, user) or (isinstance(user, Op) and self.is_reused(value, user)):
                    repeated.add(value)
            is_shared = value in repeated or len(copies[value]) > 1
            threshold = limits.repeated if value in repeated else limits.shared
            if len(copies[value]) > limits.copies:
                self.stored.add(value)
            elif is_shared and value.kind not in ir.SHAPE_OPS and self.cost(value) >= threshold:
                self.stored.add(value)
                optional[value] = threshold
        # Storing an operand may have made its users cheap again.
        for value in reversed(optional):
            if self.cost(value) < optional[value]:
                self.stored.discard(value)
