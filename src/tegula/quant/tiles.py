"""Reads a packed weight inside a kernel. Every function here is tile code."""

import math
from typing import Any, NamedTuple

import tegula.tile as ct
from tegula.quant.layout import ENCODED, PANEL, PLANES, QUAD, UNIT, Fields, Layout

_SCALES_AHEAD = 256


class Block(NamedTuple):
    """`span` columns of one panel, as the right operand of a product."""

    codes: ct.Tile
    """uint8, `[span, PANEL]`."""
    scales: ct.Tile
    """float32, `[groups, PANEL]`."""
    offsets: ct.Tile | None
    """Like `scales`. `Layout.zero` is not in them."""


def span_for(layout: Layout | None, depth: int, limit: int) -> int:
    """The most columns, up to `limit`, that tile a padded `depth` evenly and never split a group unevenly."""
    groups = (layout.group, layout.super_group or 1) if layout else ()
    fitting = (
        span
        for span in range(UNIT, max(limit, UNIT) + 1, UNIT)
        if depth % span == 0 and all(math.gcd(span, group) == min(span, group) for group in groups)
    )
    return max(fitting)


class _Place(NamedTuple):
    """Span number `turn` of a panel."""

    panel: Any
    turn: Any
    span: int
    is_by_columns: bool

    def part(self, field: ct.Array, number: Any, size: int) -> ct.Tile:
        return ct.load(field, (self.panel, number), (1, size), check_bounds=not self.is_by_columns)

    def plane(self, field: ct.Array, bits: int) -> ct.Tile:
        if self.is_by_columns:
            return self._columns(field, bits)
        words = self.part(field, self.turn, self.span * PANEL * bits // 8).reshape((-1, PANEL, QUAD))
        quads = words if bits == 8 else ct.bit_fields(words, bits, axis=1).reshape((-1, PANEL, QUAD))
        return quads.permute((0, 2, 1)).reshape((self.span, PANEL))

    def _columns(self, field: ct.Array, bits: int) -> ct.Tile:
        """A column of codes is one shift of a vector of words."""
        in_word = 32 // bits
        count, size = max(1, self.span // in_word), min(self.span, in_word)
        part = self.part(field, self.turn // (in_word // size), count * PANEL * QUAD)
        words = ct.unpack_from_bytes(part.reshape(-1), ct.uint32).reshape((count, 1, PANEL))
        places = self.turn % in_word if self.span == 1 else ct.arange(size, dtype=ct.int32)[:, None]
        shifts = (places % QUAD * 8 + places // QUAD * bits).astype(ct.uint32)
        # The mask shows that no shift passes the width, which would need a branch.
        shifted = words >> ((shifts if self.span == 1 else ct.materialize(shifts)) & 31)
        return (shifted & ((1 << bits) - 1)).astype(ct.uint8).reshape((self.span, PANEL))

    def factors(self, field: ct.Array, group: int) -> ct.Tile:
        count = max(1, self.span // group)
        return self.part(field, self.turn // max(1, group // self.span), count * PANEL).reshape(
            (count, PANEL)
        )


def require_whole_spans(layout: Layout, fields: Fields[ct.Array], span: int) -> None:
    """Lets the compiler leave out all edge code."""
    for field, size in ct.static_iter(zip(fields[:ENCODED], _part_sizes(layout, span), strict=True)):
        if field is not None:
            ct.require(field.shape[1] % size == 0, "a packed weight's arrays do not fit its layout")


def _part_sizes(layout: Layout, span: int) -> tuple[int, ...]:
    low, high = PLANES[layout.bits]
    groups, super_groups = (
        max(1, span // max(1, size)) * PANEL for size in (layout.group, layout.super_group)
    )
    return span * PANEL * low // 8, span * PANEL * high // 8, groups, groups, super_groups, super_groups


def _times(factors: ct.Tile, coarse: ct.Tile) -> ct.Tile:
    grouped = factors.reshape((coarse.shape[0], -1, PANEL)) * coarse.astype(ct.float32)[:, None, :]
    return grouped.reshape(factors.shape)


def load_block(layout: Layout, fields: Fields[ct.Array], panel: Any, turn: Any, span: int) -> Block:
    return _block(layout, fields, _Place(panel, turn, span, False))


def load_columns(layout: Layout, fields: Fields[ct.Array], panel: Any, turn: Any, span: int) -> Block:
    """`load_block` for code that reads it a column at a time. `span` may be 1, and no bounds are checked."""
    return _block(layout, fields, _Place(panel, turn, span, True))


def _block(layout: Layout, fields: Fields[ct.Array], place: _Place) -> Block:
    low, high = PLANES[layout.bits]
    codes = place.plane(fields.codes, low)
    if fields.high_codes is not None:
        codes |= place.plane(fields.high_codes, high) << low
    scales = place.factors(fields.scales, layout.group)
    offsets = None
    if layout.nibble_scales:
        scales, offsets = scales & 15, (scales >> 4).astype(ct.float32)
    elif fields.offsets is not None:
        offsets = place.factors(fields.offsets, layout.group).astype(ct.float32)
    scales = scales.astype(ct.float32)
    if fields.super_scales is not None:
        scales = _times(scales, place.factors(fields.super_scales, layout.super_group))
    if offsets is not None and fields.super_offsets is not None:
        offsets = -_times(offsets, place.factors(fields.super_offsets, layout.super_group))
    if offsets is not None and layout.offsets == "zero_point":
        offsets = -offsets * scales
    return Block(codes, scales, offsets)


def prefetch_block(
    layout: Layout, fields: Fields[ct.Array], panel: ct.Tile, turn: ct.Tile | int, span: int
) -> None:
    """Panels follow each other in memory, so a turn past the end of one reaches into the next.

    The scales move slowly, and so are fetched a few cache lines further ahead.
    """
    sizes = _part_sizes(layout, span)
    ct.prefetch(fields.codes, (panel, turn), (1, sizes[0]))
    if fields.high_codes is not None:
        ct.prefetch(fields.high_codes, (panel, turn), (1, sizes[1]))
    for field in ct.static_iter((fields.scales, fields.offsets)):
        if field is not None and layout.group <= span:
            ct.prefetch(field, (panel, turn + _SCALES_AHEAD // sizes[2]), (1, sizes[2]))
    for field in ct.static_iter((fields.super_scales, fields.super_offsets)):
        if field is not None:
            place = turn // max(1, layout.super_group // span) + _SCALES_AHEAD // 4 // sizes[4]
            ct.prefetch(field, (panel, place), (1, sizes[4]))


def dequantized(layout: Layout, block: Block) -> ct.Tile:
    """float32, `[span, PANEL]`."""
    if layout.table is None:
        values = block.codes.astype(ct.float32) - layout.zero
    else:
        values = ct.lookup(ct.astile(layout.table, dtype=ct.float32), block.codes)
    grouped = values.reshape((block.scales.shape[0], -1, PANEL)) * block.scales[:, None, :]
    if block.offsets is not None:
        grouped += block.offsets[:, None, :]
    return grouped.reshape(block.codes.shape)
