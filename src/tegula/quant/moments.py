"""Measures a quantized weight, so that a kernel can tell what rounding a row will cost.

For a vector `r`, the mean square of `weight @ r` is about `sum((r * deviations)**2) + (r @ leads)**2`. The
leads are the part that all rows share, as they do if the weights have a mean. The deviations are the rest.

All but the rows' sums are in units of the mean deviation. They are NaN if float32 cannot hold their squares.
"""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.quant import repack, tables, tiles
from tegula.quant.layout import PANEL, QUAD, UNIT, Fields, Layout

DEVIATIONS, LEADS = 0, 1
"""Rows of `column_moments`. Those of `table_rows` follow."""
MEANS, REACHES = 0, 1
"""Rows of `unit_moments`: the root mean squares of a unit's mean, and of the largest term it could have."""

_PANELS_A_BLOCK = 16
# The sums of so many columns mostly stay in registers while the panels pass.
_COLUMNS = 4


def column_rows(layout: Layout) -> int:
    return 2 + 2 * len(tables.inexact(layout))


def table_rows(layout: Layout, bits: int) -> tuple[int, ...]:
    """Where the root mean square and the mean of a table's errors are, if it has any."""
    inexact = tables.inexact(layout)
    return (2 + 2 * inexact.index(bits), 3 + 2 * inexact.index(bits)) if bits in inexact else ()


