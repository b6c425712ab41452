"""Convolves planes as they lie, with the pixels of a line in the lanes. It is for the CPU alone.

Where an output takes few channels, a change of layout would cost as much as the products. Here a block
copies a band of lines into a frame of zeros that stays in the cache, and each tap is a plain load from it.
With a stride, the frame keeps each phase of a line apart, so that those loads have no gaps either.
"""

from typing import Any, NamedTuple

import tegula.tile as ct
from tegula.compiler import dtypes
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Platform
from tegula.ops import activations, views
from tegula.ops.convolution import layouts
from tegula.ops.convolution.contract import Axis, grouped
from tegula.ops.epilogues import Epilogue, Operands, Output
from tegula.ops.views import temporary
from tegula.runtime import threads

# For so many filters in a tile, the lines whose sums and operands fit 16 registers.
_LINES = {4: 3, 2: 5, 1: 7}
# An output is one chain of additions, each of which rounds.
_LONGEST_SUM = 400
_FRAME_BYTES, _BLOCKS_A_THREAD = 24 << 10, 8
_MOST_CHANNELS, _SMALLEST_SIDE = 16, 7
# A line's taps and phases are unrolled, and the frame grows with the padding and the dilation.
_MOST_TAPS, _LARGEST_STRIDE, _FARTHEST = 11, 4, 32


