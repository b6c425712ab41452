"""Rounds rows of activations to integers, and sees to it that their products will be within a bound.

What rounding loses, times the weight's moments, is the error that the product will have. If that is too much
beside the row itself, the row is rounded again: without its mean, and then without more and more of its
largest values. The product adds those in floats. A row that this does not help is left to floats entirely.
"""

import math
from typing import Any, NamedTuple

import numpy as np

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.ops.views import temporary
from tegula.quant import moments, tables
from tegula.quant.layout import PANEL, UNIT, Fields, Layout

IS_REFINED, GAIN, LEVEL, OUTLIERS = range(4)
"""A row's notes. The product of a refined row must add its level or its outliers."""
FLOOR = 256
"""Outputs whose mean energy is below this have cancelled too far."""
IN_FLOATS = -1
"""In place of the number of outliers."""

# The rest of the bound is for a product that comes out smaller than its terms suggest, as real ones do.
_SHARE_OF_BOUND = 0.7
_LARGEST_ENERGY = 2.0**22
_MOST_TRIES, _CUT_STEP, _COLUMNS_AN_OUTLIER = 12, 0.75, 16
# Zero points and offsets are taken off again in float32, which leaves this much of the largest term.
_FLOAT_NOISE = 2e-7
# The squares of a row outside this range would leave float32's.
_SMALLEST, _LARGEST = 1e-9, 1e15
# Rows a multiple of the page size apart would all compete for the same cache sets.
_ROW_STAGGER = 64
_SPANS = (256, 192, 160, 128, 64, UNIT)


class Rounding(NamedTuple):
    layout: Layout
    bits: int
    group: int
    bound: float
    strictness: int
    """How many times over the rounding's error counts. A table's error is what it is, and counts once."""

    @property
    def summed(self) -> int:
        """The columns that share one offset and one step at most."""
        return min(self.layout.group, UNIT)


class Rounded(NamedTuple):
    """Each group of a row has a step of its own. `sums` holds the rounded values' sum for each offset.

    Both are stored times the table's factors, which spares the product from multiplying every scale.
    """

    codes: Any
    steps: Any
    sums: Any
    notes: Any
    outliers: Any
    x: Any
    energies: Any
    """The product notes here what `energies_of` gives for each panel."""


class _Tally(NamedTuple):
    """Sums over a row, in the units of the weight's moments. Those named `_lead` have yet to be squared."""

    error: ct.Tile
    error_lead: ct.Tile
    table: ct.Tile
    table_lead: ct.Tile
    signal: ct.Tile
    signal_lead: ct.Tile
    level: ct.Tile


