"""Methods for Triton's GPUs: halves on tensor cores, and quantized weights that are decoded in registers.

Tensor cores take only their left operand from registers, so a quantized weight goes there. Each float enters
as a sum of bfloat16 *terms*: two keep 16 bits, and one is twice as fast. One or two rows are bound by reading
the weight, and so are multiplied by each thread for itself.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.dispatch import Code, Platform, Precision
from tegula.ops import gpu, summation, views
from tegula.ops.contracts import HALVES
from tegula.ops.products import floats, tilings
from tegula.ops.products.method import Arrays, Config, Family, ProductShape, stack_offset
from tegula.ops.views import temporary
from tegula.quant import words
from tegula.quant.layout import PANEL, UNIT, Fields, Layout
from tegula.tile.options import prefer

_FEW_ROWS = 2
_SPLIT_WIDTH = 1024
# A thread's share of a row of the left operand is a pair of neighbours, and four threads lie side by side.
_PAIR, _THREADS_ALONG_K = 2, 4
_UPPER_HALF = 0xFFFF0000
_LEAST_PART, _BLOCKS_A_CORE = 512, 4


@dataclass(frozen=True)
class _Dense(floats.OnFloats):
    """A weight of halves. If it is bfloat16, `x` may be float32."""

    warps: int
    stages: int

    def rows(self, x: Array, weight: Arrays, owners: Array | None = None) -> Arrays:
        return (x,) if x.itemsize == 2 else _terms_of(x, 2, x.shape[1], _PAIR)

    def require(self, rows: Arrays, weight: Arrays) -> None:
        prefer(num_warps=self.warps, num_stages=self.stages)
        for x in ct.static_iter(rows):
            ct.require(x.shape[1] == weight[0].shape[-1])

    def multiply(self, rows: Arrays, weight: Arrays, row: Any, column: Any, expert: Any) -> ct.Tile:
        shape = self.tile[0], self.span

        def add(total: ct.Tile, iteration: Any) -> ct.Tile:
            right = self.right(weight, iteration, column, expert)
            for x in ct.static_iter(rows):
                total = ct.mma(ct.load(x, (row, iteration), shape), right, total)
            return total

        return summation.total(
            ct.num_tiles(rows[0], 1, shape), self.period, ct.zeros(self.tile, ct.float32), add
        )


@dataclass(frozen=True)
class _Quantized:
    layout: Layout
    tile: tuple[int, int]
    span: int
    depth: int
    """Padded, as the weight is."""
    run: int
    warps: int
    stages: int

    def require(self, rows: Arrays, weight: Arrays) -> None:
        prefer(num_warps=self.warps, num_stages=self.stages)
        ct.require(weight[0].shape[1] * words.codes_in_word(self.layout) == self.depth * PANEL)

    def positions(self, first: Any, count: int, columns: int) -> ct.Tile:
        """So many runs of `columns`. Those past the end repeat the last, and meet zeros in `x`."""
        found: ct.Tile = first.astype(ct.int64) * count + ct.arange(count, dtype=ct.int64)
        return found if self.depth % self.span == 0 else ct.minimum(found, self.depth // columns - 1)


@dataclass(frozen=True)
class _FewRows(_Quantized):
    """A block streams one panel. A thread takes one word of several outputs, `stages` times over."""

    def rows(self, x: Array, weight: Arrays, owners: Array | None = None) -> Arrays:
        return (x,)

    def multiply(self, rows: Arrays, weight: Arrays, row: Any, column: Any, expert: Any) -> ct.Tile:
        (x,), layout, size = rows, self.layout, words.codes_in_word(self.layout)
        count, lanes = self.span // self.stages // size, ct.arange(PANEL, dtype=ct.int64)[None, :]
        panel = words.Panels(layout, Fields(*weight), column + stack_offset(weight[0], expert), lanes)
        own = tuple([min(row * self.tile[0] + each, x.shape[0] - 1) for each in range(self.tile[0])])

        def add(totals: summation.Tiles, iteration: Any) -> summation.Tiles:
            for step in ct.static_iter(range(self.stages)):
                first = iteration * self.stages + step
                positions = self.positions(first, count, size)[:, None]
                high = None
                if weight[1] is not None:
                    sharing, bits = words.high_plane(layout)
                    shifts = (positions % sharing * bits).astype(ct.uint32)
                    high = panel.high_words(positions // sharing) >> shifts
                scales, offsets = panel.factors(positions, size)
                values = words.values(layout, panel.words(positions), high)
                columns = (first.astype(ct.int64) * count + ct.arange(count, dtype=ct.int64)[:, None]) * size
                totals = tuple(
                    [
                        self._add(total, x, (index, columns), values, (scales, offsets))
                        for total, index in zip(totals, own, strict=True)
                    ]
                )
            return totals

        iterations = -(-self.depth // self.span)
        period = summation.period(self.stages, iterations * self.stages, summation.CHAIN)
        zeros = (ct.zeros((count, PANEL), ct.float32),) * self.tile[0]
        totals = summation.sums(0, ct.astile(iterations, dtype=ct.int32), period, zeros, add)
        return functools.reduce(
            _below, tuple([ct.sum(total, 0, keepdims=True) * (1 / words.unit(layout)) for total in totals])
        )

    def _add(self, total: ct.Tile, x: ct.Array, start: Any, values: summation.Tiles, factors: Any) -> ct.Tile:
        inside = None if self.depth % self.span == 0 else start[1] < self.depth
        products: Any = None
        inputs: Any = None
        for number in ct.static_iter(range(len(values))):
            index = start[0], start[1] + number
            own = ct.gather(x, index, mask=inside, check_bounds=False).astype(ct.float32)
            products = values[number] * own if products is None else ct.fma(values[number], own, products)
            inputs = own if inputs is None else inputs + own
        total = ct.fma(products, factors[0], total)
        return total if factors[1] is None else ct.fma(inputs * words.unit(self.layout), factors[1], total)


def _below(upper: ct.Tile, lower: ct.Tile) -> ct.Tile:
    return ct.cat((upper, lower), 0)


def _stacked(tiles: summation.Tiles) -> ct.Tile:
    """On a new last axis. Triton decodes in a product's own layout only what is built with no index."""
    if len(tiles) == 1:
        return tiles[0][..., None]
    evens, odds = _stacked(tiles[::2]), _stacked(tiles[1::2])
    return ct.cat((evens[..., None], odds[..., None]), -1).reshape((*tiles[0].shape, -1))


