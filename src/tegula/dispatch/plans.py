"""All that can be settled once for calls of one form: the kernel, the outputs, and most checks."""

from __future__ import annotations

import functools
import logging
import sys
import threading
import time
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from tegula.dispatch import placement, profiling, running, selection, tuning
from tegula.dispatch.calls import (
    Code,
    InvalidCall,
    InvalidDType,
    is_tensor,
    kind_of,
    leaves,
    show,
    suggestion,
)
from tegula.dispatch.registry import Band, Definition
from tegula.dispatch.selection import Selection
from tegula.errors import ArgumentError, ArgumentTypeError, TegulaWarning
from tegula.runtime import devices, graph, safety
from tegula.runtime.arrays import is_array, is_torch, tensor_allocator, view_of_tensor
from tegula.runtime.device_arrays import DeviceArray, device_of, shadow_of, viewed
from tegula.runtime.routine import Routine

log = logging.getLogger("tegula.dispatch")

# Warnings are given two frames below `Op.__call__`, and point at its caller.
_CALLER = 4
_ARRAYS: Any = (np.ndarray, DeviceArray)


def _viewed(value: Any) -> Any:
    if isinstance(value, sys.modules["torch"].Tensor):
        return view_of_tensor(value)
    return tuple(map(_viewed, value)) if type(value) is tuple else value


