"""A filter for each channel. Lanes run along the channels, and neighbouring outputs share their loads."""

import itertools
import operator
from typing import Any, NamedTuple

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.dispatch import Platform
from tegula.ops import activations, summation, views
from tegula.ops.convolution import layouts
from tegula.ops.convolution.contract import Axis
from tegula.ops.convolution.filters import Filters
from tegula.ops.convolution.patches import within
from tegula.ops.epilogues import Epilogue, Operands, Output

_LARGEST_MULTIPLIER, _MOST_UNROLLED_TAPS, _TILES_A_BLOCK = 4, 11, 16


class _Form(NamedTuple):
    """A tile of outputs, and then the filter along a line."""

    pixels: int
    lanes: int
    is_ragged: bool
    taps: int
    """Those that are unrolled: all, or one."""
    stride: int
    dilation: int
    period: int
    first: int = 0
    last: int = -1
    """Of a tile's inputs along the line, those from `first` to `last` are always inside the image."""

    def place_of(self, pixel: int, tap: int) -> int:
        return pixel * self.stride + tap * self.dilation

    def load(self, array: ct.Array, index: tuple[Any, ...], working: ct.DType) -> ct.Tile:
        shape = (1,) * (array.ndim - 1) + (self.lanes,)
        return ct.load(array, index, shape, check_bounds=self.is_ragged).reshape(self.lanes).astype(working)


def _add_line(
    totals: tuple[ct.Tile, ...], image: ct.Array, weight: ct.Array, corner: Any, tap: Any, form: _Form
) -> tuple[ct.Tile, ...]:
    """Each input is loaded once, and goes to every output that sees it."""
    (number, y, left, part), (i, j), working = corner, tap, totals[0].dtype
    factors = tuple(
        form.load(weight, (i, j + own, part), working) for own in ct.static_iter(range(form.taps))
    )
    seen = ct.static_eval(
        [{form.place_of(p, own): own for own in range(form.taps)} for p in range(form.pixels)]
    )
    for place in ct.static_iter(sorted(set().union(*seen))):
        x = left + place
        if form.first <= place <= form.last:
            value = form.load(image, (number, y, x, part), working)
        else:
            nearest = min(max(x, 0), image.shape[2] - 1)
            value = form.load(image, (number, y, nearest, part), working)
            # LLVM would make a branch of `where`, and spill the sums around it.
            outside = ct.astype(-abs(x - nearest) >> 63, ct.int64 if working.bitwidth == 64 else ct.int32)
            value = ct.bitcast(ct.bitcast(value, outside.dtype) & ~outside, working)
        totals = tuple(
            ct.fma(value, factors[own[place]], total) if place in own else total
            for own, total in zip(seen, totals, strict=True)
        )
    return totals


def _sums(
    image: ct.Array, weight: ct.Array, bias: ct.Array | None, corner: Any, down: Axis, form: _Form
) -> tuple[ct.Tile, ...]:
    (number, top, left, part), working = corner, activations.working_dtype(image.dtype)
    count = weight.shape[1] if form.taps == 1 else 1

    def add(totals: tuple[ct.Tile, ...], step: Any) -> tuple[ct.Tile, ...]:
        i, j = (step, 0) if form.taps > 1 else divmod(step, count)
        y = top + i * down.dilation
        if within(y, image.shape[1]):
            totals = _add_line(
                totals, image, weight, (number, y, left + j * form.dilation, part), (i, j), form
            )
        return totals

    start = ct.zeros(form.lanes, working) if bias is None else form.load(bias, (part,), working)
    if not form.period:
        return summation.sums(0, weight.shape[0] * count, 0, (start,) * form.pixels, add)
    zeros = (ct.zeros(form.lanes, working),) * form.pixels
    return tuple([x + start for x in summation.sums(0, weight.shape[0] * count, form.period, zeros, add)])


def _prefetch(out: ct.Array, image: ct.Array, index: tuple[Any, ...], bottom: Any, form: _Form) -> None:
    """The next tile's outputs and new inputs. A CPU does not foresee so many short streams by itself."""
    (number, line, column, part), step = index, min(form.stride, 2)
    for pixel in ct.static_iter(range(form.pixels)):
        ct.prefetch(out, (number, line, column + pixel, part), (1, 1, 1, form.lanes))
    for back, place in ct.static_iter(itertools.product(range(step), range(form.pixels * step))):
        ct.prefetch(image, (number, bottom - back, column * form.stride + place, part), (1, 1, 1, form.lanes))


