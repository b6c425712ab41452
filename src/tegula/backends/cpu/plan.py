"""Decides which tiles get memory, and which can take over the memory of an operand.

Every other tile is fused: it is computed vector by vector inside the loop that consumes it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from tegula.compiler import ir, semantics
from tegula.compiler.ir import Block, Op, Value

READS_MEMORY = ("load", "gather")
FUSABLE = ir.SHAPE_OPS | semantics.ELEMENTWISE | {*READS_MEMORY, "const", "iota", "lookup", "repack"}

_FREE = ir.SHAPE_OPS | {"const", "iota", "bitcast", "repack"}
_COSTS = {"div": 6, "sqrt": 6, "floordiv": 8, "ceildiv": 8, "mod": 8, "gather": 3}
_COSTS |= dict.fromkeys(semantics.TRANSCENDENTALS, 16)
# Costs, in vector instructions, above which a store and a load are cheaper than computing again.
_WORTH_SHARING = 7
_WORTH_SHARING_IF_REPEATED = 4
_LONGEST_FUSED_CHAIN = 80

Reader = Op | Block
"""An op that runs loops where it stands, or a block as it yields."""


class Read(NamedTuple):
    reader: Reader
    pointwise: bool
    """Whether each element is read only to make the reader's element at the same index."""


def _tiles(values: tuple[Value, ...] | list[Value]) -> list[Value]:
    return [value for value in values if value.shape]


class StoragePlan:
    def __init__(self, kernel: ir.Kernel) -> None:
        self._kernel = kernel
        self._ops = list(kernel.walk())
        self._owners = {region: op for op in self._ops for region in op.regions}
        self._time: dict[Reader, int] = {}
        self._homes: dict[Reader, Block] = {}
        self._users: dict[Value, list[Reader]] = defaultdict(list)
        for block in (kernel.entry, kernel.guard, kernel.body):
            self._number(block)
        self.stored = self._always_stored()
        self._store_costly_values()
        self._store_endangered_loads()
        self.takes_over: dict[Value, Value] = {}
        self._share_memory()

    def _number(self, block: Block) -> None:
        readers: list[Reader] = [*block.ops, block]
        for reader in readers:
            self._time[reader], self._homes[reader] = len(self._time), block
            for value in _tiles(reader.operands if isinstance(reader, Op) else reader.results):
                self._users[value].append(reader)
            for region in reader.regions if isinstance(reader, Op) else ():
                self._number(region)

    def _always_stored(self) -> set[Value]:
        stored: set[Value] = set()
        for op in self._ops:
            splits_elements = op.kind == "repack" and op.result.size > op.operands[0].size
            if op.kind not in FUSABLE or splits_elements:
                stored.update(_tiles(op.results))
            if op.kind in ir.LOOPS:
                body = op.regions[0]
                stored.update(value for value in _tiles(body.params + body.results) if value.block is body)
            elif op.kind == "reshape" and _has_ragged_rows(op):
                stored.add(op.operands[0])
            elif op.kind == "mma" and op.result.dtype.is_float:
                stored.update(self._worth_preparing(op))
        return stored

    def _worth_preparing(self, mma: Op) -> Iterator[Value]:
        """Operands from outside the loop, which the product would convert or repack in every turn."""
        for side, operand in enumerate(mma.operands[:2]):
            source = operand
            while source.kind in ir.SHAPE_OPS:
                source = source.operands[0]
            if self._enclosing_loop(operand, mma) and (side == 1 or source.kind != "load"):
                yield operand

    def fuses(self, reader: Reader) -> bool:
        return isinstance(reader, Op) and reader.kind in FUSABLE and self.is_fused(reader.result)

    def is_fused(self, value: Value) -> bool:
        return bool(value.shape) and value not in self.stored

    def cost(self, value: Value) -> int:
        """Vector instructions for one vector of `value`, with all that is fused into it."""
        total, pending, seen = 0, [value], {value}
        while pending:
            value = pending.pop()
            total += _own_cost(value)
            for operand in set(_tiles(value.operands)) - seen:
                seen.add(operand)
                if operand in self.stored:
                    total += 1
                else:
                    pending.append(operand)
        return total

    def _store_costly_values(self) -> None:
        candidates = [op.result for op in self._ops if self.fuses(op)]
        depths: dict[Value, int] = {}
        for value in candidates:
            depths[value] = 1 + max((depths.get(x, 0) for x in value.operands if self.is_fused(x)), default=0)
            if depths[value] > _LONGEST_FUSED_CHAIN:
                self.stored.add(value)
        # A context is one distinct index at which a fused value is computed.
        contexts: dict[Value, set[Any]] = {}
        repeated: set[Value] = set()
        thresholds: dict[Value, int] = {}
        for value in reversed(candidates):
            contexts[value] = set()
            for user in self._users[value]:
                if isinstance(user, Op) and self.fuses(user):
                    inherited = contexts[user.result]
                    contexts[value] |= (
                        {(user, each) for each in inherited} if user.kind in ir.SHAPE_OPS else inherited
                    )
                else:
                    contexts[value].add(user)
                is_spread = isinstance(user, Op) and (
                    user.kind == "broadcast" or not repeated.isdisjoint(user.results)
                )
                if is_spread or self._enclosing_loop(value, user):
                    repeated.add(value)
            if value in self.stored or not (value in repeated or len(contexts[value]) > 1):
                continue
            threshold = _WORTH_SHARING_IF_REPEATED if value in repeated else _WORTH_SHARING
            is_view = value.kind in ir.SHAPE_OPS
            if (self.cost(value) >= threshold and not is_view) or len(contexts[value]) > 32:
                self.stored.add(value)
                thresholds[value] = threshold if len(contexts[value]) <= 32 else 0
            if value in self.stored:
                repeated.discard(value)
        # Storing an operand may have made its users cheap again.
        for value in candidates:
            if value in thresholds and self.cost(value) < thresholds[value]:
                self.stored.discard(value)

    def _enclosing_loop(self, value: Value, reader: Reader) -> Block | None:
        """The body of the outermost loop that is around `reader` but not around `value`."""
        found = None
        for block in self._homes[reader].ancestry():
            if block is value.block:
                break
            found = block if block in self._owners and self._owners[block].kind in ir.LOOPS else found
        return found

    def _reads(self, value: Value) -> set[Read]:
        found, pending, seen = set(), [(value, True)], set()
        while pending:
            item = pending.pop()
            if item in seen:
                continue
            seen.add(item)
            for user in self._users[item[0]]:
                pointwise = item[1] and _reads_pointwise(user, item[0])
                if isinstance(user, Op) and self.fuses(user):
                    pending.append((user.result, pointwise))
                else:
                    found.add(Read(user, pointwise))
        return found

    def _last_moment(self, value: Value, reader: Reader) -> int:
        return self._time[self._enclosing_loop(value, reader) or reader]

    def _store_endangered_loads(self) -> None:
        """A load must happen before a write that may change what it sees."""
        writes = [op for op in self._ops if op.kind in ir.WRITES or op.kind == "fence"]
        for load in reversed(self._ops):
            if load.kind in READS_MEMORY and self.fuses(load):
                threats = [
                    write
                    for write in writes
                    if self._time[write] > self._time[load] and self._may_alias(load, write)
                ]
                if threats and any(self._endangers(load, threats, read) for read in self._reads(load.result)):
                    self.stored.add(load.result)

    def _may_alias(self, load: Op, write: Op) -> bool:
        if write.kind == "fence" or self._kernel.overlapping:
            return True
        left, right = load.operands[0], write.operands[0]
        parameters = self._kernel.entry.params
        return left is right or left not in parameters or right not in parameters

    def _endangers(self, load: Op, writes: list[Op], read: Read) -> bool:
        last = self._last_moment(load.result, read.reader)
        for write in writes:
            is_update = write.kind == "store" and load.operands == write.operands[:-1] and read.pointwise
            if self._time[write] < last or (self._time[write] == last and not is_update):
                return True
        return False

    def _share_memory(self) -> None:
        for value in sorted(self.stored, key=self._birth):
            reads = self._reads(value)
            if not reads:
                continue
            last = max(reads, key=lambda read: self._last_moment(value, read.reader)).reader
            if not isinstance(last, Op) or self._homes[last] is not value.block:
                continue
            if all(read.pointwise for read in reads if read.reader is last):
                for heir in self._heirs(last, value):
                    # The first claim is the oldest, so a loop's variable keeps its own memory.
                    if heir.type == value.type and heir in self.stored:
                        self.takes_over.setdefault(heir, value)

    def _birth(self, value: Value) -> tuple[bool, int]:
        if value.op is None:
            return False, self._time[self._owners[value.block]]
        return True, self._time[value.op]

    def _heirs(self, reader: Op, value: Value) -> Iterator[Value]:
        if reader.kind in ir.LOOPS and self._users[value].count(reader) == 1:
            alone = all(user is reader or not self.fuses(user) for user in self._users[value])
            yield from (row.param for row in ir.carried(reader) if row.initial is value and alone)
        elif len(reader.results) == 1 and not reader.regions:
            yield reader.result