def _truncated(x: ct.Tile) -> ct.Tile:
    return ct.bitcast(ct.bitcast(x, ct.uint32) & _UPPER_HALF, ct.float32)


@ct.kernel
def _split(terms: Arrays, x: ct.Array, size: ct.Constant[int]) -> None:
    """Each word's columns go in the order in which a thread holds them, so that none passes to another."""
    index, shape = (ct.bid(0), ct.bid(1)), (1, _SPLIT_WIDTH)
    runs = (-1, _THREADS_ALONG_K, size // _PAIR, _PAIR)
    own = ct.load(x, index, shape, padding_mode=ct.PaddingMode.ZERO).astype(ct.float32)
    own = own.reshape(runs).permute((0, 2, 1, 3)).reshape(shape)
    nearest = own.astype(ct.bfloat16).astype(ct.float32)
    high = ct.where(ct.isnan(own) | (abs(nearest) < math.inf), nearest, _truncated(own))
    ct.store(terms[0], index, high.astype(ct.bfloat16))
    if len(terms) > 1:
        ct.store(terms[1], index, ct.where(abs(own) < math.inf, own - high, 0).astype(ct.bfloat16))


def _terms_of(x: Array, count: int, depth: int, size: int) -> Arrays:
    terms = tuple(temporary((x.shape[0], depth), ct.bfloat16.numpy, like=x) for _ in range(count))
    ct.launch(None, (x.shape[0], ct.cdiv(depth, _SPLIT_WIDTH)), _split, (terms, x, size))
    return terms


def _run_length(x: Array) -> int:
    """For one product. A float32 result shows errors that rounding to a half would hide."""
    return gpu.TENSOR_CORE_RUN // (1 if x.itemsize == 2 else 4)


@ct.kernel
def _parts(out: ct.Partition, rows: Arrays, weight: Arrays, method: ct.Constant[Any]) -> None:
    method.require(rows, weight)
    part, row, column = out.index
    out.store(method.part(rows, weight, row, column, None, part)[None])


@dataclass(frozen=True)
class _ManyRows(_Quantized):
    """Where the outputs are too few to fill the device, an earlier launch sums `parts` shares of K."""

    terms: int
    parts: int = 1

    def rows(self, x: Array, weight: Arrays, owners: Array | None = None) -> Arrays:
        count = 1 if x.dtype.name == "bfloat16" else self.terms
        terms = _terms_of(x, count, self.depth + -self.depth % self.span, words.codes_in_word(self.layout))
        if self.parts == 1:
            return terms
        sums = temporary((self.parts, x.shape[0], weight[0].shape[0] * PANEL), np.float32, like=x)
        _parts(ct.partition(sums, (1, *self.tile)), terms, weight, self)
        return (sums,)

    def multiply(self, rows: Arrays, weight: Arrays, row: Any, column: Any, expert: Any) -> ct.Tile:
        if self.parts == 1:
            return self.part(rows, weight, row, column, expert, 0)
        total = ct.load(rows[0], (0, row, column), (1, *self.tile))
        for part in ct.static_iter(range(1, self.parts)):
            total += ct.load(rows[0], (part, row, column), (1, *self.tile))
        return total.reshape(self.tile)

    def part(self, rows: Arrays, weight: Arrays, row: Any, column: Any, expert: Any, part: Any) -> ct.Tile:
        (height, width), iterations = self.tile, -(-self.depth // self.span)
        own = column * (width // PANEL) + ct.arange(width // PANEL, dtype=ct.int32)[:, None, None]
        numbers = min(own + stack_offset(weight[0], expert), weight[0].shape[0] - 1)
        lanes = ct.arange(PANEL, dtype=ct.int64)[None, None, :]
        panels = words.Panels(self.layout, Fields(*weight), numbers, lanes)
        inputs = row * height + ct.arange(height, dtype=ct.int32)[:, None]
        inputs = min(inputs, rows[0].shape[0] - 1)

        def add(totals: summation.Tiles, iteration: Any) -> summation.Tiles:
            columns = iteration.astype(ct.int64) * self.span + ct.arange(self.span, dtype=ct.int64)[None, :]
            x = tuple([ct.gather(each, (inputs, columns), check_bounds=False).transpose() for each in rows])
            weights = self._decoded(panels, iteration)
            if self.terms == 1:
                return (ct.mma(weights.astype(ct.bfloat16), x[0], totals[0]),)
            # The rest has the weight's sign and is never zero, so an infinite input gives no NaN.
            high = _truncated(weights)
            rest, first = ct.fma(weights, 1 + 2**-23, -high).astype(ct.bfloat16), high.astype(ct.bfloat16)
            total = ct.mma(rest, x[0], ct.mma(first, x[0], totals[0]))
            return (total if len(x) == 1 else ct.mma(first, x[1], total),)

        share = -(-iterations // self.parts)
        start = ct.astile(part * share, dtype=ct.int32)
        run = self.run * 16 if self.terms == 1 else self.run // (1 + len(rows))
        period = summation.period(self.span, share * self.span, run)
        zeros = (ct.zeros((width, height), ct.float32),)
        return summation.sums(start, min(start + share, iterations), period, zeros, add)[0].transpose()

    def _decoded(self, panels: words.Panels, iteration: Any) -> ct.Tile:
        """float32 `[outputs, span]`, with K in the order that `_split` gives it."""
        layout, width, size = self.layout, self.tile[1], words.codes_in_word(self.layout)
        run = size * _THREADS_ALONG_K

        def positions(columns: int) -> ct.Tile:
            return self.positions(iteration, self.span // columns, columns)[None, :, None]

        def by_output(tile: ct.Tile) -> ct.Tile:
            return tile.permute((0, 2, 1)).reshape((width, -1))

        high = None
        if panels.fields.high_codes is not None:
            sharing, bits = words.high_plane(layout)
            whole = by_output(panels.high_words(positions(size * sharing)))
            high = _stacked(tuple([whole >> each * bits for each in range(sharing)])).reshape((width, -1))
        shared = math.gcd(layout.group, run)
        scales, offsets = panels.factors(positions(shared), shared)
        values = _stacked(words.values(layout, by_output(panels.words(positions(size))), high))
        values, scales = (
            values.reshape((width, -1, shared)),
            by_output(scales * (1 / words.unit(layout)))[..., None],
        )
        values = values * scales if offsets is None else ct.fma(values, scales, by_output(offsets)[..., None])
        runs = values.reshape((width, -1, _THREADS_ALONG_K, size // _PAIR, _PAIR))
        return runs.permute((0, 1, 3, 2, 4)).reshape((width, self.span))


@functools.cache
def _quantized(terms: int, layout: Layout, tile: tuple[int, int], *rest: int, **tuning: int) -> Any:
    if tile[1] == PANEL:
        return _FewRows(layout, tile, *rest, **tuning)
    return _ManyRows(layout, tile, *rest, **(tuning | {"terms": terms}))


def _few_rows_configs(shape: ProductShape, platform: Platform) -> list[Config]:
    size, tile = words.codes_in_word(shape.weight.layout), (views.power_of_two(max(1, shape.rows)), PANEL)
    # 32 threads take 16 words of a panel, so that a thread uses each input for eight outputs.
    step, width = 4 * 16 * size, 2 if platform.architecture.startswith("gfx9") else 1
    choices = [(4, 2), (4, 1)] if shape.depth % (2 * step) == 0 else [(4, 1), (2, 1)]
    return [
        {"tile": tile, "span": warps * 16 * size * loads, "warps": warps // width, "stages": loads}
        for warps, loads in choices
    ]


def _quantized_configs(terms: int, shape: ProductShape, platform: Platform) -> list[Config]:
    if shape.rows <= _FEW_ROWS:
        return _few_rows_configs(shape, platform)
    height, depth = (
        min(views.power_of_two(shape.rows, 16), 256 // terms if gpu.is_roomy(platform) else 64),
        shape.depth,
    )
    configs: list[Config] = []
    for tile in dict.fromkeys([(height, 128 if height >= 128 else 64), (min(height, 64), 64)]):
        blocks = ct.cdiv(shape.rows, tile[0]) * ct.cdiv(shape.columns, tile[1])
        wanted = gpu.cores(platform) * (_BLOCKS_A_CORE if tile[0] <= 64 else 1)
        fits = [n for n in (2, 4, 8) if blocks * n <= wanted and depth >= n * _LEAST_PART]
        parts = max(fits, default=1) if len(shape.weight.shape) == 2 else 1
        span = 128 if gpu.is_roomy(platform) or tile[0] <= 32 else 64
        configs.append({"tile": tile, "span": span, "warps": tile[1] // 16, "stages": 3, "parts": parts})
    return configs


def _objection(shape: ProductShape, platform: Platform) -> tuple[str, str] | None:
    if not words.can_read(shape.weight.layout) or shape.depth % UNIT:
        return (
            Code.FORMAT,
            f"it cannot decode {shape.weight.format} with a depth of {shape.depth} in registers",
        )
    if shape.rows > _FEW_ROWS and not gpu.has_tensor_cores(platform):
        return Code.PLATFORM, "it needs tensor cores for bfloat16"
    return None


DENSE = Family(
    name="tile_tensor_cores",
    build=functools.cache(_Dense),
    periods=lambda layout, span, x: (summation.period(span, x.shape[-1], _run_length(x) * 2 // x.itemsize),),
    configs=lambda shape, platform: tilings.tensor_core_configs(
        {"M": shape.rows, "N": shape.columns, "K": shape.depth}, platform
    ),
    efficiency=lambda shape, platform: 0.95,
    precision=gpu.TENSOR_CORE_SUMS,
    kinds=HALVES,
    only_on=gpu.TRITON,
)
DENSE_BFLOAT16 = dataclasses.replace(DENSE, kinds=["bfloat16"])
QUANTIZED = Family(
    name="tile_in_registers",
    build=functools.partial(_quantized, 2),
    periods=lambda layout, span, x: (int(x.shape[-1]), _run_length(x)),
    operand=words.as_words,
    configs=functools.partial(_quantized_configs, 2),
    efficiency=lambda shape, platform: 0.9,
    objection=_objection,
    precision=dataclasses.replace(gpu.TENSOR_CORE_SUMS, notes="each operand is a sum of two bfloat16"),
    kinds=["packed"],
    least_group=1,
    only_on=gpu.TRITON,
)
ROUNDED = dataclasses.replace(
    QUANTIZED,
    name="tile_bfloat16",
    build=functools.partial(_quantized, 1),
    configs=functools.partial(_quantized_configs, 1),
    efficiency=lambda shape, platform: 0.95 if shape.rows > _FEW_ROWS else 0.89,
    precision=Precision(max_relative=8e-3, bit_stable=True, notes="both operands are rounded to bfloat16"),
)
