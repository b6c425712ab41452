"""A convolution as a matrix product whose left operand, the patches, is read where the pixels lie.

The order of an output's sum follows from the filters' shape and the depth alone, whatever the tile.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.dispatch import Platform
from tegula.ops import activations, gpu, summation, views
from tegula.ops.convolution import layouts
from tegula.ops.convolution.contract import Axis, Pair
from tegula.ops.convolution.filters import Filters
from tegula.ops.epilogues import Epilogue, Operands, Output
from tegula.ops.views import temporary
from tegula.runtime import symbolic

# Multiples of the 6 rows that a register block has, and a plane of 7 by 7.
_HEIGHTS, _PLENTY = (198, 102, 49), 1024
# Copying an element into a tile takes about as long as this many multiply-adds.
_COPY_COST = 10
_EXACT_DEPTH, _FEW_CHANNELS, _DEEPEST_PATCH = 32, 32, 256
# Up to this width, a place in a line of few channels fits 32 bits.
_WIDEST_SPANNED = 1 << 24
# Planes smaller than this fill tiles badly one at a time, so the batch's images share them.
_SMALL_PLANE = 512
_CACHED_WEIGHTS = 1 << 18


class _Line(NamedTuple):
    """An `Axis`, with the sizes of the input and the output along it."""

    stride: Any
    padding: Any
    dilation: Any
    inputs: Any
    outputs: Any


class _Form(NamedTuple):
    """What a kernel is compiled for."""

    panel: int
    depth: int
    period: int
    is_ragged: bool
    """Whether `depth` does not divide a run of channels."""
    has_whole_panels: bool
    is_short: bool
    """Whether one product makes the whole sum."""
    spans_taps: bool
    is_inside: bool
    """Whether every patch lies inside the image."""
    lines: int
    """So many lines of a patch are copied side by side for a product."""
    on_gpu: bool

    def filters(self, weight: ct.Array, index: tuple[Any, ...], columns: int) -> ct.Tile:
        """`[depth, columns]`. Past the last channel it holds zeros."""
        shape = 1, columns // self.panel, 1, 1, self.depth * self.panel
        is_checked = self.is_ragged or not self.has_whole_panels
        block = ct.load(weight, index, shape, padding_mode=ct.PaddingMode.ZERO, check_bounds=is_checked)
        return block.reshape((-1, self.depth, self.panel)).permute((1, 0, 2)).reshape((self.depth, columns))

    def total(
        self,
        out: ct.Partition,
        steps: Any,
        add: Callable[[ct.Tile, Any], ct.Tile],
        epilogue: Epilogue,
        operands: Operands,
    ) -> ct.Tile:
        shape = math.prod(out.tile_shape[:-1]), out.tile_shape[-1]
        zeros = ct.zeros(shape, activations.working_dtype(out.dtype))
        epilogue.prefetch(out, operands)
        return add(zeros, 0) if self.is_short else summation.total(steps, self.period, zeros, add)


def _biased(total: ct.Tile, bias: ct.Array | None, group: Any, panel: ct.Tile) -> ct.Tile:
    if bias is None:
        return total
    return total + ct.load(bias, (group, panel), (1, total.shape[1])).astype(total.dtype)


@ct.kernel
def _pixels(
    out: ct.Partition,
    x: ct.Array,
    weight: ct.Array,
    bias: ct.Array | None,
    form: ct.Constant[_Form],
    epilogue: ct.Constant[Epilogue],
    operands: Operands,
) -> None:
    """With one tap and one group, the patches are the pixels as they lie. `out` is `[pixels, O]`."""
    (block, panel), (rows, columns) = out.index, out.tile_shape
    working = activations.working_dtype(out.dtype)
    if not form.is_ragged:
        ct.require(x.shape[1] % form.depth == 0)

    def add(total: ct.Tile, turn: Any) -> ct.Tile:
        pixels = ct.load(x, (block, turn), (rows, form.depth), padding_mode=ct.PaddingMode.ZERO)
        filters = form.filters(weight, (0, panel, 0, 0, turn), columns)
        return ct.mma(pixels.astype(working), filters.astype(working), total)

    total = form.total(out, ct.cdiv(x.shape[1], form.depth), add, epilogue, operands)
    epilogue.store(out, _biased(total, bias, 0, panel), operands)


@ct.kernel
def _patches(
    out: ct.Partition,
    image: ct.IndexedWithInt64[ct.Array],
    weight: ct.Array,
    bias: ct.Array | None,
    lines: tuple[_Line, _Line],
    channels: ct.Tile,
    form: ct.Constant[_Form],
    epilogue: ct.Constant[Epilogue],
    operands: Operands,
) -> None:
    """`out` is `[images, pixels, G, O]`, and `weight` has a run of neighbours in `image` on its last axis."""
    (batch, block, group, panel), (_, rows, _, columns), (down, across) = out.index, out.tile_shape, lines
    working, run = activations.working_dtype(out.dtype), weight.shape[4] // form.panel
    # Pixels past the end repeat the last, which is cheaper than masking them.
    pixel = ct.minimum(block * rows + ct.arange(rows, dtype=ct.int32), out.shape[1] - 1)
    pixel += batch * out.shape[1]
    line = _quotient(pixel, across.outputs, form.on_gpu)
    number = _quotient(line, down.outputs, form.on_gpu)
    top = (line - number * down.outputs) * down.stride - down.padding
    left = (pixel - line * across.outputs) * across.stride - across.padding
    corner = (number.astype(ct.int64) * down.inputs + top) * across.inputs + left
    corner, turns = ct.materialize(corner * channels + group * run), ct.cdiv(run, form.depth)

    def patch_at(i: Any, j: Any, turn: Any) -> ct.Tile:
        if form.lines > 1:
            pitch = across.inputs.astype(ct.int64) * down.dilation * channels
            places = ct.arange(form.lines, dtype=ct.int64)[:, None] * pitch
            places += ct.arange(form.depth // form.lines, dtype=ct.int64)
            patch = ct.gather(image, corner[:, None, None] + places, check_bounds=False)
            return ct.materialize(patch.astype(working)).reshape((rows, form.depth))
        below, beside = i * down.dilation, j * across.dilation
        start = (below.astype(ct.int64) * across.inputs + beside) * channels
        along = (turn * form.depth + ct.arange(form.depth, dtype=ct.int32))[None, :]
        mask: Any = True
        if not form.is_inside:
            inside = within(top + below, down.inputs)
            if form.spans_taps:
                mask = inside[:, None] & within((left * channels)[:, None] + along, across.inputs * channels)
            else:
                mask = ct.materialize(inside & within(left + beside, across.inputs))[:, None]
        mask = mask & (along < run) if form.is_ragged else mask
        return ct.gather(image, corner[:, None] + start + along, mask=mask, check_bounds=False)

    def add(total: ct.Tile, step: Any) -> ct.Tile:
        tap, turn = divmod(step, turns)
        i, j = divmod(tap, weight.shape[3])
        filters = form.filters(weight, (group, panel, i, j, turn), columns)
        return ct.mma(patch_at(i, j, turn).astype(working), filters.astype(working), total)

    total = form.total(out, weight.shape[2] * weight.shape[3] * turns, add, epilogue, operands)
    epilogue.store(out, _biased(total, bias, group, panel), operands)


def _quotient(dividend: ct.Tile, divisor: ct.Tile, on_gpu: bool) -> ct.Tile:
    """Exact for 32-bit integers from zero up. On a CPU floats divide as vectors, and integers do not."""
    if on_gpu:
        return dividend // divisor
    return (dividend.astype(ct.float64) / divisor.astype(ct.float64)).astype(ct.int32)


def within(place: ct.Tile, size: ct.Tile) -> ct.Tile:
    return (place >= 0) & (place < size)


def _depth(run: int, limit: int) -> int:
    """Cuts a run into equal parts, in few enough ways to bound the compiles."""
    if run <= _EXACT_DEPTH:
        return max(1, run)
    whole = (depth for depth in range(limit, limit // 4, -8) if run % depth == 0)
    return next(whole, ct.cdiv(ct.cdiv(run, ct.cdiv(run, limit)), 8) * 8)


def _taps_first(weight: Array) -> Array:
    """A plain weight's `[G, O, KH, KW, C]`, densely."""
    if weight.flags.c_contiguous:
        return weight
    dense = temporary(weight.shape, weight.dtype, like=weight)
    groups, outputs, high, wide, channels = weight.shape
    if layouts.is_flat(weight, 2) and not gpu.runs(weight):
        # With the taps on one axis, a filter is read in runs and turned in registers.
        shape = groups, outputs, high * wide, channels
        tile = min(high * wide, 256), channels if channels <= 4 else 64 if channels <= 64 else 256
        views.copy(dense.reshape(shape), weight.reshape(shape), tile)
    else:
        views.copy(dense, weight, (8, 1, 1, 256))
    return dense


