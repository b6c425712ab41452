"""The one recorded form: launches over numbered buffers and size variables, with a guard."""

from __future__ import annotations

import functools
import itertools
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from tegula.backends.device import Operand
from tegula.errors import ArgumentError, CaptureError
from tegula.runtime import device_launches, devices, native, recording, symbolic, threads
from tegula.runtime.arrays import Spec, is_gpu_tensor, is_torch
from tegula.runtime.assembly import Assembler
from tegula.runtime.device_arrays import DeviceArray, Storage, from_tensor
from tegula.runtime.native import replay
from tegula.runtime.placeholders import Buffer, Placeholder, unbacked
from tegula.runtime.recording import RecordedLaunch

Values = tuple[Any, ...]

_new_workspace = functools.partial(np.empty, dtype=np.uint8)


class Program:
    """Launches on one device. It keeps their code and fixed arrays alive, but none of its arguments.

    Any number of threads may run it at once: each has its own registers and arena.
    """

    def __init__(
        self,
        launches: Sequence[RecordedLaunch],
        assembler: Assembler | None = None,
        conditions: Collection[Callable[[], object]] = (),
        results: Sequence[Any] = (),
    ) -> None:
        """Without an assembler it has no arguments. `results` are sizes for `evaluate` to give."""
        self.launches, self._conditions = tuple(launches), [(ask, ask()) for ask in conditions]
        is_traced, code = assembler is not None, assembler or Assembler()
        if not is_traced:
            code.add_tuple(())
        places = {launch.binding.device for launch in launches if launch.binding.arrays}
        if len(places) > 1:
            raise CaptureError(f"a program runs on one device, not on {' and '.join(sorted(places))}")
        self.device = places.pop() if places else devices.HOST
        written: dict[Buffer, None] = {}
        fixed = []
        for specialization, _, binding, *_ in launches if is_traced else ():
            for name, array, slot, *_ in binding.arrays:
                if type(array) is not Placeholder:
                    fixed.append(array)
                    if slot in specialization.written_slots:
                        raise CaptureError(
                            f"{specialization.name} writes `{name}`, which is neither an argument of the "
                            "program nor made by np.empty(..., like=)"
                        )
                elif slot in specialization.written_slots and array.buffer in code.arguments:
                    written[array.buffer] = None
        self._written = [
            path for path, buffer in zip(code.paths, code.buffers, strict=True) if buffer in written
        ]
        code.plan_arena(launches)
        self._results, self._arena_size = [code.register(x) for x in results], code.arena_size
        self._device = None if self.device == devices.HOST else _OnDevice(self.device, launches, code)
        self._words = code.finish(() if self._device else launches, list(written), fixed)
        self._kept, self._replay = code.kept, native.runtime().run_program
        self._is_plain = not (self._device or conditions)

    def __reduce__(self) -> Any:
        raise TypeError("a program holds addresses, so it cannot be copied or pickled")

    def run(self, values: Values, observer: Callable[[], object] | None = None) -> bool:
        """Gives False, having done nothing, if the guard fails or a written argument overlaps another.

        `observer` is called after each launch.
        """
        if not self._is_plain:
            if not self._is_current():
                return False
            if self._device:
                return self._device.run(self._words, values, observer)
        outcome = self._replay(self._words, _new_workspace, self._fail, observer, False, values)
        if outcome is True:
            # Without arguments it is part of a capture, which is replayed as it was recorded.
            if values and (recording.is_capturing() or devices.backend() != devices.HOST):
                return False
            threads.refresh()
            outcome = self._replay(self._words, _new_workspace, self._fail, observer, True, values)
        return outcome is None

    def starter(self) -> Callable[[Values], object] | None:
        """A native function that gives None if it has run the program, and else leaves the call to `run`."""
        if not self._is_plain:
            return None
        return functools.partial(self._replay, self._words, _new_workspace, self._fail, None, False)

    def _fail(self, number: int, report: bytes) -> NoReturn:
        launch = self.launches[number]
        raise launch.error() if launch.error else launch.specialization.failure(report)

    def written_among(self, values: Values) -> list[Any]:
        """The torch tensors among a call's arguments that it writes."""
        found = (functools.reduce(_part_of, path, values) for path in self._written)
        return list(filter(is_torch, found))

    def _is_current(self) -> bool:
        return all(ask() == answer for ask, answer in self._conditions)

    def _registers(self, shadows: Values, arrays: list[Any]) -> Any:
        registers = _evaluate(self._words, shadows)
        is_here = registers and all(
            devices.canonical(x.device) == self.device for x in arrays if self.launches
        )
        return registers if is_here and self._is_current() else None

    def evaluate(self, values: Values) -> list[int] | None:
        """Its results for arrays in host memory, or None if its guard fails."""
        registers = _evaluate(self._words, values)
        return registers and [registers[number] for number in self._results]

    def arena_bytes(self, values: Values) -> int:
        """The memory that its temporaries take in such a call. Any array may be a `Spec`."""
        arrays: list[Any] = []
        if (registers := self._registers(_shadowed(values, arrays), arrays)) is None:
            raise ArgumentError("the program was not recorded for arguments like these")
        return int(registers[self._arena_size])

    def seconds(self, values: Values) -> list[float]:
        """Runs it, and gives the time of each launch."""
        stamps = [time.perf_counter()]
        if not self.run(values, lambda: stamps.append(time.perf_counter())):
            raise ArgumentError("the program was not recorded for arguments like these")
        return [stop - start for start, stop in itertools.pairwise(stamps)]


