"""What fusion costs on a CPU, which loads cannot wait, and which tiles take over an operand's memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tegula.backends.cpu.masks import MaskExtents
from tegula.backends.cpu.padding import padded_reductions
from tegula.compiler import effects, ir, semantics
from tegula.compiler.demand import Demand
from tegula.compiler.fusion import FusionPlan, Reader, Thresholds
from tegula.compiler.ir import Block, Op, Value

FUSABLE = ir.SHAPE_OPS | semantics.ELEMENTWISE | ir.READS | {"const", "iota", "lookup", "repack"}

# Costs are vector instructions for one vector of the result.
_FREE = ir.SHAPE_OPS | {"const", "iota", "bitcast", "repack"}
_COSTS = {"div": 6, "sqrt": 6, "floordiv": 8, "ceildiv": 8, "mod": 8, "gather": 3}
_COSTS |= dict.fromkeys(semantics.TRANSCENDENTALS, 16)


class Read(NamedTuple):
    reader: Reader
    pointwise: bool
    """Whether each element is read only to make the reader's element at the same index."""


class StoragePlan(FusionPlan):
    fusable, thresholds, reload_cost = FUSABLE, Thresholds(shared=7, repeated=4, depth=80, copies=32), 1

    def __init__(self, kernel: ir.KernelIR) -> None:
        super().__init__(kernel, kernel.entry, kernel.guard, kernel.body)
        self._store_endangered_loads()
        self.written = effects.written_memory(kernel)
        self.takes_over: dict[Value, Value] = {}
        self._share_memory()
        self.paddings = padded_reductions(self, overwritten=set(self.takes_over.values()))
        self.masks = MaskExtents(self)
        stops = {op: padding.extents for op, padding in self.paddings.items()}
        self.demand = Demand(kernel, stops, self.masks.of_scatters)

    def is_tile(self, value: Value) -> bool:
        return bool(value.shape)

    def must_store(self, op: Op) -> list[Value]:
        splits_elements = op.kind == "repack" and op.result.size > op.source.size
        values = list(op.results) if op.kind not in FUSABLE or splits_elements else []
        if op.kind in ir.LOOPS:
            body = op.regions[0]
            values += [value for value in body.params + body.results if value.block is body]
        elif op.kind == "if":
            updates = [at for at, result in enumerate(op.results) if _passed_through(result)]
            values += [
                arm.results[at] for arm in op.regions for at in updates if arm.results[at].block is arm
            ]
        elif op.kind == "reshape" and _has_ragged_rows(op):
            values.append(op.source)
        elif op.kind == "mma" and op.result.dtype.is_float:
            # The product would convert or repack these in every iteration.
            prepared = [op.y] if ir.without_shape_ops(op.x).kind == "load" else [op.x, op.y]
            values += [operand for operand in prepared if self.enclosing_loop(operand, op)]
        return list(filter(self.is_tile, values))

    def own_cost(self, value: Value) -> int:
        if value.kind == "load":
            return 1 if value.size == 1 or any(stride.constant == 1 for stride in value.strides) else 8
        return 0 if value.kind in _FREE or _is_constant(value) else _COSTS.get(value.kind, 1)

    def _reads(self, value: Value) -> set[Read]:
        found, pending, seen = set(), [(value, True)], set()
        while pending:
            item = pending.pop()
            if item in seen:
                continue
            seen.add(item)
            for user in self.users[item[0]]:
                pointwise = item[1] and _reads_pointwise(user, item[0])
                if isinstance(user, Op) and self.fuses(user):
                    pending.append((user.result, pointwise))
                else:
                    found.add(Read(user, pointwise))
        return found

    def _store_endangered_loads(self) -> None:
        """A load must happen before a write that may change what it sees."""
        writes = [op for op in self.ops if op.kind in ir.WRITES or op.kind == "fence"]
        for load in reversed(self.ops):
            if load.kind in ir.READS and self.fuses(load):
                threats = [
                    write
                    for write in writes
                    if self.time[write] > self.time[load] and self._may_alias(load, write)
                ]
                if threats and any(self._endangers(load, threats, read) for read in self._reads(load.result)):
                    self.stored.add(load.result)

    def _may_alias(self, load: Op, write: Op) -> bool:
        if write.kind == "fence" or self.kernel.overlapping:
            return True
        left, right = load.memory, write.memory
        parameters = self.kernel.entry.params
        return left is right or left not in parameters or right not in parameters

    def _endangers(self, load: Op, writes: list[Op], read: Read) -> bool:
        last = self.last_read(load.result, read.reader)
        for write in writes:
            is_update = (
                write.kind == "store" and (*load.operands, write.tile) == write.operands and read.pointwise
            )
            if self.time[write] < last or (self.time[write] == last and not is_update):
                return True
        return False

    def _share_memory(self) -> None:
        params = (param for op in self.ops for region in op.regions for param in region.params)
        results = (result for op in self.ops for result in op.results)
        for value in filter(self.stored.__contains__, (*params, *results)):
            self._hand_over(value, self._reads(value), value.block)

    def _hand_over(self, value: Value, reads: set[Read], block: Block) -> None:
        """Finds a value's heir in a block after which nothing reads it."""
        reads = {read for read in reads if block in self.blocks[read.reader].ancestry()}
        if not reads:
            return
        last = max(reads, key=lambda read: self.last_read(value, read.reader)).reader
        inner = next((each for each in self.blocks[last].ancestry() if each.parent is block), None)
        if inner is not None:
            self._hand_over_in_branch(value, reads, self.owners[inner])
        elif isinstance(last, Op) and all(read.pointwise for read in reads if read.reader is last):
            for heir in self._heirs(last, value):
                # The first claim is the oldest, so a loop's variable keeps its own memory.
                if heir.type == value.type and heir in self.stored:
                    self.takes_over.setdefault(heir, value)

    def _hand_over_in_branch(self, value: Value, reads: set[Read], op: Op) -> None:
        """An arm that passes a tile through then does nothing, and the other may update it in place."""
        heirs = [result for result in op.results if value in _passed_through(result)]
        fused = (user.result for user in self.users[value] if isinstance(user, Op) and self.fuses(user))
        # A result that is computed from it as the arm ends could find it half overwritten.
        if not heirs or any(read.reader in op.regions for each in fused for read in self._reads(each)):
            return
        if self.takes_over.setdefault(heirs[0], value) is value:
            for arm in op.regions:
                self._hand_over(value, reads, arm)

    def _heirs(self, reader: Op, value: Value) -> Iterator[Value]:
        if reader.kind in ir.LOOPS and self.users[value].count(reader) == 1:
            alone = all(user is reader or not self.fuses(user) for user in self.users[value])
            yield from (row.param for row in ir.carried(reader) if row.initial is value and alone)
        elif len(reader.results) == 1 and not reader.regions:
            yield reader.result