class _Row(NamedTuple):
    """One row, and the moments of the matrix that it will meet.

    Spans divide the padded row, so nothing needs a check, which on a GPU the host would have to wait for.
    """

    rounded: Rounded
    columns: ct.Array
    units: ct.Array
    number: Any
    owner: Any
    rounding: Rounding
    is_padded: bool

    def _part(self, array: ct.Array, row: Any, place: Any, size: int) -> ct.Tile:
        return ct.load(array, (row, place), (1, size), check_bounds=False).astype(ct.float32)

    def values(self, place: Any, span: int) -> ct.Tile:
        if self.is_padded:
            columns = place * span + ct.arange(span, dtype=ct.int32)
            return ct.gather(self.rounded.x, (self.number, columns)).astype(ct.float32).reshape((-1, UNIT))
        return self._part(self.rounded.x, self.number, place, span).reshape((-1, UNIT))

    def of_columns(self, row: int, place: Any, span: int) -> ct.Tile:
        first = self.owner * ct.static_eval(moments.column_rows(self.rounding.layout))
        return self._part(self.columns, first + row, place, span).reshape((-1, UNIT))

    def of_units(self, row: int, place: Any, span: int) -> ct.Tile:
        return self._part(self.units, 2 * self.owner + row, place, span // UNIT).reshape((-1, 1))

    def _store(self, array: ct.Array, place: Any, tile: ct.Tile) -> None:
        ct.store(array, (self.number, place), tile.astype(array.dtype).reshape((1, -1)), check_bounds=False)

    def _round(self, kept: ct.Tile, place: Any) -> tuple[ct.Tile, ct.Tile]:
        """Stores a span, and gives its residues and the peak of each unit."""
        (codes, steps, sums), (layout, bits, group) = self.rounded[:3], self.rounding[:3]
        zero, factor = ct.static_eval(tables.wholes(layout, bits)[1:3])
        groups, largest = kept.reshape((-1, group)), 2 ** (codes.dtype.bitwidth - 1) - 1
        # As integers, magnitudes compare in one instruction, and a NaN is the largest and so is not lost.
        peak = ct.bitcast(ct.max(ct.bitcast(groups, ct.int32) & 0x7FFFFFFF, 1, keepdims=True), ct.float32)
        step = ct.materialize(ct.where(peak < 1e-30, 1e-30, peak) * (1 / largest))
        # Adding this leaves the nearest integer in the low bits, with no conversion.
        anchor = 1.5 * 2**23
        anchored = ct.materialize(ct.fma(groups, ct.materialize(1 / step), anchor))
        whole = ct.bitcast(anchored, ct.int32) - ct.bitcast(anchor, ct.int32)
        self._store(codes, place, whole)
        self._store(steps, place, step * factor)
        parts = whole.reshape((groups.shape[0], max(1, group // self.rounding.summed), -1))
        totals = ct.sum(parts, 2).astype(ct.float32) * (
            step * (-zero * factor if layout.offsets == "none" else 1)
        )
        totals = totals.reshape((-1, max(1, self.rounding.summed // group)))
        self._store(sums, place, totals if totals.shape[1] == 1 else ct.sum(totals, 1))
        residues = ct.materialize(ct.fma(anchor - anchored, step, groups)).reshape(kept.shape)
        return residues, peak if group == UNIT else ct.max(
            peak.reshape((kept.shape[0], -1)), 1, keepdims=True
        )

    def round(self, level: ct.Tile, cut: ct.Tile, span: int) -> tuple[_Tally, ct.Tile]:
        """Leaves out the level, and terms that could pass `cut`. It also gives the largest that is left."""
        lanes, of_units = _Tally(*(ct.zeros(UNIT, ct.float32),) * 7), ct.zeros((span // UNIT, 1), ct.float32)
        largest, table_rows = of_units, ct.static_eval(moments.table_rows(*self.rounding[:2]))
        for place in range(self.columns.shape[1] // span):
            values, reach = self.values(place, span), self.of_units(moments.REACHES, place, span)
            kept = ct.materialize(ct.where(abs(values - level) * reach > cut, 0, values - level))
            residues, peak = self._round(kept, place)
            shared = ct.sum(residues, 1, keepdims=True) * self.of_units(moments.MEANS, place, span)
            noise = peak * reach * _FLOAT_NOISE
            of_units, largest = of_units + shared * shared + noise * noise, max(largest, peak * reach)
            for unit in range(span // UNIT):
                own = [ct.extract(each, (unit, 0), (1, UNIT)) for each in (values, kept, residues)]
                lanes = self._tallied(lanes, own, level, place * (span // UNIT) + unit, table_rows)
        tally = _Tally(*[ct.sum(each) for each in lanes])
        return _Tally(tally.error + ct.sum(of_units), *tally[1:]), ct.max(largest)

    def _tallied(
        self,
        tally: _Tally,
        own: list[ct.Tile],
        level: ct.Tile,
        unit: Any,
        table_rows: tuple[int, ...],
    ) -> _Tally:
        values, kept, residues = own
        rows = moments.DEVIATIONS, moments.LEADS, *table_rows
        deviations, leads, *table = (self.of_columns(row, unit, UNIT) for row in rows)

        def plus(total: ct.Tile, a: ct.Tile, b: ct.Tile) -> ct.Tile:
            return ct.fma(a.reshape(UNIT), b.reshape(UNIT), total)

        lost, term = residues * deviations, (values - level) * deviations
        return _Tally(
            plus(tally.error, lost, lost),
            plus(tally.error_lead, residues, leads),
            plus(tally.table, kept * table[0], kept * table[0]) if table else tally.table,
            plus(tally.table_lead, kept, table[1]) if table else tally.table_lead,
            plus(tally.signal, term, term),
            plus(tally.signal_lead, values, leads),
            tally.level + term.reshape(UNIT),
        )

    def list_outliers(self, level: ct.Tile, cut: ct.Tile) -> Any:
        """Gives their number, though it be more than the list holds."""
        count = 0
        for unit in range(self.units.shape[1]):
            terms = abs(self.values(unit, UNIT) - level) * self.of_units(moments.REACHES, unit, UNIT)
            columns = unit * UNIT + ct.arange(UNIT, dtype=ct.int32)
            is_cut = (terms.reshape(UNIT) > cut) & (columns < self.rounded.x.shape[1])
            if any_of(is_cut):
                places = ct.where(is_cut, count + ct.cumsum(is_cut.astype(ct.int32), 0) - 1, -1)
                ct.scatter(self.rounded.outliers, (self.number, places), columns)
                count += ct.sum(is_cut.astype(ct.int32))  # type: ignore[assignment]
        return count


def energies_of(outputs: ct.Tile, gains: ct.Tile) -> ct.Tile:
    """Each row's sum of squares, after its gain. As integers they add up alike in any order.

    A row of zeros has an infinite gain, and its NaN counts as the most.
    """
    squares = (outputs * gains) * (outputs * gains)
    anchored = ct.where(squares < _LARGEST_ENERGY, squares, _LARGEST_ENERGY) + 2.0**23
    return ct.sum(ct.bitcast(anchored, ct.int32) & 0x7FFFFF, 1, keepdims=True)


def any_of(flags: ct.Tile) -> ct.Tile:
    return ct.reduce(flags.reshape(-1), 0, lambda a, b: a | b, False)  # type: ignore[no-any-return]


@ct.kernel
def _round_rows(
    arrays: tuple[Any, ...],
    columns: ct.Array,
    units: ct.Array,
    norms: ct.Array,
    owners: ct.Array | None,
    caution: ct.Tile,
    rounding: ct.Constant[Any],
    span: ct.Constant[int],
    is_padded: ct.Constant[bool],
) -> None:
    rounded, rounding = Rounded(*arrays), Rounding(*rounding)
    ct.require((columns.shape[1] == rounded.codes.shape[1]) & (columns.shape[1] == units.shape[1] * UNIT))
    owner = 0 if owners is None else ct.load(owners, ct.bid(0), ())
    row = _Row(rounded, columns, units, ct.bid(0), owner, rounding, is_padded)
    depth, has_table = (
        columns.shape[1].astype(ct.float32),
        ct.static_eval(bool(moments.table_rows(*rounding[:2]))),
    )
    level, cut, error = ct.zeros((), ct.float32), ct.full((), math.inf, ct.float32), ct.zeros((), ct.float32)
    tries, is_good = 0, False
    while tries < _MOST_TRIES and not is_good:
        tally, largest = row.round(level, cut, span)
        error = rounding.strictness * (tally.error + tally.error_lead * tally.error_lead)
        error += tally.table + tally.table_lead * tally.table_lead
        # The level's own product is exact. Should it cancel below this share, the floor tells.
        signal = tally.signal + tally.signal_lead * tally.signal_lead + 1e-4 * depth * level * level
        # The errors of a table need not cancel, so any mean beyond chance would add them up.
        is_level = tally.level * tally.level > tally.signal * (9 if has_table else 9 + 0.8 * depth)
        if not (error < math.inf and (largest == 0 or _SMALLEST < largest < _LARGEST)):
            tries = _MOST_TRIES
        elif tries == 0 and is_level:
            level = tally.level / depth
        elif error <= (_SHARE_OF_BOUND * rounding.bound) ** 2 * signal:
            is_good = True
        else:
            cut = _CUT_STEP * largest
        tries += 1
    count = row.list_outliers(level, cut) if is_good and cut < math.inf else 0
    count = count if is_good and count <= rounded.outliers.shape[1] else IN_FLOATS
    floor = ct.sqrt(error) * (caution / rounding.bound) * ct.load(norms, (owner, 0), (), check_bounds=False)
    notes = (
        ((count > 0) | (level != 0)).astype(ct.float32),
        math.sqrt(FLOOR) / floor,
        level,
        ct.astype(count, ct.float32),
    )
    ct.store(rounded.notes, (row.number, 0), ct.astile((notes,), dtype=ct.float32))


def _caution(panels: int) -> float:
    """How far the true error may pass the predicted one, which is a mean over the outputs."""
    return 1.05 + 0.5 / math.sqrt(panels)


def round_rows(
    x: Array, weight: Fields[Array], owners: Array | None, rounding: Rounding, multiple: int, width: int
) -> Rounded:
    """The arrays have spare rows, which nothing fills, up to a `multiple`. Codes use all `width` bits."""
    count, depth, norms = x.shape[0], ct.cdiv(x.shape[1], UNIT) * UNIT, weight.norm
    assert norms is not None
    rows, panels = ct.cdiv(count, multiple) * multiple, int(weight.codes.shape[0] // norms.shape[0])
    rounded = Rounded(
        temporary((rows, depth + _ROW_STAGGER), f"int{width}", like=x)[:, :depth],
        temporary((rows, depth // rounding.group), np.float32, like=x),
        temporary((rows, depth // rounding.summed), np.float32, like=x),
        temporary((rows, 4), np.float32, like=x),
        temporary((rows, ct.cdiv(depth, 16 * _COLUMNS_AN_OUTLIER) * 16), np.int32, like=x),
        x,
        # Padded, so that kernels are not compiled anew for each number of panels.
        temporary((rows, ct.cdiv(panels, PANEL) * PANEL), np.int32, like=x),
    )
    span = next(span for span in _SPANS if depth % span == 0)
    arguments = tuple(rounded), weight.column_moments, weight.unit_moments, norms, owners, _caution(panels)
    ct.launch(None, (count,), _round_rows, (*arguments, tuple(rounding), span, bool(depth > x.shape[1])))
    return rounded
