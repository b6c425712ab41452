"""Convolutions with short sums, such as a network's stem. It is for the CPU alone.

A product's patches and its result would each pass through memory, which takes about as long as so few
multiplies. Here a block copies the lines that it sees once, and a sum stays in a register until it is done.
"""

import itertools
import math
from typing import Any, NamedTuple

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.dispatch import Platform
from tegula.ops import activations, summation, views
from tegula.ops.convolution import layouts
from tegula.ops.convolution.contract import Axis, Pair
from tegula.ops.convolution.filters import Filters
from tegula.ops.convolution.patches import within
from tegula.ops.epilogues import Epilogue, Operands, Output
from tegula.ops.summation import Tiles
from tegula.ops.views import temporary

FEW_CHANNELS = 4
"""So few are read as well from planes as from pixels."""
_MOST_CHANNELS, _MOST_PIXELS = 64, 14
# A frame grows with the steps and the padding, and should stay in the first-level cache.
_LARGEST_STEP, _WIDEST_PADDING, _FRAME_ELEMENTS = 8, 32, 4096
# The pixels of a block. A long one repays the start of its frame, and short ones share out evenly.
_SHORT_BLOCK, _LONG_BLOCK = 28, 120


class _Form(NamedTuple):
    """A tile of outputs, the tiles of a block, and then the filter."""

    pixels: int
    lanes: int
    tiles: int
    high: int
    wide: int
    channels: int
    panel: int
    stride: int
    padding: int
    dilation: int
    is_planar: bool
    is_framed: bool
    """A single tap needs no zeros, and so reads floats where they lie."""
    is_ragged: bool

    @property
    def margin(self) -> int:
        """The columns of zeros with which a frame begins. They fill whole vectors, as do the others."""
        return -(-self.padding // 16) * 16

    @property
    def span(self) -> int:
        seen = (self.pixels * self.tiles - 1) * self.stride + (self.wide - 1) * self.dilation + 1
        return self.margin + -(-seen // 16) * 16

    def frame(self, image: ct.Array, number: Any, top: Any, gap: Any, left: Any) -> ct.Tile:
        """The lines from the column `left` on. `image` is `[N, H, C, W]`, or `[N, H, 1, W * C]`."""
        planes, step = (self.channels, 1) if self.is_planar else (1, self.channels)
        working, start = activations.working_dtype(image.dtype), min(left * step, image.shape[3])
        rest, shape = image.slice(3, start, image.shape[3]), (1, 1, planes, (self.span - self.margin) * step)
        frame = ct.zeros((1, self.high, planes, self.span * step), working)
        for i in range(self.high):
            if within(top + i * gap, image.shape[1]) & (start < image.shape[3]):
                line = ct.load(rest, (number, top + i * gap, 0, 0), shape, padding_mode=ct.PaddingMode.ZERO)
                line = line.astype(working)
                if self.margin:
                    line = ct.cat((ct.zeros((1, 1, planes, self.margin * step), working), line), 3)
                frame = ct.insert(frame, (0, i, 0, 0), line)
        return frame.reshape(-1)

    def input(self, source: Any, line: Any, column: Any, channel: Any) -> ct.Tile:
        place = channel * self.span + column if self.is_planar else column * self.channels + channel
        if self.is_framed:
            return ct.extract(source, (line * self.span * self.channels + place,), (1,))
        image, number, top = source
        return ct.load(image, (number, top, 0, place), (), check_bounds=False)

    def filters(self, weight: ct.Array, term: Any, part: Any) -> ct.Tile:
        """`weight` is `[panels, terms, panel]`. A plain one is a single panel."""
        index = (part, term, 0) if self.panel > 1 else (0, term, part)
        shape = (self.lanes // self.panel, 1, self.panel) if self.panel > 1 else (1, 1, self.lanes)
        return ct.load(weight, index, shape, check_bounds=self.is_ragged).reshape(self.lanes)


def _sums(source: Any, weight: ct.Array, start: ct.Tile, left: Any, part: Any, form: _Form) -> Tiles:
    def add(totals: Tiles, i: Any, j: Any, channel: Any) -> Tiles:
        factors = form.filters(weight, (i * form.wide + j) * form.channels + channel, part).astype(
            start.dtype
        )
        first = left + j * form.dilation
        return tuple(
            ct.fma(form.input(source, i, first + pixel * form.stride, channel), factors, total)
            for pixel, total in enumerate(totals)
        )

    totals = (start,) * form.pixels
    for i in range(ct.int64(form.high)):
        for j in range(ct.int64(form.wide)):
            for channel in range(ct.int64(form.channels)):
                totals = add(totals, i, j, channel)
    return totals


@ct.kernel
def _shallow(
    out: layouts.Wide,
    image: layouts.Wide,
    weight: layouts.Wide,
    bias: ct.Array | None,
    down: Axis,
    form: ct.Constant[_Form],
    epilogue: ct.Constant[Epilogue],
    operands: Operands,
) -> None:
    """A block makes some tiles of one line. The last overlaps the one before it, so that it is whole too."""
    number, line, last = ct.bid(2), ct.bid(1).astype(ct.int64), out.shape[2] - form.pixels
    first = min(ct.bid(0).astype(ct.int64) * form.tiles * form.pixels, last)
    left = first * form.stride - form.padding
    top, working = line * down.stride - down.padding, activations.working_dtype(out.dtype)
    if form.is_framed:
        source: Any = form.frame(image, number, top, down.dilation, max(left, 0))
        left = form.margin + max(min(left, 0), -form.padding)
    else:
        source = image, number, top
    for tile in range(min(form.tiles, ct.cdiv(last - first, form.pixels) + 1)):
        offset = max(0, min(tile * form.pixels, last - first, (form.tiles - 1) * form.pixels))
        column = first + offset
        target, *others = tuple(x.slice(2, column, column + form.pixels) for x in (out, *operands))
        for part in range(ct.cdiv(out.shape[3], form.lanes)):
            start = ct.zeros(form.lanes, working) if bias is None else ct.load(bias, part, form.lanes)
            for array, pixel in ct.static_iter(itertools.product((out, *operands), range(form.pixels))):
                ct.prefetch(array, (number, line, column + pixel, part), (1, 1, 1, form.lanes))
            totals = _sums(source, weight, start.astype(working), left + offset * form.stride, part, form)
            for pixel, total in ct.static_iter(enumerate(totals)):
                index = number, line, pixel, part
                result = epilogue.apply(total[None, None, None], tuple(others), index)
                ct.store(target, index, result.astype(out.dtype), check_bounds=form.is_ragged)


def _panels(filters: Filters) -> Array:
    _, count, high, wide, run = (weight := filters.array).shape
    if filters.panel > 1:
        return weight.reshape(count, high * wide * filters.channels, filters.panel)
    turned = temporary((high, wide, run, count), weight.dtype, like=weight)
    views.copy(turned, weight[0].transpose(1, 2, 3, 0))
    return turned.reshape(1, high * wide * run, count)


def correlate(
    out: Output, x: Array, filters: Filters, bias: Array | None, axes: list[Axis], tile: Pair
) -> None:
    """`out` has pixels, and `bias` is `[1, O]`."""
    (images, height, width, outputs), channels, (down, across) = out.array.shape, filters.channels, axes
    (high, wide), weight = filters.array.shape[2:4], _panels(filters)
    is_planar = channels <= FEW_CHANNELS and x.strides[3] == x.itemsize
    image = x.transpose(0, 2, 1, 3) if is_planar else layouts.dense_pixels(x)
    is_pointwise = high == wide == 1 and down[:2] == across[:2] == (1, 0) and x.shape[2:] == (height, width)
    if is_pointwise and not is_planar and all(layouts.is_flat(y, 1) for y in (out.array, *out.operands)):
        height, width = 1, height * width
        out, image = out.reshape(images, 1, width, outputs), image.reshape(images, 1, width, channels)
    if not is_planar:
        image = image.reshape(*image.shape[:2], 1, image.shape[2] * channels)
    pixels = next(count for count in (tile[0], 4, 2, 1) if count <= tile[0] and count <= width)
    is_framed = is_planar or not is_pointwise or x.itemsize < 4
    block = _LONG_BLOCK if is_framed and width > _SHORT_BLOCK else _SHORT_BLOCK
    tiles = max(1, min(block, _FRAME_ELEMENTS // (high * channels * across.stride)) // pixels)
    sizes = pixels, tile[1], tiles, high, wide, channels, filters.panel
    form = _Form(*sizes, *across, is_planar, is_framed, is_ragged=outputs % tile[1] != 0)
    arrays = out.array, image, weight, None if bias is None else bias[0]
    grid = ct.cdiv(width, tiles * pixels), height, images
    ct.launch(None, grid, _shallow, (*arrays, down, form, *out.arguments))


def configs(outputs: int, shape: tuple[int, ...], across: Axis, panel: int, platform: Platform) -> list[Any]:
    """For filters of `[C, KH, KW]`. Empty where a product is better."""
    suits = (
        not platform.is_gpu
        and 0 < math.prod(shape) <= summation.CHAIN
        and shape[0] <= (2 * _MOST_CHANNELS if outputs > 2 * shape[0] else _MOST_CHANNELS)
        and max(across.stride, across.dilation) <= _LARGEST_STEP
        and across.padding <= _WIDEST_PADDING
    )
    sums, widest = (24, 4) if platform.lanes == 16 or platform.architecture == "aarch64" else (12, 2)
    vectors = ct.cdiv(outputs, platform.lanes)
    lanes = min(range(widest, 0, -1), key=lambda count: -vectors % count) * platform.lanes
    lanes = panel if lanes % panel else lanes
    pixels = max(1, min(_MOST_PIXELS, sums * platform.lanes // lanes))
    counts = dict.fromkeys((pixels, ct.cdiv(2 * pixels, 3))) if suits else ()
    return [{"tile": (count, lanes), "depth": 0} for count in counts]
