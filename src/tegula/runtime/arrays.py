"""Views any array as a NumPy array without copying it, and describes arrays that need not exist."""

from __future__ import annotations

import ctypes
import functools
import math
import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tegula.compiler import dtypes
from tegula.compiler.errors import TileError
from tegula.compiler.semantics import Array
from tegula.errors import ArgumentError, ArgumentTypeError
from tegula.runtime.sizes import Extent, Size, variable


@dataclass(frozen=True, init=False)
class Spec:
    """An array's shape, dtype and strides, in elements. Without strides it is row-major.

    A size may be symbolic: a `Size`, the name of one, or a tracer's stand-in for an integer.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    device: str

    def __init__(
        self,
        shape: Sequence[Extent | str] | Extent,
        dtype: Any,
        strides: Sequence[Extent] | None = None,
        device: str = "cpu",
    ) -> None:
        try:
            sizes = tuple(
                map(_extent, shape if isinstance(shape, Sequence) and type(shape) is not str else (shape,))
            )
            dense = (math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
            steps = tuple(map(_extent, dense if strides is None else strides))
        except TypeError:
            raise ArgumentTypeError(
                f"a Spec's shape and strides are integers, got {shape!r} and {strides!r}"
            ) from None
        if any(type(size) is int and size < 0 for size in sizes) or len(steps) != len(sizes):
            raise ArgumentError(
                f"a Spec needs sizes of 0 or more and one stride for each, got {sizes} and {steps}"
            )
        vars(self).update(shape=sizes, dtype=dtypes.as_dtype(dtype).numpy, strides=steps, device=str(device))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize


def _extent(size: Any) -> Any:
    if type(size) is int or isinstance(size, Size):
        return size
    if isinstance(size, str) and size.isidentifier():
        return variable(size)
    # Asking a tracer's stand-in for its value would tie the trace to that value.
    is_symbolic = (
        hasattr(size, "__index__") and not issubclass(type(size), int | np.generic) and not is_array(size)
    )
    return size if is_symbolic else operator.index(size)


class Partitioned(NamedTuple):
    """An array whose tiles are handed out one to a block. The native launcher reads it as a tuple."""

    array: Any
    tile_shape: tuple[int, ...]
    prefix: bool


def is_array(candidate: Any) -> bool:
    return hasattr(type(candidate), "__dlpack__")


def is_torch(candidate: Any) -> bool:
    return isinstance(candidate, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_gpu_tensor(candidate: Any) -> bool:
    """torch calls AMD's GPUs `cuda` too."""
    return is_torch(candidate) and bool(candidate.is_cuda)


def element_strides(array: Array | Spec) -> tuple[int, ...]:
    return (
        array.strides
        if isinstance(array, Spec)
        else tuple(stride // array.itemsize for stride in array.strides)
    )


def address_of(array: Array) -> int:
    return array.ctypes.data


def as_numpy(candidate: Any, name: str) -> Array:
    """A view of the same memory, which keeps its owner alive."""
    if isinstance(candidate, np.ndarray):
        array = np.asarray(candidate)
    elif hasattr(candidate, "shadow") or is_gpu_tensor(candidate):
        raise ArgumentError(
            f'`{name}` must be in host memory, but is on {candidate.device}; use to_device(array, "cpu")'
        )
    elif is_torch(candidate):
        if candidate.is_neg():
            raise ArgumentError(f"`{name}` is a lazily negated view; call resolve_neg() on it")
        array = _from_dlpack(candidate.detach(), name)
    elif is_array(candidate):
        array = _from_dlpack(candidate, name)
    else:
        raise ArgumentTypeError(
            f"`{name}` must be a NumPy array or a DLPack tensor, got {type(candidate).__name__}"
        )
    if array.dtype not in dtypes.BY_NUMPY:
        raise ArgumentTypeError(f"`{name}` has the dtype {array.dtype}, which kernels cannot read")
    if any(stride % array.itemsize for stride in array.strides):
        raise ArgumentError(f"`{name}` has the strides {array.strides}, which are not whole elements")
    return array


def as_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    bits, dtype = _by_way_of_bits(array.dtype)
    return torch.from_numpy(array.view(bits)).view(dtype)


@functools.cache
def _by_way_of_bits(dtype: np.dtype[Any]) -> tuple[np.dtype[Any], Any]:
    """NumPy takes microseconds to name a dtype, or to parse a name."""
    return np.dtype(f"u{dtype.itemsize}"), getattr(sys.modules["torch"], dtype.name)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (("header", ctypes.c_uint64 * 3), ("flags", ctypes.c_uint64), ("tensor", _DLTensor))


_DLPACK_CPU = 1
_DLPACK_READ_ONLY = 1
_DLPACK_KINDS = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 6: "bool"}
_DLPACK_KINDS |= {10: "float8_e4m3fn", 12: "float8_e5m2", 14: "float8_e8m0fnu"}

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))


def _from_dlpack(producer: Any, name: str) -> Array:
    """NumPy's own importer refuses bfloat16 and the 8-bit floats."""
    try:
        try:
            capsule = producer.__dlpack__(max_version=(1, 1))
        except TypeError:
            capsule = producer.__dlpack__()
    except (BufferError, RuntimeError, ValueError) as error:
        raise ArgumentTypeError(f"`{name}` cannot be shared through DLPack: {error}") from error
    label = _capsule_name(capsule)
    if label == b"dltensor":
        tensor, read_only = _DLTensor.from_address(capsule_pointer(capsule, label)), False
    else:
        managed = _DLManagedTensorVersioned.from_address(capsule_pointer(capsule, label))
        tensor, read_only = managed.tensor, bool(managed.flags & _DLPACK_READ_ONLY)
    if tensor.lanes != 1:
        raise ArgumentTypeError(f"`{name}` has a dtype that kernels cannot read")
    if tensor.device_type != _DLPACK_CPU:
        raise ArgumentError(
            f"`{name}` must be in host memory, but is on {getattr(producer, 'device', 'a device')}"
        )
    try:
        dtype = dtypes.as_dtype(_DLPACK_KINDS.get(tensor.code, "").format(tensor.bits)).numpy
    except TileError:
        raise ArgumentTypeError(f"`{name}` has a dtype that kernels cannot read") from None
    shape = tuple(tensor.shape[: tensor.ndim])
    if 0 in shape:
        return np.empty(shape, dtype)
    if not tensor.data:
        raise ArgumentError(f"`{name}` has no memory behind it")
    interface = {
        "version": 3,
        "shape": shape,
        "typestr": f"u{dtype.itemsize}",
        "data": (tensor.data + tensor.byte_offset, read_only),
        "strides": tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim])
        if tensor.strides
        else None,
    }
    # An unconsumed capsule releases its tensor when it is collected.
    return np.asarray(SimpleNamespace(__array_interface__=interface, capsule=capsule)).view(dtype)
