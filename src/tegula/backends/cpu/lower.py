"""Lowers a kernel's statements to an LLVM module with two entry points.

    guard(job, failure)                     once a launch
    blocks(job, begin, end, arena, failure) for a range of blocks, the grid's last axis fastest

`job` holds 64-bit words: the grid, then the parameters. Both give 0, or 1 after they have written
the number of a failed check and its details to `failure`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tegula.backends.cpu import (
    amx,
    bfloat16_mma,
    elementwise,
    float_mma,
    i8mm,
    integer_mma,
    jit,
    memory,
    reductions,
    reuse,
    streams,
)
from tegula.backends.cpu.emit import F64, FLAG, I32, I64, POINTER, U64, Function, LlvmModule, Slot, Ty, Val
from tegula.backends.cpu.index import ZERO, Index, Indices, lane_count
from tegula.backends.cpu.lookahead import step_to_next
from tegula.backends.cpu.loops import Span, Stretch
from tegula.backends.cpu.memory import Strided, from_memory, register_type, to_memory
from tegula.backends.cpu.plan import FUSABLE, StoragePlan
from tegula.backends.cpu.source_lines import SourceLines
from tegula.backends.cpu.target import Target
from tegula.backends.cpu.tiles import Iteration, Tiles
from tegula.compiler import dtypes, effects, ir
from tegula.compiler.ir import Block, Op, Value

PRINT_SYMBOL = "tegula_print"
POLL_SYMBOL = "tegula_poll"
STOPPED = -1
"""In place of a check's number: the launch was interrupted, or failed elsewhere."""
# In element operations: a millisecond of vector code, or a fraction of a second of atomics.
_WORK_BETWEEN_POLLS = 1 << 24


@dataclass(frozen=True)
class Lowered:
    text: str
    arena_bytes: int


def assembly(kernel: ir.KernelIR, target: Target) -> str:
    """With each instruction's source line."""
    lines = SourceLines()
    text = jit.assembly(lower(kernel, target, lines).text, target.for_options(kernel.options))
    return lines.annotated(text, "#" if target.is_x86 else "//")


def lower(kernel: ir.KernelIR, target: Target, source_lines: SourceLines | None = None) -> Lowered:
    module, plan = LlvmModule(target.vector_bits, source_lines), StoragePlan(kernel)

    guard = Function(module, "guard", I64, [POINTER, POINTER])
    job, failure = guard.params
    _Statements(kernel, Tiles(guard, target, plan, job), job, failure).run(kernel.guard)

    blocks = Function(module, "blocks", I64, [POINTER, I64, I64, POINTER, POINTER])
    job, begin, end, arena, failure = blocks.params
    blocks.exclusive = {0, 3}
    tiles = Tiles(blocks, target, plan, arena)
    tiles.amx_use = amx.use_in(kernel, target, plan)
    statements = _Statements(kernel, tiles, job, failure)
    loads = reuse.reusable_loads(plan)
    tiles.panel_caches = {op: reuse.PanelCache(tiles, op, load, len(loads)) for op, load in loads.items()}
    statements.bands = reuse.bands_for(plan, loads)
    if tiles.amx_use:
        blocks.before_return = amx.borrow(blocks)
        amx.begin(blocks, tiles.amx_use)
    with blocks.counting(begin, end) as statements.block_number:
        statements.run(kernel.body)
        statements.poll_after(kernel.body)

    for function in (guard, blocks):
        function.before_return()
        function.line("ret i64 0")
    return Lowered(str(module), tiles.arena_bytes)


def _scalar_type(value: Value) -> Ty:
    return POINTER if value.type.is_memory else register_type(value.dtype)


def _trip_count(start: Val, stop: Val, step: Val) -> Val:
    """`len(range(start, stop, step))`, though the bounds be further apart than their type can count."""
    is_backward = step < 0
    low, high = is_backward.select(stop, start), is_backward.select(start, stop)
    distance, stride = high.to(U64) - low.to(U64), is_backward.select(-step.to(U64), step.to(U64))
    if step.ty.bits < 64:
        iterations = (distance + (stride - 1)) / stride.at_least(1)
    else:
        iterations = ((distance - 1) / stride.at_least(1) + 1).at_most(2**63 - 1)
    return ((low < high) & step.ne(0)).select(iterations, 0).to(I64)


def _iteration_work(loop: Op) -> int:
    return min(effects.work_of(loop.regions[0]) + 1, _WORK_BETWEEN_POLLS)


