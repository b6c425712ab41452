"""An op as users call it. The first call with given shapes makes a plan; a repeat is one lookup."""

from __future__ import annotations

import functools
import inspect
import logging
import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tegula.dispatch import overrides, policies, profiling, running, selection, tuning
from tegula.dispatch.calls import Code, InvalidCall, InvalidDType, NoKernelError, show
from tegula.dispatch.registry import Band, Definition, Kernel
from tegula.dispatch.selection import Selection
from tegula.errors import ArgumentError, ArgumentTypeError, TegulaWarning
from tegula.runtime import graph, safety
from tegula.runtime.arrays import Spec, as_numpy, as_torch, is_array, is_torch
from tegula.runtime.signature_key import call_key

log = logging.getLogger("tegula.dispatch")

_MAX_PLANS = 4096
_warned_fallbacks: set[tuple[Any, ...]] = set()


class Op:
    """What `define` makes of a contract."""

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.contract)
        self.definition, self.name = definition, definition.name
        self._plans = definition.plans
        self._variable = overrides.PREFIX + definition.name.upper()
        shared = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            for name in ("out", "kernel", "expect")
        ]
        own = [
            parameter.replace(annotation=parameter.empty)
            for parameter in definition.signature.parameters.values()
        ]
        self.__signature__ = inspect.Signature([*own, *shared])

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __call__(
        self,
        *arguments: Any,
        out: Any = None,
        kernel: str | Kernel | None = None,
        expect: str | None = None,
        **named: Any,
    ) -> Any:
        parts = (arguments, out, kernel, expect, policies.scope.get(), _environment(self._variable))
        if named:
            parts += (*named, *named.values())
        plan = self._plans.get(key := call_key(parts))  # type: ignore[arg-type]
        if plan is None:
            if foreign := [
                x for x in (*arguments, *named.values(), *running.as_outputs(out)) if _is_foreign(x)
            ]:
                return self._call_converted(foreign[0], arguments, named, out, kernel, expect)
            plan = _Plan(self.definition, arguments, named, out, kernel, expect)
            self._remember(key, plan, parts)
        return plan.run(arguments, named, out)

    def _call_converted(
        self, model: Any, arguments: Any, named: Any, out: Any, kernel: Any, expect: Any
    ) -> Any:
        """Views other libraries' arrays as NumPy's, and gives the results back in their kind."""
        given = tuple(map(_native, out)) if isinstance(out, tuple) else _native(out)
        named = {name: _native(value) for name, value in named.items()}
        result = self(*map(_native, arguments), out=given, kernel=kernel, expect=expect, **named)
        if out is not None or not hasattr(model, "__array_namespace__") or isinstance(model, np.generic):
            return result if out is None else out
        namespace = model.__array_namespace__()
        restore = getattr(namespace, "from_dlpack", None) or namespace.asarray
        return tuple(map(restore, result)) if isinstance(result, tuple) else restore(result)

    def _remember(self, key: bytes | None, plan: _Plan, parts: tuple[Any, ...]) -> None:
        """The key holds objects by address. It must go when one of them does, and must not keep a weight alive."""
        if key is None:
            return
        plans = self._plans

        def hold(part: Any) -> None:
            if type(part) is tuple:
                for item in part:
                    hold(item)
            elif hasattr(part, "spec"):
                plan.kept.append(weakref.ref(part, lambda _: plans.pop(key, None)))
            elif not is_array(part):
                plan.kept.append(part)

        hold(parts)
        if len(plans) >= _MAX_PLANS:
            plans.clear()
        plans[key] = plan


def _environment(variable: str) -> Any:
    """`os.environ.get` costs as much as a launch; the table behind it gives the same object each time."""
    return _VARIABLES.get(_encoded(variable))


_VARIABLES: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]
_encoded = functools.cache(os.environ.encodekey)


def _is_foreign(value: Any) -> bool:
    return isinstance(value, list | np.generic) or (
        is_array(value) and not isinstance(value, np.ndarray) and not is_torch(value)
    )


def _native(value: Any) -> Any:
    if not _is_foreign(value):
        return value
    return (
        tuple(value)
        if isinstance(value, list)
        else value.item()
        if isinstance(value, np.generic)
        else as_numpy(value, "an argument")
    )


def resolved(definition: Definition, arguments: Mapping[str, Any], **options: Any) -> Selection:
    """A selection that can run, else the error that says why not."""
    chosen = selection.choose(definition, arguments, **options)
    if chosen.invalid is not None:
        raise chosen.invalid
    if not chosen.admitted:
        raise NoKernelError(f"no kernel can run {chosen.receipt}")
    return chosen


def _view_of(tensor: Any) -> Any:
    """torch's own view is several times cheaper than DLPack, but lacks the narrow floats."""
    if tensor.dtype is sys.modules["torch"].bfloat16:
        return tensor.detach().view(sys.modules["torch"].uint16).numpy().view("bfloat16")
    return tensor.numpy(force=True) if tensor.itemsize > 1 else as_numpy(tensor, "an argument")


