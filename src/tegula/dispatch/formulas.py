"""A formula is an op written in NumPy. On float64 arrays it is the op's reference.

It also runs on stand-ins for arrays, by `__array_ufunc__` and `__array_function__`, which is how torch
differentiates it. So it computes in the dtype that it is given, makes arrays with `like=`, and converts none.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from tegula.compiler import dtypes
from tegula.compiler.semantics import Array

F = TypeVar("F", bound=Callable[..., Any])


def in_float64(value: Any) -> Any:
    """Floats, plain or packed, as a float64 array. Anything else stays as it is."""
    value = value.dequantize() if hasattr(value, "dequantize") else value
    is_floats = isinstance(value, np.ndarray) and dtypes.as_dtype(value.dtype).is_float
    return value.astype(np.float64) if is_floats else value


def reference_of(formula: Callable[..., Any], signature: inspect.Signature) -> Callable[..., Any]:
    def reference(*arguments: Any, **named: Any) -> Any:
        bound = signature.bind(
            *map(in_float64, arguments), **{name: in_float64(x) for name, x in named.items()}
        )
        bound.apply_defaults()
        with np.errstate(all="ignore"):
            return formula(*bound.args, **bound.kwargs)

    return reference


def primitive(name: str) -> Callable[[F], F]:
    """Adds a function to NumPy's: a stand-in may put its own in its place. Name and arguments are torch's."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def dispatched(x: Any, *arguments: Any) -> Any:
            if isinstance(x, np.ndarray | np.generic):
                return function(x, *arguments)
            return x.__array_function__(dispatched, (type(x),), (x, *arguments), {})

        dispatched.__name__ = name
        return cast(F, dispatched)

    return decorate


@functools.singledispatch
def decoded(packed: Any) -> Array:
    """The values of a packed tensor, as gradients need them. A format may register a faster way."""
    return np.asarray(packed.dequantize())
