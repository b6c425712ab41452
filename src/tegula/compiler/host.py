"""Scalars that depend only on a launch's arguments, its grid and a block's index, computed on the host.

A GPU then needs no code for them. And to hear of a check inside a kernel, the host would have to wait for it.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from tegula.compiler import ir, semantics
from tegula.compiler.ir import Op, Value
from tegula.compiler.semantics import Array

T = TypeVar("T")

_BLOCKS_AT_ONCE, _CACHED_ANSWERS = 1 << 18, 256


class HostScalars(abc.ABC, Generic[T]):
    """Answers one question about a launch. Sizes seldom change, so it keeps its latest answers."""

    def __init__(self, kernel: ir.KernelIR, wanted: Iterable[Value]) -> None:
        needed, self.ops = set(wanted), list[Op]()
        for op in reversed((*kernel.entry.ops, *kernel.guard.ops, *kernel.body.ops)):
            if not needed.isdisjoint(op.results):
                self.ops.append(op)
                needed.update(op.operands)
        self.ops.reverse()
        self._params = {slot: param for slot, param in enumerate(kernel.entry.params) if param in needed}
        self._answers: dict[str, T] = {}

    def __call__(self, grid: Sequence[int], arguments: Sequence[Any]) -> T:
        """It reads no memory, so the arrays among the arguments may be of any kind."""
        # As text, 0.0 and -0.0 differ.
        key = repr([grid, *(arguments[slot] for slot in self._params)])
        try:
            return self._answers[key]
        except KeyError:
            if len(self._answers) >= _CACHED_ANSWERS:
                self._answers.clear()
        values = {x: semantics.literal(arguments[slot], x.dtype) for slot, x in self._params.items()}
        answer = self._answers[key] = self.answer(grid, values)
        return answer

    @abc.abstractmethod
    def answer(self, grid: Sequence[int], values: dict[Value, Array]) -> T:
        """`values` has the parameters."""

    def evaluate(self, grid: Sequence[int], values: dict[Value, Array], index: Sequence[Array] = ()) -> None:
        """Adds the wanted scalars to `values`. `index` may name many blocks, and each gets an element."""
        for op in self.ops:
            if op.kind == "const":
                values[op.result] = op.attrs["value"]
            elif op.kind in ("bid", "num_blocks"):
                values[op.result] = np.array(
                    (index if op.kind == "bid" else grid)[op.attrs["axis"]], np.int32
                )
            else:
                operands = [values[operand] for operand in op.operands]
                values[op.result] = semantics.evaluate(op.kind, operands, op.result.dtype)


class HostChecks(HostScalars[None]):
    """Makes some checks for every block, and raises the error of the first block that fails one."""

    def __init__(self, kernel: ir.KernelIR, ops: Iterable[Op]) -> None:
        self._checks = [op for op in ops if op.kind == "check"]
        super().__init__(kernel, (operand for check in self._checks for operand in check.operands))

    def answer(self, grid: Sequence[int], values: dict[Value, Array]) -> None:
        axes = {op.attrs["axis"] for op in self.ops if op.kind == "bid"}
        counts = [count if axis in axes else 1 for axis, count in enumerate(grid)]
        for first in range(0, math.prod(counts), _BLOCKS_AT_ONCE):
            blocks = np.arange(first, min(first + _BLOCKS_AT_ONCE, math.prod(counts)))
            self.evaluate(grid, values, np.unravel_index(blocks, counts) if axes else ())
            if failed := [check for check in self._checks if not values[check.condition].all()]:
                check = min(failed, key=lambda check: values[check.condition].argmin())
                block = values[check.condition].argmin()
                details = [int(np.broadcast_to(values[x], blocks.shape)[block]) for x in check.details]
                raise check.attrs["site"].failure(details)


def block_checks(kernel: ir.KernelIR) -> list[Op]:
    """Those of the body that the host can make. An assertion stays after whatever its block does first."""
    known, found = set(kernel.entry.params), []
    for op in (*kernel.entry.ops, *kernel.body.ops):
        if not known.issuperset(op.operands):
            continue
        if op.is_pure_scalar:
            known.add(op.result)
        elif op.kind == "check" and op.attrs["site"].role != "assertion":
            found.append(op)
    return found
