"""An op as users call it. A repeat finds its plan in one lookup, and a new size in a guard's range."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import numpy as np

from tegula.dispatch import lookup, profiling, pytorch, registry
from tegula.dispatch.calls import is_nested, results_type
from tegula.dispatch.lookup import flat, is_foreign
from tegula.dispatch.registry import Definition, OpKernel
from tegula.runtime import signature_key
from tegula.runtime.arrays import as_numpy, is_array


class Op:
    """What `define` makes of a contract."""

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.contract)
        self.definition, self.name = definition, definition.name
        self.roles = tuple(definition.signature.parameters)
        # For a tracer, which has no `Call` to take the names from.
        self.results = results_type(names) if len(names := tuple(definition.outputs or ())) > 1 else None
        self._plans = definition.plans
        self._circumstances = lookup.circumstances_of(definition)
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
        kernel: str | OpKernel | None = None,
        expect: str | None = None,
        **named: Any,
    ) -> Any:
        torch = sys.modules.get("torch")
        if torch and torch.compiler.is_dynamo_compiling():
            return pytorch.recorded(self, arguments, named, out=out, kernel=kernel, expect=expect)
        parts: lookup.Parts = (arguments, out, kernel, expect, self._circumstances())
        if named:
            parts += (*named, *named.values())
        # There is no key where autograd or a tracer may want to see the call.
        key = signature_key.describe(parts, None)
        plan = key and (self._plans.get(key) or lookup.by_guard(self.definition, key, parts, named))
        if not plan:
            if torch and pytorch.must_record(torch, arguments, named, out):
                return pytorch.recorded(self, arguments, named, out=out, kernel=kernel, expect=expect)
            if key is None and (key := signature_key.call_key(parts)):
                plan = self._plans.get(key) or lookup.by_guard(self.definition, key, parts, named)
            if not (plan := plan or lookup.afresh(self.definition, key, parts, named)):
                return self._call_converted(arguments, named, out, kernel, expect)
        # What `run` would do, but one more frame is a tenth of a tiny call.
        if plan.is_bare and not profiling.active:
            allocate, start = plan.allocate, plan.replayer.start
            if start((result := allocate(), arguments)) is None:
                return result
        return plan.run(arguments, named, out)

    def _call_converted(self, arguments: Any, named: Any, out: Any, kernel: Any, expect: Any) -> Any:
        """Views other libraries' arrays as NumPy's, and gives results of their kind."""
        originals = (*arguments, *named.values())
        for value in flat((*originals, out)):
            # A stand-in for an array, as in a formula that torch follows, makes the call in its own way.
            if hasattr(type(value), "__tegula_op__"):
                options = {"out": out, "kernel": kernel, "expect": expect}
                return value.__tegula_op__(
                    self, arguments, named | {k: x for k, x in options.items() if x is not None}
                )
        values = [_native(value) for value in originals]
        given = _native(out)
        keywords = dict(zip(named, values[len(arguments) :], strict=True))
        result = self(*values[: len(arguments)], out=given, kernel=kernel, expect=expect, **keywords)
        if out is not None:
            return out
        model = next(filter(is_array, flat(originals)), None)
        by_view = {id(view): original for view, original in zip(values, originals, strict=True)}

        def restore(output: Any) -> Any:
            if id(output) in by_view:
                return by_view[id(output)]
            if output is None or not (is_foreign(model) and hasattr(model, "__array_namespace__")):
                return output
            namespace = model.__array_namespace__()  # type: ignore[union-attr]
            return (getattr(namespace, "from_dlpack", None) or namespace.asarray)(output)

        return type(result)(*map(restore, result)) if isinstance(result, tuple) else restore(result)


def op_named(name: str) -> Op:
    return Op(registry.definition_of(name))


def _native(value: Any) -> Any:
    if is_nested(value) or isinstance(value, list):
        return tuple(map(_native, value))
    if isinstance(value, np.generic):
        return value.item()
    return as_numpy(value, "an argument") if is_foreign(value) else value