def _is_short(loop: Op) -> bool:
    count = effects.known_iterations(loop)
    return count is not None and count * _iteration_work(loop) < _WORK_BETWEEN_POLLS


class _Statements:
    def __init__(self, kernel: ir.KernelIR, tiles: Tiles, job: Val, failure: Val) -> None:
        self.tiles, self.code, self.scalars = tiles, tiles.code, tiles.scalars
        self.failure = failure
        self.block_number = self.code.const(0)
        self.work_until_poll = Slot(self.code, I64, self.code.const(_WORK_BETWEEN_POLLS))
        self.sites = {op: number for number, op in enumerate(kernel.sites())}
        self.grid = [job.offset(axis, I64).load(I64) for axis in range(ir.GRID_RANK)]
        for place, param in enumerate(kernel.entry.params, start=ir.GRID_RANK):
            ty = _scalar_type(param)
            word = job.offset(place, I64).load({"p": POINTER, "f": F64}.get(ty.kind, I64))
            self.scalars[param] = word if ty == POINTER else word.to(ty)
        self._deferred: set[Op] = set()
        self.bands: reuse.Bands | None = None
        tiles.next_block = functools.partial(self._block_index, ahead=1)
        self.run(kernel.entry)

    def run(self, block: Block) -> None:
        self._deferred |= streams.left_to_products(block)
        self._measure_masks(block)
        accesses = streams.streams_in(self.tiles.plan, block)
        for op in block.ops:
            self.tiles.streams = [x for access in accesses.get(op, ()) if (x := self._next_tile(access))]
            with self.tiles.loops.entering(Stretch()):
                self.code.located(op.location, getattr(self, f"_{op.kind}", self._fusable), op)
            self.tiles.streams = []
            self._measure_masks(op)

    def _next_tile(self, access: Op) -> Strided | None:
        if not all(x in self.scalars for x in ir.Window.of(access).operands):
            return None
        window = self.tiles.open_window(access, streams.tile_of(access).shape)
        step = step_to_next(self.tiles, access)
        return dataclasses.replace(
            window, pointer=window.pointer.offset(step, memory.memory_type(window.element))
        )

    def _measure_masks(self, after: Op | Block) -> None:
        for extent, flags in self.tiles.plan.masks.after.get(after, ()):
            with self.tiles.loops.entering(Stretch()):
                self.scalars[extent] = reductions.extent_of(self.tiles, flags)

    def _fusable(self, op: Op) -> None:
        assert op.kind in FUSABLE
        tiles, value = self.tiles, op.result
        if not value.shape:
            self.scalars[value] = tiles.compute(value, ())
        elif value in tiles.plan.stored:
            buffer = tiles.buffer_for(value)
            tiles.copy(value, buffer.write, tiles.needs(value), fresh=True)
            tiles.buffers[value] = buffer

    def _fill(self, buffer: Strided, value: Value, like: Value) -> None:
        if self.tiles.buffers.get(value) is not buffer:
            self.tiles.copy(value, buffer.write, self.tiles.needs(like))

    def _define(self, value: Value, buffer: Strided) -> None:
        if value.shape:
            self.tiles.buffers[value] = buffer
        else:
            self.scalars[value] = buffer.read(())

    def _bid(self, op: Op) -> None:
        self.scalars[op.result] = self._block_index(op.attrs["axis"])

    def _block_index(self, axis: int, ahead: int = 0) -> Val:
        def in_order(axis: int) -> Val:
            later = functools.reduce(Val.__mul__, self.grid[axis + 1 :], self.code.const(1))
            return (self.block_number + ahead).to(U64) / later % self.grid[axis]

        return (self.bands.reordered(in_order, self.grid, axis) if self.bands else in_order(axis)).to(I32)

    def _num_blocks(self, op: Op) -> None:
        self.scalars[op.result] = self.grid[op.attrs["axis"]].to(I32)

    def _memory_at(self, op: Op) -> None:
        table, index = (self.scalars[operand] for operand in op.operands)
        self.scalars[op.result] = table.offset(index, POINTER).load(POINTER)

    def _memory_as(self, op: Op) -> None:
        self.scalars[op.result] = self.scalars[op.memory]

    def _load(self, op: Op) -> None:
        self.tiles.open_window(op, op.result.shape)
        self._fusable(op)

    def _store(self, op: Op) -> None:
        tile = op.tile
        window = self.tiles.open_window(op, tile.shape)
        unit = [axis for axis, stride in enumerate(window.strides) if stride == 1 and tile.shape[axis] > 1]
        self.tiles.copy(tile, window.write, window.extents, sink_axis=unit[-1] if unit else None)

    def _prefetch(self, op: Op) -> None:
        window = self.tiles.open_window(op, op.attrs["shape"])
        if op in self._deferred:
            self.tiles.prefetches.append((window, len(self.tiles.iterations)))
            return
        line = memory.CACHE_LINE // op.memory.dtype.itemsize
        spans = [
            Span(size, line if stride in (1, -1) else 1)
            for size, stride in zip(window.shape, window.strides, strict=True)
        ]
        to_write = effects.origins(self.tiles.plan.kernel, op.memory) <= self.tiles.plan.written
        fetch = functools.partial(memory.prefetch, to_write=to_write)
        self.tiles.visit(spans, lambda starts, _: fetch(window.address(starts)), cost=1, split=False)

    def _scatter(self, op: Op) -> None:
        def write(indices: Indices, value: Val) -> None:
            value = to_memory(value).spread(lane_count(indices))

            def scattered(pointers: Val, mask: Val, is_rare: bool) -> None:
                if is_rare:
                    self.code.outlined("scatter", None, memory.scatter, pointers, mask, value)
                else:
                    memory.scatter(pointers, mask, value)

            self.tiles.access(op, indices, lambda pointer: pointer.store(value), scattered, lambda: None)

        extents = self.tiles.plan.masks.of_scatters.get(op, [None] * len(op.tile.shape))
        self.tiles.copy(op.tile, write, [self.scalars[each[0]] if each else None for each in extents])

    def _atomic(self, op: Op) -> None:
        tiles, result = self.tiles, self.tiles.buffer_for(op.result)

        def element(starts: list[Index], _: list[int]) -> None:
            operands = op.offsets, op.mask, *op.tiles
            offset, present, *updates = (to_memory(tiles.at(x, tuple(starts))) for x in operands)
            pointer = self.scalars[op.memory].offset(offset, updates[0].ty)
            old = self.code.either(
                present.ne(0), lambda: self._update(op, pointer, updates), lambda: updates[0]
            )
            result.write(tuple(starts), from_memory(old, result.element))

        tiles.loops.nest([Span(size) for size in op.result.shape], element)
        self._define(op.result, result)

    def _update(self, op: Op, pointer: Val, updates: Sequence[Val]) -> Val:
        code, kind, dtype, ty = self.code, op.attrs["update"], op.result.dtype, updates[0].ty
        bits, target = Ty("u", ty.bits), self.tiles.target

        def swap(expected: Val, desired: Val) -> Val:
            pair = code.emit(
                bits, f"cmpxchg {pointer}, {expected.view(bits)}, {desired.view(bits)} seq_cst seq_cst"
            )
            return code.emit(bits, f"extractvalue {{{bits}, i1}} {pair.ref}, 0").view(ty)

        def combined(old: Val) -> Val:
            if kind == "cas":
                return old.view(bits).eq(updates[0].view(bits)).select(updates[1], old)
            if kind == "xchg":
                return updates[0]
            if not dtype.is_narrow_float:
                return elementwise.OPERATIONS[kind](old, updates[0])
            operands = (elementwise.cast(x, dtype, dtypes.float32, target) for x in (old, updates[0]))
            return elementwise.cast(elementwise.OPERATIONS[kind](*operands), dtypes.float32, dtype, target)

        # One thread runs a whole block.
        if op.attrs.get("within_block"):
            pointer.store(combined(old := pointer.load(ty)))
            return old
        if kind == "cas":
            return swap(*updates)
        if kind == "xchg" or not dtype.is_float:
            name = f"u{kind}" if kind in ("min", "max") and ty.kind == "u" else kind
            return code.emit(ty, f"atomicrmw {name} {pointer}, {updates[0]} seq_cst")
        seen, again, after = Slot(code, ty, pointer.load(ty)), code.new_label(), code.new_label()
        code.jump(again)
        code.label = again
        old = seen.get()
        seen.set(swap(old, combined(old)))
        code.branch(seen.get().view(bits).eq(old.view(bits)), after, again)
        code.label = after
        return old

    def _fence(self, op: Op) -> None:
        self.code.line("fence acq_rel")

    def _check(self, op: Op) -> None:
        ok, *details = (self.scalars[operand] for operand in op.operands)
        with self.code.when(~ok, likely=False):
            self._fail(self.sites[op], details)

    def _assume(self, op: Op) -> None:
        """Compiled code takes the claim on trust."""

    def _fail(self, site: int, details: Sequence[Val] = ()) -> None:
        for place, word in enumerate((self.code.const(site), *details)):
            self.failure.offset(place, I64).store(word)
        self.code.give(self.code.const(1))

    def _print(self, op: Op) -> None:
        table = self.code.allocate(f"[{len(op.operands)} x ptr]")
        with self.tiles.scratch():
            for place, tile in enumerate(op.operands):
                buffer = self.tiles.allocate(register_type(tile.dtype), tile.shape)
                self.tiles.copy(tile, buffer.write, [None] * len(tile.shape))
                table.offset(place, POINTER).store(buffer.pointer)
            self.code.call(PRINT_SYMBOL, None, self.code.const(self.sites[op]), table)
        self._after_python()

    def _after_python(self) -> None:
        """A signal's handler, or whatever takes a print, may have used the matrix unit in its own way."""
        if self.tiles.amx_use:
            amx.begin(self.code, self.tiles.amx_use)

    def _repack(self, op: Op) -> None:
        source, value = op.source, op.result
        if value.size <= source.size:
            self._fusable(op)
            return
        buffer = self.tiles.buffer_for(value)
        self._fill(self.tiles.dense(buffer.pointer, source), source, source)
        self._define(value, buffer)

    def _write_part(self, buffer: Strided, part: Value, corner: Sequence[Index]) -> None:
        def write(indices: Indices, value: Val) -> None:
            buffer.write(
                tuple(index.plus(start) for index, start in zip(indices, corner, strict=True)), value
            )

        self.tiles.copy(part, write, [None] * len(part.shape))

    def _cat(self, op: Op) -> None:
        buffer, axis, start = self.tiles.buffer_for(op.result), op.attrs["axis"], 0
        for part in op.operands:
            self._write_part(
                buffer, part, [Index((start,)) if a == axis else ZERO for a in range(len(part.shape))]
            )
            start += part.shape[axis]
        self._define(op.result, buffer)

    def _materialize(self, op: Op) -> None:
        buffer = self.tiles.buffer_for(op.result)
        self.tiles.copy(op.source, buffer.write, [None] * len(op.result.shape))
        self._define(op.result, buffer)

    def _insert(self, op: Op) -> None:
        (whole, part, *places), buffer = op.operands, self.tiles.buffer_for(op.result)
        self._fill(buffer, whole, whole)
        corner = self.tiles.places(whole.shape, part.shape, places)
        self._write_part(
            buffer, part, [place.times(size) for place, size in zip(corner, part.shape, strict=True)]
        )
        self._define(op.result, buffer)

    def _reduce(self, op: Op) -> None:
        buffers = [self.tiles.buffer_for(result) for result in op.results]
        (reductions.reduce if op.kind == "reduce" else reductions.scan)(self.tiles, op, buffers)
        for result, buffer in zip(op.results, buffers, strict=True):
            self._define(result, buffer)

    _scan = _reduce

    def _mma(self, op: Op) -> None:
        buffer = self.tiles.buffer_for(op.result)
        with self.tiles.scratch():
            units = (unit for unit in (amx, bfloat16_mma, i8mm) if unit.applies(op, self.tiles.target))
            next(units, integer_mma if integer_mma.applies(op) else float_mma).lower(self.tiles, op, buffer)
        self.tiles.prefetches.clear()
        self._define(op.result, buffer)

    _mma_scaled = _mma

    def _home(self, value: Value) -> Strided | Slot:
        return self.tiles.buffer_for(value) if value.shape else Slot(self.code, _scalar_type(value))

    def _assign(
        self, homes: Sequence[Strided | Slot], sources: Sequence[Value], like: Sequence[Value]
    ) -> None:
        """A parallel assignment: a source may sit in the home of another."""
        tiles = self.tiles
        with tiles.scratch():
            moved: dict[Value, Strided] = {}
            for home, source in zip(homes, sources, strict=True):
                if source in tiles.buffers and any(
                    tiles.buffers[source] is other is not home for other in homes
                ):
                    moved[source] = tiles.allocate(register_type(source.dtype), source.shape)
                    self._fill(moved[source], source, source)
            original = {source: tiles.buffers[source] for source in moved}
            tiles.buffers.update(moved)
            for home, source, model in zip(homes, sources, like, strict=True):
                if isinstance(home, Slot):
                    home.set(self.scalars[source])
                else:
                    self._fill(home, source, model)
            tiles.buffers.update(original)

    def _bind(self, values: Sequence[Value], homes: Sequence[Strided | Slot]) -> None:
        for value, home in zip(values, homes, strict=True):
            if isinstance(home, Slot):
                self.scalars[value] = home.get()
            else:
                self.tiles.buffers[value] = home

    def _if(self, op: Op) -> None:
        homes = [self._home(result) for result in op.results]

        def arm(region: Block) -> None:
            with self.tiles.scratch():
                self.run(region)
                self._assign(homes, region.results, op.results)

        self.code.either(
            self.scalars[op.condition], *(functools.partial(arm, region) for region in op.regions)
        )
        self._bind(op.results, homes)

    def _loop(self, op: Op) -> tuple[list[Strided | Slot], Callable[[], None]]:
        """Sets up the carried values, and gives their homes and a function that emits one iteration."""
        variables = ir.carried(op)
        params = [variable.param for variable in variables]
        homes = [self._home(param) for param in params]
        self._assign(homes, [variable.initial for variable in variables], params)

        def iteration() -> None:
            with self.tiles.scratch():
                self._bind(params, homes)
                self.run(op.regions[0])
                self._assign(homes, [variable.following for variable in variables], params)

        return homes, iteration

    def _for(self, op: Op) -> None:
        homes, iteration = self._loop(op)
        index = op.regions[0].params[0]
        start, stop, step = (self.scalars[bound] for bound in op.bounds)
        with self._counting(op, total := _trip_count(start, stop, step)) as count:
            position, ty = count * step.to(I64) + start.to(I64), start.ty
            # The counter lies between its bounds; saying so lets LLVM keep addresses in 64 bits.
            narrowed = f"trunc nsw {position} to {ty}"
            self.scalars[index] = position if ty == I64 else self.code.emit(ty, narrowed)
            self.tiles.iterations.append(Iteration(op, count, count.eq(total - 1)))
            iteration()
            self.tiles.iterations.pop()
            self.poll_after(op.regions[0])
        self._bind(op.results, homes)

    @contextlib.contextmanager
    def _counting(self, loop: Op, total: Val) -> Iterator[Val]:
        """A loop that may be long runs in strips and polls between them, so its iterations cost no more."""
        code, work = self.code, _iteration_work(loop)
        if _is_short(loop):
            with code.counting(0, total) as count:
                yield count
            return
        done, strip, after = Slot(code, I64, code.const(0)), code.new_label(), code.new_label()
        code.branch(total > 0, strip, after)
        code.label = strip
        begin = done.get()
        length = (total - begin).at_most(_WORK_BETWEEN_POLLS // work)
        done.set(end := begin + length)
        with code.counting(begin, end) as count:
            # LLVM needs the counter's range to see that 32-bit offsets do not wrap.
            code.call("llvm.assume", None, count.to(U64) < total.to(U64))
            yield count
        self.work_until_poll.set(self.work_until_poll.get() - length * work)
        with code.when(end < total, likely=False):
            self._poll()
            code.jump(strip)
            code.label = code.new_label()
        code.jump(after)
        code.label = after

    def poll_after(self, block: Block) -> None:
        """Loops that each stay within one strip may still add up to a long time."""
        if any(op.kind in ir.LOOPS and not _is_short(op) for op in block.walk()):
            self._poll_if_due()

    def _poll_if_due(self) -> None:
        with self.code.when(self.work_until_poll.get() <= 0, likely=False):
            self._poll()

    def _poll(self) -> None:
        """The user may want a block to stop, or it may be waiting for a lock whose holder has failed."""
        self.work_until_poll.set(self.code.const(_WORK_BETWEEN_POLLS))
        with self.code.when(self.code.call(POLL_SYMBOL, I64, self.failure).ne(0)):
            self._fail(STOPPED)
        self._after_python()

    def _while(self, op: Op) -> None:
        code, (homes, iteration) = self.code, self._loop(op)
        body, after = code.new_label(), code.new_label()
        code.branch(self.scalars[op.condition], body, after)
        code.label = body
        iteration()
        self.work_until_poll.set(self.work_until_poll.get() - _iteration_work(op))
        self._poll_if_due()
        code.branch(self.scalars[op.regions[0].results[0]].to(FLAG), body, after)
        code.label = after
        self._bind(op.results, homes)
