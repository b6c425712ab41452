"""Element types and how they combine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from tegula.compiler.errors import TileTypeError, TileUnsupportedFeatureError, TileValueError

Number = bool | int | float

_UNAVAILABLE = np.dtype("V1")


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. Calling it converts a number or a tile."""

    name: str
    bitwidth: int
    kind: Literal["bool", "uint", "int", "float"]
    numpy: np.dtype[Any]
    restricted: bool = False
    """A storage format: it can be moved, cast and fed to `mma`, but has no arithmetic."""

    @property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_narrow_float(self) -> bool:
        """Whether the IR computes on this type by way of float32."""
        return self.is_float and self not in (float32, float64)

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer or boolean type."""
        if self.kind == "int":
            return -(1 << self.bitwidth - 1), (1 << self.bitwidth - 1) - 1
        return 0, 1 if self.kind == "bool" else (1 << self.bitwidth) - 1

    def __call__(self, value: Any) -> Any:
        return value.astype(self) if hasattr(value, "item") else self.numpy.type(value)

    @property
    def dtype(self) -> np.dtype[Any]:
        """Lets NumPy take this object wherever it takes a dtype."""
        return self.numpy

    def __eq__(self, other: object) -> bool:
        """Kernels name dtypes by NumPy's and torch's objects too."""
        if isinstance(other, DType):
            return self is other
        if isinstance(other, np.dtype) or (isinstance(other, type) and issubclass(other, np.generic)):
            return BY_NUMPY.get(np.dtype(other)) is self
        return type(other).__module__ == "torch" and _BY_NAME.get(str(other).removeprefix("torch.")) is self

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)


bool_ = DType("bool_", 8, "bool", np.dtype(np.bool_))
uint8 = DType("uint8", 8, "uint", np.dtype(np.uint8))
uint16 = DType("uint16", 16, "uint", np.dtype(np.uint16))
uint32 = DType("uint32", 32, "uint", np.dtype(np.uint32))
uint64 = DType("uint64", 64, "uint", np.dtype(np.uint64))
int8 = DType("int8", 8, "int", np.dtype(np.int8))
int16 = DType("int16", 16, "int", np.dtype(np.int16))
int32 = DType("int32", 32, "int", np.dtype(np.int32))
int64 = DType("int64", 64, "int", np.dtype(np.int64))
float16 = DType("float16", 16, "float", np.dtype(np.float16))
bfloat16 = DType("bfloat16", 16, "float", np.dtype(ml_dtypes.bfloat16))
float32 = DType("float32", 32, "float", np.dtype(np.float32))
float64 = DType("float64", 64, "float", np.dtype(np.float64))
tfloat32 = DType("tfloat32", 32, "float", np.dtype(np.float32), restricted=True)
float8_e4m3fn = DType("float8_e4m3fn", 8, "float", np.dtype(ml_dtypes.float8_e4m3fn), restricted=True)
float8_e5m2 = DType("float8_e5m2", 8, "float", np.dtype(ml_dtypes.float8_e5m2), restricted=True)
float8_e8m0fnu = DType("float8_e8m0fnu", 8, "float", np.dtype(ml_dtypes.float8_e8m0fnu), restricted=True)
# Only ml_dtypes 0.7 has this one, and that release takes a second to import, so it is not required.
_E5M3 = np.dtype(getattr(ml_dtypes, "float8_e5m3fnu", _UNAVAILABLE))
float8_e5m3fnu = DType("float8_e5m3fnu", 8, "float", _E5M3, restricted=True)
float4_e2m1fn = DType("float4_e2m1fn", 4, "float", np.dtype(ml_dtypes.float4_e2m1fn), restricted=True)

ALL = tuple(value for value in dict(globals()).values() if isinstance(value, DType))
BY_NUMPY = {dtype.numpy: dtype for dtype in ALL if dtype is not tfloat32 and dtype.numpy is not _UNAVAILABLE}
_BY_NAME = {dtype.name: dtype for dtype in ALL} | {"bool": bool_}
_RANK = {"bool": 0, "uint": 1, "int": 1, "float": 2}


def as_dtype(dtype: Any) -> DType:
    """Accepts ours, NumPy's, torch's, or a name."""
    if isinstance(dtype, type) and issubclass(dtype, np.generic):
        dtype = np.dtype(dtype)
    found: DType | None
    if isinstance(dtype, DType):
        found = dtype
    elif isinstance(dtype, np.dtype):
        found = BY_NUMPY.get(dtype)
    elif isinstance(dtype, type):
        found = {bool: bool_, int: int32, float: float32}.get(dtype)
    else:
        found = _BY_NAME.get(str(dtype).removeprefix("torch."))
    if found is None:
        raise TileTypeError(f"expected a numeric dtype such as ct.float32, got {dtype!r}")
    if found.numpy is _UNAVAILABLE:
        raise TileUnsupportedFeatureError(f"{found} needs ml_dtypes 0.7 or later")
    return found


def unsigned_like(dtype: DType) -> DType:
    return {1: uint8, 2: uint16, 4: uint32, 8: uint64}[dtype.itemsize]


def dtype_of_number(number: Number) -> DType:
    """The type that a Python number takes when nothing else decides."""
    if isinstance(number, bool):
        return bool_
    if isinstance(number, float):
        return float32
    for dtype in (int32, int64, uint64):
        if dtype.limits[0] <= number <= dtype.limits[1]:
            return dtype
    raise TileValueError(f"the constant {number} does not fit any integer type")


def promote(left: DType, right: DType) -> DType:
    if left is right:
        return left
    if not (left.restricted or right.restricted):
        if _RANK[left.kind] != _RANK[right.kind]:
            return max(left, right, key=lambda dtype: _RANK[dtype.kind])
        if left.kind == right.kind and left.bitwidth != right.bitwidth:
            return max(left, right, key=lambda dtype: dtype.bitwidth)
    raise TileTypeError(f"{left} and {right} have no common type; convert one with astype")


def promote_with_number(dtype: DType, number: Number) -> DType:
    """A Python number adopts the other operand's type unless it is of a higher kind."""
    own = dtype_of_number(number)
    if _RANK[own.kind] > _RANK[dtype.kind]:
        return own
    if dtype.is_integer and not dtype.limits[0] <= number <= dtype.limits[1]:
        raise TileValueError(f"the constant {number} is out of the range of {dtype}")
    return dtype
