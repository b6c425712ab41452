"""AWQ's GEMM layout: `[K, N]`, eight outputs to a word, and a weight is `(code - zero) * scale`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tegula.compiler.semantics import Array
from tegula.quant.formats.base import FLOATS, Expected, Format, Reader, Shape
from tegula.quant.layout import Layout, Parts
from tegula.quant.stored import Source, columns_of

SHIFTS = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.uint32)[:, None]
"""Where each of a word's outputs lies: the even ones fill the low half."""


def _nibbles(words: Array) -> Array:
    """`[C, N / 8]` words as `[N, C]` bytes."""
    across = np.ascontiguousarray(words.T).view(np.uint32)
    return (across[:, None] >> SHIFTS).astype(np.uint8).reshape(-1, len(words)) & np.uint8(15)


def _words(nibbles: Array) -> Array:
    """`[E, N, C]` bytes as `[E, C, N / 8]` words."""
    words = np.zeros(nibbles[:, ::8].shape, np.uint32)
    for place, shift in enumerate(SHIFTS):
        words |= nibbles[:, place::8] << shift
    return words.view(np.int32).swapaxes(1, 2)


@dataclass(frozen=True)
class Awq(Format):
    def layout(self, depth: int) -> Layout:
        return Layout(4, self.layout_group(depth), offsets="zero_point")

    def expected(self, shape: Shape, arrays: Mapping[str, Source]) -> dict[str, Expected]:
        *stack, rows, depth = shape
        words, groups = -(-rows // 8), depth // self.group
        return {
            "qweight": Expected((*stack, depth, words), ("int32", "uint32")),
            "qzeros": Expected((*stack, groups, words), ("int32", "uint32")),
            "scales": Expected((*stack, groups, words * 8), FLOATS),
        }

    def unpack(self, shape: Shape, arrays: Mapping[str, Source]) -> Reader:
        def read(start: int, stop: int) -> Parts:
            count, (matrix, first) = stop - start, divmod(start, shape[-2])
            words = (first // 8, -(-(first + count) // 8))
            codes, zeros = (
                _nibbles(columns_of(arrays[name], matrix, *words))[:count] for name in ("qweight", "qzeros")
            )
            return Parts(codes, columns_of(arrays["scales"], matrix, first, first + count).T, zeros)

        return read

    def restore(self, shape: Shape, parts: Parts, remainder: Mapping[str, Array]) -> dict[str, Array]:
        assert parts.offsets is not None
        rows = shape[-2]
        codes, zeros, scales = (
            np.pad(part.reshape(-1, rows, part.shape[1]), ((0, 0), (0, -rows % 8), (0, 0)))
            for part in (parts.codes, parts.offsets, parts.scales)
        )
        arrays = {"qweight": _words(codes), "qzeros": _words(zeros), "scales": scales.swapaxes(1, 2)}
        return {name: array.reshape(*shape[:-2], *array.shape[1:]) for name, array in arrays.items()}


FORMATS = (Awq("awq", 4, 128),)