def _pixels_for(
    x: Array, taps: Pair, axes: list[Axis], plane: Pair, *, may_frame: bool
) -> tuple[Array, list[Axis], bool]:
    """Dense pixels, the axes for those, and whether every patch lies inside them."""
    margins = [axis.padding for axis in axes]
    if taps == (1, 1) and margins == [0, 0] and x.strides[1] != x.itemsize:
        x, axes = x[:, :, :: axes[0].stride, :: axes[1].stride], [Axis(1, 0, 1)] * 2
    overhangs = [
        (outputs - 1) * axis.stride + (count - 1) * axis.dilation - axis.padding + 1 - inputs
        for axis, count, inputs, outputs in zip(axes, taps, x.shape[2:], plane, strict=True)
    ]
    outside = max(*margins, *overhangs)
    # Masks along runs of taps would cost more than a copy of the image that needs none.
    if may_frame and min(margins) >= 0 and 0 < outside <= max(taps):
        return layouts.framed_pixels(x, margins, overhangs), [axis._replace(padding=0) for axis in axes], True
    return layouts.dense_pixels(x), axes, outside <= 0


def fits(out: Array) -> bool:
    """Whether the kernels can write these pixels where they lie."""
    if out.flags.c_contiguous:
        return True
    return layouts.is_flat(out, 1) and (out.shape[0] == 1 or out.shape[1] * out.shape[2] >= _SMALL_PLANE)


