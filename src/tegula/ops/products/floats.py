"""Methods that multiply floats: with plain weights, packed dense ones, and dequantized ones."""

import functools
from dataclasses import dataclass
from typing import Any

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.dispatch import Platform
from tegula.ops import activations, summation, views
from tegula.ops.contracts import FLOATS
from tegula.ops.products import tilings
from tegula.ops.products.method import Arrays, Config, Family, ProductShape, ordered, stack_offset
from tegula.ops.products.tilings import across_configs, flat_tile
from tegula.ops.tile_kernel import float32_rounding
from tegula.quant import tiles
from tegula.quant.layout import PANEL, Fields, Layout
from tegula.quant.weight import DENSE_PANELS

_DOT_PRODUCT_ROWS, _FEW_ROWS, _FOLDS = 16, 8, 8
_STREAMING_ROWS = (16, 48)
# So few panels need no copy, and a block's rows stay in the second-level cache for the next.
_PACKED_WIDTH = 64


@dataclass(frozen=True)
class OnFloats:
    layout: Layout | None
    tile: tuple[int, int]
    span: int
    period: int

    def rows(self, x: Array, weight: Arrays, owners: Array | None = None) -> Arrays:
        return (x,)

    def multiply(self, rows: Arrays, weight: Arrays, row: Any, column: Any, expert: Any) -> ct.Tile:
        x, height = rows[0], self.tile[0]
        working = activations.working_dtype(x.dtype)

        def add(total: ct.Tile, turn: Any) -> ct.Tile:
            right = self.right(weight, turn, column, expert).astype(working)
            return ct.mma(ct.load(x, (row, turn), (height, self.span)).astype(working), right, total)

        count = ct.num_tiles(x, 1, (height, self.span))
        return summation.total(count, self.period, ct.zeros(self.tile, working), add)

    def right(self, weight: Arrays, turn: Any, column: Any, expert: Any) -> ct.Tile:
        """`span` rows of the transposed weight."""
        if expert is None:
            return ct.load(weight[0], (turn, column), (self.span, self.tile[1]), order="F")
        block = ct.load(weight[0], (expert[0], turn, column), (1, self.span, self.tile[1]), order=(0, 2, 1))
        return block.reshape((self.span, -1))

    def require(self, rows: Arrays, weight: Arrays) -> None:
        ct.require(rows[0].shape[1] == weight[0].shape[-1])


@dataclass(frozen=True)
class _Folded(OnFloats):
    """For one row, and a weight seen as `[folds, N / folds, K]`. It gives a row of outputs for each fold."""

    folds: int

    def multiply(self, rows: Arrays, weight: Arrays, row: Any, column: Any, expert: Any) -> ct.Tile:
        x, width = rows[0], self.tile[1]
        working = activations.working_dtype(x.dtype)

        def add(total: ct.Tile, turn: Any) -> ct.Tile:
            block = ct.load(weight[0], (0, column, turn), (self.folds, width, self.span))
            right = block.permute((2, 1, 0)).reshape((self.span, -1)).astype(working)
            return ct.mma(ct.load(x, (0, turn), (1, self.span)).astype(working), right, total)

        zeros = ct.zeros((1, width * self.folds), working)
        total = summation.total(ct.num_tiles(x, 1, (1, self.span)), self.period, zeros, add)
        return total.reshape((width, self.folds)).transpose()


class _Packed(OnFloats):
    def right(self, weight: Arrays, turn: Any, column: Any, expert: Any) -> ct.Tile:
        count = self.tile[1] // PANEL
        panels = ct.load(
            weight[0], (column + stack_offset(weight[0], expert, count), turn), (count, self.span * PANEL)
        )
        return panels.reshape((count, self.span, PANEL)).permute((1, 0, 2)).reshape((self.span, -1))

    def require(self, rows: Arrays, weight: Arrays) -> None:
        ct.require((weight[0].shape[0] % DENSE_PANELS == 0) & (weight[0].shape[1] % (self.span * PANEL) == 0))