class _Plan:
    def __init__(
        self, definition: Definition, arguments: Any, named: Any, out: Any, kernel: Any, expect: str | None
    ) -> None:
        self.kept: list[Any] = []
        self._definition = definition
        bound = selection.bind(definition, arguments, named)
        if specs := [
            name for name, value in bound.items() if isinstance(value, Spec) or hasattr(value, "flaw")
        ]:
            raise ArgumentTypeError(
                f"{definition.name}: `{specs[0]}` only describes a tensor; use dispatch.explain or warmup"
            )
        chosen = resolved(definition, bound, kernel=kernel)
        assert chosen.call is not None
        self._call = call = chosen.call
        self._has_torch = any(map(is_torch, (*bound.values(), *running.as_outputs(out))))
        self._gives_torch = is_torch(next((value for value in bound.values() if is_array(value)), None))
        self._allocators = [running.allocator(spec) for spec in call.outputs.values()]
        self._is_empty = not any(spec.size for spec in call.outputs.values())
        given = [*list(bound)[: len(arguments)], *named]
        self._roles = given
        if out is not None:
            self._check_out(out)
        policy = self._policy = chosen.receipt.policy
        if policy.strategy == "autotune" and not (chosen.is_tuned or policy.deterministic or self._is_empty):
            chosen = self._tuned(chosen, bound, kernel)
        self._kernel = chosen.admitted[0]
        self._function = running.runner(definition, self._kernel, chosen.config, given)
        self._announce(chosen, expect)
        self._surprise = None
        if expect not in (None, self._kernel.name, self._kernel.solution):
            self._surprise = f"expected {expect}, but {chosen.receipt}"
        self._is_plain = self._kernel.capturable and not (
            self._surprise or self._is_empty or definition.check_values
        )

    def _tuned(self, chosen: Selection, bound: Mapping[str, Any], kernel: Any) -> Selection:
        graph.refuse_while_capturing(f"tuning {chosen.call}")
        arrays = {name: as_numpy(value, name) if is_array(value) else value for name, value in bound.items()}
        if self._definition.check_values:
            self._definition.check_values(**arrays)
        tuning.tune(self._definition, chosen, arrays)
        return resolved(self._definition, bound, kernel=kernel)

    def _announce(self, chosen: Selection, expect: str | None) -> None:
        receipt = chosen.receipt
        if expect is not None:
            policies.check_override(receipt.op, expect, "expect=")
        log.info("%s runs %s: %s", receipt.call, receipt.selected, receipt.reason)
        refusals = [each for each in receipt.candidates if each.rejection_code]
        cause = (receipt.op, *(each.rejection_code for each in refusals))
        if self._kernel.band is Band.REFERENCE and not chosen.is_asked_for and cause not in _warned_fallbacks:
            _warned_fallbacks.add(cause)
            warnings.warn(f"falling back to the slow reference: {receipt}", TegulaWarning, stacklevel=4)

    def _check_out(self, out: Any) -> None:
        op, wanted = self._call.op, self._call.outputs
        if isinstance(out, tuple) != (len(wanted) > 1) or len(running.as_outputs(out)) != len(wanted):
            form = (
                f"a tuple of {len(wanted)} arrays ({', '.join(wanted)})" if len(wanted) > 1 else "one array"
            )
            raise InvalidCall(Code.ARGUMENT, f"{op}: `out` must be {form}")
        for given, spec in zip(running.as_outputs(out), wanted.values(), strict=True):
            array = as_numpy(given, "out")
            if array.shape != spec.shape or array.dtype != spec.dtype:
                kind, code = (
                    (InvalidCall, Code.DIMENSIONS)
                    if array.shape != spec.shape
                    else (InvalidDType, Code.DTYPE)
                )
                raise kind(code, f"{op}: `out` must be {show(spec)}, got {array.dtype}{list(array.shape)}")
            if not array.flags.writeable or safety.overlaps_itself(array):
                raise InvalidCall(Code.LAYOUT, f"{op}: `out` is read-only, or overlaps itself")

    def _check_overlap(self, outputs: tuple[Any, ...], values: tuple[Any, ...]) -> None:
        for place, output in enumerate(outputs):
            for role, value in (
                *zip(self._roles, values, strict=True),
                *(("out", other) for other in outputs[:place]),
            ):
                if not (isinstance(value, np.ndarray) and np.may_share_memory(output, value)):
                    continue
                if not (
                    role in self._definition.in_place and safety.is_same_view(output, value)
                ) and safety.overlap(output, value):
                    raise ArgumentError(f"{self._call.op}: `out` overlaps `{role}`")

    def run(self, arguments: tuple[Any, ...], named: dict[str, Any], out: Any) -> Any:
        target = out
        if self._has_torch:
            arguments = tuple([_view_of(x) if is_torch(x) else x for x in arguments])
            named = {name: _view_of(x) if is_torch(x) else x for name, x in named.items()}
            if out is not None:
                views = tuple([_view_of(x) if is_torch(x) else x for x in running.as_outputs(out)])
                target = views if len(views) > 1 else views[0]
        if out is not None:
            self._check_overlap(running.as_outputs(target), (*arguments, *named.values()))
        elif len(self._allocators) == 1:
            target = self._allocators[0]()
        else:
            target = tuple([allocate() for allocate in self._allocators])
        if self._is_plain and not profiling.active:
            self._function(*arguments, out=target, **named)
        else:
            self._run_with_care(
                functools.partial(self._function, *arguments, out=target, **named), arguments, named
            )
        if out is not None or not self._gives_torch:
            return target if out is None else out
        return tuple(map(as_torch, target)) if isinstance(target, tuple) else as_torch(target)

    def _run_with_care(
        self, run: Callable[[], None], arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> None:
        call, kernel = self._call, self._kernel
        if self._surprise:
            warnings.warn(self._surprise, TegulaWarning, stacklevel=4)
        if self._definition.check_values:
            self._definition.check_values(*arguments, **named)
        if self._is_empty:
            return
        if not kernel.capturable:
            graph.refuse_while_capturing(f"the kernel {kernel.name} of {call.op}")
        start = time.perf_counter()
        run()
        seconds = time.perf_counter() - start
        for records in profiling.active:
            records.append(
                profiling.Record(
                    call.op, kernel.name, call.arguments, self._policy, start, seconds, threading.get_ident()
                )
            )
