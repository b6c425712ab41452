"""Methods that round the activations to integers, and multiply them with the packed codes.

For one group, `x . w = step * scale * (x_codes . w_codes) + sum(x) * offset`. The first term is an
integer dot product; the second is a small float product over the groups. What `rounding` left out of a
row is multiplied in floats, and starts the sum. `mending` must follow.

Each term is summed in the order of K, and the second joins the first at the end of each *chunk*. Chunks
follow from the weight alone, so a row has the same bits whatever its tile and span.
"""

import functools
from dataclasses import dataclass
from typing import Any

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.dispatch import Platform, Precision, this_platform
from tegula.ops import gpu, summation, views
from tegula.ops.products import rounding
from tegula.ops.products.method import Arrays, Config, Family, ProductShape, ordered, stack_offset
from tegula.ops.products.rounding import Rounded, Rounding
from tegula.quant import tables, tiles
from tegula.quant.layout import PANEL, QUAD, UNIT, Fields, Layout

INT8_ERROR = 1.5e-2
_REGISTER_ROWS = 4
# A group rounds the total once or twice, so even this many columns stay well within the tightest bound.
_RUN_LENGTH = 16384
_CHUNK = 2048
_PREFETCH_BYTES = 1024
_VNNI = frozenset({"avxvnni", "avx512vnni"})
_FAST_DOTS = frozenset({"avxvnni", "avx512bw", "dotprod"})


