"""Launches a kernel. A repeat launch runs wholly in native code; all else comes through Python."""

from __future__ import annotations

import abc
import functools
import math
import struct
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from tegula import debug, torch_internals
from tegula.backends import interpreter
from tegula.compiler.errors import LaunchError
from tegula.runtime import (
    ahead,
    autograd,
    compilation,
    device_launches,
    devices,
    native,
    observers,
    recording,
    safety,
    summaries,
    symbolic,
    threads,
    tracing,
)
from tegula.runtime.arrays import Partitioned, Spec, is_array, is_torch
from tegula.runtime.native import arguments as native_arguments
from tegula.runtime.signature import Binding, Mode, Signature
from tegula.runtime.specialization import Specialization, Trace
from tegula.torch_internals import IS_PROFILING

# Constants that are objects are probed by identity, so fresh but equal ones could pile up.
_MAX_PROBES = 512

_launchers: weakref.WeakSet[Launcher] = weakref.WeakSet()


def all_launchers() -> list[Launcher]:
    with compilation.lock:
        return list(_launchers)


def _not_loaded(probes: Any, modes: Any, grid: Any, arguments: Any) -> bool:
    return False


_native_launch: Callable[[Any, Any, Any, Any], Any] = _not_loaded


def _use_native_launcher() -> None:
    global _native_launch
    _native_launch = native.runtime().launch


