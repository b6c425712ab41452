"""Methods that round the activations to integers, and multiply them with the packed codes.

For one group, `x . w = step * scale * (x_codes . w_codes) + sum(x) * offset`. The first term is an
integer dot product; the second is a small float product over the groups.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.dispatch import Platform, Precision
from tegula.dispatch.platforms import this_platform
from tegula.ops import views
from tegula.ops.products.method import Arrays, Config, Family, Shape, stack_offset
from tegula.quant import tiles
from tegula.quant.layout import PANEL, QUAD, UNIT, Fields, Layout

INT8_ERROR = 1.5e-2
_REGISTER_ROWS = 4
# Rows a multiple of the page size apart would all compete for the same cache sets.
_ROW_STAGGER = 64
_PREFETCH_BYTES = 1024
_CACHED_ACTIVATIONS = 4 << 20
_FAST_DOTS = frozenset({"avxvnni", "avx512bw", "dotprod"})


class _Values(NamedTuple):
    """A code's value is `(table[code] - zero) * factor`. Without a table, it is the code that counts."""

    table: tuple[int, ...] | None
    zero: int
    factor: float
    is_wide: bool = False
    """The table holds int16, not unsigned bytes."""


@functools.cache
def _values(layout: Layout, tolerance: float) -> _Values:
    """The smallest whole numbers within a relative `tolerance`, since smaller ones multiply faster."""
    if layout.table is None:
        return _Values(None, layout.zero, 1.0)
    table = np.array(layout.table)
    for largest in (31, 63, 127, 255, 2047, 8191, 16383):
        is_wide = largest > 255
        reach = abs(table).max() if is_wide else np.ptp(table)
        factors = reach / np.arange(1, largest - 1, 1 / 4 if is_wide else 1 / 16)
        wholes = np.rint(table / factors[:, None])
        errors = np.linalg.norm(table - wholes * factors[:, None], axis=1)
        if errors.min() <= tolerance * np.linalg.norm(table):
            break
    whole = wholes[errors.argmin()]
    zero = 0 if is_wide else -int(whole.min())
    return _Values(
        tuple(int(entry) + zero for entry in whole), zero, float(factors[errors.argmin()]), is_wide
    )


