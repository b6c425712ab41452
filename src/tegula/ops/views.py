"""Temporaries, and arrays of any rank and strides brought to a kernel's rank, with a copy only if need be."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula.compiler import ir
from tegula.compiler.semantics import Array
from tegula.runtime import placeholders, recording
from tegula.runtime.device_arrays import device_of

_COPY_WIDTH = 1024


def temporary(shape: Any, dtype: Any, *, like: Any) -> Array:
    """For kernels to write. While a program is recorded it lies in the arena, also beside a constant."""
    if (trace := recording.current()) and trace.is_trace:
        like = placeholders.empty((), dtype, device_of(like))
    return np.empty(shape, dtype, like=like)


@ct.kernel
def _copy(out: ct.Partition, source: ct.Array) -> None:
    out.store(ct.load(source, out.index, out.tile_shape))


def copy(destination: Array, source: Array, tile: tuple[int, ...] = (_COPY_WIDTH,)) -> None:
    """A launch, unlike NumPy's copy, can be captured. `tile` is for the last axes."""
    if source.ndim > ir.GRID_RANK:
        for place in range(len(source)):
            copy(destination[place], source[place], tile)
    else:
        _copy(ct.partition(destination, (1,) * (source.ndim - len(tile)) + tile), source)


def _merged(array: Array, rank: int) -> tuple[int, ...]:
    """The shape with leading axes merged, or added, to make `rank`."""
    shape = (1,) * (rank - array.ndim) + array.shape
    return math.prod(shape[: len(shape) - rank + 1]), *shape[len(shape) - rank + 1 :]


def with_rank(array: Array, rank: int = 2) -> Array:
    return array if array.ndim == rank else reshaped(array, _merged(array, rank))


def reshaped(array: Array, shape: tuple[int, ...]) -> Array:
    try:
        return array.reshape(shape, copy=False)
    except ValueError:
        dense = temporary(array.shape, array.dtype, like=array)
        copy(dense, array)
        return dense.reshape(shape)


def output_with_rank(out: Array, rank: int = 2) -> tuple[Array, Callable[[], None]]:
    """An array for the kernel to fill, and what to call once it has."""
    if out.ndim == rank:
        return out, _nothing
    try:
        return out.reshape(_merged(out, rank), copy=False), _nothing
    except ValueError:
        dense = temporary(out.shape, out.dtype, like=out)
        return dense.reshape(_merged(out, rank)), lambda: copy(out, dense)


def _nothing() -> None:
    return


def power_of_two(size: int, least: int = 1) -> int:
    """Tiles of these sizes keep the number of compiles small."""
    return max(least, 1 << (size - 1).bit_length())
