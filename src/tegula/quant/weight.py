"""Packed weights, and descriptions of ones that need not exist."""

from __future__ import annotations

import dataclasses
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from tegula.compiler.semantics import Array
from tegula.errors import ArgumentError, ArgumentTypeError, CheckpointError
from tegula.lazy import cached_property
from tegula.quant import layout as layouts
from tegula.quant import moments
from tegula.quant.formats import BY_NAME, FORMATS
from tegula.quant.formats.base import Flaw, Format, Reader, chunks, dtype_named, each_part
from tegula.quant.layout import ENCODED, PANEL, PLANES, UNIT, Fields, Layout, Parts
from tegula.quant.stored import Source

DENSE_PANELS = 4
"""A dense weight is padded to this many panels, which the one-row kernel takes at once."""
ALIGNMENT = 64
PICKLE_VERSION = 1


@dataclass(frozen=True)
class PackedSpec:
    """Describes a packed weight to the dispatcher. It need not be valid: `flaw` says what is wrong.

    Defaults are filled in and `"affine"` takes its bits into its name, so specs of one weight are equal.
    """

    shape: tuple[int, ...]
    format: str
    _: KW_ONLY
    bits: int | None = None
    group_size: int | None = None
    has_biases: bool = True
    device: str = "cpu"

    def __post_init__(self) -> None:
        try:
            shape, name = tuple(map(operator.index, self.shape)), str.lower(self.format)
            bits, group = (None if n is None else operator.index(n) for n in (self.bits, self.group_size))
        except TypeError:
            raise ArgumentTypeError(
                f"a packed weight needs integer sizes and a format's name, got {self}"
            ) from None
        if name == "affine" and bits in PLANES:
            name += str(bits)
        if name == "awq" and group == -1 and shape:  # How AWQ says "one group a row".
            group = shape[-1]
        if known := BY_NAME.get(name):
            bits, group = known.bits if bits is None else bits, known.group if group is None else group
        vars(self).update(shape=shape, format=name, bits=bits, group_size=group, device=str(self.device))

    def flaw(self) -> Flaw | None:
        """None, or a refusal code and a sentence."""
        known, affine = BY_NAME.get(self.format), re.fullmatch(r"affine(\d*)", self.format)
        if not known and not affine:
            return "unsupported_format", f"{self.format!r} is not a format; there are {', '.join(FORMATS)}"
        if len(self.shape) not in (2, 3):
            return "unsupported_layout", f"a packed weight is [N, K] or [E, N, K], got the shape {self.shape}"
        if min(self.shape) <= 0:
            return "bad_dimensions", f"a packed weight's sizes must be positive, got the shape {self.shape}"
        if not known:
            bits = self.format.removeprefix("affine") or self.bits
            return "unsupported_bits", f"affine codes have {', '.join(map(str, PLANES))} bits, got {bits}"
        if self.bits != known.bits:
            return "unsupported_bits", f"{self.format} has {known.bits} bits, got {self.bits}"
        if flaw := known.flaw(self.shape[-1], self.group_size or 0):
            return flaw
        if affine and not self.has_biases:
            return (
                "missing_biases",
                f"{self.format} needs a bias for each group of {self.group_size}, got none",
            )
        return None

    @cached_property
    def description(self) -> Format:
        """Raises `ArgumentError` if there is a flaw."""
        if flaw := self.flaw():
            raise ArgumentError(flaw[1])
        return BY_NAME[self.format].with_group(self.group_size or 0)

    @cached_property
    def layout(self) -> Layout | None:
        """None for a dense weight, and for a spec with a flaw."""
        return None if self.flaw() else self.description.layout(self.shape[-1])

    @property
    def panels(self) -> int:
        step = 1 if self.layout else DENSE_PANELS
        return -(-self.shape[-2] // (PANEL * step)) * step

    @property
    def nbytes(self) -> int:
        """With scales of the format's usual dtype. Zero if there is a flaw."""
        if self.flaw():
            return 0
        *stack, _, depth = self.shape
        weights = math.prod(stack) * self.panels * PANEL * (depth + -depth % UNIT)
        return round(weights * self.description.bits_per_weight(depth) / 8)

    def example(self, rng: np.random.Generator) -> PackedWeight:
        """A weight with random codes, and scales that keep its values near one in size. It is on the host."""
        on_host = dataclasses.replace(self, device="cpu")
        return assemble(on_host, self.description.example(self.shape, rng))


class PackedWeight:
    """A weight of shape `[N, K]`, or a stack `[E, N, K]`, laid out for the kernels."""

    def __init__(
        self, spec: PackedSpec, fields: Sequence[Array | None], remainder: Mapping[str, Array] | None = None
    ) -> None:
        self.spec, self.layout = spec, spec.layout
        self.shape, self.format = spec.shape, spec.format
        self.fields = tuple(fields)
        """`Fields` as a plain tuple, which the native launcher reads. A dense weight has only its values."""
        self.remainder = dict(remainder or {})
        """The bits of the original arrays that only `export` needs."""

    def __repr__(self) -> str:
        return f"PackedWeight(shape={self.shape}, format={self.format!r}, nbytes={self.nbytes})"

    @property
    def nbytes(self) -> int:
        """The bytes of the codes, scales and offsets."""
        return sum(field.nbytes for field in self.fields[:ENCODED] if field is not None)

    @property
    def device(self) -> str:
        return self.spec.device

    def with_arrays(self, move: Callable[[Any], Any], device: str) -> PackedWeight:
        """The weight with each array that kernels read moved to `device`; see `tegula.to_device`."""
        fields = [None if field is None else move(field) for field in self.fields]
        return PackedWeight(dataclasses.replace(self.spec, device=device), fields, self.remainder)

    def __getitem__(self, index: int) -> PackedWeight:
        """One matrix of a stack, without a copy."""
        if len(self.shape) != 3 or not hasattr(index, "__index__"):
            raise ArgumentTypeError(
                f"only a stack takes an index, and only an integer; got {index!r} for the shape {self.shape}"
            )
        index, format = operator.index(index), self.spec.description
        if not -self.shape[0] <= index < self.shape[0]:
            raise IndexError(f"index {index} is outside a stack of {self.shape[0]} weights")
        spec = PackedSpec(
            self.shape[1:], self.format, group_size=format.cut_at(self.shape[1:]), device=self.device
        )
        kept = self.remainder if format.remainder_by_rows else {}
        fields = [None if field is None else field[index] for field in self.fields]
        return PackedWeight(spec, fields, {name: array[index] for name, array in kept.items()})

    def _panels(self, start: int, stop: int) -> list[Any]:
        panels = slice(start // PANEL, -(-stop // PANEL))
        return [None if field is None else np.asarray(field[panels]) for field in self.fields[:ENCODED]]

    def parts(self, start: int, stop: int) -> Parts:
        """Some rows of a matrix, as its format's `Reader` gave them."""
        parts = self.spec.description.to_parts(self.shape[-1], self._panels(start, stop))
        return each_part(lambda part: part[start % PANEL :][: stop - start], parts)

    def _matrices(self) -> list[PackedWeight]:
        return [self[index] for index in range(self.shape[0])] if len(self.shape) == 3 else [self]

    def dequantize(self) -> Array:
        """The weights as float32."""
        result, (rows, depth) = np.empty(self.shape, np.float32), self.shape[-2:]
        for matrix, out in zip(self._matrices(), result.reshape(-1, rows, depth), strict=True):
            for start, stop in chunks(rows, depth):
                fields = matrix._panels(start, stop)
                if self.layout is None:
                    values = layouts.deinterleave(fields[0])
                else:
                    values = layouts.decode(self.layout, layouts.to_parts(self.layout, Fields(*fields)))
                out[start:stop] = values[: stop - start, :depth]
        return result

    def export(self) -> dict[str, Array]:
        """The format's own arrays, bit for bit, under the names by which its `from_` function takes them."""
        parts = joined([matrix.parts(0, self.shape[-2]) for matrix in self._matrices()])
        arrays = self.spec.description.restore(self.shape, parts, self.remainder)
        return {name: np.asarray(array, order="C") for name, array in arrays.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = {name: (a.dtype.name, a.shape, a.tobytes()) for name, a in self.export().items()}
        state = {"shape": self.shape, "format": self.format, "group_size": self.spec.group_size}
        return _unpickle, (PICKLE_VERSION, state | {"arrays": arrays})


def _unpickle(version: int, state: dict[str, Any]) -> PackedWeight:
    """Stored pickles refer to this function by its name and module."""
    if version != PICKLE_VERSION:
        raise CheckpointError(
            f"this pickled weight has format version {version}, and this Tegula reads {PICKLE_VERSION}"
        )
    arrays = {
        name: np.frombuffer(data, dtype_named(dtype)).reshape(shape)
        for name, (dtype, shape, data) in state["arrays"].items()
    }
    return from_arrays(PackedSpec(state["shape"], state["format"], group_size=state["group_size"]), arrays)


def joined(pieces: Sequence[Parts]) -> Parts:
    return each_part(lambda *same: np.concatenate(same), *pieces)


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def assemble(spec: PackedSpec, read: Reader, remainder: Mapping[str, Array] | None = None) -> PackedWeight:
    """Lays a weight out a few rows at a time."""
    format, (*stack, rows, depth) = spec.description, spec.shape
    fields: list[Array | None] = []
    for matrix, index in enumerate(np.ndindex(*stack)):
        for start, stop in chunks(rows, depth):
            pieces = format.to_fields(depth, read(matrix * rows + start, matrix * rows + stop))
            fields = fields or [
                None if piece is None else aligned_zeros((*stack, spec.panels, piece.shape[1]), piece.dtype)
                for piece in pieces
            ]
            for field, piece in zip(fields, pieces, strict=True):
                if field is not None and piece is not None:
                    field[index][start // PANEL :][: len(piece)] = piece
    if spec.layout:
        for place, measured in enumerate(moments.measure(spec.layout, fields[:ENCODED], spec.shape), ENCODED):
            fields[place] = aligned = aligned_zeros(measured.shape, measured.dtype)
            aligned[...] = measured
    return PackedWeight(spec, fields, remainder)


def check_arrays(spec: PackedSpec, arrays: Mapping[str, Source]) -> None:
    for name, (shape, dtypes) in spec.description.expected(spec.shape, arrays).items():
        array = arrays[name]
        if array.dtype.name not in dtypes:
            raise ArgumentTypeError(f"`{name}` must be {' or '.join(dtypes)}, got {array.dtype}")
        if array.shape != shape:
            raise ArgumentError(
                f"`{name}` must have the shape {shape} in a {spec.format} weight of shape {spec.shape} "
                f"with groups of {spec.group_size}, got {array.shape}"
            )


def from_arrays(spec: PackedSpec, arrays: Mapping[str, Source]) -> PackedWeight:
    check_arrays(spec, arrays)
    format = spec.description
    return assemble(spec, format.unpack(spec.shape, arrays), format.remainder(spec.shape, arrays))
