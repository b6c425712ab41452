"""MLX's affine format: each row is one little-endian bit stream, and a weight is `code * scale + bias`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

from tegula.compiler.semantics import Array
from tegula.quant.formats.base import (
    FLOATS,
    Expected,
    Flaw,
    Format,
    Reader,
    Shape,
    by_group,
    finite_rows,
    refuse_overflow,
)
from tegula.quant.layout import PLANES, Layout, Parts
from tegula.quant.stored import Source, rows_of

SMALLEST_SCALE = 1e-7


def _halvings(bits: int) -> list[tuple[int, int]]:
    """Eight codes spread over a 64-bit word in three steps. Each moves the upper half of every lane up."""
    return [
        (sum((1 << bits * count) - 1 << lane for lane in range(0, 64, 16 * count)), count)
        for count in (4, 2, 1)
    ]


def _codes_of(stream: Array, bits: int) -> Array:
    if bits == 8:
        return stream
    spaced = np.zeros((stream.size // bits, 8), np.uint8)
    spaced[:, :bits].view(f"V{bits}")[:, 0] = stream.reshape(-1).view(f"V{bits}")
    words: Array = spaced.view(np.uint64)
    for mask, count in _halvings(bits):
        words = words & mask | (words >> bits * count & mask) << 8 * count
    return words.view(np.uint8).reshape(len(stream), -1)


def _stream_of(codes: Array, bits: int) -> Array:
    if bits == 8:
        return np.ascontiguousarray(codes)
    words: Array = np.ascontiguousarray(codes).view(np.uint64).reshape(-1, 1)
    for mask, count in reversed(_halvings(bits)):
        words = words & mask | (words >> 8 * count & mask) << bits * count
    return np.ascontiguousarray(words.view(np.uint8)[:, :bits]).reshape(len(codes), -1)


@dataclass(frozen=True)
class Affine(Format):
    scale_dtype: ClassVar[Any] = ml_dtypes.bfloat16

    def layout(self, depth: int) -> Layout:
        return Layout(self.bits, self.layout_group(depth), offsets="bias")

    def flaw(self, depth: int, group: int) -> Flaw | None:
        if (flaw := super().flaw(depth, group)) or depth * self.bits % 32 == 0:
            return flaw
        return "bad_dimensions", f"a row of K = {depth} codes of {self.bits} bits does not fill 32-bit words"

    def expected(self, shape: Shape, arrays: Mapping[str, Source]) -> dict[str, Expected]:
        factors = Expected((*shape[:-1], shape[-1] // self.group), FLOATS)
        words = Expected((*shape[:-1], shape[-1] * self.bits // 32), ("uint32", "int32"))
        return {"words": words, "scales": factors, "biases": factors}

    def unpack(self, shape: Shape, arrays: Mapping[str, Source]) -> Reader:
        def read(start: int, stop: int) -> Parts:
            words, scales, biases = (
                rows_of(arrays[name], start, stop) for name in ("words", "scales", "biases")
            )
            return Parts(_codes_of(words.view(np.uint8), self.bits), scales, biases)

        return read

    def restore(self, shape: Shape, parts: Parts, remainder: Mapping[str, Array]) -> dict[str, Array]:
        assert parts.offsets is not None
        words = _stream_of(parts.codes, self.bits).view(np.uint32)
        arrays = {"words": words, "scales": parts.scales, "biases": parts.offsets}
        return {name: array.reshape(*shape[:-1], -1) for name, array in arrays.items()}

    def quantize(self, values: Source) -> Reader:
        top = (1 << self.bits) - 1
        dtype = values.dtype if values.dtype.name in FLOATS else np.dtype(np.float32)

        def read(start: int, stop: int) -> Parts:
            rows = finite_rows(values, start, stop)
            groups = by_group(rows, self.group)
            low, high = groups.min(0), groups.max(0)
            # Code 0 is the end of larger magnitude, and the step is stretched so that zero has a code too.
            from_low = np.abs(low) > np.abs(high)
            with np.errstate(all="ignore"):
                scales = np.maximum((high - low) / top, SMALLEST_SCALE)
                scales, edge = np.where(from_low, scales, -scales), np.where(from_low, low, high)
                steps = np.rint(edge / scales)
                scales, biases = np.where(steps != 0, edge / steps, scales), np.where(steps != 0, edge, 0)
                codes = np.rint((groups - biases) / scales).clip(0, top).astype(np.uint8)
                factors = [each.astype(dtype).reshape(stop - start, -1) for each in (scales, biases)]
            refuse_overflow(self.name, rows, start, *factors)
            return Parts(codes.T.reshape(stop - start, -1), *factors)

        return read


FORMATS = tuple(Affine(f"affine{bits}", bits, 64) for bits in PLANES)