@dataclass(frozen=True, eq=False)
class OnIntegers:
    """Each is made once, so it is hashed by identity."""

    rounding: Rounding
    tile: tuple[int, int]
    span: int
    period: int
    spans_a_chunk: int
    folds: int

    def rows(self, x: Array, weight: Arrays, owners: Array | None = None) -> Arrays:
        # A tile in registers has no edge code. What its spare rows hold never reaches the output.
        multiple = self.tile[0] if self.tile[0] <= _REGISTER_ROWS else 1
        # Where the CPU multiplies words, finer codes cost nothing, and spare rows from being made anew.
        layout, width = self.rounding[:2]
        width = width if gpu.runs(x) or _takes_bytes(layout, width, this_platform()) else 16
        x = ordered(x, weight, owners)
        return tuple(rounding.round_rows(x, Fields(*weight), owners, self.rounding, multiple, width))

    def require(self, rows: Arrays, weight: Arrays) -> None:
        tiles.require_whole_spans(self.rounding.layout, Fields(*weight), self.span)
        for array, columns in zip(rows[:3], (1, self.rounding.group, self.rounding.summed), strict=True):
            ct.require(array.shape[1] % (self.span // columns) == 0)
            if self.tile[0] <= _REGISTER_ROWS:
                ct.require(array.shape[0] % self.tile[0] == 0)

    def multiply(self, rows: Arrays, weight: Arrays, row: Any, column: Any, expert: Any) -> ct.Tile:
        rounded, fields, height = Rounded(*rows), Fields(*weight), self.tile[0]
        first, apart = column + stack_offset(fields.codes, expert), fields.codes.shape[0] // self.folds

        def add(totals: summation.Tiles, turn: Any) -> summation.Tiles:
            pairs = tuple(
                self._add_span(totals[fold::folds], rows, fields, row, first + fold * apart, turn)
                for fold in range(folds)
            )
            totals = tuple([pair[term] for term in range(terms) for pair in pairs])
            if terms == 2 and (turn + 1) % self.spans_a_chunk == 0:
                totals = joined(totals) + zeros
            return totals

        def joined(totals: summation.Tiles) -> summation.Tiles:
            return tuple([totals[fold] + totals[folds + fold] for fold in range(folds)])

        folds, zeros = self.folds, (ct.zeros(self.tile, ct.float32),) * self.folds
        terms = 2 if self.spans_a_chunk > 1 else 1
        starts = self._starts(rounded, fields, row, first, apart) + zeros * (terms - 1)
        totals = summation.sums(
            0, rounded.codes.shape[1] // self.span, self.period, zeros * terms, add, starts
        )
        totals = joined(totals) if terms == 2 else totals
        total = ct.cat(totals, 0) if folds > 1 else totals[0]
        energies = rounding.energies_of(total, ct.load(rounded.notes, (row, rounding.GAIN), (height, 1)))
        # Only their sum counts. A block's lie side by side, so threads seldom share a cache line.
        ct.store(rounded.energies, (row, column), energies.reshape((height, folds)), check_bounds=height > 1)
        return total

    def _starts(self, rounded: Rounded, fields: Any, row: Any, panel: Any, apart: Any) -> summation.Tiles:
        """For each fold, the product of what the rounding left out."""
        height, folds = self.tile[0], self.folds
        line, end = row * height, min((row + 1) * height, rounded.x.shape[0])
        starts = ct.zeros((height * folds, PANEL), ct.float32)
        while line < end:
            # Most rows are ordinary, and this passes over them quickly.
            while (
                line < end
                and ct.load(rounded.notes, (line, rounding.IS_REFINED), (), check_bounds=False) == 0
            ):
                line += 1
            for fold in range(folds if line < end else 0):
                part = self._left_out(rounded, fields, line, panel + fold * apart)
                starts = ct.insert(starts, (line % height if folds == 1 else fold, 0), part)
            line += 1
        # Only a copy may be indexed at run time, if the totals are to be in registers.
        return tuple([starts.extract((fold, 0), self.tile) + 0 for fold in range(folds)])

    def _left_out(self, rounded: Rounded, fields: Any, row: Any, panel: Any) -> ct.Tile:
        """For one row. It and the panel exist, so no load needs a check."""

        def note(name: int) -> ct.Tile:
            return ct.load(rounded.notes, (row, name), (), check_bounds=False)

        def add_outlier(total: ct.Tile, number: Any) -> ct.Tile:
            column = ct.load(rounded.outliers, (row, number), (), check_bounds=False)
            value = ct.load(rounded.x, (row, column), (), check_bounds=False).astype(ct.float32)
            block = tiles.load_columns(self.rounding.layout, fields, panel, column, 1)
            return ct.fma(value - note(rounding.LEVEL), tiles.dequantized(self.rounding.layout, block), total)

        sums = ct.load(fields.row_sums, (panel, 0), (1, PANEL), check_bounds=False)
        start = ct.where(note(rounding.LEVEL) != 0, note(rounding.LEVEL) * sums, 0)
        return summation.total(note(rounding.OUTLIERS).astype(ct.int32), 0, start, add_outlier)

    def _add_span(
        self, totals: summation.Tiles, rows: Arrays, fields: Fields[ct.Array], row: Any, panel: Any, turn: Any
    ) -> summation.Tiles:
        """The offsets' term has a total of its own, unless the span is a whole chunk."""
        (codes, steps, sums), (layout, bits, group) = rows[:3], self.rounding[:3]
        span, height = self.span, self.tile[0]
        table, zero, factor, is_wide, _ = ct.static_eval(tables.wholes(layout, bits))
        ahead = ct.cdiv(_PREFETCH_BYTES * 8, span * PANEL * layout.bits)
        tiles.prefetch_block(layout, fields, panel, turn + ahead, span)
        block = tiles.load_block(layout, fields, panel, turn, span)
        left = ct.load(codes, (row, turn), (height, span))
        left_steps = ct.load(steps, (row, turn), (height, span // group))
        right, scales, offsets = block
        if table is not None:
            right = ct.lookup(ct.astile(table, dtype=ct.int16 if is_wide else ct.uint8), right)
        total = ct.mma_scaled(left, left_steps, right, scales, totals[0])
        if zero != 0:
            offsets = scales if offsets is None else offsets - scales * (zero * factor)
        if offsets is None:
            return total, *totals[1:]
        count = span // self.rounding.summed
        spread = ct.broadcast_to(offsets[:, None, :], (offsets.shape[0], count // offsets.shape[0], PANEL))
        start = totals[1] if len(totals) == 2 else ct.zeros(self.tile, ct.float32)
        term = ct.mma(ct.load(sums, (row, turn), (height, count)), spread.reshape((-1, PANEL)), start)
        return (total, term) if len(totals) == 2 else (total + term,)


def _largest_code(layout: Layout, bits: int) -> int:
    return max(tables.wholes(layout, bits).table or [(1 << layout.bits) - 1])


def _takes_bytes(layout: Layout, bits: int, platform: Platform) -> bool:
    """Without an instruction that sums them in 32 bits, two products of whole bytes could overflow."""
    has_dot = not _VNNI.isdisjoint(platform.features) or "dotprod" in platform.features
    return not tables.wholes(layout, bits).is_wide and (has_dot or _largest_code(layout, bits) < 128)


def _chunk(layout: Layout, depth: int) -> int:
    """The longest span. An `mma` of more terms than a chain would not add them in order."""
    return tiles.span_for(layout, depth, min(_CHUNK, summation.CHAIN * layout.group))


def _periods(layout: Layout, span: int, x: Array) -> tuple[int, int]:
    depth = ct.cdiv(int(x.shape[-1]), UNIT) * UNIT
    chunk = _chunk(layout, depth)
    period = summation.period(span, depth, _RUN_LENGTH // chunk * chunk)
    has_offsets = layout.offsets != "none" or layout.zero or layout.table
    if span >= chunk or not has_offsets or gpu.runs(x):
        return period, 1
    # Rows of one chunk share a kernel, whatever their length.
    return period, ct.cdiv(_CHUNK if chunk == depth else chunk, span)


def _is_decoded_in_place(shape: ProductShape, platform: Platform) -> bool:
    """Whether decoding a panel anew for every four rows beats decoding it once, into a copy.

    It overlaps with reading the weight. That pays for more rows where the codes are plain, and multiplying is
    slow enough to hide the decoding.
    """
    layout = shape.weight.layout
    is_plain = layout.bits in (4, 8) and layout.table is None and not layout.super_group
    return shape.rows <= (32 if is_plain and _FAST_DOTS.isdisjoint(platform.features) else 16)


def _configs(shape: ProductShape, platform: Platform) -> list[Config]:
    rows, layout = views.power_of_two(max(1, shape.rows)), shape.weight.layout
    choices = [(min(rows, _REGISTER_ROWS), limit) for limit in (UNIT, 2 * UNIT)]
    if rows > _REGISTER_ROWS:
        in_place = choices[:1] if _is_decoded_in_place(shape, platform) else []
        if in_place and "avx512bw" in platform.features:  # Its registers hold twice the rows.
            in_place.insert(0, (2 * _REGISTER_ROWS, choices[0][1]))
        choices = [*in_place, (128, _CHUNK), (64, 512), (64, 256)]
    chunk = _chunk(layout, shape.padded_depth)
    sizes = ((height, tiles.span_for(layout, chunk, limit)) for height, limit in choices)
    configs: list[Config] = [{"tile": (height, PANEL), "span": span} for height, span in dict.fromkeys(sizes)]
    can_fold = rows == 1 and len(shape.weight.shape) == 2
    folded = [
        configs[0] | {"folds": folds} for folds in (2, 4) if can_fold and shape.columns % (folds * PANEL) == 0
    ]
    # With 16 registers a codebook's gathers set the pace, and several streams of them spill.
    return configs + folded if layout.codebook and platform.lanes == 8 else folded + configs


def _efficiency(bits: int, group: int, shape: ProductShape, platform: Platform) -> float:
    """How many times the float32 rate the dot instructions reach, less what scaling each group costs."""
    layout = shape.weight.layout
    values, largest = tables.wholes(layout, bits), _largest_code(layout, bits)
    has_vnni = not _VNNI.isdisjoint(platform.features)
    has_dot = has_vnni or ("dotprod" in platform.features and largest < 128)
    on_bytes = 2.0 if has_dot or largest < 32 else 1.6 if largest < 64 else 1.3 if largest < 128 else 1.15
    scaled_every = min(layout.group, group)
    if values.is_wide and bits == 16:
        scaled_every = min(scaled_every, 2**16 // largest)  # A longer sum could overflow.
    rate = 1.1 * (on_bytes if bits == 8 and not values.is_wide else 1.2) * scaled_every / (scaled_every + 4)
    # Where finer groups cost nothing more, they win.
    return rate + 1e-3 / group


def _family(name: str, bits: int, group: int, bound: float, products: int = 1) -> Family:
    """So many `products`, one after another, share the bound."""

    @functools.cache
    def build(
        layout: Layout, tile: tuple[int, int], span: int, period: int, spans_a_chunk: int, folds: int = 1
    ) -> OnIntegers:
        # Real models feel a byte table's error. Finer rounding keeps them as accurate as without one.
        pays_for_table = bound == INT8_ERROR and tables.wholes(layout, bits).errors is not None
        own = Rounding(layout, bits, group, bound, products + pays_for_table)
        return OnIntegers(own, tile, span, period, spans_a_chunk, folds)

    return Family(
        name=name,
        build=build,
        periods=_periods,
        configs=_configs,
        efficiency=functools.partial(_efficiency, bits, group),
        precision=Precision(
            max_relative=bound,
            bit_stable=True,
            invariant=True,
            notes=f"activations rounded to int{bits}, {group} at a time",
        ),
        kinds=["packed"],
        least_group=QUAD,
    )


# Where one value dominates each group of g, int8 adds an error of sqrt((g - 1) / 12) / 127.
INT16 = _family("tile_int16", 16, 32, 1e-4)
INT16_OF_THREE = _family("tile_int16_of_three", 16, 32, 1e-4, products=3)
INT8_FINE = _family("tile_int8_fine", 8, 16, 1e-2)
INT8 = _family("tile_int8", 8, 32, INT8_ERROR)
