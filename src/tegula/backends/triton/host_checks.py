"""Checks that depend only on the arguments and the block's index. The host makes them for all blocks.

To hear of a check inside a kernel, the host has to wait for the GPU after every launch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tegula.compiler import ir, semantics
from tegula.compiler.ir import Op, Value
from tegula.compiler.semantics import Array

_BLOCKS_AT_ONCE, _REMEMBERED = 1 << 18, 256
_SOURCES = ("const", "bid", "num_blocks")


def find(kernel: ir.Kernel) -> list[Op]:
    """An assertion stays where the user put it, after whatever the block does first."""
    known, found = set(kernel.entry.params), []
    for op in (*kernel.entry.ops, *kernel.body.ops):
        if not known.issuperset(op.operands):
            continue
        if op.is_pure_scalar and (op.kind in _SOURCES or op.kind in semantics.ELEMENTWISE):
            known.add(op.result)
        elif op.kind == "check" and op.attrs["site"].role != "assertion":
            found.append(op)
    return found


class HostChecks:
    def __init__(self, kernel: ir.Kernel) -> None:
        self._checks, self._ops = find(kernel), list[Op]()
        needed = {operand for check in self._checks for operand in check.operands}
        for op in reversed((*kernel.entry.ops, *kernel.body.ops)):
            if not needed.isdisjoint(op.results):
                self._ops.insert(0, op)
                needed.update(op.operands)
        self._params = {slot: param for slot, param in enumerate(kernel.entry.params) if param in needed}
        self._axes = {op.attrs["axis"] for op in self._ops if op.kind == "bid"}
        self._verify = functools.lru_cache(_REMEMBERED)(self._verify_numbers)

    def verify(self, grid: Sequence[int], arguments: Sequence[Any]) -> None:
        if self._checks:
            self._verify(tuple(grid), *(arguments[slot] for slot in self._params))

    def _verify_numbers(self, grid: tuple[int, ...], *numbers: Any) -> None:
        values = {
            x: semantics.literal(n, x.dtype) for x, n in zip(self._params.values(), numbers, strict=True)
        }
        counts = [count if axis in self._axes else 1 for axis, count in enumerate(grid)]
        for first in range(0, math.prod(counts), _BLOCKS_AT_ONCE):
            blocks = np.arange(first, min(first + _BLOCKS_AT_ONCE, math.prod(counts)))
            self._evaluate(values, grid, np.unravel_index(blocks, counts))
            passed = np.array([np.broadcast_to(values[op.operands[0]], blocks.shape) for op in self._checks])
            if not passed.all():
                block, number = np.argwhere(~passed.T)[0]
                check = self._checks[number]
                details = [int(np.broadcast_to(values[x], blocks.shape)[block]) for x in check.operands[1:]]
                raise check.attrs["site"].failure(details)

    def _evaluate(self, values: dict[Value, Array], grid: Sequence[int], index: Sequence[Array]) -> None:
        for op in self._ops:
            if op.kind == "const":
                values[op.result] = op.attrs["value"]
            elif op.kind in _SOURCES:
                values[op.result] = np.array(
                    (index if op.kind == "bid" else grid)[op.attrs["axis"]], np.int32
                )
            else:
                operands = [values[operand] for operand in op.operands]
                values[op.result] = semantics.evaluate(op.kind, operands, op.result.dtype)