def first_to_admit(programs: Sequence[Program], values: Values) -> Program | None:
    """The first whose guard holds. Any array may be a `Spec`."""
    arrays: list[Any] = []
    shadows = _shadowed(values, arrays)
    return next((program for program in programs if program._registers(shadows, arrays)), None)


def _part_of(value: Any, index: int | None) -> Any:
    return value.fields if index is None else value[index]


def _evaluate(words: Any, values: Values) -> Any:
    threads.refresh()
    registers = native.runtime().evaluate(words, values)
    return registers and memoryview(registers).cast("q")


def _shadowed(value: Any, found: list[Any]) -> Any:
    """The value as native code can read it. Its arrays are added to `found`."""
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [_shadowed(item, found) for item in value])
    if hasattr(value, "with_arrays"):
        return SimpleNamespace(spec=value.spec, fields=_shadowed(value.fields, found))
    if is_gpu_tensor(value):
        value = from_tensor(value, "an argument")
    if isinstance(value, Spec) or hasattr(type(value), "__dlpack__"):
        found.append(value)
    if isinstance(value, Spec):
        # Far from each other, and from any real memory.
        address = (1 << 60) + (len(found) << 44)
        return unbacked(value.shape, value.dtype, [x * value.itemsize for x in value.strides], address)
    return value.shadow if type(value) is DeviceArray else value


class _OnDevice:
    """Native code checks the guard and computes the sizes. The launches go to the device as one batch."""

    def __init__(self, device: str, launches: Sequence[RecordedLaunch], code: Assembler) -> None:
        self._queue, self._launches, self._arena_size = devices.queue_of(device), launches, code.arena_size
        self._reports = any(launch.specialization.reports for launch in launches)
        self._latest: tuple[Any, list[Any], list[Any]] | None = None
        numbers = {buffer: number for number, buffer in enumerate(code.buffers)}

        def source(value: Any) -> Callable[[Any, list[Any]], Any]:
            if type(value) is Placeholder:
                bounds = (value.first, *value.bounds()) if value.size else (0, 0, 0)
                number, offsets = numbers.get(value.buffer, -1), [code.offset_of(value, x) for x in bounds]
                return lambda registers, bases: Operand(
                    bases[number][0], *[bases[number][1] + registers[offset] for offset in offsets]
                )
            if type(value) is symbolic.SymInt:
                register = code.register(value)
                return lambda registers, bases: registers[register]
            constant = device_launches.operand(value, {})
            return lambda registers, bases: constant

        self._sources = [[source(x) for x in (*each.grid, *each.binding.values)] for each in launches]

    def run(self, words: Any, values: Values, observer: Callable[[], object] | None) -> bool:
        arrays: list[Any] = []
        registers, queue = _evaluate(words, _shadowed(values, arrays)), self._queue
        is_here = all(type(array) is DeviceArray and array.storage.queue is queue for array in arrays)
        if not (registers and is_here) or (values and recording.is_capturing()):
            return False
        # The registers hold the arguments' addresses, which no other storage has while these live.
        if (latest := self._latest) is None or latest[0] != registers:
            if registers[self._arena_size] > queue.adapter.limits.get("array_bytes", np.inf):
                return False
            forget = functools.partial(_forget, weakref.ref(self))
            watched = [weakref.ref(array.storage, forget) for array in arrays]
            self._latest = latest = registers, self._prepare(registers, arrays), watched
        if observer is None:
            queue.run(latest[1], reports=self._reports)
            return True
        for prepared in latest[1]:
            queue.run([prepared], reports=True)
            queue.synchronize()
            observer()
        return True

    def _prepare(self, registers: Any, arrays: list[DeviceArray]) -> list[Any]:
        bases, prepared = [(array.storage.handle, array.first) for array in arrays], []
        if self._arena_size != replay.ZERO:
            bases.append((Storage(self._queue, registers[self._arena_size]).handle, 0))
        for launch, sources in zip(self._launches, self._sources, strict=True):
            found, rank = [source(registers, bases) for source in sources], len(launch.grid)
            prepared.append(
                device_launches.prepare(self._queue, launch.specialization, found[:rank], found[rank:])
            )
        return prepared


def _forget(owner: weakref.ref[_OnDevice], _: object) -> None:
    """Prepared launches would keep a dropped argument's memory."""
    if device := owner():
        device._latest = None