def _of_unit(layout: Layout, fields: Fields[ct.Array], panel: Any, unit: Any) -> tuple[ct.Tile, ...]:
    """For each row: the sum of its weights, and the largest term it could have."""
    block = tiles.load_block(layout, fields, panel, unit, UNIT)
    (codes, scales, offsets), size = block, UNIT // block.scales.shape[0]
    if layout.table is None and size % QUAD == 0:
        sums = ct.mma_scaled(
            ct.ones((1, UNIT), ct.int8),
            ct.ones((1, 1), ct.float32),
            codes,
            scales,
            ct.zeros((1, PANEL), ct.float32),
        ).reshape(PANEL)
        sums += size * ct.sum(scales * -layout.zero + (0 if offsets is None else offsets), 0)
    else:
        sums = ct.zeros(PANEL, ct.float32)
        for part in ct.static_iter(range(UNIT // _COLUMNS)):
            own = tiles.load_columns(layout, fields, panel, unit * (UNIT // _COLUMNS) + part, _COLUMNS)
            sums += ct.sum(ct.materialize(tiles.dequantized(layout, own)), 0)
    largest = ct.static_eval(max(map(abs, layout.table or [1 << layout.bits])))
    return sums, ct.max(abs(scales) * largest + (0 if offsets is None else abs(offsets)), 0)


def _added(
    totals: tuple[ct.Tile, ...], layout: Layout, block: tiles.WeightSpan, row_sums: ct.Tile
) -> tuple[ct.Tile, ...]:
    values, scales = ct.materialize(tiles.dequantized(layout, block)), block.scales
    sums = (ct.fma(values, row_sums, totals[0]), ct.fma(values, values, totals[1]), totals[2] + values)
    for bits in ct.static_iter(tables.inexact(layout)):
        errors = ct.lookup(
            ct.astile(ct.static_eval(tables.wholes(layout, bits).errors), dtype=ct.float32), block.codes
        )
        errors = (errors.reshape((scales.shape[0], -1, PANEL)) * scales[:, None, :]).reshape(values.shape)
        sums = (*sums, ct.fma(errors, errors, totals[len(sums)]), totals[len(sums) + 1] + errors)  # type: ignore[assignment]
    return sums


@ct.kernel
def _measure(
    of_columns: ct.Array,
    of_units: ct.Array,
    of_rows: ct.Array,
    arrays: tuple[Any, ...],
    layout: ct.Constant[Layout],
) -> None:
    """A block sums over some panels of one matrix. `of_units` starts as zeros."""
    fields, own, units = Fields(*arrays), (ct.bid(0), ct.bid(1)), of_units.shape[2]
    tiles.require_whole_spans(layout, fields, UNIT)
    panels = of_rows.shape[0] // ct.num_blocks(0)
    start = own[0] * panels + own[1] * _PANELS_A_BLOCK
    stop = min(start + _PANELS_A_BLOCK, (own[0] + 1) * panels)
    for panel in range(start, stop):
        sums = ct.zeros(PANEL, ct.float64)
        for unit in range(units):
            total, reach = _of_unit(layout, fields, panel, unit)
            sums += total.astype(ct.float64)
            for place, term in ct.static_iter(enumerate((total / UNIT, reach))):
                earlier = ct.load(of_units, (*own, unit, place), (1, 1, 1, PANEL), check_bounds=False)
                ct.store(of_units, (*own, unit, place), earlier + term * term, check_bounds=False)
        ct.store(of_rows, (panel, 0), sums.astype(ct.float32)[None])
    count = ct.static_eval(column_rows(layout)) + 1
    for part in range(units * (UNIT // _COLUMNS)):
        totals = (ct.zeros((_COLUMNS, PANEL), ct.float32),) * count
        for panel in range(start, stop):
            row_sums = ct.load(of_rows, (panel, 0), (1, PANEL), check_bounds=False).reshape(PANEL)
            totals = _added(
                totals, layout, tiles.load_columns(layout, fields, panel, part, _COLUMNS), row_sums
            )
        for place in ct.static_iter(range(count)):
            columns = ct.sum(totals[place], 1).reshape((1, 1, 1, _COLUMNS))
            ct.store(of_columns, (*own, place, part), columns, check_bounds=False)


def _sums(layout: Layout, fields: Sequence[Array | None], depth: int) -> tuple[Array, ...]:
    matrices, panels = np.shape(fields[0])[:2]  # type: ignore[arg-type]
    grid = matrices, ct.cdiv(panels, _PANELS_A_BLOCK)
    of_columns = np.empty((*grid, column_rows(layout) + 1, depth), np.float32)
    of_units = np.zeros((*grid, depth // UNIT, 2 * PANEL), np.float32)
    of_rows = np.empty((matrices * panels, PANEL), np.float32)
    arrays = tuple(None if field is None else field.reshape(-1, field.shape[-1]) for field in fields)
    repack.launch(grid, _measure, of_columns, of_units, of_rows, arrays, layout)
    return (
        of_columns.sum(1, np.float64),
        of_units.sum(1, np.float64).reshape(matrices, -1, 2, PANEL).sum(3).swapaxes(1, 2),
        of_rows.astype(np.float64).reshape(matrices, panels, PANEL),
    )


def measure(layout: Layout, fields: Sequence[Array | None], shape: tuple[int, ...]) -> list[Array]:
    """The last four of `Fields`, given the others."""
    *stack, rows, depth = shape
    stacked = [field if field is None or stack else field[None] for field in fields]
    with np.errstate(all="ignore"):
        of_columns, of_units, of_rows = _sums(layout, stacked, depth + -depth % UNIT)
        moments = _moments(of_columns / rows, of_units / rows, of_rows, rows)
    return [each if stack else each[0] for each in moments]


def _moments(of_columns: Array, of_units: Array, row_sums: Array, rows: int) -> tuple[Array, ...]:
    along, squares, means, *errors = of_columns.swapaxes(0, 1)
    # Rows share a part in equal measure, or in that of their sums. The one that explains more is taken.
    along = along / np.sqrt(np.square(row_sums).sum((1, 2)) / rows)[:, None]
    leads = np.where((np.square(along).sum(1) > np.square(means).sum(1))[:, None], along, means)
    deviations = np.sqrt(np.maximum(squares - leads**2, 1e-6 * squares))
    scale = deviations.mean(1)[:, None, None]
    scale[~((scale > 1e-15) & (scale < 1e15))] = np.nan

    errors[::2] = np.sqrt(errors[::2])
    columns = np.stack([deviations, leads, *errors], 1) / scale
    of_units[:, MEANS] -= leads.reshape(len(leads), -1, UNIT).mean(2) ** 2
    units = np.sqrt(np.maximum(of_units, 0)) / scale
    return columns.astype(ml_dtypes.bfloat16), *(each.astype(np.float32) for each in (units, row_sums, scale))