@ct.kernel
def _depthwise(
    out: layouts.Wide,
    image: layouts.Wide,
    weight: layouts.Wide,
    bias: ct.Array | None,
    down: Axis,
    padding: ct.Tile,
    form: ct.Constant[_Form],
    epilogue: ct.Constant[Epilogue],
    operands: Operands,
) -> None:
    """A block makes some tiles of one line. `weight` is `[KH, KW, C]`."""
    ct.require((image.shape[3] == out.shape[3]) & (weight.shape[2] == out.shape[3]))
    number, line = ct.bid(0), ct.bid(1)
    top, start = line * down.stride - down.padding, ct.bid(2) * _TILES_A_BLOCK
    for tile in range(start, min(start + _TILES_A_BLOCK, ct.cdiv(out.shape[2], form.pixels))):
        # A line's last tile overlaps the one before it, so that it is whole too.
        column = min(tile * form.pixels, out.shape[2] - form.pixels)
        target, *others = tuple(x.slice(2, column, column + form.pixels) for x in (out, *operands))
        for part in range(ct.cdiv(out.shape[3], form.lanes)):
            totals = _sums(
                image, weight, bias, (number, top, column * form.stride - padding, part), down, form
            )
            bottom = top + (weight.shape[0] - 1) * down.dilation
            _prefetch(out, image, (number, line, column + form.pixels, part), bottom, form)
            index = number, line, 0, part
            result = ct.cat(tuple(total[None, None, None] for total in totals), 2)
            result = epilogue.apply(result, tuple(others), index).astype(out.dtype)
            ct.store(target, index, result, check_bounds=form.is_ragged)


def suits(groups: int, outputs: int, channels: int) -> bool:
    return groups > 1 and channels == 1 and outputs <= _LARGEST_MULTIPLIER


def correlate(
    out: Output, x: Array, filters: Filters, bias: Array | None, axes: list[Axis], tile: tuple[int, int]
) -> None:
    """`out` has pixels, and `bias` is `[G, O]`."""
    (channels, multiplier, high, wide, _), image, (down, across) = (
        filters.array.shape,
        layouts.dense_pixels(x),
        axes,
    )
    images, height, width, _ = out.array.shape
    taps = wide if 0 < wide <= _MOST_UNROLLED_TAPS else 1
    pixels = next(count for count in (tile[0], 7, 4, 2, 1) if count <= tile[0] and count <= width)
    period = summation.period(taps, high * wide, summation.CHAIN)
    form = _Form(pixels, tile[1], channels % tile[1] != 0, taps, across.stride, across.dilation, period)
    # With more padding than "same" asks for, every input is checked.
    reach, margin = form.place_of(pixels - 1, taps - 1), taps // 2 * across.dilation
    if (
        taps == wide
        and across.padding <= margin
        and form.place_of(width - 1, taps - 1) - across.padding < image.shape[2] + margin
    ):
        form = form._replace(first=margin, last=reach - margin)
    grid = images, height, ct.cdiv(ct.cdiv(width, pixels), _TILES_A_BLOCK)
    for own in range(multiplier):
        weight = layouts.dense_pixels(filters.array[None, :, own, :, :, 0])[0]
        part = out.view(operator.itemgetter((..., slice(own, None, multiplier))))
        arrays = part.array, image, weight, None if bias is None else bias[:, own]
        ct.launch(None, grid, _depthwise, (*arrays, down, across.padding, form, *part.arguments))


def configs(channels: int, taps: int, stride: int, platform: Platform) -> list[dict[str, Any]]:
    """Seven sums hide a multiply-add's latency, and leave 16 registers room for a line of seven taps."""
    if platform.is_gpu:
        return [{"tile": (pixels, min(64, views.power_of_two(channels)))} for pixels in (2, 4)]
    tiles = [(7, platform.lanes), (4, 2 * platform.lanes)]
    if taps > 3 and platform.lanes == 16:  # With 32 registers, twice the sums share a line's set-up.
        tiles.insert(0, (14, 16) if channels % 32 else (7, 32))
    # With little arithmetic for each input, it is better to read more of a pixel at once.
    is_light = taps <= 3 and (stride > 1 or platform.lanes < 16) and channels % tiles[1][1] == 0
    return [{"tile": tile} for tile in (tiles[::-1] if is_light else tiles)]
