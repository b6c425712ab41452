"""Calls a kernel, whichever form its function has."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from tegula.compiler.semantics import Array
from tegula.dispatch.calls import Call
from tegula.dispatch.registry import Config, Definition, Kernel
from tegula.errors import TegulaError
from tegula.runtime.arrays import Spec, address_of

_ALIGNMENT = 64
# Below this, aligning an output costs more than its split cache lines would.
_WORTH_ALIGNING = 1 << 16


def runner(
    definition: Definition, kernel: Kernel, config: Config | None, given: Collection[str]
) -> Callable[..., None]:
    """Gives a function of the op's arguments and `out=`. `given` names those that the caller passes."""
    missing = {
        name: definition.signature.parameters[name].default
        for name, parameter in kernel.parameters.items()
        if name in definition.signature.parameters
        and name not in given
        and parameter.default is inspect.Parameter.empty
    }
    missing |= config or {}
    function = functools.partial(kernel.function, **missing) if missing else kernel.function
    if "out" in kernel.parameters:
        return function

    def run(*arguments: Any, out: Any, **named: Any) -> None:
        for target, result in zip(as_outputs(out), as_outputs(function(*arguments, **named)), strict=True):
            if np.shape(result) != target.shape:
                raise TegulaError(
                    f"{definition.name}: {kernel.name} gave the shape {np.shape(result)}, not {target.shape}"
                )
            with np.errstate(all="ignore"):
                target[...] = result

    return run


def as_outputs(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def allocator(spec: Spec) -> Callable[[], Array]:
    if spec.nbytes < _WORTH_ALIGNING:
        return functools.partial(np.empty, spec.shape, spec.dtype)

    def aligned() -> Array:
        memory = np.empty(spec.nbytes + _ALIGNMENT, np.uint8)
        return np.ndarray(spec.shape, spec.dtype, memory, -address_of(memory) % _ALIGNMENT)

    return aligned


def prepared(
    definition: Definition, kernel: Kernel, config: Config | None, call: Call, arguments: Mapping[str, Any]
) -> tuple[Callable[[], None], tuple[Array, ...]]:
    """A function that runs one kernel on these arguments, and the outputs that it fills."""
    outputs = tuple(allocator(spec)() for spec in call.outputs.values())
    parameters = definition.signature.parameters
    positional = [
        value for name, value in arguments.items() if parameters[name].kind < inspect.Parameter.KEYWORD_ONLY
    ]
    keywords = list(arguments.items())[len(positional) :]
    named = {
        name: x for name, x in keywords if name in kernel.parameters or x is not parameters[name].default
    }
    run = runner(definition, kernel, config, arguments)
    return functools.partial(
        run, *positional, out=outputs if len(outputs) > 1 else outputs[0], **named
    ), outputs