@ct.kernel
def _round_rows(
    codes: ct.Partition, steps: ct.Partition, sums: ct.Partition, x: ct.Array, factors: tuple[Any, Any]
) -> None:
    """Each group of a row gets a step of its own. `sums` holds the rounded values' sum for each offset.

    Both are stored times their `factors`, which spares the product from multiplying every scale.
    """
    largest = ct.static_eval(codes.dtype.limits[1])
    groups = ct.load(x, codes.index, codes.tile_shape).astype(ct.float32).reshape((steps.tile_shape[1], -1))
    # As integers, magnitudes compare in one instruction, and a NaN is the largest and so is not lost.
    peak = ct.bitcast(ct.max(ct.bitcast(groups, ct.int32) & 0x7FFFFFFF, 1, keepdims=True), ct.float32)
    step = ct.where(peak < 1e-30, 1e-30, peak) * (1 / largest)
    # Adding this leaves the nearest integer in the low bits, with no conversion.
    anchor = 1.5 * 2**23
    whole = ct.bitcast(ct.fma(groups, 1 / step, anchor), ct.int32) - ct.bitcast(anchor, ct.int32)
    codes.store(whole.astype(codes.dtype).reshape(codes.tile_shape))
    steps.store((step * factors[0]).reshape(steps.tile_shape))
    parts = whole.reshape((groups.shape[0], max(1, sums.tile_shape[1] // groups.shape[0]), -1))
    totals = (ct.sum(parts, 2).astype(ct.float32) * (step * factors[1])).reshape((sums.tile_shape[1], -1))
    sums.store((totals if totals.shape[1] == 1 else ct.sum(totals, 1)).reshape(sums.tile_shape))


@dataclass(frozen=True, eq=False)
class _OnIntegers:
    """Each is made once, so it is hashed by identity."""

    bits: int
    group: int
    tolerance: float
    layout: Layout
    tile: tuple[int, int]
    span: int
    period: int
    folds: int = 1

    @property
    def summed(self) -> int:
        """The columns that share one offset and one step at most."""
        return min(self.layout.group, UNIT)

    @functools.cached_property
    def _factors(self) -> tuple[float, float]:
        _, zero, factor, _ = _values(self.layout, self.tolerance)
        return factor, -zero * factor if self.layout.offsets == "none" else 1.0

    def rows(self, x: Array, weight: Arrays, owners: Array | None = None) -> Arrays:
        count = x.shape[0]
        (codes, steps, sums), tile_shapes = _scratch(self, count, x.shape[1])
        arrays = np.empty(*codes, like=x), np.empty(*steps, like=x), np.empty(*sums, like=x)
        if count > 1:
            arrays = arrays[0][:, :-_ROW_STAGGER], *arrays[1:]
        filled = arrays if arrays[0].shape[0] == count else [array[:count] for array in arrays]
        _round_rows(*map(ct.partition, filled, tile_shapes), x, self._factors)
        return arrays

    def require(self, rows: Arrays, weight: Arrays) -> None:
        tiles.require_whole_spans(self.layout, Fields(*weight), self.span)
        for array, columns in zip(rows, (1, self.group, self.summed), strict=True):
            ct.require(array.shape[1] % (self.span // columns) == 0)
            if self.tile[0] <= _REGISTER_ROWS:
                ct.require(array.shape[0] % self.tile[0] == 0)

    def multiply(self, rows: Arrays, weight: Arrays, row: Any, column: Any, expert: Any) -> ct.Tile:
        fields = Fields(*weight)
        first, apart = column + stack_offset(fields.codes, expert), fields.codes.shape[0] // self.folds
        totals = tuple(ct.zeros(self.tile, ct.float32) for _ in ct.static_iter(range(self.folds)))
        for turn in range(rows[0].shape[1] // self.span):
            totals = tuple(
                self._add_span(total, rows, fields, row, first + fold * apart, turn)
                for fold, total in enumerate(totals)
            )
        return totals[0] if self.folds == 1 else ct.cat(totals, 0)

    def _add_span(
        self, total: ct.Tile, rows: Arrays, fields: Fields[ct.Array], row: Any, panel: Any, turn: Any
    ) -> ct.Tile:
        (codes, steps, sums), layout, span, height = rows, self.layout, self.span, self.tile[0]
        table, zero, factor, is_wide = ct.static_eval(_values(layout, self.tolerance))
        ahead = ct.cdiv(_PREFETCH_BYTES * 8, span * PANEL * layout.bits)
        tiles.prefetch_block(layout, fields, panel, turn + ahead, span)
        block = tiles.load_block(layout, fields, panel, turn, span)
        left = ct.load(codes, (row, turn), (height, span))
        left_steps = ct.load(steps, (row, turn), (height, span // self.group))
        right, scales, offsets = block
        if table is not None:
            right = ct.lookup(ct.astile(table, dtype=ct.int16 if is_wide else ct.uint8), right)
        total = ct.mma_scaled(left, left_steps, right, scales, total)
        if zero != 0:
            offsets = scales if offsets is None else offsets - scales * (zero * factor)
        if offsets is None:
            return total
        count = span // self.summed
        spread = ct.broadcast_to(offsets[:, None, :], (offsets.shape[0], count // offsets.shape[0], PANEL))
        return ct.mma(ct.load(sums, (row, turn), (height, count)), spread.reshape((-1, PANEL)), total)


def _scratch(method: _OnIntegers, count: int, depth: int) -> tuple[Any, Any]:
    """The shape and dtype of each rounded array, and the tiles in which they are filled."""
    height, depth = method.tile[0], ct.cdiv(depth, UNIT) * UNIT
    # A tile in registers has no edge code. What its spare rows hold never reaches the output.
    rows = ct.cdiv(count, height) * height if height <= _REGISTER_ROWS else count
    span = min((256, 192, 320), key=lambda span: -depth % span)
    arrays = (
        ((rows, depth + _ROW_STAGGER * (count > 1)), np.dtype(f"int{method.bits}")),
        *(((rows, depth // columns), np.dtype(np.float32)) for columns in (method.group, method.summed)),
    )
    return arrays, tuple((1, span // columns) for columns in (1, method.group, method.summed))


def _is_decoded_in_place(shape: Shape) -> bool:
    """Whether decoding a panel anew for every four rows beats decoding it once, into a copy.

    It overlaps with reading the weight, and reads rows from end to end. With many rows that pays only for
    plain codes, while the rows stay in the cache, and where multiplying is slow enough to hide the decoding.
    """
    layout = shape.weight.layout
    is_plain = layout.bits in (4, 8) and layout.table is None
    is_cached = shape.rows * shape.padded_depth <= _CACHED_ACTIVATIONS
    return shape.rows <= 16 or (is_plain and is_cached and _FAST_DOTS.isdisjoint(this_platform().features))


def _configs(shape: Shape) -> list[Config]:
    rows, layout = views.power_of_two(max(1, shape.rows)), shape.weight.layout
    choices = [(min(rows, _REGISTER_ROWS), limit) for limit in (UNIT, 2 * UNIT)]
    if rows > _REGISTER_ROWS:
        in_place = choices[:1] if _is_decoded_in_place(shape) else []
        choices = [*in_place, (128, 2048), (64, 512), (64, 256)]
    sizes = ((height, tiles.span_for(layout, shape.padded_depth, limit)) for height, limit in choices)
    configs: list[Config] = [{"tile": (height, PANEL), "span": span} for height, span in dict.fromkeys(sizes)]
    can_fold = rows == 1 and len(shape.weight.shape) == 2
    folded = [
        configs[0] | {"folds": folds} for folds in (2, 4) if can_fold and shape.columns % (folds * PANEL) == 0
    ]
    return folded + configs


def _efficiency(bits: int, group: int, tolerance: float, shape: Shape, platform: Platform) -> float:
    """How many times the float32 rate the dot instructions reach, less what scaling each group costs."""
    layout = shape.weight.layout
    values = _values(layout, tolerance)
    largest = max(values.table or [(1 << layout.bits) - 1])
    has_vnni = not {"avxvnni", "avx512vnni"}.isdisjoint(platform.features)
    has_dot = has_vnni or ("dotprod" in platform.features and largest < 128)
    on_bytes = 2.0 if has_dot or largest < 32 else 1.6 if largest < 64 else 1.3 if largest < 128 else 1.15
    scaled_every = min(layout.group, group)
    if values.is_wide and bits == 16:
        scaled_every = min(scaled_every, 2**16 // largest)  # A longer sum could overflow.
    return 1.1 * (on_bytes if bits == 8 and not values.is_wide else 1.2) * scaled_every / (scaled_every + 4)


def _family(name: str, bits: int, group: int, bound: float, tolerance: float) -> Family:
    """`tolerance` is the part of the bound that rounding a table may take. The two errors add in squares."""
    return Family(
        name=name,
        build=functools.cache(functools.partial(_OnIntegers, bits, group, tolerance)),
        configs=_configs,
        efficiency=functools.partial(_efficiency, bits, group, tolerance),
        precision=Precision(
            max_relative=bound, bit_stable=True, notes=f"activations rounded to int{bits}, {group} at a time"
        ),
        kinds=["packed"],
        least_group=QUAD,
    )


# Where one value dominates each group of g, int8 adds an error of sqrt((g - 1) / 12) / 127.
INT16 = _family("tile_int16", 16, 32, 1e-4, 4e-5)
INT8_FINE = _family("tile_int8_fine", 8, 16, 1e-2, 4e-3)
INT8 = _family("tile_int8", 8, 32, INT8_ERROR, 7.7e-3)