class _Shape(NamedTuple):
    """A tile of outputs, and then the filter along a line."""

    filters: int
    lines: int
    lanes: int
    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def margin(self) -> int:
        return -(-self.padding // self.stride)

    def place_of(self, tap: int) -> tuple[int, int]:
        """Its first column in the frame, and its phase."""
        return divmod(tap * self.dilation - self.padding + self.margin * self.stride, self.stride)


def _clear(frame: ct.Array, shape: _Shape) -> None:
    """`frame` is `[blocks, C, lines, phases, columns]`."""
    zeros = ct.zeros((1, 1, 1, shape.stride, shape.lanes), frame.dtype)
    for channel in range(frame.shape[1]):
        for line in range(frame.shape[2]):
            for part in range(frame.shape[4] // shape.lanes):
                ct.store(frame, (ct.bid(0), channel, line, 0, part), zeros)


def _fill(frame: ct.Array, x: ct.Array, image: Any, top: Any, shape: _Shape) -> None:
    """No store reaches the margins, so they stay zero."""
    inner, run = frame.slice(4, shape.margin, frame.shape[4]), shape.lanes * shape.stride
    size, whole, parts = (1, 1, 1, 1, run), x.shape[4] // run, ct.cdiv(x.shape[4], run)

    def keep(pixels: ct.Tile, channel: Any, line: Any, part: Any) -> None:
        for phase in ct.static_iter(range(shape.stride)):
            own = ct.extract(pixels.reshape((shape.lanes, -1)), (0, phase), (shape.lanes, 1))
            place = ct.bid(0), channel, line, phase, part
            ct.store(inner, place, own.astype(frame.dtype).reshape((1, 1, 1, 1, -1)), check_bounds=False)

    for channel in range(frame.shape[1]):
        for line in range(frame.shape[2]):
            row = (*image, channel, top + line)
            if (top + line >= 0) & (top + line < x.shape[3]):
                for part in range(whole):
                    keep(ct.load(x, (*row, part), size, check_bounds=False), channel, line, part)
                for part in range(whole, parts):
                    keep(
                        ct.load(x, (*row, part), size, padding_mode=ct.PaddingMode.ZERO), channel, line, part
                    )
            else:
                for part in range(parts):
                    keep(ct.zeros(size, x.dtype), channel, line, part)


def _add_taps(
    totals: tuple[ct.Tile, ...], frame: ct.Array, weight: ct.Array, place: Any, down: Any, shape: _Shape
) -> tuple[ct.Tile, ...]:
    """Each filter has a total of `[lines, lanes]`. `place` is the first filter, and the tile in the band."""
    (first, row, column), (stride, _, dilation, high) = place, down
    tops = tuple((row * shape.lines + line) * stride for line in ct.static_iter(range(shape.lines)))

    def window(channel: Any, i: Any, j: int) -> ct.Tile:
        left, phase = shape.place_of(j)
        shifted, size = frame.slice(4, left, frame.shape[4]), (1, 1, 1, 1, shape.lanes)
        places = tuple((ct.bid(0), channel, top + i * dilation, phase, column) for top in tops)
        return ct.cat(
            tuple(ct.load(shifted, at, size, check_bounds=False).reshape((1, -1)) for at in places), 0
        )

    def factor(own: int, tap: Any) -> ct.Tile:
        return ct.load(weight, (first + own, tap), (), check_bounds=False).astype(frame.dtype)

    for channel in range(frame.shape[1]):
        for i in range(high.astype(ct.int64)):
            for j in ct.static_iter(range(shape.taps)):
                pixels, tap = window(channel, i, j), (channel * high + i) * shape.taps + j
                totals = tuple(ct.fma(factor(own, tap), pixels, total) for own, total in enumerate(totals))
    return totals


def _biases(bias: ct.Array | None, first: Any, dtype: ct.DType, shape: _Shape) -> tuple[ct.Tile, ...]:
    def of(own: int) -> Any:
        return 0 if bias is None else ct.load(bias, first + own, ()).astype(dtype)

    return tuple(ct.full(shape[1:3], of(own), dtype) for own in ct.static_iter(range(shape.filters)))


@ct.kernel
def _bands(
    out: layouts.Wide,
    frame: layouts.Wide,
    x: layouts.Wide,
    weight: layouts.Wide,
    bias: ct.Array | None,
    down: Any,
    rows: ct.Tile,
    sizes: ct.Constant[Any],
    epilogue: ct.Constant[Epilogue],
    operands: Operands,
) -> None:
    """`out` is `[N, G, O, H, W]`, `x` is `[N, G, C, H, W]`, and a band has `rows` tiles of lines."""
    shape = _Shape(*sizes)
    all_rows = ct.cdiv(out.shape[3], shape.lines)
    bands = ct.cdiv(all_rows, rows)
    count = out.shape[0] * out.shape[1] * bands
    _clear(frame, shape)
    for item in range(count * ct.bid(0) // ct.num_blocks(0), count * (ct.bid(0) + 1) // ct.num_blocks(0)):
        plane, band = divmod(item, bands)
        number, group = divmod(plane, out.shape[1])
        _fill(frame, x, (number, group), band * rows * shape.lines * down[0] - down[1], shape)
        for panel in range(out.shape[2] // shape.filters):
            first = group * out.shape[2] + panel * shape.filters
            biases = _biases(bias, first, frame.dtype, shape)
            for row in range(min(rows, all_rows - band * rows)):
                for column in range(ct.cdiv(out.shape[4], shape.lanes)):
                    totals = _add_taps(biases, frame, weight, (first, row, column), down, shape)
                    tile = ct.cat(tuple(total[None, None, None] for total in totals), 2)
                    index = number, group, panel, band * rows + row, column
                    ct.store(out, index, epilogue.apply(tile, operands, index).astype(out.dtype))


def configs(call: Call, platform: Platform, axes: list[Axis]) -> list[dict[str, Any]]:
    """Empty where another method is better. With the channels last, only small groups repay the moves."""
    y, (outputs, channels, *taps), groups = (
        call.outputs["y"],
        call.tensors["weight"].shape,
        call.arguments["groups"],
    )
    reaches = (max(axis.padding, axis.dilation * count) for axis, count in zip(axes, taps, strict=True))
    suits = (
        not platform.is_gpu
        and 0 < channels <= _MOST_CHANNELS
        and (y.strides[-1] == 1 or (groups > 1 and channels > 1))
        and min(y.shape[-2:]) >= _SMALLEST_SIDE
        and taps[1] <= _MOST_TAPS
        and channels * taps[0] * taps[1] <= _LONGEST_SUM
        and max(axis.stride for axis in axes) <= _LARGEST_STRIDE
        and max(reaches) <= _FARTHEST
    )
    counts = [count for count in _LINES if suits and outputs // groups % count == 0]
    return [{"plane_tile": (count, _LINES[count], max(8, platform.lanes))} for count in counts]


def fits(out: Array, groups: int, channels: int) -> bool:
    return out.strides[3] == out.itemsize or (groups > 1 and channels > 1)


def correlate(
    result: Output, x: Array, weight: Array, bias: Array | None, axes: list[Axis], tile: tuple[int, int, int]
) -> None:
    """`weight` is `[G, O, C, KH, KW]`."""
    out = result.array
    if out.strides[3] != out.itemsize:
        planes = temporary(x.shape, x.dtype, like=x)
        result = result._replace(array=temporary(out.shape, out.dtype, like=x))
        layouts.move(planes.transpose(0, 2, 3, 1), x.transpose(0, 2, 3, 1))
        correlate(result, planes, weight, bias, axes, tile)
        layouts.move(out.transpose(0, 2, 3, 1), result.array.transpose(0, 2, 3, 1))
        return
    (groups, outputs, channels, high, wide), (down, across) = weight.shape, axes
    shape = _Shape(*tile, wide, *across)
    working = activations.working_dtype(dtypes.as_dtype(x.dtype)).numpy
    read = ct.cdiv(shape.place_of(wide - 1)[0], shape.lanes) + ct.cdiv(out.shape[3], shape.lanes)
    written = ct.cdiv(shape.margin, shape.lanes) + ct.cdiv(x.shape[3], shape.lanes * across.stride)
    columns = max(read, written) * shape.lanes

    # A band is tall enough that the lines which it shares with the next cost little, and otherwise cached.
    shared, step = (high - 1) * down.dilation + 1 - down.stride, shape.lines * down.stride
    cached = _FRAME_BYTES // (channels * across.stride * columns * working.itemsize)
    all_rows, blocks = ct.cdiv(out.shape[2], shape.lines), _BLOCKS_A_THREAD * threads.get_num_threads()
    bands = ct.cdiv(all_rows, max(1, 2 * shared // step, (cached - shared) // step))
    rows = ct.cdiv(all_rows, max(bands, ct.cdiv(threads.get_num_threads(), x.shape[0] * groups)))
    blocks = min(blocks, x.shape[0] * groups * ct.cdiv(all_rows, rows))

    frame = temporary((blocks, channels, rows * step + shared, across.stride, columns), working, like=x)
    if not weight.flags.c_contiguous:
        weight, scattered = temporary(weight.shape, weight.dtype, like=x), weight
        views.copy(weight, scattered)
    result = result.view(lambda array: grouped(array, 1, groups))
    arrays = result.array, frame, grouped(x, 1, groups), weight.reshape(groups * outputs, -1), bias
    ct.launch(None, (blocks,), _bands, (*arrays, (*down, high), rows, tuple(shape), *result.arguments))
