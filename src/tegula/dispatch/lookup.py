"""Finds the plan for a call that has none under its exact key: by a guard on its sizes, or afresh."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from tegula import torch_internals
from tegula.dispatch import overrides, policies
from tegula.dispatch.calls import describe, is_nested, mapped
from tegula.dispatch.plans import Plan, is_traced
from tegula.dispatch.registry import Definition
from tegula.runtime import recording, symbolic, threads
from tegula.runtime.arrays import Spec, is_array, is_torch
from tegula.runtime.device_arrays import DeviceArray
from tegula.runtime.placeholders import Placeholder
from tegula.runtime.program import Program
from tegula.runtime.signature_key import call_key

Parts = tuple[Any, ...]
"""What a key is made of: `(arguments, out, kernel, expect, circumstances, *keywords, *their_values)`."""

_MAX_PLANS = 4096
_MOST_GUARDS = 128

# `os.environ.get` costs as much as a launch; the table behind it gives the same object each time.
_environment = os.environ._data.get  # type: ignore[attr-defined]
_BACKEND = os.environ.encodekey("TEGULA_BACKEND")


@functools.cache
def circumstances_of(definition: Definition) -> Any:
    """Gives a function for what a plan depends on beside its call."""
    variable = os.environ.encodekey(overrides.PREFIX + definition.name.upper())
    current_scope, modules = policies.scope.get, sys.modules
    # Kept here, since Python is slow to read a module that has a `__getattr__`.
    is_deterministic: Any = None

    def circumstances() -> tuple[Any, ...]:
        nonlocal is_deterministic
        if is_deterministic is None and modules.get("torch"):
            is_deterministic = torch_internals.are_algorithms_deterministic
        override, backend = _environment(variable), _environment(_BACKEND)
        switch = is_deterministic and is_deterministic()
        return current_scope(), override, backend, threads._chosen, switch, definition.generation

    return circumstances


@dataclass
class _Form:
    """Calls that differ only in their extents and strides, and in which packed weights they hold."""

    kept: list[Any]
    guarded: tuple[tuple[Program, Plan], ...] = ()
    credit: int = 32
    """A guard takes one, and each size that it serves gives one. So guards that serve none soon stop."""


def _form_key(parts: Parts, packed: list[Any]) -> Any:
    return key_by_specs(parts, is_exact=False) if packed else call_key(parts, False)


def by_guard(definition: Definition, key: bytes, parts: Parts, named: dict[str, Any]) -> Plan | None:
    """The plan of a call at other sizes, if its guard admits these."""
    values = (parts[1], parts[0], *named.values())
    packed = [x for x in flat(values) if hasattr(x, "spec")]
    form: Any = definition.forms.get(_form_key(parts, packed))
    for entry in form.guarded if form else ():
        if (numbers := entry[0].evaluate(values)) is not None:
            form.credit += 1
            if entry is not form.guarded[0]:
                form.guarded = (entry, *[other for other in form.guarded if other is not entry])
            return _keep(definition, key, entry[1].resized(numbers), form.kept, packed)
    return None


def afresh(definition: Definition, key: Any, parts: Parts, named: dict[str, Any]) -> Plan | None:
    """Gives None if an argument must first be converted, or takes the call itself."""
    arguments, out, kernel, expect = parts[:4]
    given = flat(values := (out, arguments, *named.values()))
    if any(is_foreign(x) or hasattr(type(x), "__tegula_op__") for x in given):
        return None
    if (trace := recording.current()) and is_traced(values):
        # A model's layers repeat their calls.
        trace.conditions.add(circumstances_of(definition))
        if (key := (definition, mapped(_traced_key, parts))) not in trace.memo:
            trace.memo[key] = Plan(definition, arguments, named, out, kernel, expect), parts
        traced: Plan = trace.memo[key][0]
        return traced
    plan, kept = Plan(definition, arguments, named, out, kernel, expect), keyed_objects(parts)
    if key is None:
        return plan
    packed = [x for x in given if hasattr(x, "spec")]
    form_key = plan.is_resizable and _form_key(parts, packed)
    form: Any = definition.forms.get(form_key)
    if form_key and form is None:
        keep_form(definition, form_key, _Form(kept))
    elif form and form.credit > 0:
        form.credit -= 1
        plan.share_programs(other for _, other in form.guarded)
        if guard := plan.guard(arguments, named, out, kernel):
            form.guarded = ((guard, plan), *form.guarded[: _MOST_GUARDS - 1])
    return _keep(definition, key, plan, kept, packed)


def _keep(definition: Definition, key: bytes, plan: Plan, kept: list[Any], packed: list[Any]) -> Plan:
    """The key holds objects by address. It must go when one does, and must not keep a weight alive."""
    plans = definition.plans
    plan.kept = kept + [weakref.ref(weight, lambda _: plans.pop(key, None)) for weight in packed]
    if len(plans) >= _MAX_PLANS:
        plans.clear()
    plans[key] = plan
    return plan


def keep_form(definition: Definition, key: Any, entry: Any) -> None:
    if len(definition.forms) >= _MAX_PLANS:
        definition.forms.clear()
    definition.forms[key] = entry


def flat(values: tuple[Any, ...]) -> list[Any]:
    found = []
    for value in values:
        if type(value) is tuple:
            found += flat(value)
        else:
            found.append(value)
    return found


def key_by_specs(parts: Parts, *, is_exact: bool) -> Any:
    """A `call_key` in which a packed weight, or a description of a tensor, counts by what it describes."""
    specs: list[Any] = []

    def erased(values: tuple[Any, ...]) -> tuple[Any, ...]:
        found = list(values)
        for number, value in enumerate(values):
            if type(value) is tuple and value is not parts[4]:
                found[number] = erased(value)
            elif value is not None and _is_described(value):
                specs.append(getattr(value, "spec", value))
                found[number] = ...
        return tuple(found)

    return (key := call_key(erased(parts), is_exact)) and (key, is_exact, *specs)


def keyed_objects(parts: Parts) -> list[Any]:
    """What a key holds by address, which must live as long as it does."""
    return [x for x in flat(parts) if not (is_array(x) or _is_described(x))]


def _is_described(value: Any) -> bool:
    return type(value) is Spec or hasattr(value, "spec") or hasattr(value, "flaw")


def _traced_key(value: Any) -> Any:
    if type(value) is Placeholder:
        geometry = (getattr(x, "size", x) for x in (*value.shape, *value.strides))
        return value.dtype, value.device, value.writeable, *geometry
    if is_array(value) or hasattr(value, "spec"):
        return type(value), describe("an argument", value)
    return repr(symbolic.pinned(value)) if isinstance(value, int | float | str) else id(value)


def is_foreign(value: Any) -> bool:
    if is_torch(value):
        return False
    return (
        isinstance(value, list | np.generic)
        or is_nested(value)
        or (is_array(value) and not isinstance(value, np.ndarray | DeviceArray | Placeholder))
    )
