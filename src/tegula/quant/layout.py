"""The one layout that every quantized format is repacked into, without loss.

A weight is `value(code) * scale + offset`, with a scale and an offset for each group along K.
Sixteen rows of the `[N, K]` matrix form a panel. They are interleaved, so that a vector lane owns
an output and finds four neighbours along K in its 32 bits. Codes are kept as one or two bit planes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from tegula.compiler.semantics import Array

PANEL = 16
UNIT = 32
"""K is padded to a multiple of this. A unit's codes fill whole vectors in every plane."""
QUAD = 4
PLANES = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 8: (8, 0)}
"""For each code width, the bits in the low plane and in the high one."""

T = TypeVar("T")


@dataclass(frozen=True)
class Layout:
    bits: int
    group: int
    """It divides `UNIT`, or `UNIT` divides it."""
    zero: int = 0
    """A code's value is `code - zero`, unless there is a table."""
    table: tuple[float, ...] | None = None
    offsets: Literal["none", "bias", "zero_point"] = "none"
    """An offset is the stored number itself, or minus that number times the scale."""
    super_group: int = 0
    """If set, so many columns share a super scale, and a super offset whose negative multiplies biases."""
    nibble_scales: bool = False
    """Each scale's byte holds the scale in its low half and the bias in its high half."""


class Parts(NamedTuple):
    """A weight between its format and the layout: row-major, with one byte for each code."""

    codes: Array
    scales: Array
    offsets: Array | None = None
    super_scales: Array | None = None
    super_offsets: Array | None = None


class Fields(NamedTuple, Generic[T]):
    """The arrays that kernels read. The first `ENCODED` are the weight, and have one row for each panel."""

    codes: T
    high_codes: T | None
    scales: T
    offsets: T | None
    super_scales: T | None
    super_offsets: T | None
    column_moments: T | None = None
    unit_moments: T | None = None
    """These two, and the next, are what `moments` measured."""
    row_sums: T | None = None
    panel_norms: T | None = None


ENCODED = 6


def padded_rows(array: Array, multiple: int = PANEL) -> Array:
    missing = -len(array) % multiple
    return np.concatenate([array, np.zeros((missing, *array.shape[1:]), array.dtype)]) if missing else array


def interleave(matrix: Array) -> Array:
    """`[N, C]` as `[panels, C * PANEL]`, with each column's rows side by side."""
    panels = padded_rows(matrix).reshape(-1, PANEL, matrix.shape[1])
    return np.ascontiguousarray(panels.swapaxes(1, 2)).reshape(len(panels), -1)


def deinterleave(panels: Array) -> Array:
    rows = np.ascontiguousarray(panels.reshape(len(panels), -1, PANEL).swapaxes(1, 2))
    return rows.reshape(len(panels) * PANEL, -1)


def _pack_plane(quads: Array, bits: int) -> Array:
    """Successive quads share a word, lowest field first. Four bytes are handled at once, as 32 bits."""
    fields = quads.reshape(len(quads), -1, 8 // bits)
    words = fields[..., 0].copy()
    for place in range(1, 8 // bits):
        words |= fields[..., place] << place * bits
    return interleave(words).view(np.uint8)


def _unpack_plane(plane: Array, bits: int) -> Array:
    words = deinterleave(np.ascontiguousarray(plane).view(np.uint32))
    fields = [words >> shift & _byte_mask(bits) for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(len(words), -1)


def _byte_mask(bits: int) -> int:
    return ((1 << bits) - 1) * 0x01010101


def to_fields(layout: Layout, parts: Parts) -> Fields[Array]:
    low, high = PLANES[layout.bits]
    quads = np.ascontiguousarray(parts.codes).view(np.uint32)
    scales, offsets = parts.scales, parts.offsets
    if layout.nibble_scales and offsets is not None:
        scales, offsets = scales | offsets << 4, None
    rest = (
        None if part is None else interleave(part)
        for part in (offsets, parts.super_scales, parts.super_offsets)
    )
    return Fields(
        _pack_plane(quads & _byte_mask(low) if high else quads, low),
        _pack_plane(quads >> low & _byte_mask(high), high) if high else None,
        interleave(scales),
        *rest,
    )


def to_parts(layout: Layout, fields: Fields[Array]) -> Parts:
    """The inverse of `to_fields`, with the rows that pad the last panel still there."""
    low, high = PLANES[layout.bits]
    quads = _unpack_plane(fields.codes, low)
    if fields.high_codes is not None:
        quads |= _unpack_plane(fields.high_codes, high) << low
    rest: list[Any] = [None if field is None else deinterleave(field) for field in fields[2:ENCODED]]
    if layout.nibble_scales:
        rest[:2] = rest[0] & 15, rest[0] >> 4
    return Parts(quads.view(np.uint8), *rest)


def decode(layout: Layout, parts: Parts) -> Array:
    """The float32 weights, with the roundings in the order in which the formats' own libraries make them."""
    rows = len(parts.codes)

    def times(factors: Array, super_factors: Array | None) -> Array:
        factors = factors.astype(np.float32)
        if super_factors is not None:
            grouped = factors.reshape(rows, super_factors.shape[1], -1)
            factors = grouped * super_factors.astype(np.float32)[..., None]
        return factors.reshape(rows, -1, 1)

    codes = parts.codes.reshape(rows, -1, layout.group)
    values = np.array(layout.table, np.float32)[codes] if layout.table else codes - np.float32(layout.zero)
    with np.errstate(all="ignore"):
        if parts.offsets is not None and layout.offsets == "zero_point":
            values -= times(parts.offsets, None)
        values *= times(parts.scales, parts.super_scales)
        if parts.offsets is not None and layout.offsets == "bias":
            values += times(parts.offsets, None if parts.super_offsets is None else -parts.super_offsets)
    return values.reshape(rows, -1)
