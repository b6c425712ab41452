"""Packed weights, and descriptions of ones that need not exist."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from tegula.compiler.semantics import Array
from tegula.errors import ArgumentError
from tegula.quant import layout as layouts
from tegula.quant.layout import PANEL, Fields, Layout

DENSE_PANELS = 4
"""A dense weight is padded to this many panels, which the one-row kernel takes at once."""


@dataclass(frozen=True)
class PackedSpec:
    """Describes a packed weight to the dispatcher. It need not be valid: `flaw` says what is wrong."""

    shape: tuple[int, ...]
    format: str
    _: KW_ONLY
    bits: int | None = None
    group_size: int | None = None
    has_biases: bool = True

    def flaw(self) -> tuple[str, str] | None:
        """A refusal code and a sentence."""
        return None

    @property
    def layout(self) -> Layout | None:
        """None for a dense weight."""
        return {"q4_0": Layout(4, 32, zero=8), "q8_0": Layout(8, 32, zero=128)}.get(self.format)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * {"q4_0": 18, "q8_0": 34, "f32": 128}.get(self.format, 64) // 32


class PackedWeight:
    """A weight of shape `[N, K]`, or a stack `[E, N, K]`, laid out for the kernels."""

    def __init__(self, spec: PackedSpec, layout: Layout | None, fields: Sequence[Array | None]) -> None:
        self.spec, self.layout = spec, layout
        self.fields = tuple(fields)
        """`Fields` as a plain tuple, which the native launcher reads. A dense weight has only its values."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def format(self) -> str:
        return self.spec.format

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.fields if field is not None)

    def dequantize(self) -> Array:
        rows, depth = self.shape
        if self.layout is None:
            return layouts.deinterleave(self.fields[0])[:rows, :depth].astype(np.float32)
        return layouts.decode(self.layout, layouts.to_parts(self.layout, Fields(*self.fields)))[:rows, :depth]


def pack(array: Any) -> PackedWeight:
    name = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}[array.dtype.name]
    padded = layouts.padded_rows(
        np.pad(array, ((0, 0), (0, -array.shape[1] % layouts.UNIT))), PANEL * DENSE_PANELS
    )
    return PackedWeight(PackedSpec(array.shape, name), None, [layouts.interleave(padded)])


def quantize(array: Any, format: str) -> PackedWeight:
    import gguf

    spec = PackedSpec(array.shape, format)
    raw = gguf.quantize(array.astype(np.float32), gguf.GGMLQuantizationType[format.upper()])
    blocks = raw.reshape(len(array), array.shape[1] // 32, -1)
    body = blocks[..., 2:]
    codes = np.concatenate([body & 15, body >> 4], -1) if format == "q4_0" else body ^ 128
    parts = layouts.Parts(codes.reshape(array.shape), blocks[..., :2].copy().view(np.float16)[..., 0])
    return PackedWeight(spec, spec.layout, layouts.to_fields(spec.layout, parts))
