"""Runs tile IR in NumPy, one block at a time. It is the oracle for every other back end."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tegula.backends.races import RaceDetector
from tegula.compiler import ir, semantics
from tegula.compiler.errors import BoundsError
from tegula.compiler.ir import Block, Op, Value
from tegula.compiler.semantics import CHAINED_DEPTH, Array

# Products add their terms in a CPU's order, on which rests a claim that a row has the same bits in any tile.
_LONGEST_CHAIN = 256


class Memory:
    """The span of an array as one flat run of elements, with offset 0 at the array's first."""

    def __init__(self, array: Array) -> None:
        reach = [
            (size - 1) * stride // array.itemsize
            for size, stride in zip(array.shape, array.strides, strict=True)
        ]
        self._origin = -sum(step for step in reach if step < 0)
        lowest = np.flip(array[np.newaxis], tuple(axis + 1 for axis, step in enumerate(reach) if step < 0))
        span = sum(map(abs, reach)) + 1 if array.size else 0
        words = as_strided(lowest.view(f"u{array.itemsize}"), (span,), (array.itemsize,))
        self.flat = words.view(array.dtype)

    def places(self, offsets: Array, op: Op) -> Array:
        places = offsets + self._origin
        if ((places < 0) | (places >= self.flat.size)).any():
            raise BoundsError("an unchecked access lies outside its array", op.location)
        return places


def run(
    kernel: ir.KernelIR, grid: Sequence[int], arguments: Sequence[Any], *, finds_races: bool = False
) -> None:
    """`arguments` has an array or a list of arrays for each memory parameter, else a number."""
    machine = Interpreter(grid, RaceDetector() if finds_races else None)
    machine.launch(kernel, arguments, itertools.product(*map(range, grid)))


