"""Computes any vector of any tile, and copies whole tiles from one place to another."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tegula.backends.cpu import elementwise, instructions, layout, memory
from tegula.backends.cpu.emit import I32, I64, U8, Function, Result, Ty, Val, concatenate
from tegula.backends.cpu.index import (
    ZERO,
    Index,
    Indices,
    UnevenLanes,
    along,
    box,
    lane_count,
    source_indices,
)
from tegula.backends.cpu.loops import Body, Loops, Span
from tegula.backends.cpu.memory import Strided, from_memory, memory_type, register_type, to_memory
from tegula.backends.cpu.plan import StoragePlan
from tegula.backends.cpu.reuse import PanelCache
from tegula.backends.cpu.target import Target
from tegula.compiler import ir, semantics
from tegula.compiler.errors import TileValueError
from tegula.compiler.ir import Op, Value
from tegula.compiler.strides import dense_strides

MAX_ARENA_BYTES = 1 << 30
# A tile of at most this many vectors is indexed by constants, so that it can live in registers.
_REGISTER_TILE_VECTORS = 16
_MAX_UNROLLED_COST = 160
_LONG_CHAIN = 16

Source = Callable[[Indices], Val]
Sink = Callable[[Indices, Val], None]
Needs = Sequence[Val | None]


def fits_registers(shape: ir.Shape, element: Ty, target: Target) -> bool:
    return math.prod(shape) * max(element.bits, 16) <= _REGISTER_TILE_VECTORS * target.vector_bits


class Iteration(NamedTuple):
    loop: Op
    number: Val
    is_last: Val


class Tiles:
    def __init__(self, code: Function, target: Target, plan: StoragePlan, arena: Val) -> None:
        self.code, self.target, self.plan = code, target, plan
        self.loops = Loops(code)
        self.scalars: dict[Value, Val] = {}
        self.buffers: dict[Value, Strided] = {}
        self.arrays: dict[Op, Strided] = {}
        self.iterations: list[Iteration] = []
        """Of the `for` loops around the code that is being written."""
        self.next_block: Callable[[int], Val] = lambda axis: code.const(0, I32)
        self.prefetches: list[tuple[Strided, int]] = []
        """Left to the next product, each with the number of loops around it."""
        self.panel_caches: dict[Op, PanelCache] = {}
        self.streams: list[Strided] = []
        """What the loop that is being written prefetches; see `streams`."""
        self.amx_use: str | None = None
        self._arena, self._arena_used, self.arena_bytes = arena, 0, 0

    def is_small(self, shape: ir.Shape, element: Ty) -> bool:
        return fits_registers(shape, element, self.target)

    def allocate(self, element: Ty, shape: ir.Shape, strides: Sequence[int] | None = None) -> Strided:
        strides = strides or dense_strides(shape)
        count = shape[0] * strides[0] if shape else 1
        size = count * memory_type(element).bits // 8
        if self.is_small((count,), element):
            pointer = self.code.allocate(f"[{count} x {memory_type(element)}]")
            # LLVM 22 makes invalid code of a variable that is only ever filled by vectors out of order.
            self.code.initialize(pointer, size)
        else:
            pointer = self._arena.offset(self._arena_used)
            # One spare line staggers buffers over the cache's sets.
            self._arena_used += (size // memory.CACHE_LINE + 2) * memory.CACHE_LINE
            self.arena_bytes = max(self.arena_bytes, self._arena_used)
            if self.arena_bytes > MAX_ARENA_BYTES:
                raise TileValueError(f"the kernel's tiles need more than {MAX_ARENA_BYTES >> 20} MiB at once")
        return Strided(self.loops, self.target, pointer, element, shape, strides)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[None]:
        """What is allocated inside is free again afterwards."""
        used = self._arena_used
        yield
        self._arena_used = used

    def dense(self, pointer: Val, like: Value) -> Strided:
        """The memory at `pointer` as a row-major tile of `like`'s type."""
        element, shape = register_type(like.dtype), like.shape
        return Strided(self.loops, self.target, pointer, element, shape, dense_strides(shape))

    def buffer_for(self, value: Value) -> Strided:
        donor = self.plan.takes_over.get(value)
        return self.buffers[donor] if donor else self.allocate(register_type(value.dtype), value.shape)

    def open_window(self, op: Op, shape: ir.Shape) -> Strided:
        base, offset, strides, extents = ir.Window.of(op)
        element = register_type(base.dtype)
        self.arrays[op] = Strided(
            self.loops,
            self.target,
            self.scalars[base].offset(self.scalars[offset], memory_type(element)),
            element,
            shape,
            [self.scalars[stride] if stride.constant is None else stride.constant for stride in strides],
            [
                None if (extent.constant or 0) >= size else self.scalars[extent]
                for extent, size in zip(extents, shape, strict=True)
            ],
            elementwise.constant(self.code, op.attrs["padding"], base.dtype) if op.kind == "load" else None,
        )
        return self.arrays[op]

    def needs(self, value: Value) -> list[Val | None]:
        """On each axis, how much of `value` anything reads; None for all of it."""
        if self.is_small(value.shape, register_type(value.dtype)):
            return [None] * len(value.shape)
        return [
            functools.reduce(Val.at_least, (self.scalars[x].to(I64) for x in extents)) if extents else None
            for extents in self.plan.demand.extents(value)
        ]

    def at(self, value: Value, indices: Indices) -> Val:
        """The elements of `value` at `indices`: one lane each, or a scalar if they are all one element."""
        if not value.shape:
            return self.scalars[value]
        known = self.loops.scope.known
        if (value, indices) not in known:
            buffer = self.buffers.get(value)
            known[value, indices] = buffer.read(indices) if buffer else self.compute(value, indices)
        return known[value, indices]

    def source(self, value: Value) -> Source:
        return lambda indices: self.at(value, indices).spread(lane_count(indices))

    def compute(self, value: Value, indices: Indices) -> Val:
        op = value.op
        assert op is not None
        if op.kind in semantics.ELEMENTWISE:
            operands = [self.at(operand, indices) for operand in op.operands]
            return self.code.located(op.location, elementwise.apply, op, operands, self.target)
        make: Callable[[Op, Indices], Val]
        make = self._view if op.kind in ir.SHAPE_OPS else getattr(self, f"_{op.kind}")
        try:
            return self.code.located(op.location, make, op, indices)
        except UnevenLanes:
            count = lane_count(indices)
            halves = (range(count // 2), range(count // 2, count))
            parts = (
                self.compute(value, tuple(i.picked(half) for i in indices)).spread(len(half))
                for half in halves
            )
            return concatenate(list(parts))

    def places(self, whole: ir.Shape, part: ir.Shape, places: Sequence[Value]) -> list[Index]:
        return [
            Index.of(self.scalars[place], size // length)
            if place.constant is None
            else Index((place.constant,))
            for place, size, length in zip(places, whole, part, strict=True)
        ]

    def _view(self, op: Op, indices: Indices) -> Val:
        source, shape = op.source, op.result.shape
        if op.kind == "reshape" and source in self.buffers:
            return self.dense(self.buffers[source].pointer, op.result).read(indices)
        places = self.places(source.shape, shape, op.indices) if op.kind == "extract" else ()
        return self.at(source, source_indices(op, indices, places))

    def _repack(self, op: Op, indices: Indices) -> Val:
        return self.source(op.source)(source_indices(op, indices)).view(register_type(op.result.dtype))

    def _const(self, op: Op, indices: Indices) -> Val:
        values, dtype = op.attrs["value"], op.result.dtype
        if not any(index.terms for index in indices):
            lanes: Any = tuple(list(index.offsets(lane_count(indices))) for index in indices)
            return elementwise.constant(self.code, values[(*lanes, ...)], dtype)
        return self.dense(self.code.data(values.tobytes()), op.result).read(indices)

    def _iota(self, op: Op, indices: Indices) -> Val:
        return indices[0].base(self.code).to(I32) + self.code.const(indices[0].lanes, I32)

    def _lookup(self, op: Op, indices: Indices) -> Val:
        table, codes = op.operands
        entries = self.source(table)(along(layout.origin(table), 0, 16))
        return instructions.lookup(self.target, entries, self.at(codes, indices).to(U8))

    def _load(self, op: Op, indices: Indices) -> Val:
        return self.arrays[op].read(indices)

    def _gather(self, op: Op, indices: Indices) -> Val:
        element = register_type(op.result.dtype)
        stored = memory_type(element).of(lane_count(indices))

        def padding() -> Val:
            return to_memory(self.source(op.padding)(indices))

        def scattered(pointers: Val, mask: Val, is_rare: bool) -> Val:
            if is_rare:
                return self.code.outlined("gather", stored, memory.gather, pointers, mask, padding())
            return memory.gather(pointers, mask, padding())

        found = self.access(op, indices, lambda pointer: pointer.load(stored), scattered, padding)
        return from_memory(found, element)

    def access(
        self,
        op: Op,
        indices: Indices,
        contiguous: Callable[[Val], Result],
        scattered: Callable[[Val, Val, bool], Result],
        absent: Callable[[], Result],
    ) -> Result:
        """A gather or scatter. Lanes that are neighbours in memory and all present take one instruction."""
        base, offsets, flags = op.memory, op.offsets, op.mask
        element, count = memory_type(register_type(base.dtype)), lane_count(indices)
        mask = self.source(flags)(indices)

        def each_lane(is_rare: bool) -> Result:
            return scattered(self.scalars[base].offset(self.source(offsets)(indices), element), mask, is_rare)

        if count == 1 or layout.lane_steps(offsets, indices) != tuple(range(count)):
            return each_lane(False)
        first = self.scalars[base].offset(
            self.at(offsets, tuple(index.picked([0]) for index in indices)), element
        )

        def partial() -> Result:
            return self.loops.either((~mask).all(), absent, lambda: each_lane(True))

        return self.loops.either(mask.all(), lambda: contiguous(first), partial, likely=True)

    def stream(self, shape: ir.Shape, indices: Indices) -> None:
        """Prefetches the elements of each stream that lie where these do in a tile."""
        for window in self.streams:
            for lane in range(0, lane_count(indices), memory.CACHE_LINE * 8 // max(window.element.bits, 8)):
                long = (index.picked([lane]) for index, size in zip(indices, shape, strict=True) if size > 1)
                memory.prefetch(
                    window.address([next(long) if n > 1 else ZERO for n in window.shape]), level=2
                )

    def width(self, element: Ty) -> int:
        return self.target.lanes(min(max(element.bits, 8), 32) if element.bits > 1 else 32)

    def visit(self, spans: Sequence[Span], body: Body, *, cost: int, split: bool = True) -> None:
        blocks = math.prod(-(-span.size // span.block) for span in spans)
        if blocks <= _REGISTER_TILE_VECTORS and blocks * cost <= _MAX_UNROLLED_COST:
            self.loops.unrolled(spans, body, split=split)
        else:
            self.loops.nest(spans, body, split=split)

    def copy(
        self,
        value: Value,
        sink: Sink,
        needs: Needs,
        *,
        fresh: bool = False,
        sink_axis: int | None = None,
    ) -> None:
        """Sends all of `value` to `sink`. With `fresh` it is computed, though it has a buffer."""
        source = functools.partial(self.compute, value) if fresh else self.source(value)
        if ir.without_shape_ops(value).kind == "select":
            source = functools.partial(_blended, self.target, source)
        if sink_axis is None:
            sink_axis = last_long_axis(value.shape)
        element = register_type(value.dtype)
        source_axis = sink_axis
        if value.size > 1:
            source_axis = layout.cheapest_axis(self.plan, value, sink_axis, self.target.lanes(), fresh=fresh)
        cost = self.plan.cost(value) if fresh or self.plan.is_fused(value) else 1
        self.transfer(value.shape, needs, source, source_axis, sink, sink_axis, self.width(element), cost)

    def transfer(
        self,
        shape: ir.Shape,
        needs: Needs,
        source: Source,
        source_axis: int,
        sink: Sink,
        sink_axis: int,
        width: int,
        cost: int,
    ) -> None:
        """Reads vectors along one axis and writes them along another, transposing in registers."""
        # A long chain of dependent instructions fills the scheduler, unless several vectors pass together.
        if shape and cost >= _LONG_CHAIN and source_axis == sink_axis and shape[sink_axis] % (4 * width) == 0:
            width, cost = 4 * width, 4 * cost
        blocks = [1] * len(shape)
        order = sorted(range(len(shape)), key=lambda axis: (axis == source_axis, axis == sink_axis))
        if source_axis != sink_axis:
            blocks[source_axis] = blocks[sink_axis] = min(self.target.lanes(), 8)
            cost = (cost + 4) * blocks[sink_axis]
        else:
            for axis in reversed(order):
                blocks[axis] = min(shape[axis], width)
                # Rows much shorter than a vector share one.
                if shape[axis] > 1 and (shape[axis] > 4 or width % shape[axis] or shape[axis] == width):
                    break
                width //= shape[axis]

        def body(ordered_starts: list[Index], ordered_sizes: list[int]) -> None:
            starts = [ordered_starts[order.index(axis)] for axis in range(len(shape))]
            sizes = [ordered_sizes[order.index(axis)] for axis in range(len(shape))]
            if source_axis == sink_axis:
                indices = box(starts, sizes)
                self.stream(shape, indices)
                sink(indices, source(indices))
                return

            def line(across: int, step: int, axis: int) -> Indices:
                return along(
                    [s.plus(step) if a == across else s for a, s in enumerate(starts)], axis, sizes[axis]
                )

            rows = [
                source(line(sink_axis, step, source_axis)).spread(sizes[source_axis])
                for step in range(sizes[sink_axis])
            ]
            for step, column in enumerate(transposed(rows)):
                sink(line(source_axis, step, sink_axis), column)

        self.visit([Span(shape[axis], blocks[axis], needs[axis]) for axis in order], body, cost=cost)


def last_long_axis(shape: ir.Shape) -> int:
    return max((axis for axis, size in enumerate(shape) if size > 1), default=len(shape) - 1)


def transposed(rows: list[Val]) -> list[Val]:
    """Each stage swaps one bit of the row number with the same bit of the lane number."""
    height, width = len(rows), rows[0].ty.lanes
    side = 1 << (max(height, width) - 1).bit_length()
    square = [row.pick([lane % width for lane in range(side)]) for row in rows]
    square += square[-1:] * (side - height)
    for stage in reversed(range(side.bit_length() - 1)):
        bit = 1 << stage
        for low in (row for row in range(side) if not row & bit):
            a, b = square[low], square[low + bit]
            square[low] = a.pick([side + lane - bit if lane & bit else lane for lane in range(side)], b)
            square[low + bit] = a.pick([side + lane if lane & bit else lane + bit for lane in range(side)], b)
    return [column.pick(range(height)) for column in square[:width]]


def _blended(target: Target, source: Source, indices: Indices) -> Val:
    """LLVM would write a choice back in place with AVX's masked store, which is slow on AMD."""
    value = source(indices)
    if value.ty.lanes == 1 or target.has("avx512bw") or not target.masks_lanes_of(value.ty.bits):
        return value
    return value.view(Ty("f", value.ty.bits)).intrinsic("arithmetic.fence").view(value.ty)
