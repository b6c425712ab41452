"""Measures a quantized weight as it is packed, so that a kernel can tell what rounding a row will cost.

For a vector `r`, the mean square of `weight @ r` is about `sum((r * deviations)**2) + (r @ leads)**2`. The
leads are the part that all rows share, as they do if the weights have a mean. The deviations are the rest.

All but the rows' sums are in units of the mean deviation. They are NaN if float32 cannot hold their squares.
"""

import contextvars
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.quant import tables, tiles
from tegula.quant.layout import PANEL, UNIT, Fields, Layout
from tegula.runtime import devices

DEVIATIONS, LEADS = 0, 1
"""Rows of `column_moments`. Those of `table_rows` follow."""
MEANS, REACHES = 0, 1
"""Rows of `unit_moments`: the root mean squares of a unit's mean, and of the largest term it could have."""

_PANELS_A_BLOCK = 32


def column_rows(layout: Layout) -> int:
    return 2 + 2 * len(tables.inexact(layout))


def table_rows(layout: Layout, bits: int) -> tuple[int, ...]:
    """Where the root mean square and the mean of a table's errors are, if it has any."""
    inexact = tables.inexact(layout)
    return (2 + 2 * inexact.index(bits), 3 + 2 * inexact.index(bits)) if bits in inexact else ()


def _terms(layout: Layout, block: tiles.Block, row_sums: ct.Tile) -> tuple[ct.Tile, ...]:
    values, scales = ct.materialize(tiles.dequantized(layout, block)), block.scales
    largest = ct.static_eval(max(map(abs, layout.table or [1 << layout.bits])))
    reach = abs(scales) * largest + (0 if block.offsets is None else abs(block.offsets))
    of_unit = ct.cat((ct.sum(values, 0, keepdims=True) / UNIT, ct.max(reach, 0, keepdims=True)), 0)
    terms = (of_unit * of_unit, values * row_sums, values * values, values)
    for bits in ct.static_iter(tables.inexact(layout)):
        errors = ct.lookup(
            ct.astile(ct.static_eval(tables.wholes(layout, bits).errors), dtype=ct.float32), block.codes
        )
        errors = (errors.reshape((scales.shape[0], -1, PANEL)) * scales[:, None, :]).reshape(values.shape)
        terms = (*terms, errors * errors, errors)  # type: ignore[assignment]
    return terms


@ct.kernel
def _measure(
    of_columns: ct.Array,
    of_units: ct.Array,
    of_rows: ct.Array,
    arrays: tuple[Any, ...],
    layout: ct.Constant[Layout],
) -> None:
    """A block sums over some panels of one matrix."""
    fields, own, units = Fields(*arrays), (ct.bid(0), ct.bid(1)), of_units.shape[2]
    panels = of_rows.shape[0] // ct.num_blocks(0)
    start = own[0] * panels + own[1] * _PANELS_A_BLOCK
    stop = min(start + _PANELS_A_BLOCK, (own[0] + 1) * panels)

    def block_at(panel: Any, unit: Any) -> tiles.Block:
        return tiles.load_columns(layout, fields, panel, unit, UNIT)

    for panel in range(start, stop):
        sums, squares = ct.zeros(PANEL, ct.float64), ct.zeros(PANEL, ct.float64)
        for unit in range(units):
            values = ct.materialize(tiles.dequantized(layout, block_at(panel, unit)))
            sums += ct.sum(values, 0).astype(ct.float64)
            squares += ct.sum(values * values, 0).astype(ct.float64)
        ct.store(of_rows, (panel, 0, 0), ct.cat((sums, squares), 0).astype(ct.float32).reshape((1, 2, PANEL)))
    count = ct.static_eval(column_rows(layout)) + 1
    for unit in range(units):
        totals = (ct.zeros((2, PANEL), ct.float32),) + (ct.zeros((UNIT, PANEL), ct.float32),) * count
        for panel in range(start, stop):
            terms = _terms(
                layout, block_at(panel, unit), ct.load(of_rows, (panel, 0, 0), (1, 1, PANEL)).reshape(PANEL)
            )
            totals = tuple([total + term for total, term in zip(totals, terms, strict=True)])
        ct.store(of_units, (*own, unit, 0), ct.sum(totals[0], 1).reshape((1, 1, 1, 2)))
        for place in ct.static_iter(range(count)):
            ct.store(of_columns, (*own, place, unit), ct.sum(totals[1 + place], 1).reshape((1, 1, 1, UNIT)))


def _sums(layout: Layout, fields: Sequence[Array | None], depth: int) -> tuple[Array, ...]:
    matrices, panels = np.shape(fields[0])[:2]  # type: ignore[arg-type]
    grid = matrices, ct.cdiv(panels, _PANELS_A_BLOCK)
    of_columns = np.empty((*grid, column_rows(layout) + 1, depth), np.float32)
    of_units = np.empty((*grid, depth // UNIT, 2), np.float32)
    of_rows = np.empty((matrices * panels, 2, PANEL), np.float32)
    arrays = tuple(None if field is None else field.reshape(-1, field.shape[-1]) for field in fields)
    with devices.natively():
        ct.launch(None, grid, _measure, (of_columns, of_units, of_rows, arrays, layout))
    return (
        of_columns.sum(1, np.float64),
        of_units.sum(1, np.float64).swapaxes(1, 2),
        of_rows.astype(np.float64).reshape(matrices, panels, 2, PANEL),
    )


def measure(layout: Layout, fields: Sequence[Array | None], shape: tuple[int, ...]) -> list[Array]:
    """The last four of `Fields`, given the others."""
    *stack, rows, depth = shape
    stacked = [field if field is None or stack else field[None] for field in fields]
    with np.errstate(all="ignore"):
        # In a context of its own, the launch is no part of a capture.
        of_columns, of_units, of_rows = contextvars.Context().run(
            _sums, layout, stacked, depth + -depth % UNIT
        )
        moments = _moments(of_columns / rows, of_units / rows, of_rows, rows)
    return [each if stack else each[0] for each in moments]


def _moments(of_columns: Array, of_units: Array, of_rows: Array, rows: int) -> tuple[Array, ...]:
    (along, squares, means, *errors), row_sums = of_columns.swapaxes(0, 1), of_rows[:, :, 0]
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
    counts = np.minimum(rows - PANEL * np.arange(row_sums.shape[1]), PANEL)
    shares = of_rows[:, :, 1].sum(2) / counts / squares.sum(1, keepdims=True)
    norms = np.sqrt(shares)[..., None] * scale
    return columns.astype(ml_dtypes.bfloat16), *(each.astype(np.float32) for each in (units, row_sums, norms))
