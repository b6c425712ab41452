"""Decides which tiles are kept, and where: in registers, in workgroup memory, or in the scratch buffer.

Every other tile is fused: each element is computed by the thread that needs it. A tile of one element is
a scalar, which every thread holds.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

from tegula.backends.wgpu import layout
from tegula.backends.wgpu.code import ShaderTarget
from tegula.backends.wgpu.layout import PRODUCTS
from tegula.backends.wgpu.terms import word_count
from tegula.compiler import effects, ir, semantics
from tegula.compiler.ir import Block, Op, Value

FUSABLE = ir.PURE | {"load", "gather"}
REGISTER_WORDS = 16
"""The most of one tile that a thread holds."""

_FREE = ir.SHAPE_OPS | {"const", "iota", "bitcast"}
_COSTS = {"div": 6, "sqrt": 6, "floordiv": 8, "ceildiv": 8, "mod": 8, "load": 3, "gather": 4}
_COSTS |= dict.fromkeys(semantics.TRANSCENDENTALS, 24)
_WORTH_KEEPING = 14
_LONGEST_FUSED_CHAIN = 48
_MOST_COPIES = 8

Reader = Op | Block
"""An op that runs where it stands, or a block as it yields."""
Source = tuple[Value, bool]
"""A kept tile, and whether each thread reads only its own elements of it."""


@dataclass(eq=False)
class Home:
    """The memory of a kept tile. It is in use from one time to another, both included."""

    value: Value
    first: int
    last: int
    space: Literal["registers", "workgroup", "scratch"] = "registers"
    start: int = 0

    @property
    def words(self) -> int:
        return self.value.size * word_count(self.value.dtype)


def _inputs(reader: Reader) -> list[Value]:
    return [x for x in (reader.operands if isinstance(reader, Op) else reader.results) if x.size > 1]


class ShaderPlan:
    def __init__(self, kernel: ir.Kernel, target: ShaderTarget) -> None:
        self._kernel = kernel
        self.threads = layout.thread_count(kernel, target.threads)
        self.written = effects.written_memory(kernel)
        self._ops = list(kernel.body.walk())
        self._owners = {region: op for op in self._ops for region in op.regions}
        self._time: dict[Reader, int] = {}
        self._blocks: dict[Reader, Block] = {}
        self._users: dict[Value, list[Reader]] = defaultdict(list)
        self._number(kernel.body)
        self._kept = {value for op in self._ops for value in self._always_kept(op)}
        self._keep_costly_values()
        self._keep_crossing_updates()
        self.homes = self._make_homes()
        self.stage_words = max((layout.stage_words(op, self.threads) for op in self._ops), default=0)
        self.workgroup_words, self.scratch_words = self._place_homes(target.workgroup_bytes // 4)

    def _number(self, block: Block) -> None:
        readers: list[Reader] = [*block.ops, block]
        for reader in readers:
            self._time[reader], self._blocks[reader] = len(self._time), block
            for value in _inputs(reader):
                self._users[value].append(reader)
            for region in reader.regions if isinstance(reader, Op) else ():
                self._number(region)

    def may_change(self, memory: Value) -> bool:
        is_written = not self.written.isdisjoint(effects.origins(self._kernel, memory))
        return is_written or (self._kernel.overlapping and bool(self.written))

    def _always_kept(self, op: Op) -> list[Value]:
        if op.kind in ("load", "gather"):
            # Even a scalar: if each thread loaded its own, they could disagree, and part ways at a barrier.
            return [op.result] if self.may_change(op.operands[0]) else []
        if op.kind in ir.LOOPS or op.kind == "if":
            return [value for value in (*op.results, *op.regions[0].params) if value.size > 1]
        if op.kind == "materialize":
            return [op.result] if op.result.size > 1 else []
        if op.kind == "reduce" and op.results[0].size == 1:
            return []
        return [] if op.kind in FUSABLE or op.kind == "memory_at" else list(op.results)

    def _is_fused(self, value: Value) -> bool:
        return value.size > 1 and value not in self._kept

    def _fuses(self, reader: Reader) -> bool:
        return isinstance(reader, Op) and reader.kind in FUSABLE and self._is_fused(reader.result)

    def _cost(self, value: Value) -> int:
        total, pending, seen = 0, [value], {value}
        while pending:
            value = pending.pop()
            total += 0 if value.kind in _FREE else _COSTS.get(value.kind, 1)
            fresh = [operand for operand in set(value.operands) - seen if self._is_fused(operand)]
            seen.update(fresh)
            pending += fresh
        return total

    def _is_repeated_by(self, value: Value, user: Reader) -> bool:
        if self._enclosing_loop(value, user):
            return True
        if isinstance(user, Op) and user.kind in PRODUCTS and not layout.is_blocked(user):
            rows, columns = user.result.shape[-2:]
            return (value is user.operands[0] and columns > 1) or (value is user.operands[1] and rows > 4)
        return isinstance(user, Op) and user.kind in ("broadcast", "lookup") and user.result.size > value.size

    def _keep_costly_values(self) -> None:
        candidates = [op.result for op in self._ops if self._fuses(op)]
        depths: dict[Value, int] = {}
        for value in candidates:
            depths[value] = 1 + max(
                (depths.get(x, 0) for x in value.operands if self._is_fused(x)), default=0
            )
            if depths[value] > _LONGEST_FUSED_CHAIN:
                self._kept.add(value)
        # A copy is one distinct index at which a fused value is computed.
        copies: dict[Value, set[Any]] = {}
        repeated: set[Value] = set()
        optional: set[Value] = set()
        for value in filter(self._is_fused, reversed(candidates)):
            copies[value] = set()
            for user in self._users[value]:
                if isinstance(user, Op) and self._fuses(user):
                    is_moved = user.kind not in semantics.ELEMENTWISE
                    copies[value] |= {(user, each) if is_moved else each for each in copies[user.result]}
                    repeated.update([value] * (user.result in repeated))
                else:
                    copies[value].add(user)
                repeated.update([value] * self._is_repeated_by(value, user))
            is_shared = value in repeated or len(copies[value]) > 1
            if len(copies[value]) > _MOST_COPIES:
                self._kept.add(value)
            elif is_shared and value.kind not in ir.SHAPE_OPS and self._cost(value) >= _WORTH_KEEPING:
                self._kept.add(value)
                optional.update([value] * (len(copies[value]) <= 2))
        # Keeping an operand may have made its users cheap again.
        for value in candidates:
            if value in optional and self._cost(value) < _WORTH_KEEPING // 2:
                self._kept.discard(value)

    def _is_own(self, reader: Reader, value: Value) -> bool:
        """Whether each thread reads only the elements of `value` that the layout gives to it."""
        if not isinstance(reader, Op):
            return True
        if reader.kind == "reshape":
            return layout.matrix_shape(value.shape) == layout.matrix_shape(reader.result.shape)
        aligned = {"lookup": 1, "insert": 0, "mma": 2, "mma_scaled": 2}.get(reader.kind)
        if aligned is not None:
            is_alone = all(x is not value for place, x in enumerate(reader.operands) if place != aligned)
            return is_alone and layout.follows_layout(reader, self.threads)
        return reader.kind in semantics.ELEMENTWISE | ir.WRITES | ir.LOOPS | {
            "gather",
            "materialize",
            "print",
        }

    def _sources(self, value: Value, known: dict[Value, set[Source]]) -> set[Source]:
        if value.op is None or not self._is_fused(value):
            return {(value, True)}
        if value not in known:
            known[value] = self._read_by(value.op, known)
        return known[value]

    def _read_by(self, reader: Reader, known: dict[Value, set[Source]]) -> set[Source]:
        return {
            (source, is_own and self._is_own(reader, value))
            for value in _inputs(reader)
            for source, is_own in self._sources(value, known)
        }

    def _keep_crossing_updates(self) -> None:
        """A loop's variables are updated in place, one shape at a time, so no update may read across."""
        known: dict[Value, set[Source]] = {}
        crossing = [
            row.following
            for loop in self._ops
            for row in (ir.carried(loop) if loop.kind in ir.LOOPS else ())
            for source, is_own in self._sources(row.following, known)
            if source.size > 1 and source in loop.regions[0].params
            if not is_own or source.shape != row.param.shape
        ]
        self._kept.update(crossing)

    def _enclosing_loop(self, value: Value, reader: Reader) -> Block | None:
        """The body of the outermost loop that is around `reader` but not around `value`."""
        found = None
        for block in self._blocks[reader].ancestry():
            if block is value.block:
                break
            found = block if block in self._owners and self._owners[block].kind in ir.LOOPS else found
        return found

    def _make_homes(self) -> dict[Value, Home]:
        homes: dict[Value, Home] = {}
        for op in self._ops:
            end = self._time[op.regions[-1] if op.regions else op]
            for value in filter(self._kept.__contains__, op.results):
                home = homes[value] = Home(value, self._time[op], end)
                words = math.prod(layout.layout_of(value.shape, self.threads).slots) * word_count(value.dtype)
                if words > REGISTER_WORDS or value.size == 1 or not layout.follows_layout(op, self.threads):
                    home.space = "workgroup"
            for row in ir.carried(op) if op.kind in ir.LOOPS else ():
                if row.result in homes:
                    homes[row.param] = dataclasses.replace(homes[row.result])
        for op in self._ops:
            if op.kind in PRODUCTS and self._updates_in_place(op):
                homes[op.result] = homes[op.operands[2]]
        known: dict[Value, set[Source]] = {}
        for reader in self._time:
            for source, is_own in () if self._fuses(reader) else self._read_by(reader, known):
                home = homes[source]
                home.last = max(home.last, self._time[self._enclosing_loop(source, reader) or reader])
                home.space = home.space if is_own else "workgroup"
        for row in (row for op in self._ops if op.kind in ir.LOOPS for row in ir.carried(op)):
            inside, after = homes.get(row.param), homes.get(row.result)
            # A variable stays in registers even if other threads read it after the loop.
            if inside and after and (inside.space != "registers" or after.space == "registers"):
                inside.last, homes[row.result] = after.last, inside
        return homes

    def _updates_in_place(self, product: Op) -> bool:
        """Whether the accumulator is a loop's variable that nothing else reads, and that this replaces."""
        acc, body = product.operands[2], self._blocks[product]
        if acc not in body.params or self._users[acc] != [product]:
            return False
        return any(
            row.param is acc and row.following is product.result for row in ir.carried(self._owners[body])
        )

    def _place_homes(self, room: int) -> tuple[int, int]:
        """Small tiles get the workgroup memory that the stage leaves. Gives the words used of each space."""
        placed: dict[str, list[Home]] = {"workgroup": [], "scratch": []}

        def lowest_gap(home: Home, start: int) -> int:
            rivals = (x for x in placed[home.space] if x.first <= home.last and home.first <= x.last)
            for rival in sorted(rivals, key=lambda rival: rival.start):
                if start + home.words <= rival.start:
                    break
                start = max(start, rival.start + rival.words)
            return start

        shared = (home for home in dict.fromkeys(self.homes.values()) if home.space != "registers")
        for home in sorted(shared, key=lambda home: home.words):
            home.start = lowest_gap(home, self.stage_words)
            if home.start + home.words > room:
                home.space = "scratch"
                home.start = lowest_gap(home, 0)
            placed[home.space].append(home)
        ends = [max((home.start + home.words for home in homes), default=0) for homes in placed.values()]
        return max(ends[0], self.stage_words), ends[1]
