"""A compiled kernel, and a launch of it with its arguments bound."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tegula.backends.device import DeviceError, Operand
from tegula.backends.wgpu import lower, reports, terms
from tegula.backends.wgpu.arrays import FIRST_BINDING, Arrangement
from tegula.compiler import effects, ir
from tegula.compiler.host import HostScalars
from tegula.compiler.ir import Value
from tegula.compiler.semantics import Array

if TYPE_CHECKING:
    from tegula.backends.wgpu.device import WgpuDevice

ALIGNMENT = 256
"""Every adapter accepts a binding that starts at a multiple of this."""
_MOST_BLOCKS = 1 << 31

_launch_ids = itertools.count()


@dataclass(frozen=True, eq=False)
class Launch:
    program: WgpuProgram
    id: int
    pipeline: Any
    bind_group: Any
    groups: int
    storages: list[Any]


class _Variant(NamedTuple):
    shader: lower.Shader
    pipeline: Any
    layout: Any
    fixed: dict[int, Any]


class WgpuProgram:
    """Lists, very large arrays and shared storages change the bindings, so each way has its own shader."""

    def __init__(self, device: WgpuDevice, kernel: ir.KernelIR) -> None:
        self._device, self.kernel = device, kernel
        self.slot_words = reports.slot_words(kernel)
        self.prints = any(op.kind == "print" for op in kernel.body.walk())
        self._written = effects.written_memory(kernel)
        self._variants: dict[tuple[Arrangement, ...], _Variant] = {}
        memories = (param for param in kernel.entry.params if param.type.is_memory)
        shader = self._variant(tuple(Arrangement(writable=x in self._written) for x in memories)).shader
        self.source = shader.source
        self._input_words = _InputWords(kernel, shader.inputs)

    def _variant(self, arrangements: tuple[Arrangement, ...]) -> _Variant:
        if arrangements in self._variants:
            return self._variants[arrangements]
        device, shader = self._device, lower.lower(self.kernel, self._device.target, arrangements)
        kinds, fixed = {lower.LAUNCH: "uniform", lower.REPORT: "storage"}, {lower.REPORT: device.report}
        if shader.scratch_bytes:
            kinds[lower.SCRATCH] = "storage"
        if shader.constants:
            kinds[lower.CONSTANTS] = "read-only-storage"
            fixed[lower.CONSTANTS] = device.filled(np.concatenate(shader.constants), "STORAGE")
        if self.prints:
            kinds[lower.LOG], fixed[lower.LOG] = "storage", device.log
        modes = [
            "storage" if x.writable else "read-only-storage" for x in arrangements for _ in range(x.bindings)
        ]
        capacity = device.adapter.limits["storage_buffers"] - (len(kinds) - 1)
        if len(modes) > capacity:
            raise DeviceError(
                f"the arrays of {self.kernel.name} need {len(modes)} bindings of at most "
                f"{device.target.binding_bytes} bytes, and the adapter has {capacity} for them"
            )
        kinds |= dict(enumerate(modes, FIRST_BINDING))
        self._variants[arrangements] = _Variant(
            shader, *device.pipeline(self.kernel.name, shader.source, kinds), fixed
        )
        return self._variants[arrangements]

    def prepare(self, grid: Sequence[int], arguments: Sequence[Any]) -> Launch:
        device, blocks = self._device, math.prod(grid)
        if blocks > _MOST_BLOCKS:
            raise DeviceError(
                f"the grid {tuple(grid)} has {blocks} blocks, and a launch can have {_MOST_BLOCKS}"
            )
        grid = (*grid, *[1] * (ir.GRID_RANK - len(grid)))
        given = dict(zip(self.kernel.entry.params, arguments, strict=True))
        arrays = {x: y if isinstance(y, list) else [y] for x, y in given.items() if x.type.is_memory}
        arrangements, table, resources = self._bind(arrays)
        variant = self._variant(arrangements)
        groups = min(blocks, 1 if self.prints else device.adapter.limits["workgroups"])
        groups = min(groups, reports.SLOT_WORDS // max(1, self.slot_words))
        number = next(_launch_ids) % 0xFFFFFFFF + 1
        axes = [(size, math.prod(grid[axis + 1 :]), 0, 0) for axis, size in enumerate(grid)] if blocks else []
        rows = np.array([(0, number, blocks, 0), *axes, *(table or [(0, 0, 0, 0)])], np.uint32)
        buffers = dict(variant.fixed)
        record = np.concatenate([rows.reshape(-1), self._input_words(grid, arguments)])
        buffers[lower.LAUNCH] = device.filled(record, "UNIFORM")
        if variant.shader.scratch_bytes:
            buffers[lower.SCRATCH], groups = device.scratch(variant.shader.scratch_bytes, groups)
        bound = {binding: (buffer, 0, buffer.size) for binding, buffer in buffers.items()}
        bound |= dict(enumerate(resources, FIRST_BINDING))
        bind_group = device.bind_group(variant.layout, bound) if blocks else None
        storages = [*buffers.values(), *(operand.storage for each in arrays.values() for operand in each)]
        return Launch(self, number, variant.pipeline, bind_group, groups, storages)

    def _bind(
        self, arrays: dict[Value, list[Operand]]
    ) -> tuple[tuple[Arrangement, ...], list[tuple[int, ...]], list[tuple[Any, int, int]]]:
        """How each parameter is bound, the table of arrays, and the range of a buffer for each binding."""
        most = self._device.target.binding_bytes
        # One buffer cannot be bound as read-only and as writable at once.
        storages = {param: {operand.storage for operand in operands} for param, operands in arrays.items()}
        writable = set(self._written)
        changing = set().union(*(storages[param] for param in writable))
        while sharing := [x for x in storages.keys() - writable if not changing.isdisjoint(storages[x])]:
            writable.update(sharing)
            changing.update(*(storages[param] for param in sharing))
        arrangements, table = [], list[tuple[int, ...]]()
        resources: list[tuple[Any, int, int]] = []
        for param, operands in arrays.items():
            before = len(resources)
            for storage, first, start, stop in operands:
                if stop <= start:
                    first, start, stop = 0, 0, 4
                start, stop = start // ALIGNMENT * ALIGNMENT, -(-stop // 4) * 4
                table.append((FIRST_BINDING + len(resources), (first - start) // param.dtype.itemsize, 0, 0))
                resources += [(storage.buffer, at, min(most, stop - at)) for at in range(start, stop, most)]
            arrangements.append(Arrangement(len(operands), len(resources) - before, param in writable))
        return tuple(arrangements), table, resources


class _InputWords(HostScalars[Array]):
    """The scalars that a shader reads, two words each."""

    def __init__(self, kernel: ir.KernelIR, inputs: list[Value]) -> None:
        super().__init__(kernel, inputs)
        self._inputs = inputs

    def answer(self, grid: Sequence[int], values: dict[Value, Array]) -> Array:
        self.evaluate(grid, values)
        words = np.zeros((len(self._inputs) // 2 * 2 + 2, 2), np.uint32)
        for row, value in zip(words, self._inputs, strict=False):
            row[:] = terms.words_of(values[value])
        return words.reshape(-1)
