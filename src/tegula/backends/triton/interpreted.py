"""Runs generated source in Triton's interpreter, which is corrected where it departs from compiled code.

It has no libdevice, multiplies bfloat16 as integers and truncates to it, and folds one element at a
time. Older versions also round a fused multiply-add twice, let NaN win a minimum, and cannot loop
up to a scalar under NumPy 2.4.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, TensorHandle

from tegula.backends.triton.source import Parameter, Source
from tegula.backends.triton.tiles import stored_dtype
from tegula.compiler import semantics
from tegula.compiler.semantics import Array

# While a kernel runs, the interpreter replaces the functions of `triton.language` for the whole process.
_lock = threading.Lock()


def _tensor(data: Array, dtype: Any, is_scalar: bool) -> Any:
    """The interpreter holds a scalar as an array of one element."""
    handle = TensorHandle(data.reshape(1) if is_scalar else data, dtype)
    return tl.tensor(handle, dtype if is_scalar else tl.block_type(dtype, list(data.shape)))


def _math(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*xs: Any) -> Any:
        data = function(*(x.handle.data for x in xs))
        return _tensor(data, xs[0].dtype, not any(x.type.is_block() for x in xs))

    return call


def _rounded_once(name: str) -> Callable[..., Any]:
    return lambda *xs: semantics.TRANSCENDENTALS[name](*(x.astype(np.float64) for x in xs)).astype(
        xs[0].dtype
    )


_LIBDEVICE = types.SimpleNamespace(
    **{name: _math(_rounded_once(name)) for name in semantics.TRANSCENDENTALS},
    nearbyint=_math(np.rint),
    fmod=_math(np.fmod),
    copysign=_math(np.copysign),
)


def _numbers(handle: Any) -> Array:
    data: Array = handle.data
    return data.view(ml_dtypes.bfloat16).astype(np.float32) if handle.dtype == tl.bfloat16 else data


def _convert(source: Any, target: Any) -> Any:
    if target.scalar == tl.bfloat16:
        return TensorHandle(_numbers(source).astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
    return TensorHandle(_numbers(source).astype(interpreter._get_np_dtype(target)), target.scalar)


def _dot(x: Any, y: Any, acc: Any, *_: Any) -> Any:
    return TensorHandle(
        np.matmul(_numbers(x), _numbers(y), dtype=acc.data.dtype) + acc.data, acc.dtype.scalar
    )


def _splat(result: Any, x: Any) -> Any:
    return TensorHandle(np.full(result.shape, x.data[0]), x.dtype.scalar)


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *xs: TensorHandle(function(*(x.data for x in xs)), xs[0].dtype.scalar)


def _fma(x: Array, y: Array, z: Array) -> Array:
    return np.asarray(x.astype(np.longdouble) * y + z).astype(z.dtype)


def _combine(fold: Any, inputs: Sequence[Any], earlier: list[Array], later: list[Array]) -> list[Array]:
    sides = (
        _tensor(data.reshape(-1), x.dtype, False)
        for x, data in zip([*inputs] * 2, earlier + later, strict=True)
    )
    found = fold.combine_fn(*sides)
    parts = found if isinstance(found, tuple) else (found,)
    return [np.broadcast_to(part.handle.data, later[0].size).reshape(later[0].shape) for part in parts]


def _reduce(fold: Any, inputs: Sequence[Any]) -> list[Any]:
    rows = [np.moveaxis(x.handle.data, fold.axis, 0) for x in inputs]
    while len(rows[0]) > 1:
        rows = _combine(fold, inputs, [x[0::2] for x in rows], [x[1::2] for x in rows])
    return [_tensor(np.array(row[0]), x.dtype, row.ndim == 1) for row, x in zip(rows, inputs, strict=True)]


def _scan(fold: Any, inputs: Sequence[Any]) -> list[Any]:
    rows, reach = [np.moveaxis(x.handle.data, fold.axis, 0).copy() for x in inputs], 1
    while reach < len(rows[0]):
        # Whole rows keep the shape a power of two. What wraps around is dropped.
        combined = _combine(fold, inputs, [np.roll(x, reach, 0) for x in rows], rows)
        rows = [np.concatenate([old[:reach], new[reach:]]) for old, new in zip(rows, combined, strict=True)]
        reach *= 2
    return [
        _tensor(np.moveaxis(row, 0, fold.axis), x.dtype, False) for row, x in zip(rows, inputs, strict=True)
    ]


def _patch_tensor(tensor: Any, scope: Any, patch: Any = interpreter._patch_lang_tensor) -> None:
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda x: x.handle.data.item())


@contextlib.contextmanager
def _corrected() -> Iterator[None]:
    builder = interpreter.interpreter_builder
    corrections = {
        "options": dataclasses.replace(builder.options, sanitize_overflow=False),
        "cast_impl": _convert,
        "create_dot": _dot,
        "create_splat": _splat,
        "create_fma": _elementwise(_fma),
        "create_minnumf": _elementwise(np.fmin),
        "create_maxnumf": _elementwise(np.fmax),
    }
    with (
        _lock,
        np.errstate(all="ignore"),
        mock.patch.multiple(builder, **corrections),
        mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensor),
        mock.patch.object(interpreter.ReduceOps, "generic_reduce", _reduce),
        mock.patch.object(interpreter.ScanOps, "generic_scan", _scan),
    ):
        yield


def _argument(parameter: Parameter, value: Any) -> Any:
    dtype = stored_dtype(parameter.dtype)
    element = getattr(tl, dtype.name)
    if parameter.is_pointer:
        return _tensor(np.array(value, np.uint64), tl.pointer_type(element), True)
    return _tensor(np.array(value, dtype.numpy), element, True)


def load(source: Source) -> Callable[[int, Sequence[Any]], None]:
    """Helpers stay plain functions, since the interpreter would patch the language anew for each call."""
    plain = types.SimpleNamespace(jit=lambda function: function)
    kernel = InterpretedFunction(source.define(triton=plain, tl=tl, libdevice=_LIBDEVICE))

    def launch(blocks: int, arguments: Sequence[Any]) -> None:
        with _corrected():
            kernel[(blocks,)](*map(_argument, source.parameters, arguments))

    return launch
