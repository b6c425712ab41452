"""Reads and writes vectors of a strided window, whether on an array or on scratch memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tegula.backends.cpu.emit import FLAG, I32, I64, U8, Ty, Val, concatenate
from tegula.backends.cpu.index import ZERO, Index, Indices, lane_count
from tegula.backends.cpu.loops import Assumption, Loops
from tegula.backends.cpu.target import Target
from tegula.compiler import dtypes, ir
from tegula.compiler.dtypes import DType

CACHE_LINE = 64
# Loading across a gap this small and shuffling beats loading each side.
_MAX_GAP = 4


def register_type(dtype: DType) -> Ty:
    """Narrow floats are held as their bits."""
    if dtype is dtypes.bool_:
        return FLAG
    kind = "u" if dtype.is_narrow_float else dtype.kind[0]
    return Ty(kind, 8 * dtype.itemsize)


def memory_type(element: Ty) -> Ty:
    return U8.of(element.lanes) if element.bits == 1 else element


def from_memory(raw: Val, element: Ty) -> Val:
    return raw.ne(0) if element.bits == 1 else raw


def to_memory(value: Val) -> Val:
    return value.to(memory_type(value.ty))


@dataclass(eq=False)
class Strided:
    loops: Loops
    target: Target
    pointer: Val
    element: Ty
    shape: ir.Shape
    strides: Sequence[Val | int]
    extents: Sequence[Val | None] = ()
    padding: Val | None = None

    def address(self, indices: Sequence[Index]) -> Val:
        """Of the first lane."""
        code, stored = self.loops.code, memory_type(self.element)
        pointer, fixed = self.pointer, ZERO
        for index, stride in zip(indices, self.strides, strict=True):
            if isinstance(stride, int):
                fixed = fixed.plus(index.times(stride))
            elif index != ZERO:
                pointer = pointer.offset(index.first(code) * stride, stored)
        # Counter by counter, so that what outer loops add leaves the inner one.
        for term in sorted(fixed.terms, key=lambda term: term[0].age):
            pointer = pointer.offset(Index((0,), (term,)).base(code), stored)
        return pointer.offset(fixed.lanes[0], stored)

    def read(self, indices: Indices) -> Val:
        stored = memory_type(self.element)
        if self._must_mask(indices):
            return from_memory(self._read_edge(indices), self.element)
        where: dict[int, int] = {}
        pieces, width = [], 0
        for run in self._runs(indices, _MAX_GAP):
            (start, lane), (end, _) = run[0], run[-1]
            first = self.address([index.picked([lane]) for index in indices])
            pieces.append(first.load(stored.of(end - start + 1)))
            where |= {lane: width + offset - start for offset, lane in run}
            width += end - start + 1
        loaded = concatenate(pieces).pick([where[lane] for lane in range(len(where))])
        return from_memory(loaded, self.element)

    def write(self, indices: Indices, value: Val) -> None:
        value = to_memory(value).spread(lane_count(indices))
        if self._must_mask(indices):
            self._write_edge(indices, value)
            return
        for run in self._runs(indices, 1):
            lanes = [lane for _, lane in run]
            self.address([index.picked(lanes[:1]) for index in indices]).store(value.pick(lanes))

    def _runs(self, indices: Indices, max_gap: int) -> list[list[tuple[int, int]]]:
        """Groups lanes that are near each other in memory, as pairs of an offset and a lane."""
        count = lane_count(indices)
        pairs = list(zip((index.offsets(count) for index in indices), self.strides, strict=True))
        placed = sorted(
            (
                [offsets[lane] for offsets, stride in pairs if not isinstance(stride, int)],
                sum(offsets[lane] * stride for offsets, stride in pairs if isinstance(stride, int)),
                lane,
            )
            for lane in range(count)
        )
        runs: list[list[tuple[int, int]]] = []
        last_row = None
        for row, offset, lane in placed:
            if row != last_row or offset - runs[-1][-1][0] > max_gap:
                runs.append([])
            runs[-1].append((offset, lane))
            last_row = row
        return runs

    def _limits(self, indices: Indices) -> list[Assumption]:
        rows = zip(indices, self.extents, self.shape, strict=False)
        return [Assumption(index, extent, size) for index, extent, size in rows if extent is not None]

    def _must_mask(self, indices: Indices) -> bool:
        assumptions = self.loops.scope.assumptions
        if assumptions is None:
            return bool(self._limits(indices))
        assumptions += self._limits(indices)
        return False

    def _existing_lanes(self, indices: Indices) -> Val | None:
        """How many leading lanes exist, if the lanes are neighbours in memory."""
        code, count = self.loops.code, lane_count(indices)
        varying = [
            (index, stride)
            for index, stride in zip(indices, self.strides, strict=True)
            if not index.is_uniform
        ]
        if len(varying) > 1 or any(
            s != 1 or i.lanes != tuple(range(i.lanes[0], i.lanes[0] + count)) for i, s in varying
        ):
            return None
        existing = code.const(count)
        for index, extent, _ in self._limits(indices):
            left = extent - index.first(code)
            existing = (left > 0).select(existing, 0) if index.is_uniform else existing.at_most(left)
        return existing.at_least(0)

    def _scattered(self, indices: Indices) -> tuple[Val, Val]:
        """A pointer and a flag for each lane."""
        code, count = self.loops.code, lane_count(indices)
        offsets, mask = code.const(0, I64.of(count)), code.const(True, FLAG.of(count))
        for index, stride in zip(indices, self.strides, strict=True):
            offsets += index.vector(code) * stride
        for index, extent, _ in self._limits(indices):
            mask &= index.vector(code) < extent
        return self.pointer.offset(offsets, memory_type(self.element)), mask

    def _read_edge(self, indices: Indices) -> Val:
        assert self.padding is not None
        code, count = self.loops.code, lane_count(indices)
        padding = to_memory(self.padding).spread(count)
        existing = self._existing_lanes(indices)
        if existing is None:
            return code.outlined("gather", padding.ty, gather, *self._scattered(indices), padding)
        pointer = self.address(indices)
        if count == 1:
            return gather(pointer, existing > 0, padding)
        if not self.target.masks_lanes_of(padding.ty.bits):
            return code.outlined("load_part", padding.ty, _load_part, pointer, existing, padding)
        mask = code.const(range(count), I32) < existing.to(I32)
        return code.call(f"llvm.masked.load.{padding.ty.suffix}.p0", padding.ty, pointer, mask, padding)

    def _write_edge(self, indices: Indices, value: Val) -> None:
        code, count = self.loops.code, value.ty.lanes
        existing = self._existing_lanes(indices)
        if existing is None:
            code.outlined("scatter", None, scatter, *self._scattered(indices), value)
        elif count == 1:
            scatter(self.address(indices), existing > 0, value)
        elif not self.target.masks_lanes_of(value.ty.bits):
            code.outlined("store_part", None, _store_part, self.address(indices), existing, value)
        else:
            mask = code.const(range(count), I32) < existing.to(I32)
            code.call(f"llvm.masked.store.{value.ty.suffix}.p0", None, value, self.address(indices), mask)


def gather(pointers: Val, mask: Val, padding: Val) -> Val:
    code, ty = pointers.code, padding.ty
    if ty.lanes == 1:
        return code.either(mask, lambda: pointers.load(ty), lambda: padding)
    return code.call(f"llvm.masked.gather.{ty.suffix}.{pointers.ty.suffix}", ty, pointers, mask, padding)


def scatter(pointers: Val, mask: Val, value: Val) -> None:
    code = pointers.code
    if value.ty.lanes == 1:
        with code.when(mask):
            pointers.store(value)
    else:
        code.call(f"llvm.masked.scatter.{value.ty.suffix}.{pointers.ty.suffix}", None, value, pointers, mask)


def prefetch(pointer: Val, level: int = 1, *, to_write: bool = False) -> None:
    """Asks for a line to be brought into the first- or second-level cache."""
    code = pointer.code
    intent, locality, data = (code.const(flag, I32) for flag in (int(to_write), 4 - level, 1))
    code.call("llvm.prefetch.p0", None, pointer, intent, locality, data)


def _copy_lanes(source: Val, destination: Val, count: Val, element: Ty) -> None:
    with source.code.counting(0, count) as lane:
        destination.offset(lane, element).store(source.offset(lane, element).load(element.of(1)))


def _load_part(pointer: Val, count: Val, padding: Val) -> Val:
    code, ty = pointer.code, padding.ty
    with code.when(count >= ty.lanes):
        code.give(pointer.load(ty))
    staging = code.allocate(str(ty))
    staging.store(padding)
    _copy_lanes(pointer, staging, count, ty)
    return staging.load(ty)


def _store_part(pointer: Val, count: Val, value: Val) -> None:
    code = pointer.code
    with code.when(count >= value.ty.lanes):
        pointer.store(value)
        code.give(None)
    staging = code.allocate(str(value.ty))
    staging.store(value)
    _copy_lanes(staging, pointer, count, value.ty)