def _all_viewed(arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return tuple([_viewed(x) for x in arguments]), named and {name: _viewed(x) for name, x in named.items()}


class Plan:
    def __init__(
        self, definition: Definition, arguments: Any, named: Any, out: Any, kernel: Any, expect: str | None
    ) -> None:
        self.kept: list[Any] = []
        self._definition = definition
        bound = selection.bind(definition, arguments, named)
        if specs := [name for name, value in leaves(bound).items() if is_tensor(value)]:
            raise ArgumentTypeError(
                f"{definition.name}: `{specs[0]}` only describes a tensor; use dispatch.explain or warmup"
            )
        chosen = selection.resolved(definition, bound, kernel=kernel)
        self._call = call = chosen.valid_call
        self._roles = [*list(bound)[: len(arguments)], *named]
        self._mutated = [self._roles.index(name) for name in definition.mutates]
        self._check_targets(bound, out)
        chosen = tuning.settled(definition, chosen, bound, kernel)
        self.generation, self._policy = chosen.generation, chosen.receipt.policy
        self._has_torch = any(map(is_torch, (*leaves(bound).values(), *running.as_outputs(out))))
        gives_torch = is_torch(next(filter(is_array, bound.values()), None))
        allocators = [
            tensor_allocator(spec) if gives_torch and spec else running.allocator(spec, call.device)
            for spec in running.written(definition, call)
        ]
        self._allocate: Any = (
            allocators[0] if len(allocators) == 1 else lambda: tuple([f() for f in allocators])
        )
        self._is_empty = running.is_empty(definition, call)
        self._kernel = chosen.admitted[0]
        self._function = running.runner(definition, self._kernel, chosen.config, self._roles)
        self._check_values = definition.check_values
        if (platform := chosen.receipt.platform).device != devices.HOST:
            self._function = placement.fitted(
                self._function, definition, self._kernel, call, platform, self._roles
            )
            self._check_values = self._check_values and placement.checking_on_host(self._check_values)
        self._surprise = self._surprise_of(chosen, expect)
        self._is_plain = self._kernel.capturable and not (self._surprise or self._is_empty)
        # A plugin's Python may do more than launch, and in-place ops always overlap their arguments.
        is_built_in = getattr(self._kernel.function, "__module__", "").startswith("tegula.ops.")
        is_repeatable = self._is_plain and is_built_in and platform.device == devices.HOST
        is_repeatable &= call.tensors.keys() <= bound.keys()
        self._routine = Routine() if is_repeatable and not self._mutated else None
        # All that built-in ops check is indices and counts.
        if is_built_in and not any(kind_of(x).startswith(("int", "uint")) for x in call.tensors.values()):
            self._check_values = None
        self._announce(chosen)

    def _surprise_of(self, chosen: Selection, expect: str | None) -> str | None:
        kernels = self._definition.kernels
        if expect in (None, self._kernel.name) or (expect == self._kernel.solution and expect not in kernels):
            return None
        is_known = expect in kernels or any(expect == each.solution for each in kernels.values())
        hint = "" if is_known else f" (there is no such kernel; {suggestion(expect, kernels)})"
        return f"expected {expect}{hint}, but {chosen.receipt}"

    def _announce(self, chosen: Selection) -> None:
        receipt, warned = chosen.receipt, self._definition.warned_fallbacks
        log.info("%s runs %s: %s", receipt.call, receipt.selected, receipt.reason)
        cause = tuple(each.rejection_code for each in receipt.candidates)
        is_fallback = self._kernel.band is Band.REFERENCE and not (chosen.is_asked_for or self._is_empty)
        if is_fallback and cause not in warned:
            warned.add(cause)
            warnings.warn(f"falling back to the slow reference: {receipt}", TegulaWarning, stacklevel=_CALLER)

    def _check_targets(self, bound: Mapping[str, Any], out: Any) -> None:
        op, names = self._call.op, self._call.results
        for role in self._definition.mutates:
            if out is not None:
                raise InvalidCall(Code.ARGUMENT, f"{op}: it updates `{role}` in place, and takes no `out`")
            self._check_writable(role, bound[role])
        if out is None:
            return
        if isinstance(out, tuple) != (len(names) > 1) or len(running.as_outputs(out)) != len(names):
            form = f"a tuple of {len(names)} arrays ({', '.join(names)})" if len(names) > 1 else "one array"
            raise InvalidCall(Code.ARGUMENT, f"{op}: `out` must be {form}")
        for given, name in zip(running.as_outputs(out), names, strict=True):
            if (spec := self._call.outputs.get(name)) is None:
                if given is not None:
                    raise InvalidCall(
                        Code.ARGUMENT, f"{op}: this call has no {name}, so its `out` must be None"
                    )
                continue
            array = viewed(given, "out")
            if (device := device_of(array)) != self._call.device:
                raise InvalidCall(
                    Code.PLATFORM, f"{op}: `out` is on {device}, but the arguments are on {self._call.device}"
                )
            message = f"{op}: `out` must be {show(spec)}, got {array.dtype}{list(array.shape)}"
            if array.shape != spec.shape:
                raise InvalidCall(Code.DIMENSIONS, message)
            if array.dtype != spec.dtype:
                raise InvalidDType(Code.DTYPE, message)
            self._check_writable("out", array)

    def _check_writable(self, role: str, tensor: Any) -> None:
        array = shadow_of(viewed(tensor, role))
        if not array.flags.writeable or safety.overlaps_itself(array):
            flaw = "overlaps itself" if array.flags.writeable else "is read-only"
            raise InvalidCall(Code.LAYOUT, f"{self._call.op}: `{role}` {flaw}, so it cannot be written")

    def _check_overlap(self, outputs: tuple[Any, ...], values: tuple[Any, ...]) -> None:
        """Addresses are not part of a plan's key, so this runs on every call."""
        definition = self._definition
        for place, output in enumerate(outputs):
            if output is None:
                continue
            own = definition.mutates[place] if definition.mutates else None
            for role, value in (
                *leaves(dict(zip(self._roles, values, strict=True))).items(),
                *(("out", x) for x in outputs[:place]),
            ):
                if role == own or not (isinstance(value, _ARRAYS) and np.may_share_memory(output, value)):
                    continue
                is_allowed = role in definition.in_place and safety.is_same_view(output, value)
                if not is_allowed and safety.overlap(output, value):
                    raise ArgumentError(f"{self._call.op}: `{own or 'out'}` overlaps `{role}`")

    def run(self, arguments: tuple[Any, ...], named: dict[str, Any], out: Any) -> Any:
        if self._check_values:
            checked = _all_viewed(arguments, named) if self._has_torch else (arguments, named)
            self._check_values(*checked[0], **checked[1])
        if self._mutated:
            values = (*arguments, *named.values())
            out = running.as_result(tuple([values[place] for place in self._mutated]))
        target = self._allocate() if out is None else out
        outputs = running.as_outputs(target)
        if self._has_torch and out is not None:
            # Autograd must learn that a tensor which it has saved is being overwritten.
            sys.modules["torch"].autograd.graph.increment_version([x for x in outputs if is_torch(x)])
        routine = None if profiling.active else self._routine
        if routine is None or not routine.run((*arguments, *named.values(), *outputs)):
            self._call_kernel(arguments, named, outputs, out is not None, routine)
        return self._returned(out) if self._mutated else target

    def _call_kernel(
        self, arguments: Any, named: Any, outputs: tuple[Any, ...], are_given: bool, routine: Routine | None
    ) -> None:
        if self._has_torch:
            arguments, named = _all_viewed(arguments, named)
            outputs = tuple([_viewed(x) for x in outputs])
        if are_given:
            self._check_overlap(outputs, (*arguments, *named.values()))
        target = running.as_result(outputs)
        if not self._is_plain or profiling.active:
            self._run_with_care(arguments, named, target)
        elif routine is not None and routine.is_due():
            values = (*arguments, *named.values(), *outputs)
            packed = [field for x in values for field in getattr(x, "fields", ()) if field is not None]
            call = functools.partial(self._function, *arguments, out=target, **named)
            routine.record(call, values, len(outputs), packed)
        else:
            self._function(*arguments, out=target, **named)

    def _returned(self, mutated: Any) -> Any:
        by_role = dict(zip(self._definition.mutates, running.as_outputs(mutated), strict=True))
        return running.as_result(tuple([by_role[name] for name in self._call.results]))

    def _run_with_care(self, arguments: tuple[Any, ...], named: dict[str, Any], target: Any) -> None:
        call, kernel = self._call, self._kernel
        if self._surprise:
            warnings.warn(self._surprise, TegulaWarning, stacklevel=_CALLER + 1)
        if self._is_empty:
            return
        if not kernel.capturable:
            graph.refuse_while_capturing(f"the kernel {kernel.name} of {call.op}")
        start = time.perf_counter()
        self._function(*arguments, out=target, **named)
        if profiling.active:
            devices.synchronize()
            times = start, time.perf_counter() - start
            record = profiling.Record(
                call.op, kernel.name, call.arguments, self._policy, *times, threading.get_ident()
            )
            for records in profiling.active:
                records.append(record)
