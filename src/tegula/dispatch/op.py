"""An op as users call it. A repeat finds its plan in one lookup, and a new size in a guard's range."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from tegula.dispatch import overrides, policies, pytorch, registry, running
from tegula.dispatch.calls import describe, mapped
from tegula.dispatch.plans import Plan, is_traced
from tegula.dispatch.registry import Definition, Kernel
from tegula.runtime import recording, symbolic, threads, torch_internals
from tegula.runtime.arrays import Spec, as_numpy, is_array, is_gpu_tensor, is_torch
from tegula.runtime.device_arrays import DeviceArray, as_tensor, device_of, from_tensor, shadow_of
from tegula.runtime.placeholders import Placeholder
from tegula.runtime.program import Program
from tegula.runtime.signature_key import call_key

_MAX_PLANS = 4096
_MOST_GUARDS = 64

# `os.environ.get` costs as much as a launch; the table behind it gives the same object each time.
_environment = os.environ._data.get  # type: ignore[attr-defined]
_BACKEND = os.environ.encodekey("TEGULA_BACKEND")
_current_scope = policies.scope.get


@dataclass
class _Form:
    """Calls that differ only in their extents."""

    kept: list[Any]
    guarded: tuple[tuple[Program, Plan], ...] = ()
    credit: int = 16
    """A guard takes one, and each size that it serves gives one. So guards that serve none soon stop."""


class Op:
    """What `define` makes of a contract."""

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.contract)
        self.definition, self.name = definition, definition.name
        self.roles = tuple(definition.signature.parameters)
        self._plans = definition.plans
        self._circumstances = functools.partial(circumstances, definition)
        shared = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            for name in ("out", "kernel", "expect")
        ]
        own = [each.replace(annotation=each.empty) for each in definition.signature.parameters.values()]
        self.__signature__ = inspect.Signature([*own, *shared])

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return op_named, (self.name,)

    def __call__(
        self,
        *arguments: Any,
        out: Any = None,
        kernel: str | Kernel | None = None,
        expect: str | None = None,
        **named: Any,
    ) -> Any:
        torch = sys.modules.get("torch")
        if torch and pytorch.must_record(torch, arguments, named, out):
            return pytorch.recorded(self, arguments, named, out=out, kernel=kernel, expect=expect)
        parts = (arguments, out, kernel, expect, circumstances(self.definition))
        if named:
            parts += (*named, *named.values())
        plan = self._plans.get(key := call_key(parts))
        if plan is None:
            for value in (values := flat((arguments, out, *named.values()))):
                # A stand-in for an array, as in a formula that torch follows, makes the call in its own way.
                if hasattr(type(value), "__tegula_op__"):
                    options = {"out": out, "kernel": kernel, "expect": expect}
                    return value.__tegula_op__(
                        self, arguments, named | {k: x for k, x in options.items() if x is not None}
                    )
            if any(map(is_foreign, values)):
                return self._call_converted(arguments, named, out, kernel, expect)
            plan = self._find_plan(key, parts, named)
        return plan.run(arguments, named, out)

    def _find_plan(self, key: Any, parts: tuple[Any, ...], named: dict[str, Any]) -> Plan:
        arguments, out, kernel, expect = parts[:4]
        values = (out, arguments, *named.values())
        if (trace := recording.current()) and is_traced(values):
            # A model's layers repeat their calls.
            trace.conditions.add(self._circumstances)
            if (key := (self.definition, mapped(_traced_key, parts))) not in trace.memo:
                trace.memo[key] = Plan(self.definition, arguments, named, out, kernel, expect), parts
            traced: Plan = trace.memo[key][0]
            return traced
        given, form = flat(values), None
        if DeviceArray in map(type, given):
            # Native code cannot read a device's array, but it can read its shadow.
            parts = (_shadows(parts), *(sys.intern(device_of(x)) for x in given if is_array(x)))
            if plan := self._plans.get(key := call_key(parts)):
                return plan
        elif key is not None:
            form_key = key_by_specs(parts, is_exact=False)
            if (form := self.definition.forms.get(form_key)) is None:
                keep_form(self.definition, form_key, _Form(keyed_objects(parts)))
        for guard, general in form.guarded if form else ():
            if (numbers := guard.evaluate(values)) is not None:
                form.credit += 1
                self._remember(key, plan := general.resized(numbers), parts)
                return plan
        plan = Plan(self.definition, arguments, named, out, kernel, expect)
        if form and form.credit > 0 and plan.is_resizable:
            form.credit -= 1
            guard = plan.guard(arguments, named, out, kernel)
            form.guarded = ((guard, plan), *form.guarded[: _MOST_GUARDS - 1])
        if key is not None:
            self._remember(key, plan, parts)
        return plan

    def _call_converted(self, arguments: Any, named: Any, out: Any, kernel: Any, expect: Any) -> Any:
        """Views other libraries' arrays as NumPy's or a device's, and gives results of their kind."""
        originals = (*arguments, *named.values())
        values = [_native(value) for value in originals]
        given = _native(out)
        keywords = dict(zip(named, values[len(arguments) :], strict=True))
        result = self(*values[: len(arguments)], out=given, kernel=kernel, expect=expect, **keywords)
        bound = dict(zip(self.definition.signature.parameters, arguments, strict=False)) | named
        changed = (*running.as_outputs(out), *(bound[role] for role in self.definition.mutates))
        if tensors := list(filter(is_gpu_tensor, changed)):
            # Autograd must learn that a tensor which it has saved was overwritten.
            sys.modules["torch"].autograd.graph.increment_version(tensors)
        if out is not None:
            return out
        model = next(filter(is_array, flat(originals)), None)
        by_view = {id(view): original for view, original in zip(values, originals, strict=True)}

        def restore(output: Any) -> Any:
            if id(output) in by_view:
                return by_view[id(output)]
            if output is not None and is_gpu_tensor(model):
                return as_tensor(output)
            if output is None or not (is_foreign(model) and hasattr(model, "__array_namespace__")):
                return output
            namespace = model.__array_namespace__()  # type: ignore[union-attr]
            return (getattr(namespace, "from_dlpack", None) or namespace.asarray)(output)

        return tuple(map(restore, result)) if isinstance(result, tuple) else restore(result)

    def _remember(self, key: bytes, plan: Plan, parts: tuple[Any, ...]) -> None:
        """The key holds objects by address. It must go when one does, and must not keep a weight alive."""
        plans = self._plans
        for part in flat(parts):
            if hasattr(part, "spec"):
                plan.kept.append(weakref.ref(part, lambda _: plans.pop(key, None)))
            elif not is_array(part):
                plan.kept.append(part)
        if len(plans) >= _MAX_PLANS:
            plans.clear()
        plans[key] = plan
        # Checked after the store, so that an invalidation on another thread cannot fall between the two.
        if plan.generation is not self.definition.generation:
            plans.pop(key, None)