def correlate(
    out: Output, x: Array, filters: Filters, bias: Array | None, axes: list[Axis], tile: Pair, depth: int
) -> None:
    """`out` has pixels, and `bias` is `[G, O]`."""
    (images, height, width, outputs), channels = out.array.shape, filters.channels
    weight = filters.array if filters.panel > 1 else _taps_first(filters.array)
    (groups, panels, high, wide, _), on_gpu = weight.shape, gpu.runs(x)
    # A few channels make a short product, so the taps of a line, which are neighbours in memory, join it.
    spans_taps = groups == axes[1].dilation == 1 and 0 < channels < _FEW_CHANNELS and wide > 1
    spans_taps = spans_taps and layouts.is_flat(weight, 3) and x.shape[3] < _WIDEST_SPANNED
    pixels, axes, is_inside = _pixels_for(x, (high, wide), axes, (height, width), may_frame=spans_taps)
    run, lines = channels * (wide if spans_taps else 1), 1
    depth = depth if on_gpu else _depth(run, depth)
    if spans_taps:
        weight = weight.reshape(groups, panels, high, 1, run * filters.panel)
        if (
            is_inside
            and 0 < high * run <= _DEEPEST_PATCH
            and layouts.is_flat(weight[:, :, :, 0], 2)
            and not on_gpu
        ):
            lines, run, depth = high, high * run, high * run
            weight = weight.reshape(groups, panels, 1, 1, run * filters.panel)
    form = _Form(
        filters.panel,
        depth,
        summation.period(depth, high * wide * channels, summation.run_length(depth, x)),
        is_ragged=run % depth != 0,
        has_whole_panels=ct.cdiv(outputs // groups, tile[1]) * tile[1] <= panels * filters.panel,
        is_short=weight.shape[2:4] == (1, 1) and 0 < run <= depth,
        spans_taps=spans_taps,
        is_inside=is_inside,
        lines=lines,
        on_gpu=on_gpu,
    )
    count, is_same_plane = images * height * width, pixels.shape[1:3] == (height, width)
    is_product = groups == high == wide == 1 and axes[0][:2] == axes[1][:2] == (1, 0) and is_same_plane
    # An operand that differs by image, but not by pixel, keeps the images apart.
    out = out.reshape(images, height * width, outputs)
    is_flat = all(layouts.is_flat(array, 0) for array in (out.array, *out.operands))
    if is_product and is_flat:
        out = out.reshape(count, outputs)
        _pixels(
            ct.partition(out.array, tile), pixels.reshape(count, channels), weight, bias, form, *out.arguments
        )
        return
    out = out.reshape(*((1, count) if is_flat else (images, height * width)), groups, outputs // groups)
    tiles = ct.partition(out.array, (1, tile[0], 1, tile[1]))
    sides = _Line(*axes[0], pixels.shape[1], height), _Line(*axes[1], pixels.shape[2], width)
    _patches(tiles, pixels.reshape(-1), weight, bias, sides, pixels.shape[3], form, *out.arguments)


def panel_for(outputs: int, platform: Platform) -> int:
    """As many filters as a register block takes, or fewer if that pads less."""
    return math.gcd(ct.cdiv(outputs, 16) * 16, 64 if platform.lanes == 16 else 16)


def configs(
    groups: int, pixels: int, outputs: int, channels: int, taps: int, panel: int, platform: Platform
) -> list[dict[str, Any]]:
    if platform.is_gpu:
        columns = max(panel, min(gpu.SIDE, views.power_of_two(outputs, 16)))
        return [{"tile": (rows, columns), "depth": gpu.SPAN} for rows in (gpu.SIDE, gpu.SIDE // 2)]
    if pixels > _HEIGHTS[0]:  # Then one choice serves many sizes.
        pixels = symbolic.rounded_up(min(pixels, _PLENTY * platform.threads))
    if panel == 1:
        widest = views.power_of_two(outputs, 8)
        tiles = [(rows, min(columns, widest)) for rows in _HEIGHTS[:2] for columns in (256, 128, 64)]
    else:
        widest = ct.cdiv(outputs, panel) * panel
        widths = [widest] if widest < 128 else [64, 32] if panel == 32 else [64]
        tiles = [(rows, columns) for rows in _HEIGHTS for columns in widths]

    def time(tile: tuple[int, int]) -> float:
        """Large tiles share the fetching of their operands, and small ones share the work among threads."""
        down, across = ct.cdiv(pixels, tile[0]), ct.cdiv(outputs, tile[1])
        fetching = (_COPY_COST if panel == 1 else 3) * (down * outputs + across * pixels)
        waiting = min(pixels, tile[0]) * min(outputs, tile[1]) * (platform.threads - 1) / 2
        rows, columns = (
            pixels + -(pixels % tile[0]) % 6,
            ct.cdiv(outputs, min(tile[1], 64)) * min(tile[1], 64),
        )
        return float(groups * (rows * columns + fetching) + waiting)

    depths = (128, 256) if panel > 1 else (256,)
    found = [
        {"tile": tile, "depth": depth} for tile in sorted(dict.fromkeys(tiles), key=time) for depth in depths
    ]
    if panel > 1:
        # With short sums the output's memory sets the pace, and whole rows of it stream best.
        columns = widest if widest <= 320 else next(n for n in (256, 192, 320, 128, 64) if -widest % n < 64)
        run = channels * taps
        # Patches that are copied share the first-level cache with the filters.
        rows = 24 if taps > 1 and run > 64 else 48
        streams = run <= _DEEPEST_PATCH and run * outputs <= _CACHED_WEIGHTS
        found.insert(0 if streams else 1, {"tile": (rows, columns), "depth": _DEEPEST_PATCH})
    return found[:5]
