"""Decides what fusion costs in a shader, and where stored tiles live: registers, workgroup memory or scratch.

A tile of one element is a scalar, which every thread holds.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal

from tegula.backends.wgpu import layout
from tegula.backends.wgpu.code import ShaderTarget
from tegula.backends.wgpu.terms import word_count
from tegula.compiler import effects, ir, semantics
from tegula.compiler.fusion import FusionPlan, Reader, Thresholds
from tegula.compiler.ir import PRODUCTS, Op, Value

FUSABLE = ir.PURE - PRODUCTS | ir.READS
REGISTER_WORDS = 16
"""The most of one tile that a thread holds."""

_POINTWISE = semantics.ELEMENTWISE | ir.WRITES | ir.LOOPS | {"gather", "materialize", "print"}
_FREE = ir.SHAPE_OPS | {"const", "iota", "bitcast"}
_COSTS = {"div": 6, "sqrt": 6, "floordiv": 8, "ceildiv": 8, "mod": 8, "load": 3, "gather": 4}
_COSTS |= dict.fromkeys(semantics.TRANSCENDENTALS, 24)

Source = tuple[Value, bool]
"""A stored tile, and whether each thread reads only its own elements of it."""


@dataclass(eq=False)
class Home:
    """The memory of a stored tile. It is in use from one time to another, both included."""

    value: Value
    first: int
    last: int
    space: Literal["registers", "workgroup", "scratch"] = "registers"
    start: int = 0

    @property
    def words(self) -> int:
        return self.value.size * word_count(self.value.dtype)


class ShaderPlan(FusionPlan):
    fusable, thresholds, reload_cost = FUSABLE, Thresholds(shared=14, repeated=14, depth=48, copies=8), 0

    def __init__(self, kernel: ir.KernelIR, target: ShaderTarget) -> None:
        self.threads = layout.thread_count(kernel, target.threads)
        self._written = effects.written_memory(kernel)
        super().__init__(kernel, kernel.body)
        self._store_crossing_updates()
        self.homes = self._make_homes()
        self.stage_words = max((layout.stage_words(op, self.threads) for op in self.ops), default=0)
        self.workgroup_words, self.scratch_words = self._place_homes(target.workgroup_bytes // 4)

    def is_tile(self, value: Value) -> bool:
        return value.size > 1

    def must_store(self, op: Op) -> list[Value]:
        if op.kind in ir.READS:
            # Even a scalar: if each thread loaded its own, they could disagree, and part ways at a barrier.
            reach = self._written if self.kernel.overlapping else effects.origins(self.kernel, op.memory)
            return [] if self._written.isdisjoint(reach) else [op.result]
        if op.kind in ir.LOOPS or op.kind == "if":
            return list(filter(self.is_tile, (*op.results, *op.regions[0].params)))
        if op.kind in ("materialize", "reduce", "memory_at"):
            return list(filter(self.is_tile, op.results))
        return [] if op.kind in FUSABLE else list(op.results)

    def own_cost(self, value: Value) -> int:
        return 0 if value.kind in _FREE else _COSTS.get(value.kind, 1)

    def is_reused(self, value: Value, user: Op) -> bool:
        if user.kind in PRODUCTS and not layout.is_blocked(user):
            rows, columns = user.result.shape[-2:]
            return (value is user.x and columns > 1) or (value is user.y and rows > 4)
        return user.kind in ("broadcast", "lookup") and user.result.size > value.size

    def _is_own(self, reader: Reader, value: Value) -> bool:
        """Whether each thread reads only the elements of `value` that the layout gives to it."""
        if not isinstance(reader, Op):
            return True
        if reader.kind == "reshape":
            return layout.matrix_shape(value.shape) == layout.matrix_shape(reader.result.shape)
        if reader.kind in PRODUCTS:
            is_acc = value not in (reader.x, reader.y, *reader.scales)
            return is_acc and layout.follows_layout(reader, self.threads)
        if reader.kind in ("lookup", "insert"):
            return value is not (reader.table if reader.kind == "lookup" else reader.part)
        return reader.kind in _POINTWISE

    def _sources(self, value: Value, known: dict[Value, set[Source]]) -> set[Source]:
        if value.op is None or not self.is_fused(value):
            return {(value, True)}
        if value not in known:
            known[value] = self._read_by(value.op, known)
        return known[value]

    def _read_by(self, reader: Reader, known: dict[Value, set[Source]]) -> set[Source]:
        return {
            (source, is_own and self._is_own(reader, value))
            for value in self.inputs(reader)
            for source, is_own in self._sources(value, known)
        }

    def _store_crossing_updates(self) -> None:
        """A loop's variables are updated in place, one shape at a time, so no update may read across."""
        known: dict[Value, set[Source]] = {}
        crossing = [
            row.following
            for loop in self.ops
            for row in (ir.carried(loop) if loop.kind in ir.LOOPS else ())
            for source, is_own in self._sources(row.following, known)
            if source.size > 1 and source in loop.regions[0].params
            if not is_own or source.shape != row.param.shape
        ]
        self.stored.update(crossing)

    def _make_homes(self) -> dict[Value, Home]:
        homes: dict[Value, Home] = {}
        for op in self.ops:
            end = self.time[op.regions[-1] if op.regions else op]
            for value in filter(self.stored.__contains__, op.results):
                home = homes[value] = Home(value, self.time[op], end)
                words = math.prod(layout.layout_of(value.shape, self.threads).slots) * word_count(value.dtype)
                if words > REGISTER_WORDS or value.size == 1 or not layout.follows_layout(op, self.threads):
                    home.space = "workgroup"
            for row in ir.carried(op) if op.kind in ir.LOOPS else ():
                if row.result in homes:
                    homes[row.param] = dataclasses.replace(homes[row.result])
        for op in self.ops:
            if op.kind in PRODUCTS and self._updates_in_place(op):
                homes[op.result] = homes[op.acc]
        known: dict[Value, set[Source]] = {}
        for reader in self.time:
            for source, is_own in () if self.fuses(reader) else self._read_by(reader, known):
                home = homes[source]
                home.last = max(home.last, self.last_read(source, reader))
                home.space = home.space if is_own else "workgroup"
        for row in (row for op in self.ops if op.kind in ir.LOOPS for row in ir.carried(op)):
            inside, after = homes.get(row.param), homes.get(row.result)
            # A variable stays in registers even if other threads read it after the loop.
            if inside and after and (inside.space != "registers" or after.space == "registers"):
                inside.last, homes[row.result] = after.last, inside
        return homes

    def _updates_in_place(self, product: Op) -> bool:
        """Whether the accumulator is a loop's variable that nothing else reads, and that this replaces."""
        acc, body = product.acc, self.blocks[product]
        if acc not in body.params or self.users[acc] != [product]:
            return False
        return any(
            row.param is acc and row.following is product.result for row in ir.carried(self.owners[body])
        )

    def _place_homes(self, capacity: int) -> tuple[int, int]:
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
            if home.start + home.words > capacity:
                home.space = "scratch"
                home.start = lowest_gap(home, 0)
            placed[home.space].append(home)
        ends = [max((home.start + home.words for home in homes), default=0) for homes in placed.values()]
        return max(ends[0], self.stage_words), ends[1]