class _Dequantizing(OnFloats):
    layout: Layout

    def rows(self, x: Array, weight: Arrays, owners: Array | None = None) -> Arrays:
        return (ordered(x, weight, owners),)

    def right(self, weight: Arrays, turn: Any, column: Any, expert: Any) -> ct.Tile:
        panel = column + stack_offset(weight[0], expert)
        load = tiles.load_columns if self.layout.is_float8 else tiles.load_block
        return tiles.dequantized(self.layout, load(self.layout, Fields(*weight), panel, turn, self.span))

    def require(self, rows: Arrays, weight: Arrays) -> None:
        tiles.require_whole_spans(self.layout, Fields(*weight), self.span)


def _tall_configs(shape: ProductShape, platform: Platform) -> list[Config]:
    """Each output is one chain of multiply-adds in the order of K, whatever the tile."""
    return tilings.tall_configs(shape.rows, shape.columns, shape.depth, 1, platform)


def _plain_configs(shape: ProductShape, platform: Platform) -> list[Config]:
    if shape.rows > _DOT_PRODUCT_ROWS:
        return _tall_configs(shape, platform)
    dots: list[Config] = [{"tile": flat_tile(shape.rows), "span": span} for span in (4096, 1024, 512)]
    if shape.weight.strides[-1] != 1:
        is_transposed = shape.weight.strides[-2] == 1
        return (across_configs(shape.rows, shape.columns) if is_transposed else []) + dots
    if shape.rows == 1 and shape.weight.ndim == 2 and shape.columns >= _FOLDS**2:
        return [{"tile": (1, _FOLDS), "span": 4096, "folds": _FOLDS}, *dots]
    return dots


@functools.cache
def _plain(layout: None, tile: tuple[int, int], span: int, period: int, folds: int = 1) -> OnFloats:
    return OnFloats(layout, tile, span, period) if folds == 1 else _Folded(layout, tile, span, period, folds)


def _packed_configs(shape: ProductShape, platform: Platform) -> list[Config]:
    widest = PANEL * DENSE_PANELS
    if shape.rows <= 4:
        shapes = [(max(1, shape.rows), widest if shape.rows <= 1 else widest // 2)]
    elif shape.rows <= _STREAMING_ROWS[-1] or len(shape.weight.shape) > 2:
        shapes = [(next((rows for rows in _STREAMING_ROWS if rows >= shape.rows), 96), widest)]
    else:
        # A taller tile would round this common length up to whole register blocks.
        tallest = 128 if shape.rows <= 128 else 132
        shapes = tilings.by_finishing_time(
            ((tallest, _PACKED_WIDTH), (48, _PACKED_WIDTH)), shape.rows, shape.columns, 1
        )
    spans = dict.fromkeys(tiles.span_for(None, shape.padded_depth, limit) for limit in (384, 192))
    return [{"tile": tile, "span": span} for tile in shapes for span in spans]


def _dequantizing_configs(shape: ProductShape, platform: Platform) -> list[Config]:
    span = tiles.span_for(shape.weight.layout, shape.padded_depth, 256)
    heights = (views.power_of_two(max(1, shape.rows)),) if shape.rows <= _FEW_ROWS else (192, 96)
    return [{"tile": (rows, PANEL), "span": span} for rows in heights]


PLAIN = Family(
    name="tile_plain",
    build=_plain,
    configs=_plain_configs,
    efficiency=lambda shape, platform: 0.85,
    precision=float32_rounding(invariant=False),
    kinds=FLOATS,
)
PLAIN_INVARIANT = Family(
    name="tile_invariant",
    build=PLAIN.build,
    configs=_tall_configs,
    efficiency=lambda shape, platform: 0.84 if shape.rows > _DOT_PRODUCT_ROWS else 0.4,
    precision=float32_rounding(invariant=True),
    kinds=FLOATS,
    regimes=["prompt"],
)
PACKED = Family(
    name="tile_packed",
    build=functools.cache(_Packed),
    configs=_packed_configs,
    efficiency=lambda shape, platform: 0.9,
    precision=float32_rounding(invariant=True),
    kinds=("f32", "bf16", "f16"),
)
DEQUANTIZING = Family(
    name="tile_dequantize",
    build=functools.cache(_Dequantizing),
    configs=_dequantizing_configs,
    # Dequantizing a vector costs about as much as multiplying it with a dozen rows.
    efficiency=lambda shape, platform: 0.85 / (1 + 12 / min(max(shape.rows, 1), 192)),
    precision=float32_rounding(invariant=True),
    kinds=["packed"],
    least_group=1,
)