class Launcher(abc.ABC):
    """The run-time half of a kernel. The language supplies the tracing."""

    is_built_in = False
    """Whether it is a part of an op, which profiles show in its place."""

    def __init__(
        self, name: str, parameters: Sequence[str], modes: Sequence[Mode], *, constant_grid: bool
    ) -> None:
        self.name = name
        self._parameters, self._modes, self._constant_grid = parameters, modes, constant_grid
        self._native_modes = bytes([constant_grid, *(mode.is_exact for mode in modes)])
        self._probes: dict[bytes, tuple[Any, ...]] = {}
        self._on_device = tracing.Replayer(functools.partial(self._launch, False), patience=2)
        self._table: dict[tuple[Signature, bool], Specialization] = {}

    @abc.abstractmethod
    def _trace(self, signature: Signature) -> Trace: ...

    @property
    @abc.abstractmethod
    def _definition(self) -> tuple[Any, ...]:
        """The function, and the options that a trace depends on."""

    @abc.abstractmethod
    def _positional(self, arguments: Sequence[Any], named: dict[str, Any]) -> Sequence[Any]:
        """One argument for each parameter."""

    def __call__(self, *arguments: Any, **named: Any) -> None:
        """Runs now, on the grid that the partitions among the arguments give."""
        if named:
            arguments = tuple(self._positional(arguments, named))
        if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
            self._record_for_torch(None, arguments)
        elif observers.active or (torch and torch_internals.profiler_globals[IS_PROFILING]):
            self._run_observed(None, arguments)
        elif (outcome := _native_launch(self._probes, self._native_modes, None, arguments)) is not None:
            self._finish(outcome, None, arguments)

    def run(self, grid: Any, arguments: Sequence[Any]) -> None:
        if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
            self._record_for_torch(grid, arguments)
        elif observers.active or (torch and torch_internals.profiler_globals[IS_PROFILING]):
            self._run_observed(grid, arguments)
        elif (outcome := _native_launch(self._probes, self._native_modes, grid, arguments)) is not None:
            self._finish(outcome, grid, arguments)

    def _run_observed(self, grid: Any, arguments: Sequence[Any]) -> None:
        if self.is_built_in or recording.is_capturing():
            self.run_unobserved(grid, arguments)
            return
        with observers.around(observers.Launch(self, grid, tuple(self._positional(arguments, {})))):
            self.run_unobserved(grid, arguments)

    def run_unobserved(self, grid: Any, arguments: Sequence[Any]) -> None:
        if (outcome := _native_launch(self._probes, self._native_modes, grid, arguments)) is not None:
            self._finish(outcome, grid, arguments)

    def named(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """The arguments as a profile shows them."""
        pairs = zip(self._parameters, arguments, strict=True)
        return {name: x.array if isinstance(x, Partitioned) else x for name, x in pairs}

    def _record_for_torch(self, grid: Any, arguments: Sequence[Any]) -> None:
        from tegula.runtime import torch_launches

        torch_launches.record(self, self._modes, grid, arguments, self._constant_grid)

    def writes(self, grid: Any, arguments: Sequence[Any]) -> list[bool]:
        """For each array among the arguments, whether a launch may write to it."""
        slots = self.specialize(*arguments, grid=grid).written_slots
        return [bound.slot in slots for bound in self.bind(arguments).arrays]

    def specialize(self, *arguments: Any, grid: Any = None) -> Specialization:
        """Traces the kernel for these arguments, without compiling it. Any array may be a `Spec`."""
        binding = self.bind(arguments)
        fixed = safety.resolve_grid(grid, binding.arrays) if self._constant_grid else None
        plain = self._specialization(Signature(binding.arguments, fixed), binding)
        has_specs = any(isinstance(bound.array, Spec) for bound in binding.arrays)
        return plain if has_specs else self._for_memory(plain, binding)

    def compile(self, *arguments: Any, grid: Any = None) -> Specialization:
        """Does all that a first launch would, except run. Any array may be a `Spec`."""
        specialization = self.specialize(*arguments, grid=grid)
        if (device := devices.executor(self.bind(arguments).device)) != devices.HOST:
            specialization.program(devices.queue_of(device))
        elif devices.backend() == "cpu":
            specialization.load()
        return specialization

    def interpret(self, *arguments: Any) -> None:
        """Runs in NumPy, whatever the back end, and compiles nothing."""
        binding = self.bind(arguments)
        self._interpret(self.specialize(*arguments), safety.resolve_grid(None, binding.arrays), binding)

    def _interpret(self, specialization: Specialization, grid: Sequence[int], binding: Binding) -> None:
        # An op may define repeated indices to leave any one of their values.
        interpreter.run(specialization.kernel_ir, grid, binding.values, finds_races=not self.is_built_in)

    def specializations(self) -> list[Specialization]:
        return list(self._table.values())

    def evict(self, chosen: Callable[[Specialization], bool]) -> int:
        with compilation.lock:
            keys = [key for key, specialization in list(self._table.items()) if chosen(specialization)]
            if evicted := {self._table.pop(key) for key in keys}:
                self._probes.clear()
                tracing.forget(evicted)
        return len(keys)

    def bind(self, arguments: Sequence[Any]) -> Binding:
        return Binding(self._parameters, self._modes, self._positional(arguments, {}))

    def _specialization(self, signature: Signature, binding: Binding) -> Specialization:
        key = (signature, debug.enabled("nan-padding"))
        if (found := self._table.get(key)) and not found.is_stale:
            return found
        with compilation.lock:
            self.evict(lambda specialization: specialization.is_stale)
            if key not in self._table:
                names = {
                    bound.slot: bound.name.partition("[")[0] if bound.is_listed else bound.name
                    for bound in binding.arrays
                }
                call = f"{self.name}({', '.join(map(str, signature.arguments))})"
                trace, is_host = functools.partial(self._trace, signature), binding.device == devices.HOST
                stored_as = summaries.key_of(self._definition, signature) if is_host else None
                self._table[key] = Specialization(self.name, trace, signature, call, names, stored_as)
                _launchers.add(self)
            return self._table[key]

    def _for_memory(self, plain: Specialization, binding: Binding) -> Specialization:
        """The variant that stays right although what it writes shares memory with other arguments."""
        same, overlapping = safety.check_memory(binding.arrays, plain.written_slots)
        if not (same or overlapping):
            return plain
        return self._specialization(
            plain.memory_key._replace(same_arrays=same, overlapping=overlapping), binding
        )

    def _finish(self, outcome: Any, grid: Any, arguments: Sequence[Any]) -> None:
        """Native code gave a failure, or the key that it missed, or False if it could not decide."""
        if isinstance(outcome, tuple):
            (_, specialization, _), report = outcome
            raise specialization.failure(report)
        if type(grid) is list or type(arguments) is not tuple or len(arguments) != len(self._parameters):
            # Native code reads only tuples, with every default filled in.
            grid = tuple(grid) if type(grid) is list else grid
            self.run_unobserved(grid, tuple(self._positional(arguments, {})))
            return
        if self._on_device.programs and (program := self._on_device.replay((grid, arguments))):
            self._tell_torch(_tensors_in(arguments), program.written_among((grid, arguments)))
        else:
            self._launch(outcome, grid, arguments)

    def _launch(self, key: Any, grid: Any, arguments: Sequence[Any]) -> None:
        binding = self.bind(arguments)
        if spec := next((bound for bound in binding.arrays if isinstance(bound.array, Spec)), None):
            raise LaunchError(f"`{spec.name}` is a Spec, which has no memory to run on; use kernel.compile")
        counts = safety.resolve_grid(grid, binding.arrays)
        fixed = tuple(map(symbolic.pinned, counts)) if self._constant_grid else None
        signature = Signature(binding.arguments, fixed)
        try:
            chosen = self._for_memory(plain := self._specialization(signature, binding), binding)
        except ahead.Miss as miss:
            miss.postpone(
                (self, signature),
                lambda: self._for_memory(self._specialization(signature, binding), binding).load(),
            )
            return
        if math.prod(counts) == 0:
            return
        written = sum(
            1 << number
            for number, x in enumerate(binding.arrays)
            if x.slot in plain.written_slots or x.partition
        )
        tensors = binding.tensors
        self._tell_torch(
            list(tensors.values()), [x for number, x in tensors.items() if written >> number & 1]
        )
        if (device := devices.executor(binding.device)) != devices.HOST:
            is_repeatable = (
                binding.is_native and binding.device != devices.HOST and not recording.is_capturing()
            )
            if not (is_repeatable and self._on_device.record((grid, arguments))):
                device_launches.launch(devices.queue_of(device), chosen, counts, binding)
            return
        if devices.backend() == "interpreter":
            recording.perform(lambda: self._interpret(chosen, counts, binding))
            return
        _use_native_launcher()
        # A probe would outlast the debugging switch.
        can_probe = binding.is_native and not (chosen.memory_key.overlapping or debug.enabled("nan-padding"))
        if key and can_probe:
            self._remember(key, plain, chosen, written, arguments)
        recording.perform(functools.partial(_run_once, chosen, counts, binding), (chosen, counts, binding))

    def _tell_torch(self, tensors: list[Any], written: list[Any]) -> None:
        if tensors:
            autograd.before_launch(self, tensors, written)

    def _remember(
        self,
        key: bytes,
        plain: Specialization,
        chosen: Specialization,
        written: int,
        arguments: Sequence[Any],
    ) -> None:
        is_aliased_key = key.endswith(struct.pack("q", native_arguments.ALIASED))
        # An aliased call first needs the plain entry, if only to learn from it which arrays are written.
        entry = chosen.entry(written, with_code=is_aliased_key or chosen is plain)
        if len(self._probes) >= _MAX_PROBES:
            self._probes.clear()
        self._probes[key] = (entry, chosen, _constant_objects(arguments))
        # Checking afterwards needs no lock: an eviction that this misses clears the probes itself.
        if chosen not in self.specializations():
            self._probes.pop(key, None)


def _run_once(specialization: Specialization, grid: Sequence[int], binding: Binding) -> None:
    words = [*grid, *map(binding.word, binding.values)]
    threads.refresh()
    if failure := native.runtime().run_job(specialization.entry(0), struct.pack(f"{len(words)}q", *words)):
        raise specialization.failure(failure[1])


def _tensors_in(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if is_torch(value) else []


def _constant_objects(arguments: Sequence[Any]) -> list[Any]:
    """A key holds these by address, which no other object may then take over."""
    found: list[Any] = []
    for argument in arguments:
        if isinstance(argument, Partitioned) or is_array(argument):
            continue
        if isinstance(argument, tuple):
            found += [type(argument), *_constant_objects(argument)]
        else:
            found.append(argument)
    return found
