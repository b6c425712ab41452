"""An op as users call it. The first call with given shapes makes a plan; a repeat is one lookup."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import weakref
from typing import Any

import numpy as np

from tegula.dispatch import overrides, policies, pytorch, registry, running
from tegula.dispatch.calls import leaves
from tegula.dispatch.plans import Plan
from tegula.dispatch.registry import Definition, Kernel
from tegula.runtime import threads
from tegula.runtime.arrays import as_numpy, is_array, is_gpu_tensor, is_torch
from tegula.runtime.device_arrays import DeviceArray, as_tensor, device_of, from_tensor, shadow_of
from tegula.runtime.signature_key import call_key

_MAX_PLANS = 4096

# `os.environ.get` costs as much as a launch; the table behind it gives the same object each time.
_environment = os.environ._data.get  # type: ignore[attr-defined]
_BACKEND = os.environ.encodekey("TEGULA_BACKEND")
_current_scope = policies.scope.get


class Op:
    """What `define` makes of a contract."""

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.contract)
        self.definition, self.name = definition, definition.name
        self._plans = definition.plans
        self._variable = os.environ.encodekey(overrides.PREFIX + definition.name.upper())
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
        # Beside the call, a plan depends on the policy, the overrides, the back end and the threads.
        parts: tuple[Any, ...] = (
            arguments,
            out,
            kernel,
            expect,
            _current_scope(),
            _environment(self._variable),
            _environment(_BACKEND),
            threads._chosen,
            torch and torch._C._get_deterministic_algorithms(),
        )
        if named:
            parts += (*named, *named.values())
        plan = self._plans.get(key := call_key(parts))
        if plan is None:
            values = (*arguments, *named.values(), *running.as_outputs(out))
            if any(map(_is_foreign, (*values, *leaves(named).values()))):
                return self._call_converted(arguments, named, out, kernel, expect)
            if any(type(value) is DeviceArray for value in values):
                # Native code cannot read a device's array, but it can read its shadow.
                parts = (_shadows(parts), *(sys.intern(device_of(x)) for x in values if is_array(x)))
                plan = self._plans.get(key := call_key(parts))
            if plan is None:
                plan = Plan(self.definition, arguments, named, out, kernel, expect)
                if key is not None:
                    self._remember(key, plan, parts)
        return plan.run(arguments, named, out)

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
        model = next(filter(is_array, originals), None)
        by_view = {id(view): original for view, original in zip(values, originals, strict=True)}

        def restore(output: Any) -> Any:
            if id(output) in by_view:
                return by_view[id(output)]
            if output is not None and is_gpu_tensor(model):
                return as_tensor(output)
            if output is None or not (_is_foreign(model) and hasattr(model, "__array_namespace__")):
                return output
            namespace = model.__array_namespace__()  # type: ignore[union-attr]
            return (getattr(namespace, "from_dlpack", None) or namespace.asarray)(output)

        return tuple(map(restore, result)) if isinstance(result, tuple) else restore(result)

    def _remember(self, key: bytes, plan: Plan, parts: tuple[Any, ...]) -> None:
        """The key holds objects by address. It must go when one does, and must not keep a weight alive."""
        plans = self._plans
        pending = list(parts)
        while pending:
            part = pending.pop()
            if type(part) is tuple:
                pending += part
            elif hasattr(part, "spec"):
                plan.kept.append(weakref.ref(part, lambda _: plans.pop(key, None)))
            elif not is_array(part):
                plan.kept.append(part)
        if len(plans) >= _MAX_PLANS:
            plans.clear()
        plans[key] = plan
        # Checked after the store, so that an invalidation on another thread cannot fall between the two.
        if plan.generation is not self.definition.generation:
            plans.pop(key, None)


def op_named(name: str) -> Op:
    return Op(registry.definition_of(name))


def _is_foreign(value: Any) -> bool:
    if is_torch(value):
        return is_gpu_tensor(value)
    return isinstance(value, list | np.generic) or (
        is_array(value) and not isinstance(value, np.ndarray | DeviceArray)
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
    return as_numpy(value, "an argument") if _is_foreign(value) else value
