"""Turns a launch into steps for a GPU. Host arrays among its arguments are copied there and back."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tegula.backends.device import DeviceError, Operand, Program
from tegula.compiler.semantics import Array
from tegula.runtime import graph
from tegula.runtime.arrays import address_of, is_array, is_gpu_tensor
from tegula.runtime.device_arrays import DeviceArray, Storage, bytes_spanned, from_tensor, span_of
from tegula.runtime.devices import Queue
from tegula.runtime.signature import Binding
from tegula.runtime.signature_key import call_key
from tegula.runtime.specialization import Specialization


class Shortcut(NamedTuple):
    """A launch that has passed every check. One of the same form differs only in its arrays' storages."""

    queue: Queue
    program: Program
    reports: bool
    grid: Sequence[int]
    values: list[Any]
    places: list[tuple[int, tuple[int, ...]]]
    """For each array, its slot among the values and its bytes in its storage."""

    def run(self, arrays: Sequence[DeviceArray]) -> None:
        values = self.values.copy()
        for array, (slot, place) in zip(arrays, self.places, strict=True):
            values[slot] = Operand(array.storage.handle, *place)
        with self.queue.lock:
            prepared = self.program.prepare(self.grid, values)
        graph.perform(graph.DeviceStep(self.queue, prepared, self.reports))


def form_of(grid: Any, arguments: tuple[Any, ...]) -> tuple[Any, list[DeviceArray]]:
    """A key for a launch on a device's arrays, or None, and those arrays. Objects count by their address."""
    found: list[Any] = []
    form = _shadowed((grid, *arguments), found)
    if not found or any(type(array) is not DeviceArray for array in found) or not (key := call_key(form)):
        return None, []
    storages = [array.storage for array in found]
    places = ((x.queue, storages.index(x), array.first) for x, array in zip(storages, found, strict=True))
    return (key, *places), found


def _shadowed(value: Any, found: list[Any]) -> Any:
    if isinstance(value, tuple):
        return type(value), *[_shadowed(item, found) for item in value]
    if is_array(value):
        found.append(from_tensor(value, "an argument") if is_gpu_tensor(value) else value)
        return getattr(found[-1], "shadow", None)
    return value


def shortcut(queue: Queue, specialization: Specialization, grid: Sequence[int], binding: Binding) -> Shortcut:
    places = [(bound.slot, binding.values[bound.slot].operand()[1:]) for bound in binding.arrays]
    values = [None if type(value) is DeviceArray else value for value in binding.values]
    return Shortcut(queue, specialization.program(queue), specialization.reports, grid, values, places)


def launch(queue: Queue, specialization: Specialization, grid: Sequence[int], binding: Binding) -> None:
    specialization.run_guard(grid, binding.values)
    _check_sizes(queue, specialization.name, binding)
    program = specialization.program(queue)
    by_slot = [value if isinstance(value, list) else [value] for value in binding.values]
    on_host = [(slot, x) for slot, values in enumerate(by_slot) for x in values if isinstance(x, np.ndarray)]
    twins = _twins(queue, [array for _, array in on_host])
    with queue.lock:
        prepared = program.prepare(grid, [_operand(value, twins) for value in binding.values])
    step = graph.DeviceStep(queue, prepared, specialization.reports)
    if not on_host:
        graph.perform(step)
        return
    pairs = [(array, twins[id(array)], slot in specialization.written_slots) for slot, array in on_host]
    graph.perform(graph.PythonStep(functools.partial(_run_on_copies, step, pairs)))


def _operand(value: Any, twins: dict[int, DeviceArray]) -> Any:
    if isinstance(value, list):
        return [_operand(item, twins) for item in value]
    value = twins[id(value)] if isinstance(value, np.ndarray) else value
    return value.operand() if type(value) is DeviceArray else value


def _check_sizes(queue: Queue, kernel: str, binding: Binding) -> None:
    if (limit := queue.adapter.limits.get("array_bytes")) is None:
        return
    for name, array, *_ in binding.arrays:
        if array.size and (span := span_of(array.shape, array.strides) - 1 + array.itemsize) > limit:
            raise DeviceError(
                f"{kernel}: `{name}` spans {span:,} bytes, but {queue.adapter.model} takes at most {limit:,}"
            )


def _twins(queue: Queue, arrays: Sequence[Array]) -> dict[int, DeviceArray]:
    """Room on the device for each array, by its `id`. Those whose spans cross do so there too."""
    groups: list[tuple[int, int, list[Array]]] = []
    for array in sorted((x for x in arrays if x.size), key=byte_bounds):
        start, stop = byte_bounds(array)
        if groups and start < groups[-1][1]:
            low, high, members = groups.pop()
            groups.append((low, max(high, stop), [*members, array]))
        else:
            groups.append((start, stop, [array]))
    twins = {id(x): Storage(queue, 0).array(x.shape, x.dtype) for x in arrays if not x.size}
    for low, high, members in groups:
        widest = max(members, key=lambda array: array.itemsize)
        low -= (low - address_of(widest)) % widest.itemsize
        if any((address_of(array) - low) % array.itemsize for array in members):
            raise DeviceError(f"{queue.name} cannot take arrays that overlap by a part of an element")
        storage = Storage(queue, high - low)
        twins |= {id(x): storage.array(x.shape, x.dtype, address_of(x) - low, x.strides) for x in members}
    return twins


def _run_on_copies(step: graph.DeviceStep, pairs: Sequence[tuple[Array, DeviceArray, bool]]) -> None:
    # Whole arrays come back, which would undo what another thread's launch wrote meanwhile.
    with step.queue.lock:
        for array, twin, _ in pairs:
            if array.size:
                step.queue.write(twin.storage.handle, twin.operand().start, bytes_spanned(array))
        step.queue.run([step.launch], reports=step.reports)
        for array, twin, is_written in pairs:
            if is_written:
                array[...] = twin.with_gaps()