_UPDATES: dict[str, Callable[..., Any]] = {
    "xchg": lambda old, new: new,
    "cas": lambda old, expected, new: new if old.tobytes() == expected.tobytes() else old,
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


class Interpreter:
    def __init__(self, grid: Sequence[int], races: RaceDetector | None = None) -> None:
        self.grid, self._races = grid, races
        self.block_index: tuple[int, ...] = ()
        self.values: dict[Value, Any] = {}

    def launch(
        self, kernel: ir.KernelIR, arguments: Sequence[Any], blocks: Iterable[tuple[int, ...]]
    ) -> None:
        for param, argument in zip(kernel.entry.params, arguments, strict=True):
            if not param.type.is_memory:
                self.values[param] = semantics.literal(argument, param.dtype)
            else:
                self.values[param] = (
                    [*map(Memory, argument)] if isinstance(argument, list) else Memory(argument)
                )
        with np.errstate(all="ignore"):
            self.run(kernel.entry)
            self.run(kernel.guard)
            for self.block_index in blocks:
                self.run(kernel.body)

    def run(self, block: Block, arguments: Sequence[Any] | None = None) -> list[Any]:
        if arguments is not None:
            self.values.update(zip(block.params, arguments, strict=True))
        for op in block.ops:
            self.execute(op, [self.values[operand] for operand in op.operands])
        return [self.values[result] for result in block.results]

    def execute(self, op: Op, operands: list[Any]) -> None:
        if op.kind in semantics.ELEMENTWISE:
            self.values[op.result] = semantics.evaluate(op.kind, operands, op.result.dtype)
        elif op.regions:
            self.values.update(zip(op.results, getattr(self, f"_{op.kind}")(op, *operands), strict=True))
        else:
            self.values.update(dict.fromkeys(op.results, getattr(self, f"_{op.kind}")(op, *operands)))

    def _const(self, op: Op) -> Any:
        return op.attrs["value"]

    def _iota(self, op: Op) -> Array:
        return np.arange(op.result.size, dtype=np.int32)

    def _bid(self, op: Op) -> Array:
        return np.array(self.block_index[op.attrs["axis"]], np.int32)

    def _num_blocks(self, op: Op) -> Array:
        return np.array(self.grid[op.attrs["axis"]], np.int32)

    def _lookup(self, op: Op, table: Array, codes: Array) -> Array:
        return np.asarray(table[codes % 16])

    def _broadcast(self, op: Op, tile: Array) -> Array:
        return np.broadcast_to(tile, op.result.shape)

    def _reshape(self, op: Op, tile: Array) -> Array:
        return tile.reshape(op.result.shape)

    def _permute(self, op: Op, tile: Array) -> Array:
        return tile.transpose(op.attrs["axes"])

    def _extract(self, op: Op, tile: Array, *places: Array) -> Array:
        return np.asarray(tile[_box(places, op.result.shape)])

    def _insert(self, op: Op, tile: Array, part: Array, *places: Array) -> Array:
        updated = tile.copy()
        updated[_box(places, part.shape)] = part
        return updated

    def _cat(self, op: Op, *parts: Array) -> Array:
        return np.concatenate(parts, op.attrs["axis"])

    def _materialize(self, op: Op, tile: Array) -> Array:
        return tile

    def _repack(self, op: Op, tile: Array) -> Array:
        return np.ascontiguousarray(tile).view(op.result.dtype.numpy)

    def _combine(self, op: Op, earlier: Sequence[Array], later: Sequence[Array]) -> list[Array]:
        combined = self.run(op.regions[0], [*earlier, *later])
        return [np.broadcast_to(part, later[0].shape) for part in combined]

    def _reduce(self, op: Op, *operands: Array) -> list[Array]:
        count = len(op.results)
        identities = operands[count:]
        rows = self._combine(op, identities, [np.moveaxis(x, op.attrs["axis"], 0) for x in operands[:count]])
        while len(rows[0]) > 1:
            if len(rows[0]) % 2:
                rows = [
                    np.concatenate([x, np.full_like(x[:1], i)]) for x, i in zip(rows, identities, strict=True)
                ]
            rows = self._combine(op, [x[0::2] for x in rows], [x[1::2] for x in rows])
        return [x[0, ...] for x in rows]

    def _scan(self, op: Op, *operands: Array) -> list[Array]:
        count, axis = len(op.results), op.attrs["axis"]
        direction = -1 if op.attrs["reverse"] else 1
        rows = [np.moveaxis(x, axis, 0)[::direction] for x in operands[:count]]
        steps = [list(operands[count:])]
        for place in range(len(rows[0])):
            steps.append(self._combine(op, steps[-1], [x[place, ...] for x in rows]))
        return [np.stack(column[::direction], axis) for column in zip(*steps[1:], strict=True)]

    def _mma(self, op: Op, x: Array, y: Array, acc: Array) -> Array:
        wide, depth = np.float64 if op.result.dtype.is_float else np.int64, x.shape[-1]
        x, y = x.astype(wide), y.astype(wide)
        if acc.dtype != np.float32 or depth > _LONGEST_CHAIN:
            return np.asarray(acc + x @ y).astype(acc.dtype)
        terms = (x[..., step, None] * y[..., None, step, :] for step in range(depth))
        return _chained(acc, terms) if depth <= CHAINED_DEPTH else acc + _chained(np.zeros_like(acc), terms)

    def _mma_scaled(self, op: Op, x: Array, y: Array, acc: Array, x_scale: Array, y_scale: Array) -> Array:
        parts = zip(np.split(x, groups := x_scale.shape[-1], -1), np.split(y, groups, -2), strict=True)
        sums = ((left.astype(np.int64) @ right.astype(np.int64)).astype(np.int32) for left, right in parts)
        scales = (x_scale[..., group, None] * y_scale[..., None, group, :] for group in range(groups))
        return _chained(acc, map(np.multiply, sums, scales))

    def _memory_at(self, op: Op, memories: list[Memory], index: Array) -> Memory:
        return memories[int(index)]

    def _memory_as(self, op: Op, memory: Memory) -> Memory:
        raw, dtype = memory.flat.view(np.uint8), op.result.dtype
        return Memory(raw[: raw.size - raw.size % dtype.itemsize].view(dtype.numpy))

    def _window(
        self, op: Op, shape: ir.Shape, memory: Memory, offset: Array, *geometry: Array
    ) -> tuple[Any, Array]:
        """The part of the tile that exists, and where its elements are."""
        strides, extents = geometry[: len(shape)], geometry[len(shape) :]
        sizes = [max(0, min(size, int(extent))) for size, extent in zip(shape, extents, strict=True)]
        steps = np.indices(sizes, sparse=True)
        offsets = np.asarray(
            sum((step * stride for step, stride in zip(steps, strides, strict=True)), offset)
        )
        return _box([0] * len(sizes), sizes), memory.places(offsets, op)

    def _load(self, op: Op, memory: Memory, *geometry: Array) -> Array:
        box, places = self._window(op, op.result.shape, memory, *geometry)
        tile = np.full(op.result.shape, op.attrs["padding"])
        tile[box] = memory.flat[places]
        return tile

    def _store(self, op: Op, memory: Memory, *operands: Array) -> None:
        box, places = self._window(op, operands[-1].shape, memory, *operands[:-1])
        self._write(op, memory, places, operands[-1][box])

    def _write(self, op: Op, memory: Memory, places: Array, values: Array) -> None:
        if self._races:
            self._races.before_write(self.block_index, op, memory.flat, places, values)
        memory.flat[places] = values

    def _gather(self, op: Op, memory: Memory, offsets: Array, mask: Array, padding: Array) -> Array:
        tile = padding.copy()
        tile[mask] = memory.flat[memory.places(offsets[mask], op)]
        return tile

    def _scatter(self, op: Op, memory: Memory, offsets: Array, mask: Array, tile: Array) -> None:
        self._write(op, memory, memory.places(offsets[mask], op), tile[mask])

    def _atomic(self, op: Op, memory: Memory, offsets: Array, mask: Array, *updates: Array) -> Array:
        places, found = memory.places(offsets[mask], op), []
        before = memory.flat[places]
        for place, *values in zip(places, *(x[mask] for x in updates), strict=True):
            found.append(memory.flat[place])
            memory.flat[place] = _UPDATES[op.attrs["update"]](found[-1], *values)
        if op.attrs.get("within_block"):
            # To other blocks it is a plain write.
            after, memory.flat[places] = memory.flat[places], before
            self._write(op, memory, places, after)
        elif self._races:
            self._races.synchronize(self.block_index)
        old = updates[0].copy()
        old[mask] = found
        return old

    def _prefetch(self, op: Op, *window: Any) -> None:
        """A hint has no meaning to reproduce."""

    def _fence(self, op: Op) -> None:
        """Accesses already happen in program order."""

    def _check(self, op: Op, ok: Array, *details: Array) -> None:
        if not ok:
            raise op.attrs["site"].failure([int(detail) for detail in details])

    _assume = _check

    def _print(self, op: Op, *tiles: Array) -> None:
        op.attrs["site"](*tiles)

    def _if(self, op: Op, condition: Array) -> list[Any]:
        return self.run(op.regions[0 if condition else 1])

    def _for(self, op: Op, start: Array, stop: Array, step: Array, *carried: Any) -> Sequence[Any]:
        state: Sequence[Any] = carried
        for index in range(int(start), int(stop), int(step)) if step else ():
            state = self.run(op.regions[0], [np.array(index, start.dtype), *state])
        return state

    def _while(self, op: Op, go: Array, *carried: Any) -> Sequence[Any]:
        state: Sequence[Any] = carried
        while go:
            go, *state = self.run(op.regions[0], state)
        return state


def _box(places: Sequence[Any], sizes: Sequence[int]) -> Any:
    return (
        *(slice(int(at) * size, (int(at) + 1) * size) for at, size in zip(places, sizes, strict=True)),
        ...,
    )


def _chained(total: Array, terms: Iterable[Array]) -> Array:
    """It is rounded after each term."""
    for term in terms:
        total = (total + term).astype(total.dtype)
    return total