def _reads_pointwise(reader: Reader, value: Value) -> bool:
    if not isinstance(reader, Op):
        return False
    if reader.kind in ("mma", "mma_scaled", "insert"):
        updated = 0 if reader.kind == "insert" else 2
        return all(operand is not value for place, operand in enumerate(reader.operands) if place != updated)
    return reader.kind in semantics.ELEMENTWISE or reader.kind in ir.LOOPS or reader.kind == "store"


def _own_cost(value: Value) -> int:
    if value.kind == "load" and value.op is not None:
        strides = ir.Window.of(value.op).strides
        return 1 if value.size == 1 or any(stride.constant == 1 for stride in strides) else 8
    return 0 if value.kind in _FREE or _is_constant(value) else _COSTS.get(value.kind, 1)


def _is_constant(value: Value, depth: int = 4) -> bool:
    """Whether LLVM can fold the value wherever the index is fixed, as with the shifts of bit fields."""
    if value.kind in ("const", "iota"):
        return True
    is_simple = value.kind in ir.SHAPE_OPS or value.kind in ("cast", "mul", "add")
    return depth > 0 and is_simple and all(_is_constant(operand, depth - 1) for operand in value.operands)


def _has_ragged_rows(reshape: Op) -> bool:
    """Whether a vector of the result could straddle rows of the source at varying places."""
    rows = [
        [size for size in value.shape if size > 1][-1:] for value in (reshape.operands[0], reshape.result)
    ]
    if not rows[0] or rows[0] == rows[1]:
        return False
    length = rows[0][0]
    return length % 8 != 0 and length & (length - 1) != 0