def _passed_through(result: Value) -> set[Value]:
    """The tiles from before a branch that some path gives unchanged as this result."""
    if result.op is None or result.kind != "if" or not result.shape:
        return set()
    place, found = result.op.results.index(result), set[Value]()
    for arm in result.op.regions:
        given = arm.results[place]
        found |= {x for x in (given, *_passed_through(given)) if x.block in result.block.ancestry()}
    return found


def _reads_pointwise(reader: Reader, value: Value) -> bool:
    if not isinstance(reader, Op):
        return False
    if reader.kind in ir.PRODUCTS:
        return value not in (reader.x, reader.y, *reader.scales)
    if reader.kind == "insert":
        return value is not reader.part
    return reader.kind in semantics.ELEMENTWISE or reader.kind in ir.LOOPS or reader.kind == "store"


def _is_constant(value: Value, depth: int = 4) -> bool:
    """Whether LLVM can fold the value wherever the index is fixed, as with the shifts of bit fields."""
    if value.kind in ("const", "iota"):
        return True
    is_simple = value.kind in ir.SHAPE_OPS or value.kind in ("cast", "mul", "add")
    return depth > 0 and is_simple and all(_is_constant(operand, depth - 1) for operand in value.operands)


def _has_ragged_rows(reshape: Op) -> bool:
    """Whether a vector of the result could straddle rows of the source at varying places."""
    rows = [[size for size in value.shape if size > 1][-1:] for value in (reshape.source, reshape.result)]
    if not rows[0] or rows[0] == rows[1]:
        return False
    length = rows[0][0]
    return length % 8 != 0 and length & (length - 1) != 0