@functools.cache
def _variable(op: str) -> Any:
    return os.environ.encodekey(overrides.PREFIX + op.upper())


def circumstances(definition: Definition) -> tuple[Any, ...]:
    """What a plan depends on beside the call: the policy, the overrides, the back end and the threads."""
    torch = sys.modules.get("torch")
    return (
        _current_scope(),
        _environment(_variable(definition.name)),
        _environment(_BACKEND),
        threads._chosen,
        torch and torch_internals.are_algorithms_deterministic(),
        definition.generation,
    )


def keep_form(definition: Definition, key: Any, entry: Any) -> None:
    if len(definition.forms) >= _MAX_PLANS:
        definition.forms.clear()
    definition.forms[key] = entry


def keyed_objects(parts: tuple[Any, ...]) -> list[Any]:
    """What `key_by_specs` holds by address, which must live as long as the key."""
    return [x for x in flat(parts) if not (is_array(x) or _is_described(x))]


def op_named(name: str) -> Op:
    return Op(registry.definition_of(name))


def flat(values: tuple[Any, ...]) -> list[Any]:
    found = []
    for value in values:
        if type(value) is tuple:
            found += flat(value)
        else:
            found.append(value)
    return found


def key_by_specs(parts: tuple[Any, ...], *, is_exact: bool) -> Any:
    """A `call_key` in which a packed weight, or a description of a tensor, counts by what it describes."""
    specs = [getattr(x, "spec", x) for x in flat(parts) if _is_described(x)]
    if specs:
        parts = mapped(lambda x: ... if _is_described(x) else x, parts)
    return (key := call_key(parts, is_exact)) and (key, is_exact, *specs)


def _is_described(value: Any) -> bool:
    return type(value) is Spec or hasattr(value, "flaw") or hasattr(value, "spec")


def _traced_key(value: Any) -> Any:
    if type(value) is Placeholder:
        geometry = (getattr(x, "size", x) for x in (*value.shape, *value.strides))
        return value.dtype, value.device, value.writeable, *geometry
    if is_array(value) or hasattr(value, "spec"):
        return type(value), describe("an argument", value)
    return repr(symbolic.pinned(value)) if isinstance(value, int | float | str) else id(value)


def is_foreign(value: Any) -> bool:
    if is_torch(value):
        return is_gpu_tensor(value)
    return isinstance(value, list | np.generic) or (
        is_array(value) and not isinstance(value, np.ndarray | DeviceArray | Placeholder)
    )


def _shadows(value: Any) -> Any:
    return tuple(map(_shadows, value)) if type(value) is tuple else shadow_of(value)


def _native(value: Any) -> Any:
    if type(value) is tuple or isinstance(value, list):
        return tuple(map(_native, value))
    if isinstance(value, np.generic):
        return value.item()
    if is_gpu_tensor(value):
        return from_tensor(value, "an argument")
    return as_numpy(value, "an argument") if is_foreign(value) else value
